"""A warp-specialised fp16 matrix product for Hopper, with TMA and wgmma. Needs an H100 or H200.

One warp keeps tiles in flight, and two warpgroups multiply them.

    kerntrace run examples/hopper_gemm.py --pipeline
"""

import argparse
import hashlib
from pathlib import Path

import cupy
import numpy as np
from cuda.bindings import driver

import kerntrace

SOURCE = Path(__file__).with_suffix(".cu").read_text()
OPTIONS = ("-arch=sm_90a", "-std=c++17")
TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4
SHARED_BYTES = STAGES * (TILE_M + TILE_N) * TILE_K * 2 + 1024  # with room to align the tiles


def tensor_map(matrix, tile_rows):
    """Describe a row-major fp16 matrix to the TMA. The result lives in device memory."""
    rows, columns = matrix.shape
    status, description = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        2,
        matrix.data.ptr,
        [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
        [driver.cuuint64_t(2 * columns)],
        [driver.cuuint32_t(TILE_K), driver.cuuint32_t(tile_rows)],
        [driver.cuuint32_t(1), driver.cuuint32_t(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return cupy.asarray(np.array([int(word) for word in description.opaque], np.uint64))


def problem(n):
    """The grid, block and arguments for C = A @ B.T, of random n x n matrices."""
    rng = np.random.default_rng(0)
    a, b = (cupy.asarray(rng.standard_normal((n, n), np.float32)).astype("f2") for _ in "ab")
    maps = tensor_map(a, TILE_M), tensor_map(b, TILE_N)
    return (n // TILE_M * (n // TILE_N),), (384,), (a, b, cupy.zeros_like(a), *maps, np.int32(n))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="a multiple of 2048")
    parser.add_argument("--pipeline", action="store_true", help="also mark loads and hand-overs")
    parser.add_argument("--no-markers", action="store_true", help="compile the markers out")
    chosen = parser.parse_args()
    size = chosen.size
    if size <= 0 or size % 2048:
        parser.error("the size must be a multiple of 2048")
    grid, block, args = problem(size)

    options = (*OPTIONS, f"-I{kerntrace.get_include()}")
    if chosen.pipeline:
        options += ("-DSHOW_PIPELINE",)
    if chosen.no_markers:
        options += ("-DKERNTRACE_DISABLE",)
    kernel = cupy.RawKernel(SOURCE, "hopper_gemm", options)
    kernel.max_dynamic_shared_size_bytes = SHARED_BYTES
    kernel(grid, block, args, shared_mem=SHARED_BYTES)

    a, b, c = (matrix.get().astype(np.float32) for matrix in args[:3])
    np.testing.assert_allclose(c[::61], a[::61] @ b.T, rtol=2e-3, atol=0.05)
    print("correct; digest", hashlib.sha256(c).hexdigest()[:16])


if __name__ == "__main__":
    main()
