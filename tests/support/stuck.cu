// Kernels that hang on an mbarrier for a few seconds: `stuck SECONDS [states]`.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cuda/ptx>
namespace ptx = cuda::ptx;
constexpr int STAGES = 3, TILE = 1024, STEPS = 40, BLOCKS = 8;

__device__ void await(uint64_t* barrier, int parity, uint64_t deadline) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity))
        if (ptx::get_sreg_globaltimer() > deadline) asm volatile("exit;");
}

__device__ void arrive_expecting(uint64_t* barrier, int bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                   bytes);
}

// Warp 0 feeds four others. In block 5, the last of them skips its arrival at step 17.
extern "C" __global__ void pipeline(const float* in, float* out, uint64_t ns) {
    __shared__ struct {
        uint64_t full[STAGES], empty[STAGES];
        alignas(128) float tiles[STAGES][TILE];
    } s;
    const uint64_t deadline = ptx::get_sreg_globaltimer() + ns;
    for (int stage = 0; stage < STAGES && threadIdx.x == 0; ++stage) {
        ptx::mbarrier_init(&s.full[stage], 1);
        ptx::mbarrier_init(&s.empty[stage], 4);
    }
    ptx::fence_proxy_async();
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step) {
            const int stage = step % STAGES;
            await(&s.empty[stage], (step / STAGES + 1) & 1, deadline);  // for room
            arrive_expecting(&s.full[stage], sizeof s.tiles[0]);
            ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, s.tiles[stage],
                               in + step * TILE, sizeof s.tiles[0], &s.full[stage]);
        }
    } else if (threadIdx.x >= 32) {
        float sum = 0;
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step) {
            const int stage = step % STAGES;
            await(&s.full[stage], step / STAGES & 1, deadline);  // for data
            sum += s.tiles[stage][threadIdx.x];
            __syncwarp();
            const bool skips = blockIdx.x == 5 && threadIdx.x == 128 && step == 17;
            if (threadIdx.x % 32 == 0 && !skips) ptx::mbarrier_arrive(&s.empty[stage]);
        }
        atomicAdd(out, sum);
    }
}

// Each of four warps waits in its own way, for an mbarrier in its own state.
extern "C" __global__ void states(uint64_t ns) {
    __shared__ uint64_t barriers[4];
    const uint64_t deadline = ptx::get_sreg_globaltimer() + ns;
    const int warp = threadIdx.x / 32;
    if (threadIdx.x == 0) {
        ptx::mbarrier_init(&barriers[0], 1);
        arrive_expecting(&barriers[0], 70000);
        ptx::mbarrier_init(&barriers[1], 3);
        ptx::mbarrier_arrive(&barriers[1], 3);
        arrive_expecting(&barriers[1], 48);
        ptx::mbarrier_init(&barriers[2], 1000);
        ptx::mbarrier_init(&barriers[3], 7);
    }
    __syncthreads();
    if (warp < 2) {
        await(&barriers[warp], warp, deadline);
    } else if (warp == 2) {
        while (!ptx::mbarrier_try_wait_parity(&barriers[2], 0, 100000))
            if (ptx::get_sreg_globaltimer() > deadline) return;
    } else {
        // The state changes long after the others began to wait.
        while (ptx::get_sreg_globaltimer() < deadline - ns + 100000000) continue;
        if (threadIdx.x == 96) ptx::mbarrier_arrive(&barriers[2], 400);
        const uint64_t token = threadIdx.x == 96 ? ptx::mbarrier_arrive(&barriers[3]) : 0;
        while (threadIdx.x == 96 && !ptx::mbarrier_test_wait(&barriers[3], token))
            if (ptx::get_sreg_globaltimer() > deadline) return;
    }
}

int main(int count, char** words) {
    const uint64_t ns = atof(words[1]) * 1e9;
    float* in;
    cudaMalloc(&in, (STEPS * TILE + 1) * sizeof *in);
    cudaMemset(in, 0, (STEPS * TILE + 1) * sizeof *in);
    if (count > 2)
        states<<<1, 128>>>(ns);
    else
        pipeline<<<BLOCKS, 160>>>(in, in + STEPS * TILE, ns);
    puts(cudaGetErrorString(cudaDeviceSynchronize()));
}
