// `kerntrace nvcc` puts this ahead of a file's host code. Under `kerntrace run`, it shows each
// kernel to the helper's attach.c before launching it. Otherwise a launch only tests one pointer.
//
// It includes nothing, and gives every function a name of its own, as the code that follows has had
// its headers expanded already. KT_ABOUT_ and KT_CUDA_MAJOR_ are defined for each file.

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

KT_OURS_ void* kerntrace_in_helper(const char* name) {
    const char* path = kerntrace_dlopen ? kerntrace_getenv("KERNTRACE_HELPER") : 0;
    void* library = path ? kerntrace_dlopen(path, 2) : 0;
    return library ? kerntrace_dlsym(library, name) : 0;
}

// Names this file's kernels as it is loaded, so that launches that bypass the hooks get counted.
__attribute__((constructor)) static void kerntrace_announce_file() {
    void* const announce = kerntrace_in_helper("kerntrace_announce");
    if (announce) ((void (*)(const char*))announce)(KT_ABOUT_);
}

KT_OURS_ void kerntrace_show(const void* kernel) {
    static kerntrace_hook* const hook =
        (kerntrace_hook*)kerntrace_in_helper("kerntrace_before_launch");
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

// A kernel node's parameters begin with its kernel. Those of any node have its type before that.
typedef const void* const* kerntrace_kernel_node;
struct kerntrace_node { int type, reserved[3]; const void* kernel; };
#define KT_OF_KERNEL_NODE_ (p ? *p : 0)
#define KT_OF_NODE_ (p && p->type == 0 ? p->kernel : 0)
#define KT_HOOK_ADD_NODE_(name)                                             \
    KT_HOOK_(name, (void* n, void* g, void* d, void* e, long c, kerntrace_node* p), \
             (n, g, d, e, c, p), KT_OF_NODE_)

KT_HOOK_(cudaGraphAddKernelNode, (void* n, void* g, void* d, long c, kerntrace_kernel_node p),
         (n, g, d, c, p), KT_OF_KERNEL_NODE_)
KT_HOOK_(cudaGraphKernelNodeSetParams, (void* n, kerntrace_kernel_node p), (n, p),
         KT_OF_KERNEL_NODE_)
KT_HOOK_(cudaGraphExecKernelNodeSetParams, (void* g, void* n, kerntrace_kernel_node p), (g, n, p),
         KT_OF_KERNEL_NODE_)
KT_HOOK_(cudaGraphNodeSetParams, (void* n, kerntrace_node* p), (n, p), KT_OF_NODE_)
KT_HOOK_(cudaGraphExecNodeSetParams, (void* g, void* n, kerntrace_node* p), (g, n, p), KT_OF_NODE_)
#if KT_CUDA_MAJOR_ >= 13
KT_HOOK_ADD_NODE_(cudaGraphAddNode)
#else
KT_HOOK_ADD_NODE_(cudaGraphAddNode_v2)
KT_HOOK_(cudaGraphAddNode, (void* n, void* g, void* d, long c, kerntrace_node* p), (n, g, d, c, p),
         KT_OF_NODE_)
#endif

}
