"""`burst_kernels.py attention|gemm LAUNCHES` launches one busy kernel, and checks its result."""

import sys

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.attention import HEADS, LENGTH, TILE, WIDTH, attention

SIZE, ROWS, COLUMNS, DEPTH = 4096, 128, 256, 64
SHAPE = {"num_warps": 8, "num_stages": 3}


@triton.jit
def persistent_gemm(lefts, rights, results, size):
    """One block for each SM, so each warp is long and its ring fills."""
    rows: tl.constexpr = results.block_shape[0]
    columns: tl.constexpr = results.block_shape[1]
    across = size // columns
    for tile in range(tl.program_id(0), size // rows * across, tl.num_programs(0)):
        row, column = tile // across * rows, tile % across * columns
        total = tl.zeros((rows, columns), tl.float32)
        for first in range(0, size, lefts.block_shape[1]):
            total = tl.dot(lefts.load([row, first]), rights.load([first, column]), total)
        results.store([row, column], total.to(tl.bfloat16))


def prepare_attention():
    q, k, v, out = torch.randn(4, 1, HEADS, LENGTH, WIDTH, dtype=torch.bfloat16, device="cuda")
    launch = attention[LENGTH // TILE, HEADS]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return lambda: launch(q, k, v, out, LENGTH, TILE, WIDTH, True, **SHAPE), out, expected


def prepare_gemm():
    a, b, c = torch.randn(3, SIZE, SIZE, dtype=torch.bfloat16, device="cuda") / 8
    tiles = [ROWS, DEPTH], [DEPTH, COLUMNS], [ROWS, COLUMNS]
    descriptors = list(map(TensorDescriptor.from_tensor, (a, b, c), tiles))
    launch = persistent_gemm[(torch.cuda.get_device_properties().multi_processor_count,)]
    return lambda: launch(*descriptors, SIZE, **SHAPE), c, a @ b


if __name__ == "__main__":
    launch, result, expected = {"attention": prepare_attention, "gemm": prepare_gemm}[sys.argv[1]]()
    for _ in range(int(sys.argv[2])):
        launch()
        torch.cuda.synchronize()
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.05)
