// Chooses between a kernel and its twin, at each launch.

#define _GNU_SOURCE
#include <stdlib.h>

#include "boundary.h"

enum { MOST_TWINS = 64 };  // of one kernel
enum miss { NONE, BUSY, CONSTANTS_IN_GRAPH, MANY_STREAMS, OTHER_CONTEXT, SETTINGS, REFUSED };

static const char *const MISSES[] = {
    [BUSY] = "the GPU was never idle, and loading probes would wait for it",
    [CONSTANTS_IN_GRAPH] =
        "it reads __constant__ variables, which cannot be kept in step in a graph",
    [MANY_STREAMS] = "it reads __constant__ variables, on over 64 streams",
    [OTHER_CONTEXT] = "its stream is not of the current context",
    [SETTINGS] = "the driver does not take its attributes or its constants",
    [REFUSED] = "the driver does not launch it with probes"};

static const CUfunction_attribute SETTABLE[] = {
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE};

volatile int has_probes;
static volatile int paused;

__attribute__((constructor)) static void start(void) {
    paused = getenv("KERNTRACE_PAUSED") != NULL;
}

// These three are called from kerntrace/frontends/boundary.py.
void kerntrace_pause(int pause) { paused = pause; }
int kerntrace_hands_off(int what) { const int old = hands_off; return hands_off = what, old; }

// Without a name, the handle is the function's own, and the front end asks the gate for it.
void kerntrace_adopt(const void *value, const char *name, unsigned id, CUdeviceptr control,
                     CUfunction original) {
    pthread_mutex_lock(&tables);
    const struct handle *found = look_up(value);
    struct kernel *kernel = found ? found->kernel : NULL;
    if (found && name) kernel = kernel_named(found->module, name);
    if (kernel) {
        kernel->adopted = (struct gated){id, control, original};
        kernel->is_asked_for = !name, has_probes = 1;
    }
    pthread_mutex_unlock(&tables);
}

// The program sets attributes through the only handle that it has. This is called under the lock,
// so that a change by another thread is either copied or counted afterwards.
static int copy_settings(const struct kernel *kernel, CUfunction from, CUfunction to,
                         unsigned *copied) {
    if (*copied == kernel->settings) return 1;
    for (size_t i = 0; i < sizeof SETTABLE / sizeof *SETTABLE; ++i) {
        int ours, theirs;
        if (CU(cuFuncGetAttribute, &theirs, SETTABLE[i], from) ||
            CU(cuFuncGetAttribute, &ours, SETTABLE[i], to) ||
            (ours != theirs && CU(cuFuncSetAttribute, to, SETTABLE[i], theirs)))
            return 0;
    }
    if (kernel->cache_config >= 0 && CU(cuFuncSetCacheConfig, to, kernel->cache_config)) return 0;
    *copied = kernel->settings;
    return 1;
}

static int keep_in_step(struct twin *twin) {
    int is_kept;
    LOCKED(is_kept = copy_settings(twin->kernel, twin->original, twin->function, &twin->settings));
    return is_kept;
}

struct gated as_adopted(struct kernel *kernel, CUfunction function) {
    struct gated gated = kernel->adopted;
    if (gated.original && !kernel->is_asked_for &&
        !copy_settings(kernel, function, gated.original, &kernel->settings_of_original))
        gated.original = NULL;
    return gated;
}

// Where it has none for this stream, `count` says how many it has for others.
static struct twin *find_twin(const struct twin *sought, int *count) {
    struct twin *twin = sought->kernel->twins;
    for (*count = 0; twin; twin = twin->next)
        if (twin->context == sought->context) {
            if (!twin->constants_bytes || twin->stream == sought->stream) break;
            ++*count;
        }
    return twin;
}

// None of this may wait for the program's streams, or join a graph capture.
static struct twin *add_twin(const struct twin *sought, CUfunction launched, int is_in_library) {
    int count;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    pthread_mutex_lock(&asking);
    CU(cuThreadExchangeStreamCaptureMode, &mode);
    struct twin *twin = find_twin(sought, &count);
    if (!twin && (twin = malloc(sizeof *twin))) {
        *twin = *sought, twin->original = launched, twin->settings = twin->kernel->settings - 1;
        if (CU(cuCtxGetCurrent, &twin->owner) ||
            (is_in_library && CU(cuKernelGetFunction, &twin->original, (CUkernel)launched)) ||
            !make_twin(twin)) {
            free(twin), twin = NULL;
        } else {
            struct kernel *kernel = twin->kernel;
            pthread_mutex_lock(&tables);
            twin->next = kernel->twins, kernel->twins = twin;
            struct handle handle = {twin->function, NULL, twin->context, kernel->module, kernel,
                                    twin};
            if (twin->function) add_handle(handle), has_probes = 1;
            // A graph's node answers with this handle, which the program may never have asked for.
            handle.value = twin->original, handle.twin = NULL;
            add_handle(handle);
            pthread_mutex_unlock(&tables);
        }
    }
    CU(cuThreadExchangeStreamCaptureMode, &mode);
    pthread_mutex_unlock(&asking);
    return twin;
}

static CUfunction miss(struct kernel *kernel, enum miss why, CUfunction launched) {
    if (kernel->last_reported != (int)why) {
        pthread_mutex_lock(&asking);
        report(kernel, "missed", MISSES[kernel->last_reported = why]);
        pthread_mutex_unlock(&asking);
    }
    return launched;
}

static int is_of_current_context(CUstream stream, const struct twin *twin) {
    CUcontext context;
    return (uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD ||
           (!CU(cuStreamGetCtx, stream, &context) && context == twin->owner);
}

static CUfunction twin_of(const struct handle *handle, CUstream stream, enum use use,
                          uint64_t blocks) {
    const CUfunction launched = (CUfunction)handle->value;
    struct kernel *kernel = handle->kernel;
    struct twin sought = {.kernel = kernel, .context = current_context()};
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    unsigned long long stream_id = 0;
    int count;
    if (!sought.context || (handle->context && handle->context != sought.context)) return launched;
    if (use == LAUNCH && CU(cuStreamIsCapturing, stream, &capture)) return launched;
    // A graph may be replayed after the pause.
    if (paused && !capture) return launched;
    if (!capture && CU(cuStreamGetId, stream, &stream_id)) return launched;
    sought.stream = stream_id;
    pthread_mutex_lock(&tables);
    struct twin *twin = find_twin(&sought, &count);
    pthread_mutex_unlock(&tables);
    if (!twin && count && capture) return miss(kernel, CONSTANTS_IN_GRAPH, launched);
    if (!twin && count >= MOST_TWINS) return miss(kernel, MANY_STREAMS, launched);
    if (!twin && !(twin = add_twin(&sought, launched, !handle->context)))
        return miss(kernel, BUSY, launched);
    if (!twin->function) return launched;
    if (twin->constants_bytes && capture) return miss(kernel, CONSTANTS_IN_GRAPH, launched);
    if (!is_of_current_context(stream, twin)) return miss(kernel, OTHER_CONTEXT, launched);
    const struct admission admission = capture ? (struct admission){1} : admit(twin->id, blocks, 1);
    if (!admission.is_admitted) return launched;
    if (!keep_in_step(twin) ||
        (twin->constants_bytes && CU(cuMemcpyDtoDAsync, twin->own_constants, twin->constants,
                                     twin->constants_bytes, stream)))
        return miss(kernel, SETTINGS, launched);
    if (!capture) give_turn(twin->control, stream, admission.turn);
    return twin->function;
}

// If it has no original, it runs in any case. Left out, it then records nothing.
static CUfunction choose_adopted(const struct handle *handle, CUstream stream, uint64_t blocks) {
    const CUfunction launched = (CUfunction)handle->value;
    CUstreamCaptureStatus capture;
    struct gated gated;
    if (handle->context != current_context()) return launched;
    if (CU(cuStreamIsCapturing, stream, &capture) || capture) return launched;
    LOCKED(gated = as_adopted(handle->kernel, launched));
    const struct admission admission = admit(gated.id, blocks, 1);
    if (!admission.is_admitted && gated.original) return gated.original;
    if (!give_turn(gated.control, stream, admission.turn)) count_as_probed(admission);
    return launched;
}

CUfunction choose(CUfunction launched, CUstream stream, enum use use, uint64_t blocks) {
    pthread_mutex_lock(&tables);
    const struct handle *found = hands_off & LEAVE_LAUNCHES ? NULL : look_up(launched);
    const struct handle handle = found ? *found : (struct handle){0};
    pthread_mutex_unlock(&tables);
    if (!handle.kernel || handle.twin) return launched;
    if (!handle.kernel->adopted.id) return twin_of(&handle, stream, use, blocks);
    if (use == GRAPH || handle.kernel->is_asked_for) return launched;
    return choose_adopted(&handle, stream, blocks);
}

void note_refusal(CUfunction original) {
    pthread_mutex_lock(&tables);
    const struct handle *found = look_up(original);
    struct kernel *kernel = found ? found->kernel : NULL;
    pthread_mutex_unlock(&tables);
    if (kernel) miss(kernel, REFUSED, original);
}

// Just before the driver unloads the original, which waits for its kernels as this does.
void unload(const void *value) {
    pthread_mutex_lock(&tables);
    const struct handle *handle = look_up(value);
    struct module *module = handle && !handle->kernel ? handle->module : NULL;
    if (module) forget_handles(module);
    pthread_mutex_unlock(&tables);
    if (!module) return;
    // One in another context may have gone with that.
    const uint64_t context = current_context();
    for (struct kernel *kernel = module->kernels; kernel; kernel = kernel->next)
        for (struct twin *twin = kernel->twins; twin; twin = twin->next)
            if (twin->module && twin->context == context) CU(cuModuleUnload, twin->module);
    free_module(module);
}
