// Places each event within its step of the GPU's timer.
//
// The timer is true, and the same on every SM, but coarse. The cycle counter is fine, but its rate
// moves by a tenth within microseconds under load. So the timer bounds each time, and the counter
// only says where it falls within those bounds.
//
// An event is linked to the one before if they are close enough for the counter's few bits to tell
// how many cycles passed. Linked events are cut into short windows, each with its own line from
// cycles to time. Windows begin at no predictable place, so the loops use masks and not branches.
#include "state.h"

static const double SLOWEST = 0.5, FASTEST = 1.15;  // an SM's clock, as shares of its nominal rate
enum {
    WINDOW_STEPS = 64,
    LONGEST_SHIFT = 24,
    FASTEST_GHZ = 64
};  // the last two keep all in 32 bits
// Over this many steps, a window's own rate is as trustworthy as its slot's.
enum { EVEN_WEIGHT_STEPS = 8 };

// Sums from the slot's first event to a window's last.
typedef struct {
    uint64_t x, y, xx, xy;
    int64_t end;
} Sums;

// How far a window's line runs ahead of the timer, and behind it, as the bits of floats. Those
// that are not negative compare as their bits do.
typedef struct {
    int32_t ahead, behind;
} Spread;

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

// Give each event's distance from the one before, in cycles `x` and in nanoseconds `y`, and a mask
// that is 0 where a window begins. Return the slot's nanoseconds per cycle.
static inline double link_events(const Source *source, const int64_t *restrict ns,
                                 const uint32_t *restrict fields, size_t count, int32_t *restrict x,
                                 int32_t *restrict y, int32_t *restrict goes_on) {
    const int32_t step = source->step_ns;
    const double nominal = source->clock_khz / 1e6, prior = EVEN_WEIGHT_STEPS * (double)step;
    const float slowest = (float)MIN(SLOWEST * nominal, FASTEST_GHZ),
                fastest = (float)(FASTEST * nominal);
    const int window_shift =
        MIN(64 - __builtin_clzll((uint64_t)WINDOW_STEPS * step - 1), LONGEST_SHIFT);
    x[0] = y[0] = goes_on[0] = 0;
    for (size_t at = 1; at < count; at++) {
        const int64_t elapsed = ns[at] - ns[at - 1];
        y[at] = (int32_t)MIN(MAX(elapsed, -(1 << LONGEST_SHIFT)), 1 << LONGEST_SHIFT);
    }
    int64_t all_ns = 0, all_cycles = 0;
    for (size_t at = 1; at < count; at++) {
        const int32_t elapsed = MAX(y[at], 0);
        const int32_t fewest = (int32_t)((float)MAX(elapsed - step, 0) * slowest);
        const int32_t cycles =
            fewest + (int32_t)((fields[at] - fields[at - 1] - (uint32_t)fewest) & CYCLE_MASK);
        const float most = (float)(elapsed + step) * fastest;
        const int32_t is_linked =
            -((most < (float)(fewest + (int32_t)CYCLE_MASK + 1)) & ((float)cycles <= most));
        const int32_t before = ((int32_t)ns[at] & ((1 << window_shift) - 1)) - y[at];
        all_ns += elapsed & is_linked;
        all_cycles += cycles & is_linked;
        x[at] = cycles;
        goes_on[at] = is_linked & -(before >> window_shift == 0);
    }
    return (all_ns + prior) / (all_cycles + prior * nominal);
}

// Make `x` and `y` count from their window's start, and number the windows from 1.
static inline size_t sum_windows(int32_t *restrict x, int32_t *restrict y,
                                 const int32_t *restrict goes_on, int32_t *restrict window_of,
                                 size_t count, Sums *restrict sums) {
    Sums total = *sums = (Sums){0};
    int64_t cycles = 0, ns = 0, window = 0;
    for (size_t at = 0; at < count; at++) {
        x[at] = cycles = (cycles + x[at]) & goes_on[at] & INT32_MAX;
        y[at] = ns = (ns + y[at]) & goes_on[at];
        total.x += cycles;
        total.y += ns;
        total.xx += cycles * cycles;
        total.xy += cycles * ns;
        total.end++;
        window_of[at] = window += 1 + goes_on[at];
        sums[window] = total;
    }
    return window;
}

// A least-squares slope, drawn towards the slot's usual one as far as the window is short.
static inline float fit(const Sums *sums, const int32_t *cycles, double usual, double prior) {
    const double count = sums[1].end - sums->end, x = (int64_t)(sums[1].x - sums->x),
                 y = (int64_t)(sums[1].y - sums->y);
    const double xx = (int64_t)(sums[1].xx - sums->xx), xy = (int64_t)(sums[1].xy - sums->xy);
    const double slope = (count * xy - x * y) / MAX(count * xx - x * x, count);
    const double length = cycles[sums[1].end - 1] * usual, weight = length * length;
    return (float)(usual + weight / (weight + prior * prior) * (slope - usual));
}

typedef union {
    float value;
    int32_t bits;
} Float;

static inline bool is_in_order(const int64_t *ns, size_t count) {
    int64_t signs = 0;
    for (size_t at = 1; at < count; at++) signs |= ns[at] - ns[at - 1];
    return signs >= 0;
}

static void put_in_order(int64_t *ns, size_t count, int64_t latest) {
    for (size_t at = 0; at < count; at++) ns[at] = latest = MAX(latest, ns[at]);
}

// Refine the times of events that all have a cycle count. None ends up before `latest`.
VECTORISED static void refine(Work *work, int64_t *restrict ns, const uint32_t *restrict fields,
                              size_t count, int64_t latest) {
    const size_t room = count + 1, each = sizeof(Sums) + sizeof(Spread) + 6 * sizeof(int32_t);
    Sums *restrict sums = (Sums *)RESERVE(work, work->room, room * each);
    Spread *restrict spreads = (Spread *)(sums + room);
    int32_t *restrict x = (int32_t *)(spreads + room), *restrict y = x + room;
    int32_t *restrict goes_on = y + room, *restrict window_of = goes_on + room;
    Float *restrict ahead = (Float *)(window_of + room);
    float *restrict of_window = (float *)(ahead + room);
    const float step = (float)work->source->step_ns;

    const double usual = link_events(work->source, ns, fields, count, x, y, goes_on);
    const size_t windows = sum_windows(x, y, goes_on, window_of, count, sums);
    for (size_t at = 0; at < windows; at++)
        of_window[at + 1] = fit(&sums[at], x, usual, EVEN_WEIGHT_STEPS * (double)step);
#pragma GCC ivdep
    for (size_t at = 0; at < count; at++)
        ahead[at].value = (float)x[at] * of_window[window_of[at]] - (float)y[at];

    // The best offset centres a window's line within one step.
    Spread spread = {0, 0};
    for (size_t at = 0; at < count; at++) {
        spread.ahead = MAX(spread.ahead & goes_on[at], ahead[at].bits);
        spread.behind = MAX(spread.behind & goes_on[at], ahead[at].bits ^ INT32_MIN);
        spreads[window_of[at]] = spread;
    }
    for (size_t at = 1; at <= windows; at++) {
        of_window[at] = (step - (Float){.bits = spreads[at].ahead}.value +
                         (Float){.bits = spreads[at].behind}.value) /
                        2;
    }
#pragma GCC ivdep
    for (size_t at = 0; at < count; at++) {
        const float within = MIN(ahead[at].value + of_window[window_of[at]], step - 1);
        ns[at] += (int32_t)MAX(within, 0.0f);
    }
    if (ns[0] < latest || !is_in_order(ns, count)) put_in_order(ns, count, latest);
}

// An event with no cycle count goes to the middle of its step, as far as the order allows.
static void refine_among_waits(Work *work, int64_t latest) {
    const size_t count = work->ns.count;
    int64_t *ns = work->ns.at, *timed = SCRATCH(work, more_room, int64_t, 2 * count);
    uint32_t *fields = (uint32_t *)(timed + count);
    bool *has_cycle = (bool *)(fields + count);
    size_t found = 0;
    for (const Run *run = work->runs.at; run < work->runs.at + work->runs.count; run++) {
        for (size_t at = run->first; at < run->end; at++) {
            timed[found] = ns[at];
            fields[found] = work->fields.at[at];
            found += has_cycle[at] =
                site_in(work, run->who.kernel, tag_of(fields[found]))->has_cycle;
        }
    }
    if (found) refine(work, timed, fields, found, latest);
    int64_t ceiling = 0, step_ns = INT64_MIN;
    for (size_t at = count; at--;) {
        if (ns[at] != step_ns) {
            step_ns = ns[at];
            ceiling = step_ns + work->source->step_ns / 2;
        }
        if (has_cycle[at]) {
            ns[at] = timed[--found];
            ceiling = MIN(ceiling, ns[at]);
        } else {
            ns[at] = ceiling;
        }
    }
    put_in_order(ns, count, latest);
}

void refine_times(Work *work, Slot *slot) {
    int64_t *ns = work->ns.at;
    const size_t count = work->ns.count;
    slot->is_disordered |= ns[0] < slot->coarse_ns || !is_in_order(ns, count);
    slot->coarse_ns = ns[count - 1];
    work->counts.newest_ns = MAX(work->counts.newest_ns, slot->coarse_ns);
    bool has_waits = false;
    for (size_t at = 0; at < work->runs.count; at++)
        has_waits |= work->runs.at[at].who.kernel->has_waits;
    if (has_waits)
        refine_among_waits(work, slot->fine_ns);
    else
        refine(work, ns, work->fields.at, count, slot->fine_ns);
    slot->fine_ns = ns[count - 1];
}
