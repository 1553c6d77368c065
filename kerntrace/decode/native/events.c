// From records to events, each with its payload and its warp's identity, and the gaps between them.
#include "state.h"

// This many bad records in a row could hide one warp's end and the next one's START.
enum { WARP_BOUNDARY_RECORDS = TRAILER_RECORDS + 2, BAD = 0 };
// A record's time wraps every 137 s. It is taken to lie within 107 s before its drain, or, since
// the host's and the GPU's clocks drift apart, within 30 s after.
static const int64_t DRIFT_ALLOWANCE_NS = 30000000000;

static inline uint32_t tag_at(const Located *located, int64_t index) {
    if (index < 0 || index >= located->piece->count) return BAD;
    uint64_t record = located->records[index];
    uint32_t tag = without_lap_tag(record, located->piece->position + index) >> SITE_SHIFT;
    return record && tag < 1u << SITE_BITS ? tag : BAD;
}

static inline uint32_t extra_at(const Located *located, int64_t index) {
    uint32_t fields = without_lap_tag(located->records[index], located->piece->position + index);
    return (fields & ((1u << SITE_SHIFT) - 1)) >> 1;
}

// Give the events from `first` to `end` an identity, and return where the next event goes.
// With none, or one of an unknown kernel, they are of no use.
static inline Event *close_fragment(Work *work, const Located *located, Event *first, Event *end,
                                    const uint32_t *identity) {
    if (located->piece->ring % LANES || first == end) return end;
    const Kernel *kernels = (const Kernel *)work->request->kernels;
    uint32_t id = identity ? identity[3] >> WARP_BITS : 0;
    if (id >= work->request->kernel_count || !kernels[id].id) return first;
    Fragment *fragment = APPEND(work, work->fragments);
    memcpy(fragment->identity, identity, sizeof fragment->identity);
    fragment->kernel = kernels[id];
    fragment->drained_ns = located->feed->drained_ns;
    return end;
}

// Return the position of the piece's first record. Positions that go back are moved on.
static int64_t place_piece(Work *work, Ring *ring, const Located *located) {
    const Piece *piece = located->piece;
    if (!ring->has_pieces && work->source->lacks_start)
        ring->written = ring->expected = piece->position - piece->overwritten;
    int64_t position = MAX(piece->position, ring->written);
    // The rest of what is missing was in damaged chunks.
    ring->overwritten += MIN(position - ring->written, piece->overwritten);
    ring->written = position + piece->count;
    ring->drained_ns = located->feed->drained_ns;
    ring->has_pieces = true;
    return position;
}

// A fragment ends at a START and after a trailer. It takes its identity from its trailer or, if it
// ends the piece, from the piece.
void read_piece(Work *work, Slot *slot, const Located *located) {
    const Piece *piece = located->piece;
    const uint64_t *records = located->records;
    const unsigned lane = piece->ring % LANES;
    if (lane && !slot->sides) {
        slot->sides = allocate(work, LANES, sizeof(Ring));
        for (int each = 0; each < LANES; each++) slot->sides[each].wait = NONE;
    }
    const int64_t start = place_piece(work, ring_of(slot, lane), located), count = piece->count;
    const int64_t origin_ns = work->source->timer_origin_ns, written_at = piece->position;
    const int64_t latest = (origin_ns + located->feed->drained_ns + DRIFT_ALLOWANCE_NS) >> TICK_SHIFT;
    const int64_t latest_ns = latest * (1 << TICK_SHIFT) - origin_ns;

    Events *events = lane ? &work->sides : &work->events;
    Event *first = RESERVE(work, *events, events->count + count) + events->count, *next = first;
    uint32_t fragment = lane ? located->feed->round : (uint32_t)work->fragments.count;
    int64_t last_bad = -2, bad_in_a_row = 0;
    for (int64_t at = 0; at < count; at++) {
        const uint64_t record = records[at];
        const uint32_t fields = without_lap_tag(record, written_at + at);
        const uint32_t tag = record && !(fields >> LAP_SHIFT) ? fields >> SITE_SHIFT : BAD;
        if (RARELY(tag < FIRST_SITE) && tag != TAG_EXIT) {
            Event *before = next > first ? next - 1 : NULL;
            const bool follows = before && before->position + before->size == start + at;
            uint32_t trailer[4], *identity = NULL;
            bool closes = tag == TAG_START || (tag == TAG_GRID && at + 1 < count);
            if (tag == TAG_PAYLOAD || tag == TAG_PAYLOAD_HIGH) {
                const unsigned word = tag - TAG_PAYLOAD;
                if (follows && before->site >= FIRST_SITE && before->size == 1 + word) {
                    before->payload |= (uint64_t)(uint32_t)record << 32 * word;
                    before->size++;
                }
            } else if (tag == TAG_BLOCK_X && tag_at(located, at + 1) == TAG_BLOCK_YZ &&
                       tag_at(located, at + 2) == TAG_GRID) {
                for (int word = 0; word < TRAILER_RECORDS; word++)
                    trailer[word] = (uint32_t)records[at + word];
                trailer[3] = extra_at(located, at + 1) << WARP_BITS |
                             (extra_at(located, at) & ((1u << WARP_BITS) - 1));
                if (follows && before->site == TAG_EXIT) before->size += TRAILER_RECORDS;
                identity = trailer, closes = true, at += TRAILER_RECORDS - 1;
            } else if (tag == BAD) {
                bad_in_a_row = last_bad == at - 1 ? bad_in_a_row + 1 : 1, last_bad = at;
                // A trailer ends its fragment even if its last record is bad.
                const bool ends_trailer = tag_at(located, at - 1) == TAG_BLOCK_YZ ||
                                          tag_at(located, at - 2) == TAG_BLOCK_X ||
                                          tag_at(located, at - 3) == TAG_EXIT;
                closes = bad_in_a_row == WARP_BOUNDARY_RECORDS || (ends_trailer && at + 1 < count);
            }
            if (closes) {
                first = next = close_fragment(work, located, first, next, identity);
                fragment = lane ? fragment : (uint32_t)work->fragments.count;
            }
            if (tag != TAG_START) continue;
        }
        *next++ = (Event){
            .ns = latest_ns - ((int64_t)((uint32_t)latest - (uint32_t)record) << TICK_SHIFT),
            .position = start + at,
            .site = (int32_t)tag,
            .fragment = fragment,
            .cycle = fields & CYCLE_MASK,
            .lane = (uint8_t)lane,
            .lanes = (fields >> LANES_SHIFT & (LANES - 1)) + 1,
            .size = 1,
        };
    }
    events->count = close_fragment(work, located, first, next, piece->identity) - events->at;
}

static void add_loss(Work *work, Slot *slot, unsigned lane, int64_t start_ns, int64_t end_ns,
                     int64_t records) {
    *APPEND(work, work->losses) = (Loss){start_ns,         MAX(start_ns, end_ns), records,
                                         work->source->id, work->sm, work->slot * LANES + (int)lane};
    slot->has_side_loss |= lane > 0;
}

// Look up each event's site, drop those with none, and count what is missing between the rest.
// Return the rings that have a gap after the last event of an earlier segment.
uint32_t resolve_events(Work *work, Slot *slot) {
    Event *events = work->events.at, *next = events, *last_in_ring[LANES];
    const Fragment *fragments = work->fragments.at;
    const Site *sites = site_of(work, 0);
    uint32_t seen = 0, cut_rings = 0;
    int64_t coarse_ns = slot->coarse_ns, kept = 0, markers = 0;
    bool is_disordered = false;
    for (Event *event = events, *end = events + work->events.count; event < end; event++) {
        const Kernel *kernel = &fragments[event->fragment].kernel;
        const int32_t index = event->site - FIRST_SITE;
        if (RARELY(index >= kernel->sites)) continue;
        if (RARELY(next != event)) *next = *event;
        next->site = index < 0 ? next->site - TAG_START : kernel->first_site + index;
        const Site site = sites[next->site];
        next->action = site.action, next->name = site.name;
        next->payload_type = next->size == 1 + site.payload_records ? site.payload_type : 0;

        const unsigned lane = next->lane;
        Ring *ring = ring_of(slot, lane);
        if (RARELY(next->position > ring->expected)) {
            add_loss(work, slot, lane, ring->has_events ? ring->coarse_ns : next->ns, next->ns,
                     next->position - ring->expected);
            next->loss = (uint32_t)work->losses.count;
            if (seen >> lane & 1) last_in_ring[lane]->gap_follows = true;
            else cut_rings |= 1u << lane;
        }
        is_disordered |= next->ns < coarse_ns;
        ring->coarse_ns = coarse_ns = next->ns;
        ring->expected = next->position + next->size, ring->has_events = true;
        kept += next->size, markers += index >= 0;
        seen |= 1u << lane, last_in_ring[lane] = next++;
    }
    work->events.count = next - events;
    work->counts.kept += kept, work->counts.events += markers;
    work->counts.newest_ns = MAX(work->counts.newest_ns, coarse_ns);
    slot->coarse_ns = coarse_ns, slot->is_disordered |= is_disordered;
    return cut_rings;
}

void count_trailing_losses(Work *work, Slot *slot) {
    for (unsigned lane = 0; lane < (slot->sides ? LANES : 1); lane++) {
        const Ring *ring = ring_of(slot, lane);
        const int64_t ns = ring->has_events ? ring->coarse_ns : ring->drained_ns;
        if (ring->written > ring->expected)
            add_loss(work, slot, lane, ns, ns, ring->written - ring->expected);
        if (ring->overwritten)
            *APPEND(work, work->overflows) =
                (Overflow){ring->overwritten, work->source->id, work->slot * LANES + (int)lane};
    }
}
