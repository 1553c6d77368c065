// Encodes the begins and ends of warps and of the markers that nest in them, in order of time.
//
// Python encodes what each begin says. To keep the packets short, a slot's track is its sequence's
// default, and each time is the difference from the one before.
#include <string.h>

#include "../decode/native/rows.h"

#define PUBLIC __attribute__((visibility("default")))

// Tags in Trace, TracePacket and TrackEvent, and the last one's types.
enum {
    PACKET = 1 << 3 | 2,
    TIMESTAMP = 8 << 3,
    SEQUENCE = 10 << 3,
    EVENT = 11 << 3 | 2,
    TYPE = 9 << 3
};
enum { SLICE_BEGIN = 1, SLICE_END, INSTANT };
enum { FIRST_INSTANT_ACTION = 6, MOST_DEPTH = 256, WIDE_COPY = 16, SHORT_EVENT_BYTES = 100 };

typedef struct {
    const uint8_t *texts;
    const int64_t *bounds;  // text n lies between bounds n and n + 1
    uint8_t sequence;       // below 128
    int64_t block_bytes;
    uint8_t *start, *at, *block_limit;
    int64_t *block_ends, blocks;
    int64_t ns;
} Output;

static inline uint8_t *put_number(uint8_t *at, uint64_t value) {
    for (; value > 0x7F; value >>= 7) *at++ = (uint8_t)value | 0x80;
    *at++ = (uint8_t)value;
    return at;
}

static inline int number_bytes(uint64_t value) { return (70 - __builtin_clzll(value | 1)) / 7; }

static inline uint8_t *put_text(const Output *out, uint8_t *at, int64_t text) {
    const int64_t size = out->bounds[text + 1] - out->bounds[text];
    if (size <= WIDE_COPY)
        memcpy(at, out->texts + out->bounds[text], WIDE_COPY);
    else
        memcpy(at, out->texts + out->bounds[text], size);
    return at + size;
}

// Text 0 is empty. The time comes last, so that all that repeats is in one piece for the
// compressor.
static inline __attribute__((always_inline)) void put_event(Output *out, int64_t ns, uint8_t type,
                                                            int64_t text) {
    const uint64_t elapsed = ns > out->ns ? ns - out->ns : 0;
    const int64_t event_bytes = text ? 2 + out->bounds[text + 1] - out->bounds[text] : 2;
    // Most differences take one byte or two, and padding them all to two spares the compressor.
    const int time_bytes = elapsed < 1 << 14 ? 2 : number_bytes(elapsed);
    uint8_t *at = out->at;
    if (event_bytes < SHORT_EVENT_BYTES) {
        const uint8_t head[] = {
            PACKET, 5 + event_bytes + time_bytes, SEQUENCE, out->sequence, EVENT, event_bytes, TYPE,
            type};
        at = (uint8_t *)memcpy(at, head, sizeof head) + sizeof head;
    } else {
        *at++ = PACKET;
        at = put_number(at, 4 + number_bytes(event_bytes) + event_bytes + time_bytes);
        *at++ = SEQUENCE;
        *at++ = out->sequence;
        *at++ = EVENT;
        at = put_number(at, event_bytes);
        *at++ = TYPE;
        *at++ = type;
    }
    at = text ? put_text(out, at, text) : at;
    *at++ = TIMESTAMP;
    if (time_bytes == 2) {
        *at++ = (uint8_t)elapsed | 0x80;
        *at++ = (uint8_t)(elapsed >> 7);
    } else {
        at = put_number(at, elapsed);
    }
    out->at = at;
    out->ns += elapsed;
    if (at >= out->block_limit) {
        out->block_ends[out->blocks++] = at - out->start;
        out->block_limit = at + out->block_bytes;
    }
}

// Each warp has the number of its text, or -1 to be left out, and that of whole packets that switch
// to its slot, or 0. Markers are in order of warp, the outer first. They have their site's text,
// except for the `unusual` rows, which end in -1.
// Return the number of blocks, each of which is whole packets.
PUBLIC int64_t kt_encode_slices(const Warp *warps, const int64_t *warp_texts,
                                const int64_t *switches, int64_t warp_count, const Marker *markers,
                                int64_t marker_count, const int64_t *by_site,
                                const int64_t *unusual, const int64_t *of_unusual,
                                const uint8_t *texts, const int64_t *bounds, int64_t sequence,
                                int64_t block_bytes, uint8_t *bytes, int64_t *block_ends) {
    Output out = {texts, bounds, (uint8_t)sequence,   block_bytes,
                  bytes, bytes,  bytes + block_bytes, block_ends,
                  0,     0};
    const Marker *open[MOST_DEPTH], *marker = markers;
    for (int64_t row = 0; row < warp_count; row++) {
        const bool is_drawn = warp_texts[row] >= 0;
        if (switches[row]) {
            out.at = put_text(&out, out.at, switches[row]);
            out.ns = 0;
        }
        if (is_drawn) put_event(&out, warps[row].start_ns, SLICE_BEGIN, warp_texts[row]);
        int depth = 0;
        for (; marker_count && marker->warp == row; marker_count--, marker++) {
            const int64_t text = *unusual == marker - markers ? unusual++,
                          *of_unusual++                       : by_site[marker->site];
            if (text < 0) continue;
            while (depth && (open[depth - 1]->last < marker->first || depth == MOST_DEPTH))
                put_event(&out, open[--depth]->end_ns, SLICE_END, 0);
            const bool is_instant = marker->action >= FIRST_INSTANT_ACTION;
            put_event(&out, marker->start_ns, is_instant ? INSTANT : SLICE_BEGIN, text);
            open[depth] = marker;
            depth += !is_instant;
        }
        while (depth) put_event(&out, open[--depth]->end_ns, SLICE_END, 0);
        if (is_drawn) put_event(&out, warps[row].end_ns, SLICE_END, 0);
    }
    block_ends[out.blocks] = out.at - bytes;
    return out.blocks + 1;
}
