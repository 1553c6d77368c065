// Finds a moment at which loading a twin is safe, or switching recording cuts no launch in two.
//
// Loading waits for every running kernel. One may be waiting for the very launch that is held up.

#define _GNU_SOURCE
#include <stdlib.h>
#include <unistd.h>

#include "boundary.h"

enum { MOST_STREAMS = 1024, POLL_US = 50 };
#define PATIENCE_NS INT64_C(5000000000)

// Those that have been given work since they were last seen idle. Guarded by `tables`.
static struct work {
    uint64_t context;
    CUstream stream;  // until it is destroyed, which does not wait for its work
    pthread_t thread;
    CUevent end;      // where the stream cannot be asked: it has gone, or is one thread's own
} busy[MOST_STREAMS];
static int count, has_waited_in_vain, can_be_switched;

__attribute__((constructor)) static void start(void) {
    can_be_switched = getenv("KERNTRACE_STANDBY") != NULL;
}

// Asking about such a stream's work would end its capture.
static int is_capturing(CUstream stream) {
    CUstreamCaptureStatus capture;
    return CU(cuStreamIsCapturing, stream, &capture) || capture;
}

static void mark_end(struct work *work) {
    if (!is_capturing(work->stream) &&
        (work->end || !CU(cuEventCreate, &work->end, CU_EVENT_DISABLE_TIMING)))
        CU(cuEventRecord, work->end, work->stream);
}

// Forgets the work that has ended, and says whether that was all.
static int sweep(uint64_t context) {
    int is_all_idle = 1;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CU(cuThreadExchangeStreamCaptureMode, &mode);
    for (int i = count; i--;) {
        struct work *work = busy + i;
        if (work->context != context || (!work->end && is_capturing(work->stream))) continue;
        const CUresult status =
            work->end ? CU(cuEventQuery, work->end) : CU(cuStreamQuery, work->stream);
        is_all_idle &= status != CUDA_ERROR_NOT_READY;
        if (status == CUDA_ERROR_NOT_READY) continue;
        if (work->end) CU(cuEventDestroy, work->end);
        *work = busy[--count];
    }
    CU(cuThreadExchangeStreamCaptureMode, &mode);
    return is_all_idle;
}

void note_stream(uint64_t context, CUstream stream) {
    const pthread_t thread = stream == CU_STREAM_PER_THREAD ? pthread_self() : 0;
    int i = count;
    while (i-- &&
           (busy[i].stream != stream || busy[i].context != context || busy[i].thread != thread)) {}
    if (i < 0 && count == MOST_STREAMS) sweep(context);
    if (i < 0 && count < MOST_STREAMS) busy[i = count++] = (struct work){context, stream, thread};
    if (i >= 0 && thread) mark_end(busy + i);
}

void forget_stream(CUstream stream) {
    const uint64_t context = current_context();
    for (int i = count; i--;) {
        struct work *work = busy + i;
        if (!stream || work->stream != stream || work->thread) continue;
        if (work->context == context) mark_end(work);
        if (work->end) work->stream = NULL;
        else *work = busy[--count];
    }
}

static int is_idle(uint64_t context) {
    pthread_mutex_lock(&tables);
    const int is_all_idle = sweep(context);
    pthread_mutex_unlock(&tables);
    return is_all_idle;
}

// A kernel that never ends holds the program up only once.
int await_idle(uint64_t context) {
    const int64_t deadline = host_ns() + (has_waited_in_vain ? 0 : PATIENCE_NS);
    while ((has_waited_in_vain = !is_idle(context)) && host_ns() < deadline) usleep(POLL_US);
    return !has_waited_in_vain;
}

// Just before a launch. If the GPU stays busy, a later one tries again.
void follow_switch(void) {
    if (!can_be_switched || !has_been_switched()) return;
    const uint64_t context = current_context();
    pthread_mutex_lock(&asking);
    if (context && await_idle(context)) {
        static int unanswered;  // kerntrace may have gone, and each launch would then wait
        ask(-1, NULL, "follow_switch", "\"is_idle\":true");
        unanswered = has_been_switched() ? unanswered + 1 : 0;
        can_be_switched = unanswered < 3;
    }
    pthread_mutex_unlock(&asking);
}
