import hashlib

import triton
import triton.language as tl


@triton.jit
def attention(q, k, v, out, length, tile: tl.constexpr, width: tl.constexpr):
    head = tl.program_id(1) * length * width
    rows, across = tl.program_id(0) * tile + tl.arange(0, tile), tl.arange(0, width)
    queries = tl.load(q + head + rows[:, None] * width + across[None, :])
    peak, weight = tl.full((tile,), -1e30, tl.float32), tl.zeros((tile,), tl.float32)
    total = tl.zeros((tile, width), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * tile, tile):
        columns = first + tl.arange(0, tile)
        at = head + columns[:, None] * width + across[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * width**-0.5
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        weight, peak = weight * fade + tl.sum(shares, 1), higher
        total = total * fade[:, None] + tl.dot(shares.to(tl.float16), tl.load(v + at))
    tl.store(out + head + rows[:, None] * width + across[None, :], total / weight[:, None])


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 4, 512, 64, dtype=torch.float16, device="cuda")
    out = torch.empty(q.shape, device="cuda")
    attention[8, 4](q, k, v, out, 512, 64, 64)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(out, wanted.float(), rtol=1e-2, atol=1e-2)
    print("digest", hashlib.sha256(out.cpu().numpy()).hexdigest())
