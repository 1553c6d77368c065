// `tiny_replays NODES REPLAYS` queues all its replays with no wait. It fails if a launch was missed.
#include <cstdlib>

constexpr int THREADS = 64;

__global__ void rotate(int* counts) {
    const int next = counts[(threadIdx.x + 1) % THREADS];
    __syncthreads();
    counts[threadIdx.x] = next + 1;
}

int main(int, char** words) {
    const int nodes = atoi(words[1]), replays = atoi(words[2]);
    int *counts, first = 0;
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t loop;
    cudaMalloc(&counts, THREADS * sizeof *counts), cudaMemset(counts, 0, THREADS * sizeof *counts);
    cudaStreamCreate(&stream);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    for (int node = 0; node < nodes; ++node) rotate<<<1, THREADS, 0, stream>>>(counts);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&loop, graph);
    for (int replay = 0; replay < replays; ++replay) cudaGraphLaunch(loop, stream);
    cudaMemcpy(&first, counts, sizeof first, cudaMemcpyDeviceToHost);
    return first != nodes * replays;
}
