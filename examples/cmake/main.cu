// Smooths some noise with the kernels of a shared library, through a graph.
#include <cstdio>
#include <vector>

void smooth_twice(float* values, float* scratch, int blocks, cudaStream_t stream);

static __global__ void fill(float* values) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    values[i] = sinf(i * 12.9898f) * 0.7f + 0.1f;
}

int main() {
    constexpr int BLOCKS = 64, COUNT = 256 * BLOCKS;
    float* values;
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    cudaMalloc(&values, 2 * COUNT * sizeof(float));
    cudaStreamCreate(&stream);
    fill<<<BLOCKS, 256, 0, stream>>>(values);

    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    smooth_twice(values, values + COUNT, BLOCKS, stream);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&replay, graph);
    for (int round = 0; round < 3; ++round) cudaGraphLaunch(replay, stream);

    std::vector<unsigned> bits(COUNT);
    cudaMemcpy(bits.data(), values, COUNT * sizeof(float), cudaMemcpyDeviceToHost);
    if (const cudaError_t error = cudaGetLastError()) {
        std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
        return 1;
    }
    unsigned long long digest = 0;
    for (const unsigned each : bits) digest = digest * 1000003 + each;
    std::printf("digest %016llx\n", digest);
}
