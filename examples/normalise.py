"""Scales each row of a matrix to unit length, with no markers. docs/stall.md finds its stall.

kerntrace run --auto -o before.pftrace examples/normalise.py
kerntrace run --auto -o after.pftrace examples/normalise.py --fixed
"""

import hashlib
import sys

import cupy
import numpy as np

ROWS, COLUMNS, THREADS = 264, 2048, 256
SOURCE = r"""
extern "C" __global__ void normalise(const float* in, float* out, int columns) {
    __shared__ float partial[256], scale;
    in += blockIdx.x * columns, out += blockIdx.x * columns;
    float sum = 0;
    for (int i = threadIdx.x; i < columns; i += 256) sum += in[i] * in[i];
#ifdef FIXED
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    const int parts = blockDim.x / 32;
#else
    partial[threadIdx.x] = sum;
    const int parts = blockDim.x;
#endif
    __syncthreads();
    if (threadIdx.x == 0) {
        float total = 0;
        for (int i = 0; i < parts; ++i) total += partial[i];
        scale = rsqrtf(total);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < columns; i += 256) out[i] = in[i] * scale;
}
"""

if __name__ == "__main__":
    kernel = cupy.RawKernel(SOURCE, "normalise", ("-DFIXED",) if "--fixed" in sys.argv else ())
    rows = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    given, scaled = cupy.asarray(rows), cupy.empty(rows.shape, np.float32)
    for _ in range(8):
        kernel((ROWS,), (THREADS,), (given, scaled, np.int32(COLUMNS)))
    np.testing.assert_allclose(np.linalg.norm(scaled.get(), axis=1), 1, rtol=1e-5)
    print("correct; digest", hashlib.sha256(scaled.get()).hexdigest()[:16])
