"""Kernels that the tests compile without a GPU, run with one, and keep recordings of."""

HEAD = r"""#include <kerntrace.cuh>
__device__ unsigned long long now() {
    unsigned long long ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}
__device__ void spin(unsigned long long ns) { for (ns += now(); now() < ns;) {} }
"""
AWKWARD_NAME = '100% %0 "q" {a|b} $0 \\ é 日本 */ // \\'

DIVERGENT = (
    HEAD
    + r"""
extern "C" __global__ void divergent(int* out, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32;
    KT_RANGE("whole", i);
    if (i >= n) return;
    int sum = 0;
    if (lane % 2) { KT_RANGE("odd"); spin(300); sum = i * 3; }
    else          { KT_RANGE("even"); spin(600); sum = out[i] + 1; }
    __syncwarp();
    for (int trip = 0; trip < lane / 8; ++trip) { KT_RANGE("trip", trip); sum += trip * sum; }
    __syncthreads();
    if (lane == 5) KT_MARK("lane five", i);
    out[i] = sum;
}
"""
)

PAYLOADS = (
    HEAD
    + r"""
enum Colour { RED, GREEN };
extern "C" __global__ void payloads(int* out, int seven) {
    KT_MARK("bool", seven > 0);
    KT_MARK("int", -seven);
    KT_MARK("unsigned", 0u - seven);
    KT_MARK("long", -(1ll << 60) - seven);
    KT_MARK("size_t", (size_t(1) << 62) + seven);
    KT_MARK("float", seven / 4.0f);
    KT_MARK("double", seven + 1e-12);
    KT_MARK("char", char(seven));
    KT_MARK("enum", GREEN);
    KT_MARK("zero", 0);
    int evaluations = 0;
    KT_MARK("side effect", ++evaluations);
    KT_MARK("100% %0 \"q\" {a|b} $0 \\ é 日本 */ // \\", seven);
    *out = evaluations;
}
"""
)

CALLS = (
    HEAD
    + r"""
__device__ __noinline__ int fibonacci(int n) {
    KT_RANGE("fibonacci", n);
    if (n < 2) return n;
    return fibonacci(n - 1) + fibonacci(n - 2);
}
__device__ __noinline__ int twice(int x) { KT_MARK("twice"); return 2 * x; }
__device__ __noinline__ int thrice(int x) { KT_MARK("thrice"); return 3 * x; }
__device__ __noinline__ int relay(int x) { return twice(x) + 1; }
__device__ __noinline__ void leave(int* out) { KT_MARK("leave"); *out += 1; asm volatile("exit;"); }
__device__ int (*choices[])(int) = {twice, thrice};

extern "C" __global__ void calls(int* out, int n) {
    KT_BEGIN("caller");
    int x = relay(fibonacci(n));
    KT_MARK("between");
    out[threadIdx.x] = choices[threadIdx.x / 32](x);
    KT_END("caller");
    if (threadIdx.x >= 48) leave(out + threadIdx.x);
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %0, 8; @p exit; }" ::"r"(threadIdx.x) : "memory");
    KT_MARK("stayed");
}
extern "C" __global__ void unmarked_caller(int* out) { out[threadIdx.x] = relay(threadIdx.x); }
extern "C" __global__ void bystander(int* out) { out[threadIdx.x] = 1; }
"""
)

MISUSE = (
    HEAD
    + r"""
extern "C" __global__ void misuse(int* out) {
    KT_END("never begun");
    KT_BEGIN("first"); spin(200); KT_BEGIN("second"); spin(200);
    KT_END("first"); spin(200); KT_END("second");
    for (int i = 0; i < 5; ++i) { KT_RANGE("loop", i); if (out[i]) break; }
    KT_BEGIN("never ended");
    spin(200);
}
"""
)

# Each warp writes 5 records of its own, and one for each mark.
TICKS = (
    HEAD
    + r"""
extern "C" __global__ void ticks(int count, int period_ns) {
    unsigned long long next = now();
    for (int i = 0; i < count; ++i) {
        if (period_ns) for (next += period_ns; now() < next;) {}
        KT_MARK("tick");
    }
}
"""
)

# In place of TICKS, for a recording that packing cannot shrink to nothing.
NOISY_TICKS = TICKS.replace(
    'KT_MARK("tick");',
    "unsigned x = (unsigned(next) + blockIdx.x * 9973 + i) * 2654435761u;"
    ' KT_MARK("tick", (x ^ x >> 15) * 2246822519u);',
)

FLOOD = (
    HEAD
    + r"""
extern "C" __global__ void flood(int* out, int count) {
    KT_RANGE("all");
    int x = threadIdx.x;
    for (int i = 0; i < count; ++i) { KT_RANGE("step", i); x = x * 31 + i; }
    out[blockIdx.x * blockDim.x + threadIdx.x] = x;
}
"""
)

# Warp 0 starts three loads, which warp 1 sees end in another order. Only arrow 0 arrives.
VOCABULARY = (
    HEAD
    + r"""
extern "C" __global__ void vocabulary() {
    if (threadIdx.x < 32) KT_ROLE("producer"); else KT_ROLE("consumer");
    for (int phase = 0; phase < 2; ++phase) {
        if (phase == 1 && threadIdx.x >= 32) {
            KT_FLOW_IN("handed", 0);
            for (int i = 0; i < 3; ++i) { spin(1000); KT_ASYNC_END("load", (i + 2) % 3); }
        }
        if (phase == 0 && threadIdx.x < 32) {
            for (int i = 0; i < 3; ++i) { KT_ASYNC_BEGIN("load", i); KT_COUNTER("queued", i + 1); }
            KT_FLOW_OUT("handed", 0);
            KT_FLOW_OUT("handed", 1ll << 40);
        }
        __syncthreads();
    }
}
"""
)

# A token goes round the blocks, each of which has an SM to itself.
RELAY = (
    HEAD
    + r"""
extern "C" __global__ void relay(volatile int* token, int hops, int hold_ns) {
    for (int hop = blockIdx.x; hop < hops; hop += gridDim.x) {
        for (const auto limit = now() + 10000000000; *token != hop;) if (now() > limit) return;
        KT_MARK("received", hop);
        spin(hold_ns);
        KT_MARK("sent", hop + 1);
        *token = hop + 1;
    }
}
extern "C" __global__ void milliseconds(int count) {
    for (int i = 0; i < count; ++i) {
        KT_RANGE("millisecond");
        for (const auto start = clock64(); clock64() - start < 1980000;) {}
    }
}
"""
)

SHAPES = (
    "#include <cooperative_groups.h>\n"
    + HEAD
    + r"""
extern "C" __global__ void numbered(int* next, int ns) {
    KT_RANGE("number", *next);
    spin(ns);
}
extern "C" __global__ void advance(int* next) { KT_MARK("advance", ++*next); }
extern "C" __global__ void together() { KT_RANGE("sync"); cooperative_groups::this_grid().sync(); }
namespace shapes {
template <int N> __global__ void __cluster_dims__(N, 1, 1) clustered() {
    __shared__ volatile int space[256];
    KT_RANGE("sync");
    space[threadIdx.x] = 1;
    cooperative_groups::this_cluster().sync();
}
}
"""
)

# The ways in which a marker can come between a multiply and its add.
FUSIONS = {
    "between": 'float m = a * b;\nKT_MARK("x");\nr = m + c;',
    "payload": 'float m = a * b;\nKT_MARK("x", m);\nr = m + c;',
    "keep": 'KT_BEGIN("x"); float m = a * b; KT_KEEP(m);\nKT_END("x");\nr = c - m;',
    "barrier": 'float m = a * b;\n{ KT_RANGE("x"); __syncthreads(); }\nr = m - c;',
    "branch": 'float m = a * b;\nif (n > 3) KT_MARK("x");\nr = m + c;',
    "unfused": 'float m = a * b;\nif (n > 3) p[3] = 1;\nKT_MARK("x");\nr = m + c;',
    "double": 'double m = 1.1 * a;\nKT_MARK("x", m);\n*(double*)(p + 2) = m + b + c;',
    "half": '__half m = __half(a) * __half(b);\nKT_MARK("x");\nr = m + __half(c);',
    "library": 'for (int i = 0; i < n; ++i) { KT_RANGE("x");\nr += expf(a / (i + b)) * sinf(c); }',
}


def fusion(body):
    return (
        "#include <kerntrace.cuh>\n#include <cuda_fp16.h>\n"
        'extern "C" __global__ void fusion(float* p, int n) { p += 4 * threadIdx.x; '
        f"float a = p[0], b = p[1], c = p[2], r = 0;\n{body}\np[0] = r; }}\n"
    )


def register_hog(values, bounds=""):
    """A kernel that keeps this many floats in registers."""
    return f"""{HEAD}
#define EACH _Pragma("unroll") for (int j = 0; j < {values}; ++j)
extern "C" __global__ void {bounds} hog(float* p, int n) {{
    float v[{values}];
    p += threadIdx.x;
    EACH v[j] = p[j * 1024];
    _Pragma("unroll 1") for (int i = 0; i < n; ++i) {{
        KT_RANGE("step");
        EACH v[j] = fmaf(v[j], 0.5f, v[(j + 1) % {values}]);
    }}
    EACH p[j * 1024] = v[j];
}}
"""
