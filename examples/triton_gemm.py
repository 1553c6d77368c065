"""An fp16 matrix product in Triton. Needs Triton and PyTorch.

kerntrace run examples/triton_gemm.py --marked     a range for each step
kerntrace run --auto examples/triton_gemm.py       no markers, and every wait
"""

import argparse
import hashlib

import triton
import triton.language as tl

import kerntrace.triton as kt

TILES = {"m": 128, "n": 256, "k": 64}
OPTIONS = {"num_warps": 8, "num_stages": 3}


@triton.jit
def gemm(a, b, c, size, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, marked: tl.constexpr):
    band, within = tl.program_id(0) // (16 * size // n), tl.program_id(0) % (16 * size // n)
    rows = (band * 16 + within % 16) * m + tl.arange(0, m)
    columns, depth = within // 16 * n + tl.arange(0, n), tl.arange(0, k)
    total = tl.zeros((m, n), tl.float32)
    for step in range(0, size, k):
        if marked:
            kt.begin("step")
        left = tl.load(a + rows[:, None] * size + step + depth[None, :])
        right = tl.load(b + (step + depth[:, None]) * size + columns[None, :])
        total = tl.dot(left, right, total)
        if marked:
            kt.end("step")
    tl.store(c + rows[:, None] * size + columns[None, :], total.to(tl.float16))


def problem(size):
    """The grid and the arguments for C = A @ B, of random square matrices."""
    import torch

    torch.manual_seed(0)
    a, b, c = (torch.randn(size, size, dtype=torch.float16, device="cuda") for _ in "abc")
    return (size * size // (TILES["m"] * TILES["n"]),), (a, b, c, size)


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--marked", action="store_true", help="mark a range for each step")
    marked = parser.parse_args().marked
    grid, args = problem(2048)
    gemm[grid](*args, marked=marked, **TILES, **OPTIONS)
    a, b, c, _ = args
    torch.testing.assert_close(c, a @ b, rtol=2e-3, atol=0.1)
    print("correct; digest", hashlib.sha256(c.cpu().numpy()).hexdigest()[:16])


if __name__ == "__main__":
    main()
