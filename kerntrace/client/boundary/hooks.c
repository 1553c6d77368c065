// The driver's functions that the boundary stands in for, with those of graph_hooks.c. All others
// are found in the real one.

#define _GNU_SOURCE
#include <string.h>

#include "boundary.h"

// cuda.h gives these names to their latest versions, and the driver exports every version.
#undef cuGetProcAddress
#undef cuStreamDestroy

// Loading

static int changes_code(unsigned count, const CUjit_option *options) {
    for (unsigned i = 0; i < count; ++i)
        if (options[i] != CU_JIT_LOG_VERBOSE &&
            (options[i] < CU_JIT_WALL_TIME || options[i] > CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES))
            return 1;
    return 0;
}

static void loaded(void *handle, uint64_t context, const void *image, const char *path,
                   int options) {
    struct module *module = keep_image(image, path);
    if (module) module->has_options = options;
    LOCKED(add_handle((struct handle){handle, NULL, context, module}));
}

AFTER(cuModuleLoad, (CUmodule *out, const char *path), (out, path),
      loaded(*out, current_context(), NULL, path, 0))
AFTER(cuModuleLoadData, (CUmodule *out, const void *image), (out, image),
      loaded(*out, current_context(), image, NULL, 0))
AFTER(cuModuleLoadFatBinary, (CUmodule *out, const void *image), (out, image),
      loaded(*out, current_context(), image, NULL, 0))
AFTER(cuModuleLoadDataEx,
      (CUmodule *out, const void *image, unsigned count, CUjit_option *options, void **values),
      (out, image, count, options, values),
      loaded(*out, current_context(), image, NULL, changes_code(count, options)))

#define LIBRARY_OPTIONS CUjit_option *options, void **values, unsigned count, \
                        CUlibraryOption *more, void **more_values, unsigned more_count
AFTER(cuLibraryLoadData, (CUlibrary *out, const void *image, LIBRARY_OPTIONS),
      (out, image, options, values, count, more, more_values, more_count),
      loaded(*out, 0, image, NULL, changes_code(count, options)))
AFTER(cuLibraryLoadFromFile, (CUlibrary *out, const char *path, LIBRARY_OPTIONS),
      (out, path, options, values, count, more, more_values, more_count),
      loaded(*out, 0, NULL, path, changes_code(count, options)))

CUresult cuModuleUnload(CUmodule module) {
    const struct handle *found;
    int is_a_librarys;  // which the driver refuses to unload
    LOCKED(is_a_librarys = (found = look_up(module)) && found->is_alias);
    if (!is_a_librarys) unload(module);
    return REAL(cuModuleUnload, module);
}

CUresult cuLibraryUnload(CUlibrary library) {
    unload(library);
    return REAL(cuLibraryUnload, library);
}

// Handles

static void add_alias(const void *value, const void *of) {
    const uint64_t context = current_context();
    pthread_mutex_lock(&tables);
    const struct handle *found = look_up(of);
    add_handle((struct handle){value, NULL, context, found ? found->module : NULL,
                               found ? found->kernel : NULL, .is_alias = 1});
    pthread_mutex_unlock(&tables);
}

// Only a library's module can be new to the program.
static void add_module_of(CUmodule module, CUfunction function) {
    pthread_mutex_lock(&tables);
    const struct handle *found = look_up(function), *known = look_up(module);
    if (found && !found->twin && !(known && known->module == found->module))
        add_handle((struct handle){module, NULL, found->context, found->module, .is_alias = 1});
    pthread_mutex_unlock(&tables);
}

static void add_function(CUfunction function, CUmodule module, const char *name) {
    const struct handle *found;
    LOCKED(found = look_up(module), add_kernel(function, found ? found->context : 1, module, name));
}

AFTER(cuLibraryGetModule, (CUmodule *out, CUlibrary library), (out, library),
      add_alias(*out, library))
AFTER(cuFuncGetModule, (CUmodule *out, CUfunction function), (out, function),
      add_module_of(*out, function))
AFTER(cuKernelGetFunction, (CUfunction *out, CUkernel kernel), (out, kernel),
      add_alias(*out, kernel))
AFTER(cuModuleGetFunction, (CUfunction *out, CUmodule module, const char *name),
      (out, module, name), add_function(*out, module, name))
AFTER(cuLibraryGetKernel, (CUkernel *out, CUlibrary library, const char *name),
      (out, library, name), LOCKED(add_kernel(*out, 0, library, name)))
AFTER(cuModuleEnumerateFunctions, (CUfunction *out, unsigned room, CUmodule module),
      (out, room, module),
      unsigned count = 0;
      CU(cuModuleGetFunctionCount, &count, module);
      for (unsigned i = 0; i < count && i < room; ++i) {
          const char *name = NULL;
          CU(cuFuncGetName, &name, out[i]);
          add_function(out[i], module, name);
      })
AFTER(cuLibraryEnumerateKernels, (CUkernel *out, unsigned room, CUlibrary library),
      (out, room, library),
      unsigned count = 0;
      CU(cuLibraryGetKernelCount, &count, library);
      for (unsigned i = 0; i < count && i < room; ++i) {
          const char *name = NULL;
          CU(cuKernelGetName, &name, out[i]);
          LOCKED(add_kernel(out[i], 0, library, name));
      })

// Attributes

static void changed(const void *value, int cache_config) {
    pthread_mutex_lock(&tables);
    const struct handle *found = look_up(value);
    if (found && found->kernel) {
        ++found->kernel->settings;
        if (cache_config >= 0) found->kernel->cache_config = cache_config;
    }
    pthread_mutex_unlock(&tables);
}

AFTER(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute which, int value),
      (function, which, value), changed(function, -1))
AFTER(cuKernelSetAttribute,
      (CUfunction_attribute which, int value, CUkernel kernel, CUdevice device),
      (which, value, kernel, device), changed(kernel, -1))
AFTER(cuFuncSetCacheConfig, (CUfunction function, CUfunc_cache config), (function, config),
      changed(function, config))
AFTER(cuKernelSetCacheConfig, (CUkernel kernel, CUfunc_cache config, CUdevice device),
      (kernel, config, device), changed(kernel, config))

// Launches. Each has a second form, in which no stream means the thread's own.

static CUresult given_work(CUresult status, CUstream stream) {
    const uint64_t context = current_context();
    if (!status) LOCKED(note_stream(context, stream));
    return status;
}

#define SHAPE unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, \
              unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments
#define IN_SHAPE x, y, z, block_x, block_y, block_z, shared_bytes, stream, arguments
#define BLOCKS ((uint64_t)x * y * z)
// If the driver refuses the original too, the first error counts: that may have ended a capture.
#define LAUNCH_BY(name, stream, blocks, ...)                                         \
    const CUfunction original = function;                                            \
    follow_switch();                                                                 \
    function = choose(original, stream, LAUNCH, blocks);                             \
    CUresult status = REAL(name, __VA_ARGS__);                                       \
    if (status && function != original) {                                            \
        function = original;                                                         \
        if (!REAL(name, __VA_ARGS__)) status = CUDA_SUCCESS, note_refusal(original); \
    }                                                                                \
    return given_work(status, stream)
#define LAUNCHES(suffix, fallback)                                                                 \
    CUresult cuLaunchKernel##suffix(CUfunction function, SHAPE, void **extra) {                    \
        LAUNCH_BY(cuLaunchKernel##suffix, stream ?: fallback, BLOCKS, function, IN_SHAPE, extra);  \
    }                                                                                              \
    CUresult cuLaunchCooperativeKernel##suffix(CUfunction function, SHAPE) {                       \
        LAUNCH_BY(cuLaunchCooperativeKernel##suffix, stream ?: fallback, BLOCKS, function,         \
                  IN_SHAPE);                                                                       \
    }                                                                                              \
    CUresult cuLaunchKernelEx##suffix(const CUlaunchConfig *config, CUfunction function,           \
                                      void **arguments, void **extra) {                            \
        const CUstream stream = config && config->hStream ? config->hStream : fallback;            \
        const uint64_t blocks =                                                                    \
            config ? (uint64_t)config->gridDimX * config->gridDimY * config->gridDimZ : 0;         \
        LAUNCH_BY(cuLaunchKernelEx##suffix, stream, blocks, config, function, arguments, extra);   \
    }                                                                                              \
    CUresult cuGraphLaunch##suffix(CUgraphExec graph, CUstream stream) {                           \
        follow_switch();                                                                           \
        choose_nodes(graph, stream ?: fallback);                                                   \
        return given_work(REAL(cuGraphLaunch##suffix, graph, stream), stream ?: fallback);         \
    }
LAUNCHES(, CU_STREAM_LEGACY)
LAUNCHES(_ptsz, CU_STREAM_PER_THREAD)

#define DESTROY(name) \
    CUresult name(CUstream stream) { LOCKED(forget_stream(stream)); return REAL(name, stream); }
DESTROY(cuStreamDestroy)
DESTROY(cuStreamDestroy_v2)

// The runtime asks for every function by name and version. It gets ours wherever the driver's
// answer is the very function that one of ours stands in for.
static void stand_in(void **function, const char *name) {
    static const char *const SUFFIXES[] = {"", "_v2", "_ptsz"};
    static void *own;
    char exported[96];
    Dl_info file;
    if (!own && dladdr(stand_in, &file)) own = dlopen(file.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    for (int i = 0; i < 3 && own && *function && strlen(name) < sizeof exported - 8; ++i) {
        strcat(strcpy(exported, name), SUFFIXES[i]);
        if (dlsym(driver, exported) == *function) *function = dlsym(own, exported);
    }
    dlerror();  // which the program must not take for its own
}

AFTER(cuGetProcAddress, (const char *name, void **out, int version, cuuint64_t flags),
      (name, out, version, flags), stand_in(out, name))
AFTER(cuGetProcAddress_v2,
      (const char *name, void **out, int version, cuuint64_t flags,
       CUdriverProcAddressQueryResult *how),
      (name, out, version, flags, how), stand_in(out, name))
