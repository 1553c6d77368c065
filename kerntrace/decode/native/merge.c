// Merges a slot's side rings into its main ring by time, and gives their events to warps.
#include "state.h"

// Beyond this many, side events stop waiting for a main ring that ends in a gap.
enum { MOST_WAITING = 4096, HALF_A_WRAP = 1 << (CYCLE_BITS - 1), LAST_IN_STEP = 1 << CYCLE_BITS };

#define COMPARE(a, b) \
    if ((a) != (b)) return (a) < (b) ? -1 : 1

static int by_ring(const void *left, const void *right) {
    const Event *a = left, *b = right;
    COMPARE(a->lane, b->lane);
    COMPARE(a->position, b->position);
    return 0;
}

static int by_time(const void *left, const void *right) {
    const Event *a = left, *b = right;
    COMPARE(a->ns, b->ns);
    return by_ring(a, b);
}

static int by_order(const void *left, const void *right) {
    const Event *a = left, *b = right;
    COMPARE(a->order, b->order);
    return by_ring(a, b);
}

// A wait has no cycle count, so it borrows that of a neighbour in its ring and its timer step.
static void borrow_cycles(Event *events, size_t count) {
    for (size_t first = 0, end; first < count; first = end) {
        int16_t order = NONE;
        for (end = first; end < count && events[end].ns == events[first].ns &&
                          events[end].lane == events[first].lane; end++) {
            const bool is_timed = events[end].cycle || events[end].site < FIRST_SITE;
            if (is_timed && order == NONE)
                for (size_t earlier = first; earlier < end; earlier++)
                    events[earlier].order = (int16_t)events[end].cycle;
            events[end].order = order = is_timed ? (int16_t)events[end].cycle : order;
        }
    }
}

// Order the events of one timer step by their cycle counts, which may wrap within it.
static void order_step(Event *events, size_t count) {
    int reference = NONE;
    bool is_sorted = true;
    for (size_t at = 0; at < count; at++) {
        Event *event = &events[at];
        reference = reference == NONE ? event->order : reference;
        event->order = event->order == NONE
                           ? LAST_IN_STEP
                           : (int16_t)((event->order - reference + HALF_A_WRAP) & CYCLE_MASK);
        is_sorted &= !at || event[-1].order <= event->order;
    }
    if (!is_sorted) qsort(events, count, sizeof *events, by_order);
}

static void merge(Work *work) {
    const Event *main = work->events.at, *sides = work->sides.at;
    const size_t mains = work->events.count, count = mains + work->sides.count;
    Event *merged = RESERVE(work, work->merged, count);
    size_t from_main = 0, from_sides = 0, done = 0;
    while (from_sides < work->sides.count) {
        const int64_t ns = sides[from_sides].ns;
        while (from_main < mains && main[from_main].ns < ns) merged[done++] = main[from_main++];
        const size_t step = done;
        while (from_main < mains && main[from_main].ns == ns) merged[done++] = main[from_main++];
        while (from_sides < work->sides.count && sides[from_sides].ns == ns)
            merged[done++] = sides[from_sides++];
        order_step(merged + step, done - step);
    }
    while (from_main < mains) merged[done++] = main[from_main++];
    work->merged.count = count;
}

// A side event belongs to the warp of the main event before it. If the main ring has a gap there,
// another warp may have come and gone, unless the same one is on both sides. An event that no warp
// adopts is counted as lost, by the gap that it leaves.
static void adopt(Work *work, Slot *slot) {
    const Event *merged = work->merged.at, *end = merged + work->merged.count;
    const Fragment *fragments = work->fragments.at;
    Event *next = RESERVE(work, work->events, work->merged.count);
    const Event *after = merged;
    uint32_t fragment = 0;  // that of the running warp
    bool has_before = slot->warp.is_open, has_exited = slot->led_out;
    int64_t expected = slot->main.expected;
    for (const Event *event = merged; event < end; event++) {
        if (!event->lane) {
            *next++ = *event;
            fragment = event->fragment, expected = event->position + event->size;
            has_before = true, has_exited = event->site == TAG_EXIT;
            continue;
        }
        while (after < end && (after < event || after->lane)) after++;
        bool is_adopted = has_before && event->site != TAG_START && event->ns >= slot->coarse_ns;
        if (after < end) {
            is_adopted &= after->position <= expected ||
                          (after->site != TAG_START && !has_exited &&
                           is_same_warp(&fragments[fragment], &fragments[after->fragment]));
        } else if (!work->request->is_last) {
            const bool may_be_preceded = event->fragment > work->request->ripe_round ||
                                         (slot->main.written > expected && end - event < MOST_WAITING);
            if (may_be_preceded || slot->waiting.count) {
                *APPEND(work, slot->waiting) = *event;
                continue;
            }
        }
        if (is_adopted) {
            *next = *event;
            next++->fragment = fragment;
        } else if (work->source->resumes && !slot->has_begun && !has_before) {
            slot->sides[event->lane].expected = event->position + event->size;
        }
    }
    work->events.count = next - work->events.at;
}

void merge_sides(Work *work, Slot *slot) {
    for (size_t at = 0; at < slot->waiting.count; at++) *APPEND(work, work->sides) = slot->waiting.at[at];
    slot->waiting.count = 0;
    Event *sides = work->sides.at;
    bool is_one_ring = true;
    for (size_t at = 1; at < work->sides.count; at++)
        is_one_ring &= sides[at].lane == sides->lane && by_time(&sides[at - 1], &sides[at]) < 0 &&
                       by_ring(&sides[at - 1], &sides[at]) < 0;
    if (!is_one_ring) qsort(sides, work->sides.count, sizeof(Event), by_ring);
    borrow_cycles(sides, work->sides.count);
    borrow_cycles(work->events.at, work->events.count);
    if (!is_one_ring) qsort(sides, work->sides.count, sizeof(Event), by_time);
    merge(work);
    adopt(work, slot);
}
