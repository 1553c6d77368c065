"""A pipeline that deadlocks: in one block, the producer skips an arrival. Needs sm_80 or later.

    kerntrace run --auto --timeout 5 examples/deadlock.py

Every wait gives up after 15 s, so the kernel ends by itself.
"""

import cupy

import kerntrace

SOURCE = r"""
#include <kerntrace.cuh>
constexpr int STAGES = 2, STEPS = 64, CONSUMERS = 4;

__device__ long long now() {
    long long ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

__device__ void wait(unsigned barrier, int parity, long long deadline) {
    for (int done = 0; !done && now() < deadline;)
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
                     "selp.b32 %0, 1, 0, p; }" : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
}

__device__ void arrive(unsigned barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
                 :: "r"(barrier) : "memory");
}

extern "C" __global__ void pipeline(int* sums) {
    __shared__ long long barriers[2 * STAGES];
    __shared__ int tiles[STAGES][32];
    const unsigned full = __cvta_generic_to_shared(barriers), empty = full + 8 * STAGES;
    const long long deadline = now() + 15000000000;
    if (threadIdx.x < 2 * STAGES)
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(full + 8 * threadIdx.x),
                     "r"(threadIdx.x < STAGES ? 32 : 32 * CONSUMERS));
    __syncthreads();

    if (threadIdx.x < 32) {
        KT_ROLE("producer");
        for (int k = 0; k < STEPS; ++k) {
            {
                KT_RANGE("wait empty", k);
                wait(empty + 8 * (k % STAGES), (k / STAGES + 1) % 2, deadline);
            }
            tiles[k % STAGES][threadIdx.x] = k;
            if (blockIdx.x != 7 || k != 17) arrive(full + 8 * (k % STAGES));  // the bug
        }
        return;
    }
    KT_ROLE("consumer");
    int sum = 0;
    for (int k = 0; k < STEPS; ++k) {
        {
            KT_RANGE("wait full", k);
            wait(full + 8 * (k % STAGES), k / STAGES % 2, deadline);
        }
        sum += tiles[k % STAGES][threadIdx.x % 32];
        arrive(empty + 8 * (k % STAGES));
    }
    sums[blockIdx.x] = sum;
}
"""

if __name__ == "__main__":
    sums = cupy.zeros(16, "int32")
    cupy.RawKernel(SOURCE, "pipeline", (f"-I{kerntrace.get_include()}",))((16,), (160,), (sums,))
    print(sums.get())
