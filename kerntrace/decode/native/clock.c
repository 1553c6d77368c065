// Places each event within its step of the GPU's timer.
//
// The timer is true, and the same on every SM, but coarse. The cycle counter is fine, but its rate
// moves by a tenth within microseconds under load. So the timer bounds each time, and the counter
// only says where it falls within those bounds.
//
// An event is linked to the one before if they are close enough for the counter's few bits to tell
// how many cycles passed. Linked events are cut into short windows, each with its own line from
// cycles to time.
#include "state.h"

static const double SLOWEST = 0.5, FASTEST = 1.15;  // an SM's clock, as shares of its nominal rate
enum { WINDOW_STEPS = 64, LONGEST_NS = 1 << 24 };
// Over this many steps, a window's own rate is as trustworthy as its slot's.
enum { EVEN_WEIGHT_STEPS = 8 };

typedef struct {
    Event *event;
    float cycles, ns;  // since its window began
} Point;

static inline bool has_cycle(const Event *event) {
    return event->action != WAIT && event->action != RESUME;
}

// Fill in the points and where each window starts. Return the slot's nanoseconds per cycle.
static double link_events(Work *work, Point *points, uint32_t *starts, size_t *windows) {
    const int32_t step = work->source->step_ns;
    const double nominal = work->source->clock_khz / 1e6, prior = EVEN_WEIGHT_STEPS * (double)step;
    const float slowest = (float)(SLOWEST * nominal), fastest = (float)(FASTEST * nominal);
    const int window_shift = 64 - __builtin_clzll((uint64_t)WINDOW_STEPS * step - 1);
    int64_t last_ns = 0, window_ns = 0, in_window = 0, all_ns = 0, all_cycles = 0;
    uint32_t last_cycle = 0, count = 0;
    size_t window = 0;
    for (Event *event = work->events.at, *end = event + work->events.count; event < end; event++) {
        if (!has_cycle(event)) continue;
        const int64_t ns = event->ns, elapsed = MIN(MAX(ns - last_ns, 0), LONGEST_NS);
        const int64_t fewest = (int64_t)((float)MAX(elapsed - step, 0) * slowest);
        const int64_t cycles = fewest + ((event->cycle - last_cycle - fewest) & CYCLE_MASK);
        const double most = (float)(elapsed + step) * fastest;
        // These are masks and not branches, since windows begin at no predictable place.
        const int64_t is_linked = -(int64_t)((most < fewest + CYCLE_MASK + 1) & (cycles <= most) & (count > 0));
        const int64_t goes_on = is_linked & -(int64_t)!((ns ^ last_ns) >> window_shift);
        all_ns += elapsed & is_linked, all_cycles += cycles & is_linked;
        in_window = (in_window + cycles) & goes_on;
        window_ns = (window_ns & goes_on) | (ns & ~goes_on);
        starts[window] = count, window += 1 + goes_on;
        points[count++] = (Point){event, (float)in_window, (float)(ns - window_ns)};
        last_ns = ns, last_cycle = event->cycle;
    }
    starts[window] = count, *windows = window;
    return (all_ns + prior) / (all_cycles + prior * nominal);
}

static inline float ns_per_cycle(const Point *points, size_t count, double usual, double prior) {
    double x = 0, y = 0, xx = 0, xy = 0;
    for (size_t at = 1; at < count; at++) {
        const double cycles = points[at].cycles, ns = points[at].ns;
        x += cycles, y += ns, xx += cycles * cycles, xy += cycles * ns;
    }
    const double slope = (count * xy - x * y) / MAX(count * xx - x * x, (double)count);
    const double length = points[count - 1].cycles * usual, weight = length * length;
    return (float)(usual + weight / (weight + prior * prior) * (slope - usual));
}

// An event with no cycle count goes to the middle of its step, as far as the order allows.
static void place_the_untimed(Work *work, const int64_t *coarse) {
    Event *events = work->events.at;
    int64_t ceiling = 0;
    for (size_t at = work->events.count; at--;) {
        if (at + 1 == work->events.count || coarse[at] != coarse[at + 1])
            ceiling = coarse[at] + work->source->step_ns / 2;
        if (has_cycle(&events[at])) ceiling = MIN(ceiling, events[at].ns);
        else events[at].ns = ceiling;
    }
}

void refine_times(Work *work, Slot *slot) {
    const size_t count = work->events.count;
    Event *events = work->events.at;
    Point *points = SCRATCH(work, room, Point, count);
    int64_t *coarse = SCRATCH(work, more_room, int64_t, 2 * count);
    uint32_t *starts = (uint32_t *)(coarse + count);
    size_t windows;
    const double usual = link_events(work, points, starts, &windows);
    const bool has_untimed = starts[windows] < count;
    for (size_t at = 0; has_untimed && at < count; at++) coarse[at] = events[at].ns;

    const int32_t step = work->source->step_ns;
    int64_t latest = slot->fine_ns;
    for (size_t window = 0; window < windows; window++) {
        Point *first = points + starts[window], *end = points + starts[window + 1];
        const float rate = ns_per_cycle(first, end - first, usual, EVEN_WEIGHT_STEPS * (double)step);
        // How far the line runs ahead of the timer. The best offset centres that within one step.
        float most = 0, least = 0;
        for (Point *point = first; point < end; point++) {
            const float ahead = point->ns = point->cycles * rate - point->ns;
            most = MAX(ahead, most), least = MIN(ahead, least);
        }
        const float offset = ((float)step - most - least) / 2, last = (float)(step - 1);
        for (Point *point = first; point < end; point++) {
            float ahead = point->ns + offset;
            ahead = MAX(ahead, 0.0f), ahead = MIN(ahead, last);
            const int64_t ns = point->event->ns + (int32_t)ahead;
            point->event->ns = latest = MAX(latest, ns);
        }
    }
    if (has_untimed) {
        place_the_untimed(work, coarse);
        latest = slot->fine_ns;
        for (size_t at = 0; at < count; at++) events[at].ns = latest = MAX(latest, events[at].ns);
    }
    slot->fine_ns = latest;
}
