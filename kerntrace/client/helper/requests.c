// Asks `kerntrace run` for rings, and maps them. It does in C what client/remote.py does in Python.

#define _GNU_SOURCE
#include "requests.h"

#include <errno.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER;
void *driver;

static void *known;
static int channel = -1;
static ino_t channel_inode;
static pid_t linked_in;  // the process that has mapped rings, if one has

static int compare(const void *a, const void *b) { return memcmp(a, b, 2 * sizeof(uint64_t)); }

struct known *recall(uint64_t context, const void *thing) {
    struct known key = {context, thing}, **found = tfind(&key, &known, compare);
    return found ? *found : NULL;
}

void remember(uint64_t context, const void *thing, const void *value) {
    struct known *entry = malloc(sizeof *entry);
    if (entry) *entry = (struct known){context, thing, value}, tsearch(entry, &known, compare);
}

static ino_t inode_of(int file) {
    struct stat status;
    return fstat(file, &status) ? 0 : status.st_ino;
}

// A program may close every descriptor, and then open its own under the same number.
static int is_connected(void) { return channel >= 0 && inode_of(channel) == channel_inode; }

static void send_with(int file, const char *byte) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof file)] = {0};
    struct iovec part = {(void *)byte, 1};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (file >= 0) {
        message.msg_control = control, message.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        *rights = (struct cmsghdr){CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &file, sizeof file);
    }
    TEMP_FAILURE_RETRY(sendmsg(channel, &message, MSG_NOSIGNAL));
}

struct grant ask(int file, int *received, const char *verb, const char *format, ...) {
    char head[96], *fields;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(MOST_RECEIVED * sizeof(int))];
    struct grant grant, refusal = {0};
    va_list values;
    va_start(values, format);
    const int size = vasprintf(&fields, format, values);
    va_end(values);
    if (size < 0) return refusal;
    if (!is_connected()) channel_inode = inode_of(channel = connect_to_supervisor());
    send_with(file, "{");
    send_all(channel, head,
             sprintf(head, "\"do\":\"%s\",\"pid\":%d,\"native\":true,", verb, getpid()));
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
    if (rights && received) memcpy(received, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    return grant;
}

void ask_in_passing(const char *verb, const char *field, const char *json) {
    const int was_connected = is_connected();
    ask(-1, NULL, verb, "\"%s\":%s", field, json);
    if (!was_connected && channel >= 0) close(channel), channel = -1;
}

void show_set_up(int64_t began_ns) {
    ask(-1, NULL, "set_up", "\"thread\":%ld,\"start_ns\":%lld", syscall(SYS_gettid),
        (long long)began_ns);
}

void close_received(const int *received) {
    for (int i = 0; i < MOST_RECEIVED; ++i) if (received[i] >= 0) close(received[i]);
}

int name_device(char *fields) {
    CUuuid uuid;
    CUdevice device;
    if (CU(cuCtxGetDevice, &device) || CU(cuDeviceGetUuid, &uuid, device)) return 0;
    fields += sprintf(fields, "\"device\":%d,\"uuid\":\"", device);
    for (int i = 0; i < 16; ++i) fields += sprintf(fields, "%02x", (unsigned char)uuid.bytes[i]);
    return sprintf(fields, "\"");
}

// A warp that never exited has either hung or faulted, and only this process can tell which.
static void report_faults(void) {
    int count = 0, is_active;
    unsigned flags;
    if (linked_in != getpid() || pthread_mutex_trylock(&asking)) return;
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
            ask(-1, NULL, "faults", "\"faults\":[[%d,\"%s\"]]", device, fault);
    }
    pthread_mutex_unlock(&asking);
}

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

CUdeviceptr rings_in(uint64_t context, const struct grant *grant, const int *received) {
    CUdevice device;
    const struct known *rings = recall(context, NULL);
    if (rings) return (uintptr_t)rings->value;
    const CUdeviceptr control =
        CU(cuCtxGetDevice, &device) ? 0 : map_rings(device, received, grant->sizes);
    remember(context, NULL, (void *)control);
    return control;
}

static void forget_the_parent(void) {
    if (is_connected()) close(channel);
    channel = -1;
    pthread_mutex_init(&asking, NULL);
}

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_the_parent);
}
