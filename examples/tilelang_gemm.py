"""An fp16 matrix product in TileLang, which gives it a producer warp. Needs TileLang and sm_90.

kerntrace run examples/tilelang_gemm.py            the ranges below
kerntrace run --auto examples/tilelang_gemm.py     and every wait
kerntrace compile examples/tilelang_gemm.py        its sites and resources, with no GPU
"""

import hashlib

import tilelang
import tilelang.language as T
import torch

import kerntrace.tilelang as kt


@tilelang.jit
def gemm(size=2048, m=128, n=256, k=64):
    shape = size, size

    @T.prim_func
    def gemm(
        a: T.Tensor(shape, T.float16), b: T.Tensor(shape, T.float16), c: T.Tensor(shape, T.float16)
    ):
        with T.Kernel(size // n, size // m, threads=256) as (column, row):
            left, right = T.alloc_shared((m, k), "float16"), T.alloc_shared((k, n), "float16")
            total = T.alloc_fragment((m, n), "float32")
            T.clear(total)
            for step in T.Pipelined(size // k, num_stages=3):
                with kt.range("load", step):
                    T.copy(a[row * m, step * k], left)
                    T.copy(b[step * k, column * n], right)
                with kt.range("mma"):
                    T.gemm(left, right, total)
            with kt.range("store"):
                T.copy(total, c[row * m, column * n])

    return gemm


def main():
    torch.manual_seed(0)
    # The host makes the inputs and checks the result, so that the trace has only this kernel.
    a, b = (torch.randn(2048, 2048).half() for _ in "ab")
    c = torch.empty_like(a, device="cuda")
    gemm()(a.cuda(), b.cuda(), c)
    torch.testing.assert_close(c.cpu().float(), a.float() @ b.float(), rtol=2e-3, atol=0.1)
    print("correct; digest", hashlib.sha256(c.cpu().numpy()).hexdigest()[:16])


if __name__ == "__main__":
    main()
