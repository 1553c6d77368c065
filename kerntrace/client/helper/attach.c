// Links what `kerntrace nvcc` built to the rings of `kerntrace run`, at a kernel's first launch.
//
// instrument/launch_hooks.h calls it. Whatever goes wrong, the launch goes ahead, and records nothing.

#define _GNU_SOURCE
#include <stdlib.h>

#include "requests.h"

// Tells the supervisor of a module's table. The link has no control block unless it is to record.
static struct link make_link(uint64_t context, const char *table) {
    char device[DEVICE_FIELDS_BYTES];
    int received[] = NOTHING_RECEIVED;
    if (!name_device(device)) return (struct link){0};
    const struct grant grant = ask(-1, received, "link_built", "%s,\"table\":%s", device, table);
    struct link link = {0, grant.slots, grant.first_kernel_id};
    if (grant.slots && !(link.control = rings_in(context, &grant, received)))
        ask(-1, NULL, "warn", "\"text\":\"what nvcc built cannot map the rings, and runs untraced\"");
    close_received(received);
    return link;
}

// On a stream of its own, which neither waits for the program's nor joins a graph capture.
static void link_module(uint64_t context, CUmodule module) {
    const int64_t began = host_ns();
    CUdeviceptr table_at, link_at;
    size_t size;
    CUstream stream;
    struct link link;
    if (CU(cuModuleGetGlobal, &table_at, &size, module, "kerntrace_table")) return;
    char *table = calloc(size + 1, 1);
    if (table && !CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING)) {
        if (!CU(cuMemcpyDtoHAsync, table, table_at, size, stream) &&
            !CU(cuStreamSynchronize, stream) && (link = make_link(context, table)).control &&
            !CU(cuModuleGetGlobal, &link_at, &size, module, "kerntrace_link")) {
            CU(cuMemcpyHtoDAsync, link_at, &link, sizeof link, stream);
            CU(cuStreamSynchronize, stream);
            show_set_up(began);
        }
        CU(cuStreamDestroy, stream);
    }
    free(table);
}

// Called as a file that `kerntrace nvcc` built is loaded, so it must not start CUDA.
void kerntrace_announce(const char *about) {
    pthread_mutex_lock(&asking);
    ask_in_passing("announce", "about", about);
    pthread_mutex_unlock(&asking);
}

// `find` is the program's own cudaGetFuncBySymbol, which also starts CUDA, as the launch would.
void kerntrace_before_launch(const void *kernel, int (*find)(CUfunction *, const void *)) {
    unsigned long long context = 0;
    CUfunction found;
    CUmodule module;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    pthread_mutex_lock(&asking);
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver && (CU(cuCtxGetId, NULL, &context) || !recall(context, kernel))) {
        const int is_found = !find(&found, kernel);
        if (!CU(cuCtxGetId, NULL, &context) && !recall(context, kernel)) {
            remember(context, kernel, NULL);
            CU(cuThreadExchangeStreamCaptureMode, &mode);
            if (is_found && !CU(cuFuncGetModule, &module, found) && !recall(context, module)) {
                remember(context, module, NULL);
                link_module(context, module);
            }
            CU(cuThreadExchangeStreamCaptureMode, &mode);
        }
    }
    pthread_mutex_unlock(&asking);
}
