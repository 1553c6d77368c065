"""A script to trace: `five_kernels.py SCALE flat-out SECONDS`, or `paced BURSTS`, which all fit.

SCALE multiplies the grids. One kernel has uneven blocks, and one changes during the run.
"""

import sys
import time

import cupy
import numpy as np

SOURCE = r"""
#define KERNEL extern "C" __global__ void
__device__ float work(float value, int steps) {
    for (int i = 0; i < steps; ++i) asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(value));
    return value;
}
KERNEL stream(const float4* in, float4* out, int) {
    const int at = blockIdx.x * 512 + threadIdx.x;
    const float4 a = in[at], b = in[at + 256];
    out[at] = b, out[at + 256] = make_float4(a.x + b.x, a.y, a.z, a.w);
}
KERNEL reduce(const float* in, float* out, int) {
    __shared__ float sums[256];
    sums[threadIdx.x] = work(in[blockIdx.x * 256 + threadIdx.x], 1500);
    for (int half = 128; half >= 4; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += work(sums[threadIdx.x + half], 40);
    }
    if (threadIdx.x < 4) out[blockIdx.x * 4 + threadIdx.x] = sums[threadIdx.x];
}
KERNEL uneven(const float* in, float* out, int) {
    const int weight = blockIdx.x * 2654435761u >> 29;
    float value = 0;
    for (int round = 0; round <= weight; ++round) {
        value += in[(round * gridDim.x + blockIdx.x) * 256 + threadIdx.x];
        value = work(value, threadIdx.x < 32 ? 100 + 60 * weight : 200);
        __syncthreads();
    }
    out[blockIdx.x * 256 + threadIdx.x] = value;
}
KERNEL changing(const float* in, float* out, int percent_done) {
    float value = in[blockIdx.x * 256 + threadIdx.x];
    for (int round = 0; round < 6; ++round) {
        value = work(value, threadIdx.x < 32 ? 600 + 8 * percent_done : 400);
        __syncthreads();
    }
    out[blockIdx.x * 256 + threadIdx.x] = value;
}
KERNEL tiled(const float* in, float* out, int) {
    __shared__ float a[16][16], b[16][16];
    const int x = threadIdx.x % 16, y = threadIdx.x / 16;
    const int row = blockIdx.x / 32 * 16 + y, column = blockIdx.x % 32 * 16 + x;
    float sum = 0;
    for (int k = 0; k < 128; k += 16) {
        a[y][x] = in[row * 128 + k + x], b[y][x] = in[(512 + k + y) * 512 + column];
        __syncthreads();
        for (int i = 0; i < 16; ++i) sum = work(sum + a[y][i] * b[i][x], 24);
        __syncthreads();
    }
    out[row * 512 + column] = sum;
}
"""
BLOCKS = {"stream": 6144, "reduce": 2048, "uneven": 2048, "changing": 1056, "tiled": 1024}
THREADS = 256


def arguments(percent_done=50):
    return *(cupy.zeros(1 << 26, np.float32) for _ in "io"), np.int32(percent_done)


if __name__ == "__main__":
    scale, how, amount = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    kernels = {cupy.RawKernel(SOURCE, name): scale * blocks for name, blocks in BLOCKS.items()}
    *arrays, _ = arguments()

    def step(done):
        for kernel, blocks in kernels.items():
            kernel((blocks,), (THREADS,), (*arrays, np.int32(100 * done)))

    step(0.5)
    began = time.perf_counter()
    while how == "flat-out" and (done := (time.perf_counter() - began) / amount) < 1:
        for _ in range(20):
            step(done)
        cupy.cuda.Device().synchronize()
    for number in range(amount if how == "paced" else 0):
        time.sleep(0.05 * scale)
        for _ in range(max(3 // scale, 1)):
            step((number + 0.5) / amount)
    cupy.cuda.Device().synchronize()
