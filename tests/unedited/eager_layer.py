"""A few of PyTorch's own kernels, around one of cuBLAS's. Its recording is small."""

import torch

if __name__ == "__main__":
    torch.manual_seed(0)
    rows, weights = torch.randn(64, 512).cuda(), torch.randn(512, 512).cuda()
    for _ in range(2):
        rows = torch.nn.functional.layer_norm(rows @ weights, (512,)).softmax(1) + rows
    print(rows.cpu().sum().item())
