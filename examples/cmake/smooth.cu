#include <kerntrace.cuh>

template <int RADIUS> __global__ void smooth(const float* in, float* out) {
    __shared__ float tile[256];
    const int i = blockIdx.x * 256 + threadIdx.x;
    {
        KT_RANGE("load");
        tile[threadIdx.x] = in[i];
        __syncthreads();
    }
    KT_RANGE("blend", RADIUS);
    float sum = 0;
    for (int step = -RADIUS; step <= RADIUS; ++step)
        sum += tile[(threadIdx.x + step) % 256] * (1.0f / (2 * RADIUS + 1));
    out[i] = sum;
}

void smooth_twice(float* values, float* scratch, int blocks, cudaStream_t stream) {
    smooth<1><<<blocks, 256, 0, stream>>>(values, scratch);
    const cudaLaunchConfig_t config = {dim3(blocks), dim3(256), 0, stream};
    cudaLaunchKernelEx(&config, smooth<4>, scratch, values);
}
