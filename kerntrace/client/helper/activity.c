// Sends CUPTI's activity records from a traced process to `kerntrace run`.
//
// The driver loads this at cuInit, through CUDA_INJECTION64_PATH. It is C because CUPTI calls back
// while it holds its own locks, where waiting for Python's GIL could deadlock the script.
//
// It needs no CUDA header. The offsets below are those of every record version since CUDA 12.0.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { ROWS = 1, NAME, NOTE, SYNC, DROPPED, DONE };  // messages, as in supervisor/activity_feed.py
enum { KERNEL = 1, COPY, MEMSET, CALL = 5 };         // kinds of row, as in recording/format.py
enum { CUPTI_COPY = 1, CUPTI_MEMSET = 2, CUPTI_DRIVER = 4, CUPTI_RUNTIME = 5, CUPTI_KERNEL = 10,
       CUPTI_PEER_COPY = 22 };
enum { BUFFER_BYTES = 1 << 20, BATCH_ROWS = 1024, MAX_CALL_ID = 2048, FLUSH_US = 100000 };

struct row {  // ACTIVITY in recording/format.py
    uint32_t kind, correlation;
    int64_t start_ns, end_ns;
    uint64_t name;
    int64_t amount;
    uint32_t device, track, grid[3];
    uint16_t block[3], registers;
    uint32_t shared_bytes, graph;
    uint8_t cluster[3], unused;
};

static const int KINDS[] = {CUPTI_KERNEL, CUPTI_COPY,   CUPTI_PEER_COPY,
                            CUPTI_MEMSET, CUPTI_DRIVER, CUPTI_RUNTIME};
static const char *const COPIES[] = {
    "copy", "copy to device", "copy to host", "copy to array", "copy to host", "copy on device",
    "copy on device", "copy on device", "copy on device", "copy on host", "copy between devices"};

static pthread_mutex_t control = PTHREAD_MUTEX_INITIALIZER;  // taken first
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER;
static void *cupti;
static int channel = -1, old_thread_ids;
static volatile int owner, paused = -1;  // the process in which CUPTI is on, if it is
static char reason_to_stay_off[300];
static const char *calls[2][MAX_CALL_ID];  // the driver's and the runtime's that are shown
static uint64_t names_sent[1 << 12];
static int64_t clock_lead;  // CUPTI's clock less the host's

// CUPTI's functions all return a status, and take only integers and pointers.
typedef int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t);
#define CUPTI(name, ...) CUPTI_(name, __VA_ARGS__, 0, 0, 0, 0)
#define CUPTI_(name, a, b, c, d, ...) ({                                                    \
    static function found;                                                                  \
    if (!found) found = (function)dlsym(cupti, "cupti" #name);                              \
    found ? found((uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d)) : -1; })
#define AT(type, offset) (*(const type *)(record + (offset)))

int connect_to_supervisor(void);  // both in attach.c
void send_all(int link, const void *data, size_t size);
static void put(const void *data, size_t size) { send_all(channel, data, size); }

static void post(uint32_t type, uint64_t number, const void *data, uint32_t size) {
    struct { uint32_t type, size; uint64_t number; } head = {type, size, number};
    put(&head, sizeof head);
    put(data, size);
}

static uint64_t name_id(const char *name) {
    uint64_t id = 14695981039346656037u;  // FNV-1a
    for (const char *each = name; *each; ++each) id = (id ^ (uint8_t)*each) * 1099511628211u;
    uint64_t *sent = &names_sent[id % (sizeof names_sent / sizeof *names_sent)];
    if (*sent != id) post(NAME, *sent = id, name, strlen(name));
    return id;
}

static int64_t host_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// The two clocks run together, unless someone sets the time of day.
static void compare_clocks(void) {
    int64_t narrowest = INT64_MAX, lead = 0;
    for (int attempt = 0; attempt < 8; ++attempt) {
        int64_t theirs = 0, before = host_ns();
        CUPTI(GetTimestamp, &theirs);
        int64_t width = host_ns() - before;
        if (width < narrowest) narrowest = width, lead = theirs - before - width / 2;
    }
    if (llabs(lead - clock_lead) > narrowest) clock_lead = lead;
}

// Fills in a row, and returns its name, or nothing for a record that is not shown.
static const char *describe(const uint8_t *record, struct row *row) {
    const uint32_t kind = AT(uint32_t, 0);
    if (kind == CUPTI_DRIVER || kind == CUPTI_RUNTIME) {
        *row = (struct row){CALL, AT(uint32_t, 32), AT(int64_t, 8), AT(int64_t, 16),
                            .track = AT(uint32_t, 28)};
        return AT(uint32_t, 4) < MAX_CALL_ID ? calls[kind == CUPTI_RUNTIME][AT(uint32_t, 4)] : NULL;
    }
    if (kind == CUPTI_KERNEL) {
        *row = (struct row){
            KERNEL, AT(uint32_t, 92), AT(int64_t, 16), AT(int64_t, 24), .amount = AT(int64_t, 96),
            .device = AT(uint32_t, 40), .track = AT(uint32_t, 48), .registers = AT(uint16_t, 6),
            .shared_bytes = AT(uint32_t, 76) + AT(uint32_t, 80), .graph = AT(uint32_t, 156)};
        for (int axis = 0; axis < 3; ++axis) {
            row->grid[axis] = AT(uint32_t, 52 + 4 * axis);
            row->block[axis] = AT(uint32_t, 64 + 4 * axis);
            row->cluster[axis] = AT(uint32_t, 176 + 4 * axis);
        }
        return AT(char *, 104) ? AT(char *, 104) : "kernel";
    }
    if (kind != CUPTI_COPY && kind != CUPTI_PEER_COPY && kind != CUPTI_MEMSET) return NULL;
    const int is_peer = kind == CUPTI_PEER_COPY;
    *row = (struct row){
        kind == CUPTI_MEMSET ? MEMSET : COPY, AT(uint32_t, is_peer ? 60 : 44), AT(int64_t, 16),
        AT(int64_t, 24), .amount = AT(int64_t, 8), .device = AT(uint32_t, 32),
        .track = AT(uint32_t, 40), .graph = AT(uint32_t, is_peer ? 80 : 72)};
    if (kind == CUPTI_MEMSET) return "memset";
    return COPIES[record[4] < sizeof COPIES / sizeof *COPIES ? record[4] : 0];
}

static void give_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
}

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    static struct row rows[BATCH_ROWS];
    size_t count = 0, dropped = 0;
    uint8_t *record = NULL;
    (void)size;
    pthread_mutex_lock(&sending);
    compare_clocks();
    CUPTI(ActivityGetNumDroppedRecords, context, stream, &dropped);
    while (!paused && used && CUPTI(ActivityGetNextRecord, buffer, used, &record) == 0) {
        struct row *row = &rows[count];
        const char *name = describe(record, row);
        if (!name) continue;
        if (!row->start_ns || row->end_ns < row->start_ns) {  // it had not finished
            ++dropped;
            continue;
        }
        row->name = name_id(name), row->start_ns -= clock_lead, row->end_ns -= clock_lead;
        if (++count == BATCH_ROWS) post(ROWS, 0, rows, sizeof rows), count = 0;
    }
    if (count) post(ROWS, 0, rows, count * sizeof *rows);
    if (dropped && !paused) post(DROPPED, dropped, NULL, 0);
    pthread_mutex_unlock(&sending);
    free(buffer);
}

// Returns once `kerntrace run` has all that has finished.
static void flush(int is_forced) {
    char answer;
    CUPTI(ActivityFlushAll, is_forced);
    pthread_mutex_lock(&sending);
    post(SYNC, 0, NULL, 0);
    TEMP_FAILURE_RETRY(recv(channel, &answer, 1, 0));
    pthread_mutex_unlock(&sending);
}

static void say_goodbye(const char *note) {
    pthread_mutex_lock(&sending);
    if (*note) post(NOTE, 0, note, strlen(note));
    post(DONE, 0, NULL, 0);
    close(channel);
    channel = -1;
    pthread_mutex_unlock(&sending);
}

static void switch_off(void) {
    for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; ++i) CUPTI(ActivityDisable, KINDS[i]);
    CUPTI(SetThreadIdType, old_thread_ids);
}

static void *flush_now_and_then(void *unused) {
    for (int is_on = 1; is_on;) {
        usleep(FLUSH_US);
        pthread_mutex_lock(&control);
        if ((is_on = owner)) CUPTI(ActivityFlushAll, 0);
        pthread_mutex_unlock(&control);
    }
    return unused;
}

static void finish(void) {
    if (owner != getpid()) return;  // a forked child must leave CUPTI alone
    pthread_mutex_lock(&control);
    flush(1);
    say_goodbye("");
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

static void ignore(void) {}

// Most calls say nothing about the GPU's timeline, and recording them would slow the script.
static void choose_calls(void) {
    for (int is_runtime = 0; is_runtime < 2; ++is_runtime)
        for (int id = 1; id < MAX_CALL_ID; ++id) {
            const char *name = NULL;
            if (CUPTI(GetCallbackName, 1 + is_runtime, id, &name) || !name) continue;
            if (strstr(name, "Launch") || strstr(name, "Memcpy") || strstr(name, "Memset") ||
                strstr(name, "Synchronize"))
                calls[is_runtime][id] = strndup(name, strcspn(name + 1, "_") + 1);
            else if (is_runtime) CUPTI(ActivityEnableRuntimeApi, id, 0);
            else CUPTI(ActivityEnableDriverApi, id, 0);
        }
}

// Returns why it could not, or nothing.
static const char *switch_on(const char *path) {
    void *subscriber = NULL;
    // The script may have loaded another copy, and two would clash.
    cupti = dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD);
    if (!cupti) cupti = dlopen("libcupti.so.12", RTLD_NOW | RTLD_NOLOAD);
    if (!cupti && *path) cupti = dlopen(path, RTLD_NOW);
    if (!cupti) return "its library was not found; install kerntrace with the extra cu12 or cu13";
    // This only asks whether CUPTI is free. Staying subscribed would lock other profilers out.
    int status = CUPTI(Subscribe, &subscriber, ignore);
    if (status == 39) return "another tool has it";
    if (!status) status = CUPTI(Unsubscribe, subscriber);
    if (!status) status = CUPTI(ActivityRegisterCallbacks, give_buffer, take_buffer);
    if (!status) {
        CUPTI(GetThreadIdType, &old_thread_ids);
        CUPTI(SetThreadIdType, 1);  // the system's own, as in threading.get_native_id
        for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS && !status; ++i)
            status = CUPTI(ActivityEnable, KINDS[i]);
        status ? switch_off() : choose_calls();
    }
    const char *name = "an unknown error";
    if (!status) return "";
    CUPTI(GetResultString, status, &name);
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

// The rest is called from device/cupti.py.

void kerntrace_flush(void) {
    if (owner != getpid()) return;
    pthread_mutex_lock(&control);
    if (owner) flush(0);
    pthread_mutex_unlock(&control);
}

// The GPU is idle.
void kerntrace_pause(int pause) {
    kerntrace_flush();
    paused = pause;
}

// Leaves CUPTI as it was found, for good.
void kerntrace_step_aside(const char *reason) {
    snprintf(reason_to_stay_off, sizeof reason_to_stay_off, "%s", reason);
    if (owner != getpid()) return;
    pthread_mutex_lock(&control);
    if (owner) {
        switch_off();
        flush(1);
        CUPTI(Finalize, 0);
        say_goodbye(reason);
        owner = 0;
    }
    pthread_mutex_unlock(&control);
}

// The number under which CUPTI reports a stream's work, or -1.
int64_t kerntrace_stream_id(void *context, void *stream) {
    uint32_t id = 0;
    return owner != getpid() || CUPTI(GetStreamIdEx, context, stream, 0, &id) ? -1 : (int64_t)id;
}
