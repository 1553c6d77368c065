// Not CUPTI: a stand-in that hands made-up records to kerntrace's helper.
#define _GNU_SOURCE
#include <cupti.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { STRIDE = 512 };
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static char records[16][STRIDE], enabled[256], chosen[3];
static size_t count;

static int is_on(CUpti_ActivityKind kind) {
    return enabled[kind] || (kind == CUPTI_ACTIVITY_KIND_DRIVER && chosen[1] && chosen[2]);
}

#define ADD(type, which, from, to, ...)                                                      \
    if (is_on(CUPTI_ACTIVITY_KIND_##which))                                                  \
    *(type *)records[count++] = (type){.kind = CUPTI_ACTIVITY_KIND_##which, .start = now + from, \
                                       .end = now + to, __VA_ARGS__}

void make_up_work(void) {
    uint64_t now;
    cuptiGetTimestamp(&now);
    ADD(CUpti_ActivityAPI, DRIVER, 0, 100, .cbid = 1, .threadId = 77, .correlationId = 5);
    ADD(CUpti_ActivityAPI, RUNTIME, 0, 50, .cbid = 2, .threadId = 77, .correlationId = 4);
    ADD(CUpti_ActivityKernel9, CONCURRENT_KERNEL, 200, 1200, .name = "_ZN2ns4gemmIfEEvPT_",
        .correlationId = 5, .deviceId = 1, .streamId = 13, .gridId = 9, .gridX = 2, .gridY = 3,
        .gridZ = 4, .blockX = 32, .blockY = 5, .blockZ = 6, .clusterX = 2, .clusterY = 1,
        .clusterZ = 1, .registersPerThread = 40, .staticSharedMemory = 16,
        .dynamicSharedMemory = 1000);
    ADD(CUpti_ActivityMemcpy5, MEMCPY, 1300, 1400, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH,
        .bytes = 1ull << 33, .deviceId = 1, .streamId = 13, .correlationId = 6);
    ADD(CUpti_ActivityMemcpyPtoP4, MEMCPY2, 1500, 1700, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP,
        .bytes = 8, .deviceId = 1, .streamId = 14, .correlationId = 5);
    ADD(CUpti_ActivityMemset4, MEMSET, 1800, 2100, .bytes = 64, .deviceId = 1, .streamId = 14,
        .correlationId = 5);
    ADD(CUpti_ActivityKernel9, CONCURRENT_KERNEL, -now, -now, .name = "unfinished");
}

// A launch by the calling thread, and its kernel. One of no duration never ends.
void make_up_launch(uint32_t stream, int64_t ns) {
    static uint32_t number = 100;
    uint64_t now;
    cuptiGetTimestamp(&now);
    ADD(CUpti_ActivityAPI, DRIVER, 0, 0, .cbid = 1, .threadId = gettid(), .correlationId = ++number);
    ADD(CUpti_ActivityKernel9, CONCURRENT_KERNEL, 1, ns, .name = "launched", .streamId = stream,
        .correlationId = number);
}

void make_up_wait(void) {
    uint64_t now;
    cuptiGetTimestamp(&now);
    ADD(CUpti_ActivityAPI, DRIVER, 0, 0, .cbid = 2, .threadId = gettid(), .correlationId = 99);
}

static volatile int is_held;
void hold_flushes(int hold) { is_held = hold; }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    uint8_t *buffer;
    while (is_held) usleep(1000);
    size_t size, most, used = __atomic_exchange_n(&count, 0, __ATOMIC_SEQ_CST) * STRIDE;
    request(&buffer, &size, &most);
    complete(NULL, 0, memcpy(buffer, records, used), size, used);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record) {
    *record = (CUpti_Activity *)(*record ? (uint8_t *)*record + STRIDE : buffer);
    return (uint8_t *)*record < buffer + used ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiGetTimestamp(uint64_t *ns) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *ns = now.tv_sec * 1000000000ull + now.tv_nsec;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    *name = id == 1 ? "cuLaunchKernel_ptsz" : "cuCtxSynchronize";
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API) *name = "cudaGetDevice_v3020";
    return id < 3 ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc first,
                                           CUpti_BuffersCallbackCompleteFunc second) {
    return request = first, complete = second, CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc call, void *data) {
    return getenv("TAKEN") ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return enabled[kind] = 1, 0; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enabled[kind] = 0; }

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t on) {
    if (getenv("ONLY_KINDS")) return CUPTI_ERROR_NOT_SUPPORTED;
    return chosen[id] = on, CUPTI_SUCCESS;
}

int records_every_call(void) { return enabled[CUPTI_ACTIVITY_KIND_DRIVER]; }
int records_any_call(void) { return records_every_call() || chosen[1] || chosen[2]; }

CUptiResult cuptiFinalize(void) { abort(); }  // after which a real one records nothing for anyone
