// Kernels with one cause of slowness each. planted.py launches them, with the cause or without.
#define KERNEL extern "C" __global__ void

__device__ float work(float value, int steps) {
    for (int step = 0; step < steps; ++step) asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(value));
    return value;
}

KERNEL blocks(float* out, int first_steps, int steps) {
    out[blockIdx.x] = work(threadIdx.x, blockIdx.x ? steps : first_steps);
}

KERNEL warps(float* out, int first_steps, int steps) {
    float value = threadIdx.x;
    for (int turn = 0; turn < 50; ++turn) {
        value = work(value, threadIdx.x < 32 ? first_steps : steps);
        __syncthreads();  // uneven warps
    }
    out[blockIdx.x] = value;
}

// The lanes of a warp follow one chain, so memory is never the limit.
KERNEL chase(float* out, const int* next, int steps) {
    int at = (blockIdx.x * 32 + threadIdx.x / 32) * 8 % 4096;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) at = __ldcg(next + at);
    out[blockIdx.x] = at;
}

__device__ void wait(unsigned barrier, int parity) {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                 "@!done bra AGAIN; }" :: "r"(barrier), "r"(parity) : "memory");
}

__device__ void arrive(unsigned barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// It takes 160 threads.
KERNEL pipeline(float* out, int producer_steps, int consumer_steps) {
    __shared__ long long barriers[4];
    __shared__ float tiles[2][32];
    const unsigned full = __cvta_generic_to_shared(barriers), empty = full + 16;
    if (threadIdx.x < 4)
        asm volatile("mbarrier.init.shared.b64 [%0], %1;"
                     :: "r"(full + 8 * threadIdx.x), "r"(threadIdx.x < 2 ? 32 : 128) : "memory");
    __syncthreads();
    float value = threadIdx.x;
    for (int k = 0; k < 50 && threadIdx.x < 32; ++k) {
        value = work(value, producer_steps);
        wait(empty + 8 * (k % 2), (k / 2 + 1) % 2);  // producer
        tiles[k % 2][threadIdx.x] = value;
        arrive(full + 8 * (k % 2));
    }
    if (threadIdx.x < 32) return;
    for (int k = 0; k < 50; ++k) {
        wait(full + 8 * (k % 2), k / 2 % 2);  // consumer
        value = work(value + tiles[k % 2][threadIdx.x % 32], consumer_steps);
        arrive(empty + 8 * (k % 2));
    }
    out[blockIdx.x] = value;
}

// Each warp adds up a column of 40 numbers, each in a cache line of its own.
template <int IN_FLIGHT> __device__ void add_up(float* out, const int* table) {
    const int warp = blockIdx.x * 32 + threadIdx.x / 32, warps = gridDim.x * 32;
    int total = 0;
#pragma unroll IN_FLIGHT
    for (int row = 0; row < 40; ++row) total += __ldcg(table + (row * warps + warp) * 32);
    out[blockIdx.x] = total;
}

KERNEL __launch_bounds__(1024, 1) one_by_one(float* out, const int* table) { add_up<1>(out, table); }
KERNEL __launch_bounds__(1024, 1) together(float* out, const int* table) { add_up<40>(out, table); }
