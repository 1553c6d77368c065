// kerntrace markers: say what a kernel is doing, and see it on each warp's timeline.
//
//     #include <kerntrace.cuh>
//
//     extern "C" __global__ void gemm(...) {
//         for (int k = 0; k < tiles; ++k) {
//             { KT_RANGE("load", k); ... }          // ends with its scope
//             KT_BEGIN("mma"); ... KT_END("mma");   // paired by name
//         }
//         KT_MARK("stored", acc);                   // an instant
//     }
//
//     $ kerntrace run script.py
//
// In a pipeline, markers pair by name and by an integer key, across all the warps of a block:
//
//     KT_ROLE("producer");                                    // labels this warp
//     KT_ASYNC_BEGIN("load", k);  ...  KT_ASYNC_END("load", k);   // ranges that may overlap
//     KT_FLOW_OUT("free", k);     ...  KT_FLOW_IN("free", k);     // an arrow
//     KT_COUNTER("queued", count);                            // a value over time
//
// A name is a string literal: 1 to 255 bytes of printable UTF-8.
// A payload is optional: a bool, an integer, a float or a double.
// KT_KEEP(value) makes the next marker wait until `value` has been computed or loaded.
//
// kerntrace defines KERNTRACE_ENABLED for its own builds. Each marker is then a PTX comment, which
// kerntrace replaces with a probe. In every other build a marker compiles to nothing. Arguments are
// evaluated once either way, so that a side effect in one cannot change a result.
// Define KERNTRACE_DISABLE to compile the markers out of kerntrace's builds too.
//
// For sm_90, plain nvcc will do: add -DKERNTRACE_MARKERS. A marker is then two performance-monitor
// events, which `kerntrace run` finds in the machine code. Without it, the program runs normally.

#ifndef KERNTRACE_CUH
#define KERNTRACE_CUH

#define KT_RANGE(...) KT_BEGIN(__VA_ARGS__); KT_END_WITH_SCOPE_(KT_FIRST_(__VA_ARGS__, ~))
#define KT_BEGIN(...) KT_MARKER_("begin", __VA_ARGS__)
#define KT_END(name) KT_PLAIN_("end", name)
#define KT_MARK(...) KT_MARKER_("mark", __VA_ARGS__)
#define KT_ASYNC_BEGIN(name, key) KT_KEYED_("async_begin", name, key)
#define KT_ASYNC_END(name, key) KT_KEYED_("async_end", name, key)
#define KT_FLOW_OUT(name, key) KT_KEYED_("flow_out", name, key)
#define KT_FLOW_IN(name, key) KT_KEYED_("flow_in", name, key)
#define KT_COUNTER(name, value) KT_WITH_PAYLOAD_("counter", name, value)
#define KT_ROLE(name) KT_PLAIN_("role", name)
#define KT_KEEP(value) do { KT_CHECK_TYPE_(value); KT_USE_(keep, value); } while (0)

// Everything below is internal.

#define KT_FIRST_(first, ...) first
#define KT_FOURTH_(a, b, c, fourth, ...) fourth
#define KT_QUOTE_(text) #text
#define KT_STRING_(macro) KT_QUOTE_(macro)
#define KT_PASTE_(a, b) a##b
#define KT_JOIN_(a, b) KT_PASTE_(a, b)

#define KT_MARKER_(kind, ...) \
    KT_FOURTH_(__VA_ARGS__, KT_TOO_MANY_, KT_WITH_PAYLOAD_, KT_PLAIN_, ~)(kind, __VA_ARGS__)
#define KT_TOO_MANY_(...) \
    static_assert(false, "kerntrace: a marker takes a name and at most one payload")
#define KT_PLAIN_(kind, name) do { KT_CHECK_NAME_(name); KT_COMMENT_(kind, name); } while (0)
#define KT_WITH_PAYLOAD_(kind, name, value) \
    do { KT_CHECK_NAME_(name); KT_CHECK_TYPE_(value); KT_CARRY_(kind "+", name, value); } while (0)
#define KT_KEYED_(kind, name, key) \
    do { KT_CHECK_KEY_(key); KT_WITH_PAYLOAD_(kind, name, key); } while (0)
#define KT_CHECK_NAME_(name)                                                      \
    static_assert(sizeof("" name) > 1 && sizeof("" name) <= 256,                  \
                  "kerntrace: a name is a string literal of 1 to 255 bytes")

#ifdef __CUDA_ARCH__
#define KT_INLINE_ __device__ __forceinline__

namespace kerntrace_detail {

// The types that can be recorded. Narrower integers and plain enums promote to one of them.
__device__ char recordable(bool), recordable(int), recordable(unsigned), recordable(long),
    recordable(unsigned long), recordable(long long), recordable(unsigned long long),
    recordable(float), recordable(double);
// A pointer would otherwise become a bool.
__device__ int recordable(const volatile void*), recordable(...);
template <typename T> __device__ char whole(T);
__device__ int whole(float), whole(double);

}  // namespace kerntrace_detail

#define KT_CHECK_KEY_(key) \
    static_assert(sizeof(::kerntrace_detail::whole(key)) == 1, "kerntrace: a key is an integer")
#define KT_CHECK_TYPE_(value)                                         \
    static_assert(sizeof(::kerntrace_detail::recordable(value)) == 1, \
                  "kerntrace: cast the value to bool, an integer type, float or double")
#else
#define KT_CHECK_KEY_(key)
#define KT_CHECK_TYPE_(value)
#endif

#if defined(KERNTRACE_ENABLED) && !defined(KERNTRACE_DISABLE) && defined(__CUDA_ARCH__)

namespace kerntrace_detail {

#define KT_OVERLOAD_(type, ptx_type, constraint, held_as)                              \
    KT_INLINE_ void payload(type value) {                                              \
        asm volatile("// kerntrace payload " ptx_type " %0" ::constraint((held_as)value)); \
    }                                                                                  \
    KT_INLINE_ void keep(type value) {                                                 \
        asm volatile("// kerntrace keep " ptx_type " %0" ::constraint((held_as)value));    \
    }
KT_OVERLOAD_(bool, "bool", "r", unsigned)
KT_OVERLOAD_(int, "s32", "r", int)
KT_OVERLOAD_(unsigned, "u32", "r", unsigned)
KT_OVERLOAD_(long, "s64", "l", long long)
KT_OVERLOAD_(unsigned long, "u64", "l", unsigned long long)
KT_OVERLOAD_(long long, "s64", "l", long long)
KT_OVERLOAD_(unsigned long long, "u64", "l", unsigned long long)
KT_OVERLOAD_(float, "f32", "f", float)
KT_OVERLOAD_(double, "f64", "d", double)
#undef KT_OVERLOAD_

}  // namespace kerntrace_detail

// The name has an asm statement to itself: next to operands, the compiler would expand its `%`.
#define KT_COMMENT_(kind, name) \
    asm volatile("// kerntrace " kind " " KT_STRING_(__LINE__) " " KT_QUOTE_(name) " @" __FILE__ ";")
#define KT_CARRY_(kind, name, value) KT_USE_(payload, value); KT_COMMENT_(kind, name)
#define KT_HAS_MARKERS_

#elif defined(KERNTRACE_MARKERS) && !defined(KERNTRACE_DISABLE) && __CUDA_ARCH__ == 900

// kerntrace/compiler/sass/markers.py reads all this, and says why it is so. Built programs carry it.
namespace kerntrace_detail {

// By halves, as a compiler allows only so deep a recursion.
__host__ __device__ constexpr unsigned mix(unsigned left, unsigned right) {
    return ((left ^ left >> 15) * 0x2c1b3c6du + right + 1) * 0x297a2d39u;
}
__host__ __device__ constexpr unsigned digest(const char* text, unsigned size) {
    return size == 1 ? (unsigned char)*text
                     : mix(digest(text, size / 2), digest(text + size / 2, size - size / 2));
}

// Two zeros that the compiler cannot know. With one, it would drop the store of a constant 0, and
// if it knew their high bits, that of a large constant.
#define KT_OPEN_                                                             \
    "{ .reg .b32 zero, nought, at; .reg .pred never; mov.u32 zero, %%nsmid;" \
    "and.b32 nought, zero, 0xffff0000; and.b32 zero, zero, 0xfffe0000;"
#define KT_STORE_(word, offset)                                   \
    "xor.b32 at, " word ", zero; setp.lt.u32 never, at, nought;" \
    "@never st.volatile.shared.u32 [at+" offset "], 0;"

template <unsigned id> struct Marker {
    static constexpr unsigned FIRST = 0x8000 | id >> 17, SECOND = 0x4000 | (id >> 3 & 0x3fff);

    static KT_INLINE_ void plain() { asm volatile("pmevent.mask %0; pmevent.mask %1;" ::"n"(FIRST), "n"(SECOND)); }
    template <int type> static KT_INLINE_ void carry(unsigned word) {
        asm volatile(KT_OPEN_ "pmevent.mask %0;" KT_STORE_("%3", "%2") "pmevent.mask %1; }"
                     ::"n"(FIRST), "n"(SECOND), "n"(0x6b7400 + 4 * type), "r"(word));
    }
    template <int type> static KT_INLINE_ void carry_wide(unsigned long long both) {
        asm volatile(KT_OPEN_ "pmevent.mask %0;" KT_STORE_("%3", "%2") KT_STORE_("%4", "%2") "pmevent.mask %1; }"
                     ::"n"(FIRST), "n"(SECOND), "n"(0x6b7400 + 4 * type), "r"((unsigned)both),
                       "r"((unsigned)(both >> 32)));
    }
    static KT_INLINE_ void payload(bool value) { carry<0>(value); }
    static KT_INLINE_ void payload(int value) { carry<1>(value); }
    static KT_INLINE_ void payload(unsigned value) { carry<2>(value); }
    static KT_INLINE_ void payload(float value) { carry<3>(__float_as_uint(value)); }
    static KT_INLINE_ void payload(long value) { carry_wide<4>(value); }
    static KT_INLINE_ void payload(long long value) { carry_wide<4>(value); }
    static KT_INLINE_ void payload(unsigned long value) { carry_wide<5>(value); }
    static KT_INLINE_ void payload(unsigned long long value) { carry_wide<5>(value); }
    static KT_INLINE_ void payload(double value) { carry_wide<6>(__double_as_longlong(value)); }
};

KT_INLINE_ void keep_word(unsigned word) { asm volatile(KT_OPEN_ KT_STORE_("%0", "0x6b7440") "}" ::"r"(word)); }
KT_INLINE_ void keep(float value) { keep_word(__float_as_uint(value)); }
KT_INLINE_ void keep(double value) { keep_word(__double2hiint(value) ^ __double2loint(value)); }
template <typename T> KT_INLINE_ void keep(T value) { keep_word((unsigned long long)value >> 32 ^ value); }

// Link-time optimisation drops a variable that no code mentions, even one that is marked as used.
KT_INLINE_ void mention(const char* variable) { asm volatile("" ::"l"(variable)); }

// Its variable tells the driver's boundary that a module has markers.
inline __device__ void announce() { static char markers __attribute__((used)); mention(&markers); }

}  // namespace kerntrace_detail

#define KT_TEXT_(kind, name) "\1kerntrace " kind " " KT_STRING_(__LINE__) "\0" name "\0" __FILE__
#define KT_DESCRIBED_(text)                                                  \
    static __device__ const char kerntrace_site[] __attribute__((used)) = text; \
    ::kerntrace_detail::mention(kerntrace_site);                             \
    ::kerntrace_detail::announce();                                          \
    ::kerntrace_detail::Marker<::kerntrace_detail::digest(text, sizeof(text))>
#define KT_COMMENT_(kind, name) KT_DESCRIBED_(KT_TEXT_(kind, name))::plain()
#define KT_CARRY_(kind, name, value) KT_DESCRIBED_(KT_TEXT_(kind, name))::payload(value)
#define KT_HAS_MARKERS_

#endif

#ifdef KT_HAS_MARKERS_

#define KT_USE_(use, value) ::kerntrace_detail::use(value)
#define KT_END_WITH_SCOPE_(name) KT_SCOPE_(KT_JOIN_(kerntrace_range_, __LINE__), name)
#define KT_SCOPE_(type, name) \
    struct type { KT_INLINE_ ~type() { KT_COMMENT_("end", name); } } KT_JOIN_(type, _open)

#else

#define KT_COMMENT_(kind, name)
#define KT_CARRY_(kind, name, value) (void)(value)
#define KT_USE_(use, value) (void)(value)
#define KT_END_WITH_SCOPE_(name) (void)0

#endif

#endif  // KERNTRACE_CUH
