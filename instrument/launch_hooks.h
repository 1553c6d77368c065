// `kerntrace nvcc` puts this ahead of a file's host code. Under `kerntrace run`, it shows each kernel
// to kerntrace/client/helper/attach.c before launching it. Otherwise a launch only tests one pointer more.
//
// It includes nothing, and gives every function a name of its own, as the code that follows has had
// its headers expanded already.

#pragma GCC system_header

#define __NV_LEGACY_LAUNCH  // so that <<<...>>> goes through cudaLaunchKernel too
#define KT_OTHERS_(name) __asm__(#name) __attribute__((weak))
#define KT_OURS_ __attribute__((weak, visibility("hidden")))
#define KT_PRAGMA_(text) _Pragma(#text)

extern "C" {

char* kerntrace_getenv(const char*) KT_OTHERS_(secure_getenv);
void* kerntrace_dlopen(const char*, int) KT_OTHERS_(dlopen);
void* kerntrace_dlsym(void*, const char*) KT_OTHERS_(dlsym);
int kerntrace_function_of(void**, const void*) KT_OTHERS_(cudaGetFuncBySymbol);
int kerntrace_peek_error() KT_OTHERS_(cudaPeekAtLastError);
int kerntrace_take_error() KT_OTHERS_(cudaGetLastError);

struct kerntrace_dim3 { unsigned x, y, z; };
typedef void kerntrace_hook(const void*, int (*)(void**, const void*));

// The program must not see an error of ours.
KT_OURS_ int kerntrace_find(void** function, const void* kernel) {
    const int earlier = kerntrace_peek_error(), status = kerntrace_function_of(function, kernel);
    if (status && !earlier) kerntrace_take_error();
    return status;
}

KT_OURS_ kerntrace_hook* kerntrace_load_hook() {
    const char* path = kerntrace_dlopen ? kerntrace_getenv("KERNTRACE_HELPER") : 0;
    void* library = path ? kerntrace_dlopen(path, 2) : 0;
    return library ? (kerntrace_hook*)kerntrace_dlsym(library, "kerntrace_before_launch") : 0;
}

KT_OURS_ void kerntrace_show(const void* kernel) {
    static kerntrace_hook* const hook = kerntrace_load_hook();
    if (hook && kernel) hook(kernel, kerntrace_find);
}

#define KT_HOOK_(name, parameters, arguments, kernel)                \
    int kerntrace_real_##name parameters KT_OTHERS_(name);           \
    int kerntrace_own_##name parameters __asm__("kerntrace_" #name); \
    KT_OURS_ int kerntrace_own_##name parameters {                   \
        kerntrace_show(kernel);                                      \
        return kerntrace_real_##name arguments;                      \
    }                                                                \
    KT_PRAGMA_(redefine_extname name kerntrace_##name)
#define KT_HOOK_LAUNCH_(name)                                                                      \
    KT_HOOK_(name, (const void* f, kerntrace_dim3 g, kerntrace_dim3 b, void* a, long m, void* s), \
             (f, g, b, a, m, s), f)
#define KT_HOOK_EXTENDED_(name) KT_HOOK_(name, (void* c, const void* f, void* a), (c, f, a), f)

KT_HOOK_LAUNCH_(cudaLaunchKernel)
KT_HOOK_LAUNCH_(cudaLaunchKernel_ptsz)
KT_HOOK_LAUNCH_(cudaLaunchCooperativeKernel)
KT_HOOK_LAUNCH_(cudaLaunchCooperativeKernel_ptsz)
KT_HOOK_EXTENDED_(cudaLaunchKernelExC)
KT_HOOK_EXTENDED_(cudaLaunchKernelExC_ptsz)
KT_HOOK_(cudaGraphAddKernelNode, (void* n, void* g, void* d, long c, const void* const* p),
         (n, g, d, c, p), p ? *p : 0)

}
