// Kernels of many shapes, for the machine-code route. Each runs as 4 blocks of 128 threads, reads
// 65,536 words, and writes no more than that. `n` is 5.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#ifndef __CUDACC_RTC__
#include <cassert>
#include <cstdio>
#endif

#define KERNEL(name, ...) \
    extern "C" __global__ void __VA_ARGS__ name(unsigned* out, const unsigned* in, int n)
#define I (blockIdx.x * blockDim.x + threadIdx.x)
#define SHARED(pointer) unsigned(__cvta_generic_to_shared(pointer))

__device__ unsigned launches;
__constant__ unsigned primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};

KERNEL(copy) { if (I < 100 * n) out[I] = in[I]; }

// Its stores may still be reading a register of every pair when it exits.
KERNEL(tiny) {
    __shared__ unsigned tile[128];
    unsigned* own = out + threadIdx.x;
    tile[threadIdx.x] = *own / 2;
    __syncthreads();
    *own = tile[127 - threadIdx.x];
}

KERNEL(chase) {
    unsigned at = I;
    for (int step = 0; step < n; ++step)
        at = in[at % 65536];
    out[I] = at;
}

KERNEL(variables) {
    out[I] = primes[in[I] % 8] * primes[n];
    atomicAdd(&launches, 1);
}

KERNEL(integers) {
    const unsigned a = in[I], b = in[I + 512] | 1;
    const long long wide = (long long)a << 20 | b;
    out[I] = a / b + __popc(a) + __clz(b) + __brev(a) + __umulhi(a, b) + __byte_perm(a, b, n)
           + wide / (n + b) + __dp4a(a, b, 1u) + __sad(a, b, n) + __vabsdiffu4(a, b) + min(a, b)
           + __funnelshift_l(a, b, n) + abs(int(a)) + __popc(n) + __vimax3_s32(a, b, n);
}

KERNEL(reals) {
    const float a = in[I] % 1000 * 0.37f;
    const double b = in[I + 512] * 1e-3;
    const __half2 h = __hmax2(__floats2half2_rn(a, n), __floats2half2_rn(1, b)) * __float2half2_rn(a);
    const __nv_bfloat16 g = __float2bfloat16(a) + __float2bfloat16(n);
    const double sum = sin(b) + pow(b, 1.5) + rint(b) / sqrt(b + 1) + sinf(a) / (a + 1) + floorf(a);
    ((long long*)out)[I] = (long long)sum + (unsigned long long)a + int(b) + float((long long)b)
                         + __low2float(h) + float(g) + (__hbgt2(h, h * h) ? 1 : 0);
}

KERNEL(atomics) {
    __shared__ unsigned long long total;
    __shared__ unsigned most;
    if (threadIdx.x == 0) total = most = 0;
    __syncthreads();
    atomicAdd(&total, in[I]);
    atomicMax(&most, in[I]);
    __threadfence();
    const int odd = __syncthreads_count(in[I] & 1) + __syncthreads_or(in[I] == 1);
    atomicAdd((unsigned long long*)out, total);
    atomicAdd((double*)out + 1, odd);
    atomicAdd((float4*)out + 1, make_float4(1, 2, 3, odd));
    atomicAdd((__half*)(out + 8) + I, __float2half(n));
    out[1024 + I] = atomicCAS((unsigned long long*)out + 1024 + I, 0, most) + atomicExch(out + 4096 + I, n);
}

KERNEL(divergent) {
    unsigned value = in[I];
    if (value % 7 == 0) return;
    for (unsigned trip = 0; trip < value % 5; ++trip) value += in[(value + trip) % 65536] % 3;
    if (threadIdx.x % 2) value ^= in[value % 65536];
    out[I] = value;
}

KERNEL(collectives) {
    unsigned value = in[I];
    const unsigned peers = __match_any_sync(~0u, value % 4);
    if (value % 4) value += __shfl_sync(peers, in[value % 65536], __ffs(peers) - 1);
    __syncwarp();
    out[I] = __reduce_add_sync(~0u, value) + __ballot_sync(~0u, value & 2) + __all_sync(~0u, value)
           + __match_any_sync(~0u, (unsigned long long)value << n);
}

KERNEL(stack) {
    unsigned own[40];
    for (int at = 0; at < 40; ++at) own[at] = in[I + 512 * at];
    __syncthreads();
    own[own[n] % 40] += 1;
    out[I] = own[own[0] % 40];
}

KERNEL(jump_table) {
    unsigned value = in[I];
    asm("{ .reg .b32 which; and.b32 which, %0, 3; table: .branchtargets A, B, C, D;"
        "brx.idx which, table;"
        "A: ld.global.u32 %0, [%1]; bra END; B: mul.lo.u32 %0, %0, %0; bra END;"
        "C: ld.global.u32 which, [%1+8]; add.u32 %0, %0, which; bra END; D: popc.b32 %0, %0; END: }"
        : "+r"(value) : "l"(in + I + n));
    out[I] = value;
}

__device__ __noinline__ unsigned fetch(const unsigned* in, unsigned at) { return in[at % 65536] / 3; }
__device__ __noinline__ unsigned twice(const unsigned* in, unsigned at) {
    return fetch(in, at) + fetch(in, at * at);
}
KERNEL(calls) {
    const unsigned kept = in[I];
    out[I] = twice(in, kept) + kept * fetch(in, n);
}

__device__ unsigned descend(const unsigned* in, unsigned at, int depth) {
    return depth ? descend(in, in[at % 65536], depth - 1) * descend(in, at + 1, depth / 2) + at : at;
}
KERNEL(recursion) { out[I] = descend(in, I, n); }

KERNEL(pointers) {
    unsigned (*volatile chosen)(const unsigned*, unsigned) = in[I] % 2 ? fetch : twice;
    out[I] = chosen(in, I) + in[I + n];
}

KERNEL(speaks) {
    const unsigned value = in[I];
    assert(n == 5);
    if (I == 77) printf("thread 77 has %u\n", value);
    __syncthreads();
    out[I] = value + in[value % 65536];
}

KERNEL(crowded, __launch_bounds__(128, 1)) {
    unsigned held[300];
    #pragma unroll
    for (int at = 0; at < 300; ++at) held[at] = ((volatile const unsigned*)in)[I + 128 * at];
    __syncthreads();
    unsigned value = n;
    #pragma unroll
    for (int at = 0; at < 600; ++at) value = value * held[at % 300] + at;
    out[I] = value;
}

KERNEL(tensor_cores) {
    __shared__ uint4 tile[128];
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.commit_group;"
                 "cp.async.wait_group 0;" :: "r"(SHARED(tile + threadIdx.x)), "l"(in + 4 * I) : "memory");
    __syncthreads();
    unsigned a, b, c, d, h[2] = {}, whole[4] = {};
    float sum[4] = {};
    double wide[4] = {};
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(SHARED(tile + threadIdx.x)));
#define MMA(kinds, type, to) \
    asm volatile("mma.sync.aligned." kinds " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%4, %5}, {%0, %1, %2, %3};" \
                 : type(to[0]), type(to[1]), type(to[2]), type(to[3]) : "r"(a), "r"(b), "r"(c), "r"(d))
    for (int step = 0; step < n; ++step) {
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", sum);
        __syncthreads();
        MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", sum);
        MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", whole);
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%2}, {%0, %1};"
                     : "+r"(h[0]), "+r"(h[1]) : "r"(a), "r"(b));
        asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%4}, {%0, %1, %2, %3};"
                     : "+d"(wide[0]), "+d"(wide[1]), "+d"(wide[2]), "+d"(wide[3]) : "d"(1.0 * a), "d"(1.0 * b));
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(a));
    }
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 :: "r"(SHARED(tile + threadIdx.x)), "r"(h[0]), "r"(h[1]) : "memory");
    __syncthreads();
    for (int at = 0; at < 4; ++at)
        out[4 * I + at] = __float_as_uint(sum[at]) + whole[at] + unsigned(wide[at]) + tile[threadIdx.x].x;
}

KERNEL(cluster, __cluster_dims__(2)) {
    __shared__ unsigned values[128];
    __shared__ unsigned long long landed;
    __shared__ uint4 bulk[8];
    values[threadIdx.x] = in[I];
    if (threadIdx.x == 0)
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
                     "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 128;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], 128, [%0];"
                     :: "r"(SHARED(&landed)), "r"(SHARED(bulk)), "l"(in) : "memory");
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }"
                 :: "r"(SHARED(&landed)) : "memory");
    out[I] = ((unsigned*)__cluster_map_shared_rank(values, (blockIdx.x + 1) % 2))[threadIdx.x] + bulk[n].y;
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The branch that needs a texture is never taken.
KERNEL(textures) {
    const unsigned long long object = ((const unsigned long long*)in)[0];
    float4 texel = {};
    if (n < 0) texel = tex2D<float4>(object, I, n);
    if (n < 0) surf2Dwrite(tex1Dfetch<int>(object, I) + surf2Dread<int>(object, 0, I), object, I, n);
    out[I] = texel.x + texel.y * texel.w + in[I];
}
