// Links what `kerntrace nvcc` has built to the rings of `kerntrace run`, at a kernel's first launch.
//
// instrument/launch_hooks.h calls it. It does in C what client/remote.py does in Python, and needs
// no CUDA header. Whatever goes wrong, the launch goes ahead, and records nothing.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { ALIGNMENT = 2 << 20, MAPPINGS = 2 };  // as in device/memory.py and device/rings.py
enum { RELAXED_CAPTURE = 2, NON_BLOCKING = 1, FILE_DESCRIPTOR = 1, ON_DEVICE = 1, READ_WRITE = 3 };

struct link { uint64_t control; uint32_t slots, first_kernel_id; };  // as in instrument/probes.ptx
struct known { uint64_t context; const void *thing, *value; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *driver, *known;
static int channel = -1;

// The driver's functions all return a status, and take only integers and pointers.
typedef int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
#define CU(name, ...) CU_(name, __VA_ARGS__, 0, 0, 0, 0, 0)
#define CU_(name, a, b, c, d, e, ...) ({                                                     \
    static function cu_;                                                                     \
    if (!cu_) cu_ = (function)dlsym(driver, "cu" #name);                                     \
    cu_ ? cu_((uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d), (uintptr_t)(e)) : -1; })

__attribute__((visibility("hidden"))) int connect_to_supervisor(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!getenv("KERNTRACE_SOCKET")) return -1;
    strncpy(address.sun_path, getenv("KERNTRACE_SOCKET"), sizeof address.sun_path - 1);
    const int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (!connect(link, (struct sockaddr *)&address, sizeof address)) return link;
    close(link);
    return -1;
}

__attribute__((visibility("hidden"))) void send_all(int link, const void *data, size_t size) {
    while (size && link >= 0) {
        ssize_t sent = TEMP_FAILURE_RETRY(send(link, data, size, MSG_NOSIGNAL));
        if (sent < 0) return;  // kerntrace has gone, and the program goes on
        data = (const char *)data + sent, size -= sent;
    }
}

static int compare(const void *a, const void *b) { return memcmp(a, b, 2 * sizeof(uint64_t)); }

static struct known *recall(uint64_t context, const void *thing) {
    struct known key = {context, thing}, **found = tfind(&key, &known, compare);
    return found ? *found : NULL;
}

static void remember(uint64_t context, const void *thing, const void *value) {
    struct known *entry = malloc(sizeof *entry);
    if (entry) *entry = (struct known){context, thing, value}, tsearch(entry, &known, compare);
}

// Sends a request, with the rest of its fields given as JSON, and reads the line that answers it.
static int ask(const char *verb, const char *fields, char *answer, size_t room, int *descriptors) {
    char head[96], control[CMSG_SPACE(MAPPINGS * sizeof(int))];
    if (channel < 0) channel = connect_to_supervisor();
    send_all(channel, head, sprintf(head, "{\"do\": \"%s\", \"pid\": %d, ", verb, getpid()));
    send_all(channel, fields, strlen(fields));
    send_all(channel, "}\n", 2);
    for (size_t size = 0; size + 1 < room;) {
        struct iovec part = {answer + size, room - size - 1};
        struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control,
                                 .msg_controllen = sizeof control};
        const ssize_t got = TEMP_FAILURE_RETRY(recvmsg(channel, &message, MSG_CMSG_CLOEXEC));
        if (got <= 0) break;
        const struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        if (rights && descriptors) memcpy(descriptors, CMSG_DATA(rights), MAPPINGS * sizeof(int));
        answer[size += got] = 0;
        if (answer[size - 1] == '\n') return 1;
    }
    return 0;
}

// Returns the address of the control block, or nothing.
static uint64_t map_rings(int device, const int *descriptors, const unsigned long *sizes) {
    const struct { int type, id, flags; } access = {ON_DEVICE, device, READ_WRITE};
    uint64_t control = 0;
    if (CU(MemAddressReserve, &control, sizes[0] + sizes[1] + ALIGNMENT)) return 0;
    uint64_t address = control += -control % ALIGNMENT;
    for (int i = 0; i < MAPPINGS; address += sizes[i++]) {
        uint64_t handle;
        if (CU(MemImportFromShareableHandle, &handle, descriptors[i], FILE_DESCRIPTOR) ||
            CU(MemMap, address, sizes[i], 0, handle) || CU(MemSetAccess, address, sizes[i], &access, 1))
            return 0;
    }
    return control;
}

// Tells the supervisor of a module's table, and returns whether the module is to record.
static int make_link(uint64_t context, const char *table, struct link *link) {
    char uuid[33], answer[256], *fields = NULL;
    unsigned char bytes[16];
    unsigned long sizes[MAPPINGS];
    int device, descriptors[MAPPINGS] = {-1, -1};
    if (CU(CtxGetDevice, &device) || CU(DeviceGetUuid_v2, bytes, device)) return 0;
    for (int i = 0; i < 16; ++i) sprintf(uuid + 2 * i, "%02x", bytes[i]);
    if (asprintf(&fields, "\"device\": %d, \"uuid\": \"%s\", \"table\": %s", device, uuid, table) < 0)
        return 0;
    if (ask("link_built", fields, answer, sizeof answer, descriptors) &&
        sscanf(answer, "{\"sizes\": [%lu, %lu], \"slots\": %u, \"first_id\": %u", &sizes[0],
               &sizes[1], &link->slots, &link->first_kernel_id) == 4) {
        const struct known *rings = recall(context, NULL);
        link->control = rings ? (uintptr_t)rings->value : map_rings(device, descriptors, sizes);
        if (!rings) remember(context, NULL, (void *)link->control);
        if (!link->control)
            ask("warn", "\"text\": \"what nvcc built cannot map the rings, and runs untraced\"",
                answer, sizeof answer, NULL);
    }
    for (int i = 0; i < MAPPINGS; ++i) if (descriptors[i] >= 0) close(descriptors[i]);
    free(fields);
    return link->control != 0;
}

// On a stream of its own, which neither waits for the program's nor joins a graph capture.
static void link_module(uint64_t context, void *module) {
    uint64_t table_at, link_at;
    size_t size;
    void *stream;
    struct link link = {0};
    if (CU(ModuleGetGlobal_v2, &table_at, &size, module, "kerntrace_table")) return;
    char *table = calloc(size + 1, 1);
    if (table && !CU(StreamCreate, &stream, NON_BLOCKING)) {
        if (!CU(MemcpyDtoHAsync_v2, table, table_at, size, stream) && !CU(StreamSynchronize, stream) &&
            make_link(context, table, &link) &&
            !CU(ModuleGetGlobal_v2, &link_at, &size, module, "kerntrace_link")) {
            CU(MemcpyHtoDAsync_v2, link_at, &link, sizeof link, stream);
            CU(StreamSynchronize, stream);
        }
        CU(StreamDestroy_v2, stream);
    }
    free(table);
}

static void forget_the_parent(void) {
    if (channel >= 0) close(channel);
    channel = -1;
    pthread_mutex_init(&lock, NULL);
}

// `find` is the program's own cudaGetFuncBySymbol, which also starts CUDA, as the launch would.
void kerntrace_before_launch(const void *kernel, int (*find)(void **, const void *)) {
    uint64_t context = 0;
    void *found, *module;
    int mode = RELAXED_CAPTURE;
    pthread_mutex_lock(&lock);
    if (!driver && (driver = dlopen("libcuda.so.1", RTLD_NOW)))
        pthread_atfork(NULL, NULL, forget_the_parent);
    if (driver && (CU(CtxGetId, NULL, &context) || !recall(context, kernel))) {
        const int is_found = !find(&found, kernel);
        if (!CU(CtxGetId, NULL, &context) && !recall(context, kernel)) {
            remember(context, kernel, NULL);
            CU(ThreadExchangeStreamCaptureMode, &mode);
            if (is_found && !CU(FuncGetModule, &module, found) && !recall(context, module)) {
                remember(context, module, NULL);
                link_module(context, module);
            }
            CU(ThreadExchangeStreamCaptureMode, &mode);
        }
    }
    pthread_mutex_unlock(&lock);
}
