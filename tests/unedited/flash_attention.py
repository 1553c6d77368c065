import hashlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

if __name__ == "__main__":
    torch.manual_seed(0)
    digest = hashlib.sha256()
    for width in (64, 256):
        heads = torch.randn(3, 2, 8, 128, width, device="cuda").half().requires_grad_()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        out.square().sum().backward()
        for each in (out, heads.grad):
            digest.update(each.detach().cpu().contiguous().numpy())
    print("digest", digest.hexdigest())
