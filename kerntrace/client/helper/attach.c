// Links what `kerntrace nvcc` built to the rings of `kerntrace run`, at a kernel's first launch.
//
// instrument/launch_hooks.h calls it. It does in C what client/remote.py does in Python. Whatever
// goes wrong, the launch goes ahead, and records nothing.

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "protocol.h"

#define CU(name, ...) CALL(driver, CUDA_ERROR_NOT_FOUND, name, __VA_ARGS__)

struct known { uint64_t context; const void *thing, *value; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *driver, *known;
static int channel = -1;
static pid_t linked_in;  // the process that has mapped rings, if one has

static int compare(const void *a, const void *b) { return memcmp(a, b, 2 * sizeof(uint64_t)); }

static struct known *recall(uint64_t context, const void *thing) {
    struct known key = {context, thing}, **found = tfind(&key, &known, compare);
    return found ? *found : NULL;
}

static void remember(uint64_t context, const void *thing, const void *value) {
    struct known *entry = malloc(sizeof *entry);
    if (entry) *entry = (struct known){context, thing, value}, tsearch(entry, &known, compare);
}

// Sends a request, whose other fields are JSON that is formatted as by printf.
__attribute__((format(printf, 3, 4)))
static struct grant ask(int *descriptors, const char *verb, const char *format, ...) {
    char head[96], *fields, control[CMSG_SPACE(MAPPINGS * sizeof(int))];
    struct grant grant, refusal = {0};
    va_list values;
    va_start(values, format);
    const int size = vasprintf(&fields, format, values);
    va_end(values);
    if (size < 0) return refusal;
    if (channel < 0) channel = connect_to_supervisor();
    send_all(channel, head,
             sprintf(head, "{\"do\":\"%s\",\"pid\":%d,\"native\":true,", verb, getpid()));
    send_all(channel, fields, size);
    send_all(channel, "}\n", 2);
    free(fields);

    struct iovec part = {&grant, sizeof grant};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control,
                             .msg_controllen = sizeof control};
    int flags = MSG_CMSG_CLOEXEC | MSG_WAITALL;
    if (TEMP_FAILURE_RETRY(recvmsg(channel, &message, flags)) != sizeof grant)
        return refusal;
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (rights && descriptors) memcpy(descriptors, CMSG_DATA(rights), MAPPINGS * sizeof(int));
    return grant;
}

// A warp that never exited has either hung or faulted, and only this process can tell which.
static void report_faults(void) {
    int count = 0, is_active;
    unsigned flags;
    if (linked_in != getpid() || pthread_mutex_trylock(&lock)) return;
    CU(cuDeviceGetCount, &count);
    for (int device = 0; device < count; ++device) {
        CUcontext context;
        const char *fault = "";
        if (CU(cuDevicePrimaryCtxGetState, device, &flags, &is_active) || !is_active) continue;
        CUresult status = CU(cuDevicePrimaryCtxRetain, &context, device);
        if (!status && !(status = CU(cuCtxPushCurrent, context))) {
            status = CU(cuStreamQuery, NULL);
            CU(cuCtxPopCurrent, &context);
        }
        if (status && status != CUDA_ERROR_NOT_READY) CU(cuGetErrorName, status, &fault);
        if (fault && status != CUDA_ERROR_DEINITIALIZED)
            ask(NULL, "faults", "\"faults\":[[%d,\"%s\"]]", device, fault);
    }
    pthread_mutex_unlock(&lock);
}

// Returns the address of the control block, or nothing.
static CUdeviceptr map_rings(CUdevice device, const int *descriptors, const uint64_t *sizes) {
    const CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                                    .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr control = 0;
    if (CU(cuMemAddressReserve, &control, sizes[0] + sizes[1] + RING_ALIGNMENT, 0, 0, 0)) return 0;
    CUdeviceptr address = control += -control % RING_ALIGNMENT;
    for (int i = 0; i < MAPPINGS; address += sizes[i++]) {
        CUmemGenericAllocationHandle handle;
        if (CU(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)descriptors[i],
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) ||
            CU(cuMemMap, address, sizes[i], 0, handle, 0) ||
            CU(cuMemSetAccess, address, sizes[i], &access, 1))
            return 0;
    }
    if (linked_in != getpid()) atexit(report_faults);  // which runs before CUDA's own, earlier one
    linked_in = getpid();
    return control;
}

// Tells the supervisor of a module's table. The link has no control block unless it is to record.
static struct link make_link(uint64_t context, const char *table) {
    char text[33];
    CUuuid uuid;
    CUdevice device;
    int descriptors[MAPPINGS] = {-1, -1};
    if (CU(cuCtxGetDevice, &device) || CU(cuDeviceGetUuid, &uuid, device)) return (struct link){0};
    for (int i = 0; i < 16; ++i) sprintf(text + 2 * i, "%02x", (unsigned char)uuid.bytes[i]);
    const struct grant grant = ask(descriptors, "link_built",
                                   "\"device\":%d,\"uuid\":\"%s\",\"table\":%s",
                                   device, text, table);
    struct link link = {0, grant.slots, grant.first_kernel_id};
    if (grant.slots) {
        const struct known *rings = recall(context, NULL);
        link.control =
            rings ? (uintptr_t)rings->value : map_rings(device, descriptors, grant.sizes);
        if (!rings) remember(context, NULL, (void *)link.control);
        if (!link.control)
            ask(NULL, "warn",
                "\"text\":\"what nvcc built cannot map the rings, and runs untraced\"");
    }
    for (int i = 0; i < MAPPINGS; ++i) if (descriptors[i] >= 0) close(descriptors[i]);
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
            ask(NULL, "set_up", "\"thread\":%ld,\"start_ns\":%lld", syscall(SYS_gettid),
                (long long)began);
        }
        CU(cuStreamDestroy, stream);
    }
    free(table);
}

static void forget_the_parent(void) {
    if (channel >= 0) close(channel);
    channel = -1;
    pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_the_parent);
}

// Called as a file that `kerntrace nvcc` built is loaded, so it must not start CUDA. Its connection
// is a passing one, as a program may yet close descriptors that it does not know of.
void kerntrace_announce(const char *about) {
    pthread_mutex_lock(&lock);
    const int was_connected = channel >= 0;
    ask(NULL, "announce", "\"about\":%s", about);
    if (!was_connected && channel >= 0) close(channel), channel = -1;
    pthread_mutex_unlock(&lock);
}

// `find` is the program's own cudaGetFuncBySymbol, which also starts CUDA, as the launch would.
void kerntrace_before_launch(const void *kernel, int (*find)(CUfunction *, const void *)) {
    unsigned long long context = 0;
    CUfunction found;
    CUmodule module;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    pthread_mutex_lock(&lock);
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
    pthread_mutex_unlock(&lock);
}
