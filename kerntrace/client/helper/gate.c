// Decides whether a launch gets its probes, by a table that it shares with the sampler.
//
// It only counts and compares, and waits for nothing. sampling/sampler.py has the policy.

#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "requests.h"

struct kernel_rows {
    uint64_t launches;
    struct gate_row *by_size[GATE_SIZES];
};

static pthread_mutex_t counting = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t has_asked = PTHREAD_ONCE_INIT;
static struct gate *gate;
static struct kernel_rows **kernels;  // by id

// Without a file, there is no gate from now on.
static void map_table(int file) {
    if (gate) munmap(gate, sizeof *gate);
    for (int id = 0; kernels && id <= MAX_KERNEL_ID; ++id) free(kernels[id]);
    free(kernels), gate = NULL;
    kernels = file < 0 ? NULL : calloc(MAX_KERNEL_ID + 1, sizeof *kernels);
    if (!kernels) return;
    void *table = mmap(NULL, sizeof *gate, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    gate = table == MAP_FAILED ? NULL : table;
}

// A run that probes every launch sends no table.
static void ask_for_table(void) {
    int received[] = NOTHING_RECEIVED;
    pthread_mutex_lock(&asking);
    ask(-1, received, "gate", "\"bytes\":%zu", sizeof *gate);
    pthread_mutex_unlock(&asking);
    map_table(received[0]);
    close_received(received);
}

// The boundary and the helper each add rows of their own.
static struct gate_row *row_of(uint32_t kernel, uint64_t blocks) {
    if (!kernels[kernel] && !(kernels[kernel] = calloc(1, sizeof **kernels))) return NULL;
    const int size = 64 - __builtin_clzll(blocks);
    struct gate_row **row = &kernels[kernel]->by_size[size];
    if (*row || gate->used >= GATE_ROWS) return *row;
    const uint32_t number = __atomic_fetch_add(&gate->used, 1, __ATOMIC_RELAXED);
    if (number >= GATE_ROWS) return NULL;
    *row = &gate->rows[number], (*row)->size = size;
    __atomic_store_n(&(*row)->kernel, kernel, __ATOMIC_RELEASE);
    return *row;
}

static int takes_ticket(struct gate_row *row, int may_thin) {
    uint64_t ticket = __atomic_load_n(&gate->ticket, __ATOMIC_ACQUIRE);
    const uint64_t due = ticket & ((UINT64_C(1) << TICKET_SHIFT) - 1);
    if (ticket >> TICKET_SHIFT != (uint64_t)(row - gate->rows) + 1 || row->passed_over < due ||
        !__atomic_compare_exchange_n(&gate->ticket, &ticket, 0, 0, __ATOMIC_ACQ_REL,
                                     __ATOMIC_RELAXED))
        return 0;
    row->picked_ns = host_ns(), row->picked_after = row->passed_over;
    row->picked_turn = may_thin ? gate->turn_of_ticket : 0;
    gate->sifted = row->picked_turn & SIFTED ? (uint64_t)row->kernel << 32 | row->picked_turn : 0;
    __atomic_store_n(&row->picks, row->picks + 1, __ATOMIC_RELEASE);
    return 1;
}

static struct admission decide(struct gate_row *row, uint64_t earlier, int may_thin) {
    if (earlier < gate->skip || earlier - gate->skip >= gate->count)
        return (struct admission){0, NO_SMS, row, &row->excluded};
    if (!gate->is_sampling) return (struct admission){1};
    if (earlier == gate->skip && gate->takes_new)
        return (struct admission){1, may_thin ? gate->turn_of_new : 0};
    if (takes_ticket(row, may_thin))
        return (struct admission){1, gate->sifted ? 0 : row->picked_turn};
    return (struct admission){0, NO_SMS, row, &row->passed_over};
}

int has_gate(void) { return pthread_once(&has_asked, ask_for_table), gate != NULL; }

struct admission admit(uint32_t kernel, uint64_t blocks, int may_thin) {
    struct admission admission = {1};
    if (has_gate() && gate->wants_standby) return (struct admission){0, NO_SMS};
    if (gate && gate->stands_open) gate->sifted = 0;
    if (!gate || gate->stands_open || kernel > MAX_KERNEL_ID || !blocks || blocks >> 63)
        return admission;
    pthread_mutex_lock(&counting);
    struct gate_row *row = row_of(kernel, blocks);
    if (row) {
        may_thin = may_thin && blocks >= FEWEST_BLOCKS_TO_THIN;
        admission = decide(row, kernels[kernel]->launches++, may_thin);
        ++*(admission.count ?: &row->probed);
    }
    pthread_mutex_unlock(&counting);
    return admission;
}

void count_as_probed(struct admission admission) {
    pthread_mutex_lock(&counting);
    if (admission.count) --*admission.count, ++admission.row->probed;
    pthread_mutex_unlock(&counting);
}

int give_turn(CUdeviceptr control, CUstream stream, uint32_t turn) {
    if (!control || !gate || !gate->is_sampling) return 0;
    // No warp changes these two, and a capture may be timing the launch.
    const uint64_t lasting = turn == NO_SMS ? control : gate->stands_open ? control + 1 : 0;
    if (lasting && gate->lasting_turn == lasting) return 1;
    static int has_said;
    if (turn == NO_SMS && !gate->wants_standby && !has_said++) {
        pthread_mutex_lock(&asking);
        ask(-1, NULL, "switched_off", "\"turn\":%u", turn);
        pthread_mutex_unlock(&asking);
    }
    gate->lasting_turn = lasting;
    return !CU(cuStreamWriteValue32, stream, control + TURN_AT, turn, 0);
}

int has_been_switched(void) {
    return has_gate() && gate->wants_standby != gate->is_on_standby;
}

// These two are for kerntrace/frontends/gate.py, which holds the GIL for both.
void kerntrace_use_gate(int file) { has_gate(), map_table(file); }

// A graph gets the probes, as any replay may be wanted.
int kerntrace_admit(uint32_t kernel, uint64_t blocks, CUstream stream, CUdeviceptr control) {
    CUstreamCaptureStatus capture;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (driver && (CU(cuStreamIsCapturing, stream, &capture) || capture)) return 1;
    const struct admission admission = admit(kernel, blocks, control != 0);
    if (admission.is_admitted && driver) give_turn(control, stream, admission.turn);
    return admission.is_admitted;
}

static void forget_the_parents_gate(void) {
    if (gate) munmap(gate, sizeof *gate);
    gate = NULL, kernels = NULL, has_asked = (pthread_once_t)PTHREAD_ONCE_INIT;
    pthread_mutex_init(&counting, NULL);
}

__attribute__((constructor)) static void start(void) {
    pthread_atfork(NULL, NULL, forget_the_parents_gate);
}
