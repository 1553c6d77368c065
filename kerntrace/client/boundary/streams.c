// Finds a moment at which loading a twin is safe.
//
// Loading waits for every running kernel. One may be waiting for the very launch that is held up.

#define _GNU_SOURCE
#include <unistd.h>

#include "boundary.h"

enum { MOST_STREAMS = 1024, POLL_US = 50 };
#define PATIENCE_NS INT64_C(5000000000)

// Those that have been given work since they were last seen idle. Guarded by `tables`.
static struct { uint64_t context; CUstream stream; } busy[MOST_STREAMS];
static int count, has_waited_in_vain;

void note_stream(uint64_t context, CUstream stream) {
    for (int i = count; i--;)
        if (busy[i].stream == stream && busy[i].context == context) return;
    if (count < MOST_STREAMS) busy[count].context = context, busy[count++].stream = stream;
}

void forget_stream(CUstream stream) {
    for (int i = count; i--;)
        if (busy[i].stream == stream) busy[i] = busy[--count];
}

static int is_idle(uint64_t context) {
    int is_all_idle = 1;
    pthread_mutex_lock(&tables);
    for (int i = count; i--;) {
        CUstreamCaptureStatus capture;
        const CUstream stream = busy[i].stream;
        // Asking about a stream's work would end its capture.
        if (busy[i].context != context || CU(cuStreamIsCapturing, stream, &capture) || capture)
            continue;
        if (CU(cuStreamQuery, stream) == CUDA_ERROR_NOT_READY) is_all_idle = 0;
        else if (stream != CU_STREAM_PER_THREAD) busy[i] = busy[--count];
    }
    pthread_mutex_unlock(&tables);
    return is_all_idle;
}

// A kernel that never ends holds the program up only once.
int await_idle(uint64_t context) {
    const int64_t deadline = host_ns() + (has_waited_in_vain ? 0 : PATIENCE_NS);
    while ((has_waited_in_vain = !is_idle(context)) && host_ns() < deadline) usleep(POLL_US);
    return !has_waited_in_vain;
}
