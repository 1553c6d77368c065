// Sends CUPTI's activity records from a traced process to `kerntrace run`.
//
// The driver loads this at cuInit, through CUDA_INJECTION64_PATH. It is C because CUPTI calls back
// while it holds its own locks, where waiting for Python's GIL could deadlock the script.
//
// Later versions of a record only add to its end, so CUDA 12.0's are read from any CUPTI.

#define _GNU_SOURCE
#include <cupti.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "annotations.h"
#include "protocol.h"

#define CUPTI(name, ...) CALL(cupti, CUPTI_ERROR_NOT_SUPPORTED, name, __VA_ARGS__)

enum { BUFFER_BYTES = 1 << 20, BATCH_ROWS = 1024, MAX_CALL_ID = 2048, FLUSH_US = 100000 };

static const CUpti_ActivityKind KINDS[] = {
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2,
    CUPTI_ACTIVITY_KIND_MEMSET};

static pthread_mutex_t control = PTHREAD_MUTEX_INITIALIZER;  // taken first
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER;
static void *cupti;
static int channel = -1;
static CUpti_ActivityThreadIdType old_thread_ids;
static volatile int owner, paused = -1;  // the process in which CUPTI is on, if it is
static char reason_to_stay_off[300];
static const char *calls[2][MAX_CALL_ID];  // the driver's and the runtime's that are shown
static uint64_t names_sent[1 << 12];
static int64_t clock_lead;  // CUPTI's clock less the host's

// Whether work that is queued now will be recorded. Each host range reads it, in client/cupti.py.
volatile int kerntrace_is_watching;

static void stop_watching(void) { kerntrace_is_watching = 0; }

static void put(const void *data, size_t size) { send_all(channel, data, size); }

static void post(uint32_t type, uint64_t number, const void *data, uint32_t size) {
    const struct feed_header head = {type, size, number};
    put(&head, sizeof head);
    put(data, size);
}

static uint64_t name_id(const char *name) {
    const uint64_t id = hash_text(14695981039346656037u, name, strlen(name));
    uint64_t *sent = &names_sent[id % (sizeof names_sent / sizeof *names_sent)];
    if (*sent != id) post(FEED_NAME, *sent = id, name, strlen(name));
    return id;
}

// The two clocks run together, unless someone sets the time of day.
static void compare_clocks(void) {
    int64_t narrowest = INT64_MAX, lead = 0;
    for (int attempt = 0; attempt < 8; ++attempt) {
        uint64_t theirs = 0;
        const int64_t before = host_ns();
        CUPTI(cuptiGetTimestamp, &theirs);
        int64_t width = host_ns() - before;
        if (width < narrowest) narrowest = width, lead = theirs - before - width / 2;
    }
    if (llabs(lead - clock_lead) > narrowest) clock_lead = lead;
}

static const char *name_copy(CUpti_ActivityMemcpyKind kind) {
    switch (kind) {
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOD: return "copy to device";
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOA: return "copy to array";
    case CUPTI_ACTIVITY_MEMCPY_KIND_DTOH:
    case CUPTI_ACTIVITY_MEMCPY_KIND_ATOH: return "copy to host";
    case CUPTI_ACTIVITY_MEMCPY_KIND_ATOA:
    case CUPTI_ACTIVITY_MEMCPY_KIND_ATOD:
    case CUPTI_ACTIVITY_MEMCPY_KIND_DTOA:
    case CUPTI_ACTIVITY_MEMCPY_KIND_DTOD: return "copy on device";
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOH: return "copy on host";
    case CUPTI_ACTIVITY_MEMCPY_KIND_PTOP: return "copy between devices";
    default: return "copy";
    }
}

// The other calls that are shown wait for the GPU, or edit a graph.
static int queues_work(const char *call) {
    return call && !strstr(call, "Synchronize") && !strstr(call, "Node");
}

#define ON_STREAM(which, work, ...)                                                       \
    (struct row){which, work->correlationId, work->start, work->end, .device = work->deviceId, \
                 .track = work->streamId, .graph = work->graphId, __VA_ARGS__}

// Fills in a row, and returns its name, or nothing for a record that is not shown.
static const char *describe(const CUpti_Activity *record, struct row *row) {
    const CUpti_ActivityAPI *call = (const void *)record;
    const CUpti_ActivityKernel9 *kernel = (const void *)record;
    const CUpti_ActivityMemcpy5 *copy = (const void *)record;
    const CUpti_ActivityMemcpyPtoP4 *peer_copy = (const void *)record;
    const CUpti_ActivityMemset4 *fill = (const void *)record;
    switch (record->kind) {
    case CUPTI_ACTIVITY_KIND_DRIVER:
    case CUPTI_ACTIVITY_KIND_RUNTIME: {
        if (call->cbid >= MAX_CALL_ID) return NULL;
        const char *name = calls[record->kind == CUPTI_ACTIVITY_KIND_RUNTIME][call->cbid];
        *row = (struct row){ROW_CALL, call->correlationId, call->start, call->end,
                            .amount = queues_work(name), .track = call->threadId};
        return name;
    }
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        *row = ON_STREAM(ROW_KERNEL, kernel, .amount = kernel->gridId,
                         .grid = {kernel->gridX, kernel->gridY, kernel->gridZ},
                         .block = {kernel->blockX, kernel->blockY, kernel->blockZ},
                         .cluster = {kernel->clusterX, kernel->clusterY, kernel->clusterZ},
                         .registers = kernel->registersPerThread,
                         .shared_bytes = kernel->staticSharedMemory + kernel->dynamicSharedMemory);
        return kernel->name ? kernel->name : "kernel";
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        *row = ON_STREAM(ROW_COPY, copy, .amount = copy->bytes);
        return name_copy(copy->copyKind);
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        *row = ON_STREAM(ROW_COPY, peer_copy, .amount = peer_copy->bytes);
        return name_copy(peer_copy->copyKind);
    case CUPTI_ACTIVITY_KIND_MEMSET:
        *row = ON_STREAM(ROW_MEMSET, fill, .amount = fill->bytes);
        return "memset";
    default:
        return NULL;
    }
}

static void give_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
}

static void take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                        size_t used) {
    static struct row rows[BATCH_ROWS];
    size_t count = 0, dropped = 0;
    CUpti_Activity *record = NULL;
    (void)size;
    pthread_mutex_lock(&sending);
    compare_clocks();
    CUPTI(cuptiActivityGetNumDroppedRecords, context, stream, &dropped);
    while (!paused && used && CUPTI(cuptiActivityGetNextRecord, buffer, used, &record) == 0) {
        struct row *row = &rows[count];
        const char *name = describe(record, row);
        if (!name) continue;
        if (!row->start_ns || row->end_ns < row->start_ns) {  // it had not finished
            ++dropped;
            continue;
        }
        row->name = name_id(name), row->start_ns -= clock_lead, row->end_ns -= clock_lead;
        if (++count == BATCH_ROWS) post(FEED_ROWS, 0, rows, sizeof rows), count = 0;
    }
    if (count) post(FEED_ROWS, 0, rows, count * sizeof *rows);
    if (dropped && !paused) post(FEED_DROPPED, dropped, NULL, 0);
    pthread_mutex_unlock(&sending);
    free(buffer);
}

static void send_what_is_known(int is_forced) {
    CUPTI(cuptiActivityFlushAll, is_forced ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
    pthread_mutex_lock(&sending);
    send_spans(post, !paused);
    pthread_mutex_unlock(&sending);
}

// Returns once `kerntrace run` has all that has finished.
static void flush(int is_forced) {
    char answer;
    send_what_is_known(is_forced);
    pthread_mutex_lock(&sending);
    post(FEED_SYNC, 0, NULL, 0);
    TEMP_FAILURE_RETRY(recv(channel, &answer, 1, 0));
    pthread_mutex_unlock(&sending);
}

static void say_goodbye(const char *note) {
    pthread_mutex_lock(&sending);
    if (*note) post(FEED_NOTE, 0, note, strlen(note));
    post(FEED_DONE, 0, NULL, 0);
    close(channel);
    channel = -1;
    pthread_mutex_unlock(&sending);
}

static CUptiResult switch_kind(CUpti_ActivityKind kind, int on) {
    return on ? CUPTI(cuptiActivityEnable, kind) : CUPTI(cuptiActivityDisable, kind);
}

// One by one, since a whole kind slows every call, even those that are then switched off. CUPTI
// heeds this only before the first context is made. Before 12.5, it has only the kinds.
static CUptiResult switch_calls(int on) {
    for (int is_runtime = 0; is_runtime < 2; ++is_runtime) {
        CUptiResult status = CUPTI_SUCCESS;
        for (int id = 1; id < MAX_CALL_ID && !status; ++id)
            if (calls[is_runtime][id])
                status = is_runtime ? CUPTI(cuptiActivityEnableRuntimeApi, id, on)
                                    : CUPTI(cuptiActivityEnableDriverApi, id, on);
        const CUpti_ActivityKind kind =
            is_runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER;
        if (status && (status = switch_kind(kind, on))) return status;
    }
    return CUPTI_SUCCESS;
}

static void switch_off(void) {
    for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; ++i) switch_kind(KINDS[i], 0);
    switch_calls(0);
    CUPTI(cuptiSetThreadIdType, old_thread_ids);
}

static void *flush_now_and_then(void *unused) {
    for (int is_on = 1; is_on;) {
        usleep(FLUSH_US);
        pthread_mutex_lock(&control);
        if ((is_on = owner)) send_what_is_known(0);
        pthread_mutex_unlock(&control);
    }
    return unused;
}

static void finish(void) {
    if (owner != getpid()) return;  // a forked child must leave CUPTI alone
    pthread_mutex_lock(&control);
    stop_watching();
    if (owner) flush(1), say_goodbye("");
    owner = 0;
    pthread_mutex_unlock(&control);
}

// Connects, and reads where CUPTI is. The answer is empty if it was not found.
static int greet(char *path, size_t room) {
    char greeting[64];
    if ((channel = connect_to_supervisor()) < 0) return 0;
    put(greeting, sprintf(greeting, "{\"do\": \"activity\", \"pid\": %d}\n", getpid()));
    while (room-- && TEMP_FAILURE_RETRY(recv(channel, path, 1, 0)) == 1)
        if (!*path++) return 1;
    return 0;
}

static void ignore(void *data, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                   const void *call) {}

// Most calls say nothing about the GPU's timeline, and recording them would slow the script.
static void choose_calls(void) {
    for (int is_runtime = 0; is_runtime < 2; ++is_runtime)
        for (int id = 1; id < MAX_CALL_ID; ++id) {
            const char *name = NULL;
            const CUpti_CallbackDomain domain =
                is_runtime ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API;
            if (CUPTI(cuptiGetCallbackName, domain, id, &name) || !name) continue;
            if (strstr(name, "Launch") || strstr(name, "Memcpy") || strstr(name, "Memset") ||
                strstr(name, "Synchronize"))
                calls[is_runtime][id] = strndup(name, strcspn(name + 1, "_") + 1);
        }
}

// Returns why it could not, or nothing.
static const char *switch_on(const char *path) {
    CUpti_SubscriberHandle subscriber = NULL;
    // The script may have loaded another copy, and two would clash.
    cupti = dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD);
    if (!cupti) cupti = dlopen("libcupti.so.12", RTLD_NOW | RTLD_NOLOAD);
    if (!cupti && *path) cupti = dlopen(path, RTLD_NOW);
    if (!cupti) return "its library was not found; install kerntrace with the extra cu12 or cu13";
    // This only asks whether CUPTI is free. Staying subscribed would lock other profilers out.
    CUptiResult status = CUPTI(cuptiSubscribe, &subscriber, ignore, NULL);
    if (status == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) return "another tool has it";
    if (!status) status = CUPTI(cuptiUnsubscribe, subscriber);
    if (!status) status = CUPTI(cuptiActivityRegisterCallbacks, give_buffer, take_buffer);
    if (!status) {
        CUPTI(cuptiGetThreadIdType, &old_thread_ids);
        CUPTI(cuptiSetThreadIdType, CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);  // as Python's are
        for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS && !status; ++i)
            status = switch_kind(KINDS[i], 1);
        choose_calls();
        if (status || (status = switch_calls(1))) switch_off();
    }
    const char *name = "an unknown error";
    if (!status) return "";
    CUPTI(cuptiGetResultString, status, &name);
    snprintf(reason_to_stay_off, sizeof reason_to_stay_off, "it failed with %s", name);
    return reason_to_stay_off;
}

int InitializeInjection(void) {
    char path[4096];
    pthread_mutex_lock(&control);
    if (paused < 0) paused = getenv("KERNTRACE_PAUSED") != NULL;
    if (!owner && greet(path, sizeof path)) {
        const char *obstacle = *reason_to_stay_off ? reason_to_stay_off : switch_on(path);
        if (*obstacle) {
            say_goodbye(obstacle);
        } else {
            sigset_t all, before;  // the script's signals are for its own threads
            pthread_t thread;
            owner = getpid();
            kerntrace_is_watching = !paused;
            pthread_atfork(NULL, NULL, stop_watching);
            atexit(finish);
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, &before);
            if (!pthread_create(&thread, NULL, flush_now_and_then, NULL)) pthread_detach(thread);
            pthread_sigmask(SIG_SETMASK, &before, NULL);
        }
    }
    pthread_mutex_unlock(&control);
    return 1;
}

// The rest is called from client/cupti.py.

void kerntrace_flush(void) {
    if (owner != getpid()) return;
    pthread_mutex_lock(&control);
    if (owner) flush(0);
    pthread_mutex_unlock(&control);
}

// For a process that ends without its exit handlers.
void kerntrace_finish(void) { finish(); }

// The GPU is idle.
void kerntrace_pause(int pause) {
    if (pause) stop_watching();
    kerntrace_flush();
    paused = pause;
    kerntrace_is_watching = !pause && owner == getpid();
}

// Leaves CUPTI to the next tool, for good. It is not finalised: that would not let another copy
// attach, and PyTorch reports that its profiler can then record nothing.
void kerntrace_step_aside(const char *reason) {
    snprintf(reason_to_stay_off, sizeof reason_to_stay_off, "%s", reason);
    if (owner != getpid()) return;
    pthread_mutex_lock(&control);
    if (owner) {
        stop_watching();
        switch_off();
        flush(1);
        say_goodbye(reason);
        owner = 0;
    }
    pthread_mutex_unlock(&control);
}

// The file of the copy of CUPTI that has been used here, if any has.
const char *kerntrace_cupti_file(void) {
    Dl_info found;
    return cupti && dladdr(dlsym(cupti, "cuptiSubscribe"), &found) ? found.dli_fname : NULL;
}

// The number under which CUPTI reports a stream's work, or -1.
int64_t kerntrace_stream_id(CUcontext context, CUstream stream) {
    uint32_t id = 0;
    if (owner != getpid() || CUPTI(cuptiGetStreamIdEx, context, stream, 0, &id)) return -1;
    return id;
}
