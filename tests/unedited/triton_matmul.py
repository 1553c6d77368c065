import hashlib

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, size, tile: tl.constexpr, depth: tl.constexpr):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    total = tl.zeros((tile, tile), tl.float32)
    for first in range(0, size, depth):
        inner = first + tl.arange(0, depth)
        left = tl.load(a + rows[:, None] * size + inner[None, :])
        right = tl.load(b + inner[:, None] * size + columns[None, :])
        total += tl.dot(left, right)
    tl.store(c + rows[:, None] * size + columns[None, :], total)


@triton.jit
def matmul_by_tma(a, b, c, size, tile: tl.constexpr, depth: tl.constexpr):
    row, column = tl.program_id(0) * tile, tl.program_id(1) * tile
    lefts = tl.make_tensor_descriptor(a, [size, size], [size, 1], [tile, depth])
    rights = tl.make_tensor_descriptor(b, [size, size], [size, 1], [depth, tile])
    results = tl.make_tensor_descriptor(c, [size, size], [size, 1], [tile, tile])
    total = tl.zeros((tile, tile), tl.float32)
    for first in range(0, size, depth):
        total += tl.dot(lefts.load([row, first]), rights.load([first, column]))
    results.store([row, column], total)


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    a, b = torch.randn(2, 1024, 1024, dtype=torch.float16, device="cuda")
    for kernel in (matmul, matmul_by_tma):
        c = torch.empty(1024, 1024, device="cuda")
        kernel[8, 8](a, b, c, 1024, 128, 64, num_warps=8)
        torch.testing.assert_close(c, a.float() @ b.float(), rtol=1e-3, atol=0.1)
        print("digest", hashlib.sha256(c.cpu().numpy()).hexdigest())
