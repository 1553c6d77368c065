// A decode loop: `replays COUNT HOW` replays a graph of 100 short kernels, and prints a checksum.
// Halfway, it changes one kernel's argument: in its `node`, by an `update` of the graph, or `never`.
// The median replay of the last quarter, in µs, goes to stderr.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

constexpr int BLOCKS = 132, THREADS = 256, SIZE = BLOCKS * THREADS, LAYERS = 100, ROWS = 16;

__global__ void layer(const unsigned* weights, unsigned* state, unsigned salt) {
    __shared__ unsigned sums[THREADS];
    const int at = blockIdx.x * THREADS + threadIdx.x;
    unsigned sum = state[at] * 33 + salt;
    for (int row = 0; row < ROWS; ++row) sum += weights[row * SIZE + at];
    sums[threadIdx.x] = sum;
    __syncthreads();
    state[at] = sums[THREADS - 1 - threadIdx.x];
}

unsigned *weights, *state;
cudaStream_t stream;

cudaGraph_t capture(unsigned salt) {
    cudaGraph_t graph;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    for (int at = 0; at < LAYERS; ++at)
        layer<<<BLOCKS, THREADS, 0, stream>>>(weights + at * ROWS * SIZE, state, at ? at : salt);
    cudaStreamEndCapture(stream, &graph);
    return graph;
}

void change_node(cudaGraphExec_t loop, cudaGraph_t graph, unsigned salt) {
    cudaGraphNode_t first;
    cudaKernelNodeParams launch;
    size_t count = 1;
    void* arguments[] = {&weights, &state, &salt};
    cudaGraphGetRootNodes(graph, &first, &count);
    cudaGraphKernelNodeGetParams(first, &launch);
    launch.func = (void*)layer, launch.kernelParams = arguments;
    cudaGraphExecKernelNodeSetParams(loop, first, &launch);
}

int main(int, char** words) {
    const int count = atoi(words[1]);
    const std::string how = words[2];
    cudaMalloc(&weights, 4 * LAYERS * ROWS * SIZE), cudaMemset(weights, 3, 4 * LAYERS * ROWS * SIZE);
    cudaMalloc(&state, 4 * SIZE), cudaMemset(state, 1, 4 * SIZE);
    cudaStreamCreate(&stream);
    cudaGraphExec_t loop;
    cudaGraphExecUpdateResultInfo outcome;
    const cudaGraph_t graph = capture(7);
    cudaGraphInstantiate(&loop, graph);
    if (how != "node") cudaGraphDestroy(graph);
    std::vector<double> times;
    for (int at = 0; at < count; ++at) {
        if (at == count / 2 && how == "node") change_node(loop, graph, 8);
        if (at == count / 2 && how == "update") cudaGraphExecUpdate(loop, capture(9), &outcome);
        const auto began = std::chrono::steady_clock::now();
        cudaGraphLaunch(loop, stream), cudaStreamSynchronize(stream);
        if (at >= count * 3 / 4) times.push_back((std::chrono::steady_clock::now() - began).count());
    }
    unsigned first;
    cudaMemcpy(&first, state, 4, cudaMemcpyDeviceToHost);
    cudaGraphExecDestroy(loop);
    std::sort(times.begin(), times.end());
    printf("%u\n", first), fprintf(stderr, "replay %.1f\n", times[times.size() / 2] / 1000);
    return cudaGetLastError();
}
