// The driver's boundary: a libcuda.so.1 in front of the real one, which launches each kernel's
// probed twin in its place. Whatever goes wrong, the program's own kernel is launched.

#include "../helper/requests.h"

// Calls the real driver's function of exactly this name, which cuda.h may lack or have renamed.
#define REAL(name, ...) CALL(driver, CUDA_ERROR_NOT_SUPPORTED, name, __VA_ARGS__)
#define LOCKED(...) \
    do { pthread_mutex_lock(&tables); __VA_ARGS__; pthread_mutex_unlock(&tables); } while (0)
#define SPREAD(...) __VA_ARGS__
// Calls the driver and, if that succeeds, takes note.
#define AFTER(name, parameters, arguments, ...)               \
    CUresult name parameters {                                \
        const CUresult status = REAL(name, SPREAD arguments); \
        if (!status) { __VA_ARGS__; }                         \
        return status;                                        \
    }

// What the gate needs to know of a function that has probes.
struct gated {
    unsigned id;          // the kernel's in the recording
    CUdeviceptr control;  // or 0, if it takes no turns
    CUfunction original;  // if one can be launched in its place
};

// What the program has loaded, as a module or as a library.
struct module {
    const void *image;     // unless it is a closed library's, or could not be read
    size_t bytes;
    void *copy;            // the same, where the program may free its own
    const char *reason;    // why none of its kernels gets a twin. If empty, there is nothing to say
    int has_options;       // that change what the driver makes of PTX
    int was_compiled;      // so that its image is now what the driver's linker made of that
    struct handle *handles;
    struct kernel *kernels;
};

struct kernel {
    struct kernel *next;
    struct module *module;
    struct twin *twins;
    CUkernel in_library;   // if it has such a handle
    unsigned settings;     // counts the changes to its attributes
    int cache_config;      // which the driver cannot be asked for, or -1
    int last_reported;     // why a launch last went without its twin
    struct gated adopted;  // if a front end has given it probes
    unsigned settings_of_original;
    int is_asked_for;      // so that the front end itself asks the gate, except in graphs
    char name[];
};

// A kernel in one context. If it reads constants, each stream needs its own twin, and copy of them.
struct twin {
    struct twin *next;
    struct kernel *kernel;
    uint64_t context, stream;
    CUcontext owner;
    CUmodule module;
    CUfunction function, original;  // without the first, the kernel has been declined
    unsigned settings, id;          // the second is the kernel's in the recording
    CUdeviceptr control, own_constants, constants;
    size_t constants_bytes;
};

// What one of the driver's handles stands for. A context's handles end with it, and may be reused.
struct handle {
    const void *value;
    struct handle *next;
    uint64_t context;      // or 0, in a library, which has none
    struct module *module;
    struct kernel *kernel;
    struct twin *twin;
    int is_alias;          // the driver gave it for another handle
};

enum use { LAUNCH, GRAPH };
enum { LEAVE_LAUNCHES = 1, LEAVE_MODULES = 2 };

#pragma GCC visibility push(hidden)
// handles.c. The lock is held for all of them. It is taken after `asking`, and only briefly.
extern pthread_mutex_t tables;
uint64_t current_context(void);
struct handle *look_up(const void *value);
void add_handle(struct handle);
struct kernel *kernel_named(struct module *, const char *name);
void add_kernel(const void *value, uint64_t context, const void *owner, const char *name);
void forget_handles(struct module *);

// images.c
extern __thread int hands_off;
struct module *keep_image(const void *image, const char *path);
void free_module(struct module *);

// streams.c
void note_stream(uint64_t context, CUstream);
void forget_stream(CUstream);
int await_idle(uint64_t context);
void follow_switch(void);

// twins.c
extern volatile int has_probes;  // in any kernel so far
CUfunction choose(CUfunction, CUstream, enum use, uint64_t blocks);
struct gated as_adopted(struct kernel *, CUfunction);  // for which `tables` is held
void note_refusal(CUfunction original);
void unload(const void *handle);

// replays.c
typedef CUDA_KERNEL_NODE_PARAMS_v2 Node_v2;
void follow_graph(CUgraphExec, CUgraph, int may_change);
void forget_graph(CUgraphExec);
int keeps_graph(CUgraph);
void note_node(CUgraphExec, CUgraphNode, const Node_v2 *);
void enable_node(CUgraphExec, CUgraphNode, int is_enabled);
void forget_node(CUgraphNode);
void choose_nodes(CUgraphExec, CUstream);

// making.c. `asking` is held for both.
int make_twin(struct twin *);
void report(const struct kernel *, const char *verb, const char *reason);
#pragma GCC visibility pop
