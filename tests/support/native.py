"""Programs with no Python, for `kerntrace nvcc`."""

# Two blocks of 1,024 threads fit on an SM only with 32 registers, and it needs nearly all of them.
CROWD = """
__device__ unsigned present, abandoned;
__global__ void crowd(float* data) {
    float held[15];
    for (int row = 0; row < 15; ++row) held[row] = data[row * 1024 + threadIdx.x];
    __syncthreads();
#if SPINS
    if (threadIdx.x == 0) {
        atomicAdd(&present, 1);
        int patience = 500000;  // about a second
        while (*(volatile unsigned*)&present % gridDim.x && --patience) __nanosleep(2000);
        if (!patience) atomicAdd(&abandoned, 1);
    }
#endif
    __syncthreads();
    for (int row = 0; row < 15; ++row) data[(row + 15) * 1024 + threadIdx.x] = 2 * held[row];
}
"""

MIRROR = """
#include <cstdio>
#include <cstdlib>
#include <cuda.h>
__global__ void mirror(int* data) {
    __shared__ int row[64];
    row[threadIdx.x] = data[threadIdx.x] + 1;
    __syncthreads();
    data[threadIdx.x] = row[63 - threadIdx.x];
}
__global__ void idle(int*) {}
"""


def program(body, kernels=MIRROR):
    """`body` has zeroed `data`, and `arguments` that point to it. It prints the first element."""
    return f"""{kernels}
    #include <cstdio>
    int main() {{
        int *data, first = -1; cudaMalloc(&data, 1 << 20); cudaMemset(data, 0, 1 << 20);
        void* arguments[] = {{&data}}; (void)arguments;
        {body}
        const int status = cudaDeviceSynchronize();
        cudaMemcpy(&first, data, 4, cudaMemcpyDeviceToHost);
        printf("%d\\n", first);
        return status != 0;
    }}"""
