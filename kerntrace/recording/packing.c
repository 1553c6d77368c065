// Rearranges a chunk's pieces and records, with no loss, into bytes that deflate well.
//
// Each value becomes its difference from a like one before it, and the bytes of one significance
// are put together in a plane. docs/recording-format.md has the details.
#include <stdbool.h>
#include <string.h>

#include "pieces.h"

#define PUBLIC __attribute__((visibility("default")))

enum { PIECE_WORDS = sizeof(Piece) / 4, RECORD_PLANES = 9, CYCLE_BIAS = 127 };

// An event is predicted from the last event, and a data record from the last with its tag.
typedef struct {
    uint32_t low, cycle;
} Last;

static inline uint32_t kind_of(uint32_t fields) {
    const uint32_t tag = fields >> SITE_SHIFT;
    return tag - TAG_PAYLOAD <= TAG_GRID - TAG_PAYLOAD ? tag : 0;
}

static inline uint32_t predict(const Last *last, uint32_t kind, uint32_t ticks, uint32_t rate) {
    return last->cycle + (kind ? 0 : ticks * rate >> 8);
}

// The pieces' counts must add up to `total`. `rate` is in cycles for 256 ticks.
PUBLIC void kt_pack(const Piece *pieces, int64_t count, const uint64_t *records, int64_t total,
                    int64_t rate, uint8_t *restrict out) {
    uint32_t before[PIECE_WORDS] = {0}, words[PIECE_WORDS];
    for (int64_t at = 0; at < count; at++) {
        memcpy(words, &pieces[at], sizeof words);
        for (int byte = 0; byte < 4 * PIECE_WORDS; byte++) {
            out[byte * count + at] =
                (uint8_t)((words[byte / 4] - before[byte / 4]) >> byte % 4 * 8);
        }
        memcpy(before, words, sizeof words);
    }
    out += count * sizeof(Piece);
    Last lasts[TAG_GRID + 1] = {0};
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        for (uint32_t at = 0; at < piece->count; at++, records++, out++) {
            const uint32_t fields = without_lap_tag(*records, (uint32_t)piece->position + at);
            const uint32_t kind = kind_of(fields), cycle = fields & CYCLE_MASK;
            Last *last = &lasts[kind];
            const uint32_t ticks = (uint32_t)*records - last->low;
            const uint32_t predicted = predict(last, kind, ticks, rate);
            const uint32_t surprise =
                cycle ? 1 + ((cycle - predicted + CYCLE_BIAS) & CYCLE_MASK) : 0;
            *last = (Last){(uint32_t)*records, cycle ? cycle : predicted};
            const uint32_t lanes = fields >> LANES_SHIFT & (LANES - 1), site = fields >> SITE_SHIFT;
            const uint8_t bytes[RECORD_PLANES] = {ticks,       ticks >> 8, ticks >> 16,
                                                  ticks >> 24, surprise,   surprise >> 8,
                                                  lanes,       site,       site >> 8};
#pragma GCC unroll 9
            for (int plane = 0; plane < RECORD_PLANES; plane++) out[plane * total] = bytes[plane];
        }
    }
}

// Return false if the pieces do not have `total` records. Those from `end_ring` on are left unset.
PUBLIC bool kt_unpack(const uint8_t *restrict in, int64_t count, int64_t total, int64_t rate,
                      Piece *pieces, uint64_t *records, int64_t end_ring) {
    uint32_t words[PIECE_WORDS] = {0};
    int64_t claimed = 0;
    for (int64_t at = 0; at < count; at++) {
#pragma GCC unroll 40
        for (int byte = 0; byte < 4 * PIECE_WORDS; byte++)
            words[byte / 4] += (uint32_t)in[byte * count + at] << byte % 4 * 8;
        memcpy(&pieces[at], words, sizeof words);
        claimed += pieces[at].count;
    }
    if (claimed != total) return false;
    in += count * sizeof(Piece);
    Last lasts[TAG_GRID + 1] = {0};
    for (const Piece *piece = pieces; piece < pieces + count && piece->ring < end_ring; piece++) {
        uint32_t lap_tag = (uint32_t)piece->position * LAP_STEP;
        for (uint32_t left = piece->count; left--; in++, lap_tag += LAP_STEP) {
#define PLANE(number) ((uint32_t)in[number * total])
            const uint32_t ticks = PLANE(0) | PLANE(1) << 8 | PLANE(2) << 16 | PLANE(3) << 24;
            const uint32_t surprise = PLANE(4) | PLANE(5) << 8;
            const uint32_t fields =
                (PLANE(6) & (LANES - 1)) << LANES_SHIFT | (PLANE(7) | PLANE(8) << 8) << SITE_SHIFT;
            const uint32_t kind = kind_of(fields);
            Last *last = &lasts[kind];
            const uint32_t predicted = predict(last, kind, ticks, rate);
            const uint32_t cycle =
                surprise ? (surprise - 1 + predicted - CYCLE_BIAS) & CYCLE_MASK : 0;
            *last = (Last){last->low + ticks, cycle ? cycle : predicted};
            *records++ = (uint64_t)((fields | cycle) + lap_tag) << 32 | last->low;
        }
    }
    return true;
}
