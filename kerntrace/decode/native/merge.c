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
                          events[end].lane == events[first].lane;
             end++) {
            const int16_t cycle = events[end].fields & CYCLE_MASK;
            const bool is_timed = cycle || tag_of(events[end].fields) < FIRST_SITE;
            if (is_timed && order == NONE)
                for (size_t earlier = first; earlier < end; earlier++)
                    events[earlier].order = cycle;
            events[end].order = order = is_timed ? cycle : order;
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
        if (at && event[-1].lane == event->lane) event->order = MAX(event->order, event[-1].order);
        is_sorted &= !at || event[-1].order <= event->order;
    }
    if (!is_sorted) qsort(events, count, sizeof *events, by_order);
}

static void merge(Work *work) {
    const Event *main = work->mains.at, *sides = work->sides.at;
    const size_t mains = work->mains.count, count = mains + work->sides.count;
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

static void take_runs_apart(Work *work, Slot *slot) {
    ASSIGN(work, work->old_runs, work->runs);
    ASSIGN(work, work->sides, slot->waiting);
    work->mains.count = 0;
    for (uint32_t number = 0; number < work->runs.count; number++) {
        const Run *run = &work->runs.at[number];
        Events *events = run->lane ? &work->sides : &work->mains;
        int64_t position = run->position;
        for (uint32_t at = run->first; at < run->end; position += size_of(work->fields.at[at++])) {
            const uint32_t fields = work->fields.at[at];
            *APPEND(work, *events) = (Event){work->ns.at[at],
                                             position,
                                             size_of(fields) > 1 ? work->payloads.at[at] : 0,
                                             fields,
                                             run->lane ? run->round : number,
                                             0,
                                             run->lane};
        }
    }
    slot->waiting.count = work->runs.count = work->ns.count = 0;
}

// Put an event in a run again, unless its warp's kernel has no such site.
static void keep(Work *work, const Event *event, const Run *owner) {
    const uint32_t tag = tag_of(event->fields), at = (uint32_t)work->ns.count;
    if ((int32_t)tag - FIRST_SITE >= owner->who.kernel->sites) return;
    Run *run = at ? &work->runs.at[work->runs.count - 1] : NULL;
    if (!run || run->lane != event->lane || run->position + run->records != event->position ||
        tag == TAG_START || tag_of(work->fields.at[at - 1]) == TAG_EXIT ||
        !is_same_warp(run->who.identity, owner->who.identity)) {
        run = APPEND(work, work->runs);
        *run =
            (Run){.who = owner->who, .position = event->position, .first = at, .lane = event->lane};
    }
    run->records += size_of(event->fields);
    run->end = at + 1;
    run->drained_ns = owner->drained_ns;
    work->ns.at[at] = event->ns;
    work->fields.at[at] = event->fields;
    work->payloads.at[at] = event->payload;
    work->ns.count++;
}

// A side event belongs to the warp of the main event before it. If the main ring has a gap there,
// another warp may have come and gone, unless the same one is on both sides. An event that no warp
// adopts is counted as lost, by the gap that it leaves.
static void adopt(Work *work, Slot *slot) {
    const Event *after = work->merged.at, *end = after + work->merged.count;
    Run running = {.who.kernel = &slot->kernel, .drained_ns = slot->warp.drained_ns};
    memcpy(running.who.identity, slot->identity, sizeof slot->identity);
    const Run *before = slot->warp.is_open ? &running : NULL;
    bool has_exited = slot->led_out;
    int64_t expected = slot->main.expected;
    for (const Event *event = work->merged.at; event < end; event++) {
        if (!event->lane) {
            keep(work, event, before = &work->old_runs.at[event->run]);
            expected = event->position + size_of(event->fields);
            has_exited = tag_of(event->fields) == TAG_EXIT;
            continue;
        }
        while (after < end && (after < event || after->lane)) after++;
        bool is_adopted =
            before && tag_of(event->fields) != TAG_START && event->ns >= slot->coarse_ns;
        if (after < end && after->position > expected) {
            is_adopted =
                is_adopted && tag_of(after->fields) != TAG_START && !has_exited &&
                is_same_warp(before->who.identity, work->old_runs.at[after->run].who.identity);
        } else if (after == end && !work->request->is_last) {
            const bool may_be_preceded =
                event->run > work->request->ripe_round ||
                (slot->main.written > expected && end - event < MOST_WAITING);
            if (may_be_preceded || slot->waiting.count) {
                *APPEND(work, slot->waiting) = *event;
                continue;
            }
        }
        if (is_adopted)
            keep(work, event, before);
        else if (work->source->resumes && !slot->has_begun && !before)
            slot->sides[event->lane].expected = event->position + size_of(event->fields);
    }
}

static void sort(Events *events, int (*compare)(const void *, const void *)) {
    for (size_t at = 1; at < events->count; at++) {
        if (compare(&events->at[at - 1], &events->at[at]) > 0) {
            qsort(events->at, events->count, sizeof(Event), compare);
            return;
        }
    }
}

// Whatever the times say, a ring's events must stay in their order, or its gaps would be
// miscounted.
static void keep_ring_order(Slot *slot, Events *sides) {
    for (Event *event = sides->at; event < sides->at + sides->count; event++) {
        if (event > sides->at && event->lane == event[-1].lane && event->ns < event[-1].ns) {
            event->ns = event[-1].ns;
            slot->is_disordered = true;
        }
    }
}

void merge_rings(Work *work, Slot *slot) {
    take_runs_apart(work, slot);
    sort(&work->sides, by_ring);
    keep_ring_order(slot, &work->sides);
    borrow_cycles(work->sides.at, work->sides.count);
    borrow_cycles(work->mains.at, work->mains.count);
    sort(&work->sides, by_time);
    merge(work);
    (void)RESERVE(work, work->ns, work->merged.count);
    (void)RESERVE(work, work->fields, work->ns.room);
    (void)RESERVE(work, work->payloads, work->ns.room);
    adopt(work, slot);
}
