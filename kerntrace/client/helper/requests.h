// Requests to `kerntrace run`. The helper and the boundary each have a copy, with its own socket.

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include "protocol.h"

#define CU(name, ...) CALL(driver, CUDA_ERROR_NOT_FOUND, name, __VA_ARGS__)
#define NOTHING_RECEIVED {-1, -1, -1}

enum { MOST_RECEIVED = MAPPINGS + 1, DEVICE_FIELDS_BYTES = 80 };

struct known { uint64_t context; const void *thing, *value; };

#pragma GCC visibility push(hidden)
extern void *driver;
extern pthread_mutex_t asking;  // held for all of these

struct known *recall(uint64_t context, const void *thing);
void remember(uint64_t context, const void *thing, const void *value);

// The request's other fields are JSON, formatted as by printf. A file goes with it, unless -1.
__attribute__((format(printf, 4, 5)))
struct grant ask(int file, int *received, const char *verb, const char *format, ...);
// Leaves no new connection open, as a program that is starting may close what it does not know of.
void ask_in_passing(const char *verb, const char *field, const char *json);
void show_set_up(int64_t began_ns);
void close_received(const int *received);

// Writes the fields that name the current device. Returns 0 if there is none.
int name_device(char *fields);
// Returns the address of the control block, or 0. The rings are mapped once for each context.
CUdeviceptr rings_in(uint64_t context, const struct grant *grant, const int *received);

// gate.c, for which `asking` is not held.
struct admission {
    int is_admitted;
    uint32_t turn;
    struct gate_row *row;
    uint64_t *count;  // that went up, unless it is admitted
};
int has_gate(void);
// Counts a launch, and says whether it gets its probes, and on which SMs.
struct admission admit(uint32_t kernel, uint64_t blocks, int may_thin);
void count_as_probed(struct admission);
// For the stream's next launch. It does nothing, and returns 0, unless the run is sampling.
int give_turn(CUdeviceptr control, CUstream, uint32_t turn);
int has_been_switched(void);
#pragma GCC visibility pop
