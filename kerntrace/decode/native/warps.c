// Divides a slot's events into warps, and pairs the begins and ends that plainly belong together.
//
// For one name, an episode lasts until no lane has it open. Within one, ends are matched to begins
// on a stack for each stretch of each ring. Where both have as many lanes, the range is complete.
// pairing.c sees to the rest. A wait lasts until the next event in its ring.
#include "state.h"

// The kernels that name roles usually do so early, and what comes before must count for the role.
enum { MARKERS_AWAITING_A_ROLE = 64 };

static inline bool has_exited(const Slot *slot) {
    return slot->warp.has_start ? slot->lanes_left <= 0 : slot->led_out;
}

static inline void give_warp(Work *work, const Slot *slot, size_t markers_before) {
    if (work->markers.count > markers_before || (int64_t)work->warps.count < work->request->most_warps ||
        slot->fragment.kernel.has_keys)
        *APPEND(work, work->warps) = slot->warp;
}

static inline void end_warp(Work *work, Slot *slot, Markers *rows) {
    Warp *warp = &slot->warp;
    const size_t markers_before = work->markers.count;
    warp->has_exit = has_exited(slot), warp->is_open = false;
    if (RARELY(slot->unsettled)) settle_ranges(work, slot, rows, true);
    give_markers(work, slot, rows, true);
    give_warp(work, slot, markers_before);
    if (work->request->tallies) {
        tally_warp(work, warp);
        *APPEND(work, work->on_sm) = *warp;
    }
}

static inline void begin_warp(Work *work, Slot *slot, const Event *event, const Fragment *fragment) {
    // With no record missing, each warp follows on the exit of the one before.
    if (slot->has_begun && !event->loss && !(event->action == START && slot->led_out))
        slot->is_disordered = true;
    if (!slot->has_begun && !work->request->tallies && work->request->ordinals)
        slot->ordinal = ((const uint32_t *)work->request->ordinals)[work->slot];
    const uint32_t *identity = fragment->identity;
    slot->warp = (Warp){
        .start_ns = event->ns,
        .end_ns = event->ns,
        .slices = 1,
        .ordinal = slot->ordinal++,
        .segment = work->request->segment,
        .source = work->source->id,
        .sm = work->sm,
        .slot = work->slot,
        .kernel = fragment->kernel.id,
        .grid_id = identity[2],
        .block_x = identity[0],
        .block_y = (uint16_t)identity[1],
        .block_z = (uint16_t)(identity[1] >> 16),
        .warp = identity[3] & ((1u << WARP_BITS) - 1),
        .has_start = event->action == START,
        .is_open = true,
    };
    slot->has_begun = true, slot->led_out = slot->has_latest = false;
    slot->lanes_left = event->lanes, slot->events = 0, slot->unsettled = 0, slot->episodes.count = 0;
    for (unsigned lane = 0; lane < (slot->sides ? LANES : 1); lane++) {
        Ring *ring = ring_of(slot, lane);
        ring->wait = NONE, ring->stretch_row = 0, ring->has_left = ring->begins_in_gap = false;
    }
}

// What is open in a ring is known to last only until the ring's gap.
static void cut_ring(Slot *slot, Markers *rows, unsigned lane) {
    Ring *ring = ring_of(slot, lane);
    for (size_t at = ring->stretch_row; at < rows->count && !ring->has_left; at++) {
        Marker *row = &rows->at[at];
        if (row->stage == OPEN && row->lane == lane)
            row->stage = CUT, row->last = ring->last, row->end_ns = ring->last_ns;
    }
    ring->stretch_row = (int32_t)rows->count;
}

static void enter_after_gap(Work *work, Slot *slot, const Event *event) {
    const Loss *loss = &work->losses.at[event->loss - 1];
    Ring *ring = ring_of(slot, event->lane);
    slot->gaps++, ring->wait = NONE;
    if (event->action == START) return;
    slot->warp.lost += loss->records;
    if (!event->lane && slot->events)
        slot->warp.unseen_ns = plus(slot->warp.unseen_ns, loss->end_ns - loss->start_ns);
    ring->begins_in_gap = true, ring->stretch_first = slot->events, ring->stretch_ns = event->ns;
    for (size_t at = 0; at < slot->episodes.count; at++)
        slot->episodes.at[at].stacks &= ~(1u << event->lane);
}

static inline Marker *add_marker(const Slot *slot, Markers *rows, const Event *event, uint8_t stage) {
    Marker *row = &rows->at[rows->count++];
    *row = (Marker){
        .start_ns = event->ns,
        .end_ns = event->ns,
        .payload = event->payload,
        .before_ns = slot->warp.end_ns,
        .first = slot->events,
        .last = slot->events,
        .site = event->site,
        .below = NONE,
        .gaps = slot->gaps,
        .lanes = event->lanes,
        .lane = event->lane,
        .action = event->action,
        .payload_type = event->payload_type,
        .stage = stage,
        .nests = true,
    };
    return row;
}

static inline Episode *find_episode(Slot *slot, int32_t name) {
    for (size_t at = slot->episodes.count; at--;)
        if (slot->episodes.at[at].name == name) return &slot->episodes.at[at];
    return NULL;
}

static inline void begin_range(Work *work, Slot *slot, Markers *rows, const Event *event) {
    Episode *episode = find_episode(slot, event->name);
    Marker *row = add_marker(slot, rows, event, OPEN);
    if (!episode) {
        episode = APPEND(work, slot->episodes);
        episode->name = event->name, episode->since = slot->events;
        episode->stacks = 0, episode->lanes = 0;
    } else if (episode->stacks >> event->lane & 1) {
        row->below = episode->top[event->lane];
    }
    episode->top[event->lane] = (int32_t)(row - rows->at);
    episode->stacks |= 1u << event->lane, episode->lanes += event->lanes;
    slot->unsettled++;
}

static inline void end_range(Slot *slot, Markers *rows, const Event *event, const Ring *ring) {
    Episode *episode = find_episode(slot, event->name);
    Marker *begin = NULL;
    if (episode && episode->stacks >> event->lane & 1) {
        begin = &rows->at[episode->top[event->lane]];
        episode->top[event->lane] = begin->below;
        episode->stacks ^= (uint32_t)(begin->below == NONE) << event->lane;
    }
    if (begin && begin->lanes == event->lanes) {
        begin->stage = CLOSED, begin->last = slot->events, begin->end_ns = event->ns;
        slot->unsettled--;
    } else {
        // If it finds no begin, it is drawn from the gap that took that.
        Marker *stray = add_marker(slot, rows, event, STRAY);
        if (ring->begins_in_gap) stray->first = ring->stretch_first, stray->start_ns = ring->stretch_ns;
        slot->unsettled++;
    }
    if (episode && (episode->lanes -= event->lanes) <= 0) {
        const Episode *last = &slot->episodes.at[--slot->episodes.count];
        if (RARELY(episode != last)) *episode = *last;
    }
}

static void follow_events(Work *work, Slot *slot, Markers *rows) {
    uint32_t fragment = UINT32_MAX;
    bool owes_ordinal = work->request->tallies;
    (void)RESERVE(work, *rows, rows->count + work->events.count);
    for (const Event *event = work->events.at, *end = event + work->events.count; event < end; event++) {
        if (RARELY(event->fragment != fragment || slot->led_out)) {
            const Fragment *now = &work->fragments.at[fragment = event->fragment];
            if (!slot->warp.is_open || event->action == START || (slot->led_out && !event->lane) ||
                !is_same_warp(now, &slot->fragment)) {
                if (slot->warp.is_open) end_warp(work, slot, rows);
                begin_warp(work, slot, event, now);
            }
            slot->fragment = *now, slot->warp.drained_ns = now->drained_ns;
            if (owes_ordinal && !event->lane)
                ((uint32_t *)work->request->ordinals)[work->slot] = slot->warp.ordinal, owes_ordinal = false;
        }
        Ring *ring = &slot->main;
        if (RARELY(event->lane)) ring = &slot->sides[event->lane], slot->warp.is_split = true;
        if (RARELY(event->loss)) enter_after_gap(work, slot, event);
        if (ring->wait != NONE) {
            Marker *wait = &rows->at[ring->wait];
            wait->stage = CLOSED, wait->last = slot->events - 1, wait->end_ns = event->ns;
            ring->wait = NONE, slot->unsettled--;
        }
        if (event->action == BEGIN) {
            begin_range(work, slot, rows, event);
        } else if (event->action == END) {
            end_range(slot, rows, event, ring);
        } else if (event->action == WAIT) {
            ring->wait = (int32_t)rows->count, slot->unsettled++;
            add_marker(slot, rows, event, OPEN);
        } else if (event->action == EXIT) {
            slot->lanes_left -= event->lanes, slot->led_out |= !event->lane, ring->has_left = true;
        } else if (event->action == ROLE) {
            slot->warp.role = event->name;
        } else if (event->action >= MARK) {
            add_marker(slot, rows, event, CLOSED);
        }
        ring->last = slot->events++, ring->last_ns = slot->warp.end_ns = event->ns;
        if (RARELY(event->gap_follows)) cut_ring(slot, rows, event->lane);
    }
}

static bool may_be_running(const Slot *slot) {
    return !has_exited(slot) && !(slot->led_out && slot->has_side_loss);
}

// The segment is over. End the slot's warp if no more can come of it, or else give what is ready.
static void pause_warp(Work *work, Slot *slot, Markers *rows) {
    const Request *request = work->request;
    Warp *warp = &slot->warp;
    for (unsigned lane = 1; slot->sides && warp->is_split && lane < LANES; lane++)
        if (!has_exited(slot)) warp->drained_ns = MAX(warp->drained_ns, slot->sides[lane].drained_ns);
    const bool is_over = warp->has_start && has_exited(slot);
    const bool seems_over = !may_be_running(slot) && !work->events.count;
    if (request->is_last || ((is_over || seems_over) && !slot->waiting.count)) {
        // If its main ring ends in a gap, its exit may be among what was lost.
        warp->is_live = request->is_last && may_be_running(slot) && slot->main.written <= slot->main.expected;
        end_warp(work, slot, rows);
        return;
    }
    const bool awaits_role = request->ordinals && slot->fragment.kernel.has_roles &&
                             rows->count <= MARKERS_AWAITING_A_ROLE;
    const size_t markers_before = work->markers.count;
    if (work->events.count && !awaits_role && (int64_t)rows->count > 2 * request->most_held) {
        if (slot->unsettled) settle_ranges(work, slot, rows, false);
        give_markers(work, slot, rows, false);
        if (work->markers.count > markers_before) *APPEND(work, work->warps) = *warp;
    }
    if (request->tallies) *APPEND(work, work->on_sm) = *warp;
}

void follow_warps(Work *work, Slot *slot, uint32_t cut_rings) {
    // The thread's own memory is in the cache, but many held rows are not worth moving there.
    const bool stays = slot->markers.count > work->events.count;
    Markers *rows = stays ? &slot->markers : &work->rows;
    if (!stays) ASSIGN(work, work->rows, slot->markers);
    for (unsigned lane = 0; cut_rings && slot->warp.is_open && lane < LANES; lane++)
        if (cut_rings >> lane & 1) cut_ring(slot, rows, lane);
    if (work->events.count) follow_events(work, slot, rows);
    if (slot->warp.is_open) pause_warp(work, slot, rows);
    if (!stays) ASSIGN(work, slot->markers, work->rows);
    if (!slot->markers.count && slot->markers.room > MARKERS_AWAITING_A_ROLE) {
        free(slot->markers.at);
        slot->markers = (Markers){0};
    }
}
