// Runs each kernel of the corpus, and some that use a module's state, in each way that the runtime has.
#include "corpus.cu"

#include <vector>

#define CHECK(call) if (cudaError_t error = (call)) return printf("%s: %s\n", #call, cudaGetErrorName(error)), 1

__device__ unsigned table[1 << 16];
__managed__ unsigned seen;
extern __device__ unsigned elsewhere(unsigned);

KERNEL(stateful) {
    static unsigned rounds;
    table[I] += in[I];
    out[I] = table[I] + atomicAdd(&rounds, 0);
    if (I == 0) seen += n;
#ifdef SEPARATE
    out[I] += elsewhere(I);
#endif
}

KERNEL(roomy) {
    extern __shared__ unsigned room[];
    room[24000 + threadIdx.x] = in[I];
    __syncthreads();
    out[I] = room[24127 - threadIdx.x];
}

int main() {
    std::vector<unsigned> words(1 << 16);
    unsigned *in, *out, state = 1, count;
    int n = 5;
    void* arguments[] = {&out, &in, &n};
    for (auto& each : words) each = state = state * 1664525 + 1013904223;
    CHECK(cudaMalloc(&in, 1 << 18));
    CHECK(cudaMalloc(&out, 1 << 18));
    CHECK(cudaMemcpy(in, words.data(), 1 << 18, cudaMemcpyDefault));
    CHECK(cudaMemset(out, 0, 1 << 18));
    auto show = [&](const char* name) {
        unsigned sum = cudaDeviceSynchronize();
        cudaMemcpy(words.data(), out, 1 << 18, cudaMemcpyDefault);
        cudaMemset(out, 0, 1 << 18);
        for (auto each : words) sum = sum * 31 + each;
        printf("%s %08x\n", name, sum);
    };
#define RUN(name) name<<<4, 128>>>(out, in, n), show(#name)
    RUN(copy), RUN(tiny), RUN(chase), RUN(variables), RUN(integers), RUN(reals), RUN(divergent);
    RUN(collectives), RUN(stack), RUN(jump_table), RUN(calls), RUN(recursion), RUN(pointers);
    RUN(speaks), RUN(crowded), RUN(tensor_cores), RUN(cluster), RUN(textures), RUN(stateful);

    const unsigned others[8] = {23, 29, 31, 37, 41, 43, 47, 53};
    CHECK(cudaMemcpyToSymbol(primes, others, sizeof others));
    CHECK(cudaMemcpyToSymbol(table, others, sizeof others));
    RUN(variables), RUN(stateful);
    CHECK(cudaMemcpyFromSymbol(&count, launches, 4));
    printf("launches %u, seen %u\n", count, seen);

    roomy<<<4, 128, 100000>>>(out, in, n);
    printf("too soon: %s\n", cudaGetErrorName(cudaGetLastError()));
    CHECK(cudaFuncSetAttribute(roomy, cudaFuncAttributeMaxDynamicSharedMemorySize, 100000));
    roomy<<<4, 128, 100000>>>(out, in, n), show("roomy");
    CHECK(cudaLaunchCooperativeKernel((void*)chase, 4, 128, arguments));
    show("cooperative");

    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    cudaGraphNode_t node;
    cudaKernelNodeParams fields;
    size_t one = 1;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    atomics<<<4, 128, 0, stream>>>(out, in, n);  // its first launch
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphGetNodes(graph, &node, &one));
    CHECK(cudaGraphKernelNodeGetParams(node, &fields));
    printf("the node is its own: %d\n", fields.func == (void*)atomics);
    CHECK(cudaGraphInstantiate(&exec, graph));
    CHECK(cudaGraphLaunch(exec, stream));
    show("captured");
    fields.func = (void*)copy, fields.kernelParams = arguments;
    CHECK(cudaGraphExecKernelNodeSetParams(exec, node, &fields));
    CHECK(cudaGraphLaunch(exec, stream));
    show("changed");
    CHECK(cudaGraphCreate(&graph, 0));
    fields.func = (void*)stack;
    CHECK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &fields));
    fields.func = (void*)variables;
    CHECK(cudaGraphAddKernelNode(&node, graph, &node, 1, &fields));
    CHECK(cudaGraphInstantiate(&exec, graph));
    CHECK(cudaGraphLaunch(exec, stream));
    show("built");
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceReset());
    CHECK(cudaMalloc(&in, 1 << 18));
    CHECK(cudaMalloc(&out, 1 << 18));
    CHECK(cudaMemset(in, 1, 1 << 18));
    CHECK(cudaMemset(out, 0, 1 << 18));
    RUN(stateful);
}
