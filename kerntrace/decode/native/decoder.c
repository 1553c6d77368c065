// What Python calls. kerntrace/decode/decoder.py says how.
#ifdef __linux__  // where a priority is a thread's own
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#endif

#include "state.h"

#define PUBLIC __attribute__((visibility("default")))

static const int64_t LONG_AGO = INT64_MIN / 2, MOST_RECORDS = (int64_t)1 << 48;
enum { LOW_PRIORITY = 10, PREFETCHED = 6, RECORDS_A_LINE = 8, HUGE_PAGE_BYTES = 2 << 20 };

typedef struct {
    uint32_t piece, record;
} SmStart;

void *allocate(Work *work, size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) longjmp(work->out_of_memory, 1);
    return memory;
}

void grow(Work *work, void *any, size_t count, size_t size) {
    AnyList list;
    memcpy(&list, any, sizeof list);
    list.room = MAX(count, list.room + list.room / 2);
    // Rows are numbered in 32 bits.
    list.at = size > 1 && list.room > INT32_MAX ? NULL : realloc(list.at, list.room * size);
    if (!list.at) longjmp(work->out_of_memory, 1);
    memcpy(any, &list, sizeof list);
#ifdef __linux__  // touching many small pages would cost more than filling them
    const uintptr_t start = (uintptr_t)list.at, page = -start % HUGE_PAGE_BYTES;
    if (list.room * size >= 2 * HUGE_PAGE_BYTES) {
        madvise((char *)list.at + page,
                (list.room * size - page) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    }
#endif
}

// Check a chunk's pieces against its size, and find where each SM's begin. Return -1 if they are
// impossible, and otherwise whether any ring had lost records.
PUBLIC int kt_check_chunk(const Piece *pieces, int64_t count, int64_t records, int64_t sms,
                          int64_t slots_per_sm, SmStart *starts) {
    const uint64_t rings_per_sm = (uint64_t)slots_per_sm * LANES;
    uint64_t total = 0, sm = 0;
    bool has_lost = false;
    for (int64_t at = 0; at < count; at++) {
        const Piece *piece = &pieces[at];
        if (!piece->count || piece->ring >= sms * rings_per_sm ||
            (at && piece->ring < piece[-1].ring) || piece->overwritten < 0 ||
            piece->overwritten > piece->position || piece->position >= MOST_RECORDS) {
            return -1;
        }
        while (piece->ring >= sm * rings_per_sm)
            starts[sm++] = (SmStart){(uint32_t)at, (uint32_t)total};
        total += piece->count;
        has_lost |= piece->overwritten > 0;
    }
    while (sm <= (uint64_t)sms) starts[sm++] = (SmStart){(uint32_t)count, (uint32_t)total};
    return total == (uint64_t)records ? has_lost : -1;
}

// Put an SM's pieces in order of slot, and otherwise as they came. `ends` says where each slot's
// do.
static size_t locate_pieces(Work *work, uint32_t *ends) {
    const Feed *feeds = (const Feed *)work->request->feeds,
               *last = feeds + work->request->feed_count;
    const uint32_t slots = work->source->slots_per_sm, first_slot = work->sm * slots;
    memset(ends, 0, (slots + 1) * sizeof *ends);
    for (int is_placing = 0; is_placing < 2; is_placing++) {
        for (const Feed *feed = feeds; feed < last; feed++) {
            const SmStart *start = (const SmStart *)feed->sm_starts + work->sm;
            const uint64_t *records = (const uint64_t *)feed->records + start->record;
            const Piece *piece = (const Piece *)feed->pieces + start->piece;
            for (uint32_t left = start[1].piece - start->piece; left--; records += piece++->count) {
                const uint32_t slot = piece->ring / LANES - first_slot;
                if (!(piece->ring % LANES ? feed->gives_sides : feed->gives_main)) continue;
                if (!is_placing)
                    ends[slot + 1]++;
                else
                    work->pieces.at[ends[slot]++] = (Located){piece, records, feed};
            }
        }
        for (uint32_t slot = 0; !is_placing && slot < slots; slot++) ends[slot + 1] += ends[slot];
        (void)RESERVE(work, work->pieces, ends[slots] + 1);
    }
    return work->pieces.count = ends[slots];
}

static void decode_slot(Work *work, Slot *slot, const Located *piece, const Located *end) {
    const bool was_disordered = slot->is_disordered;
    work->ns.count = work->runs.count = 0;
    work->is_irregular = slot->waiting.count;
    // Short pieces lie in as many chunks, too many for the processor to foresee.
    for (const Located *last = work->pieces.at + work->pieces.count; piece < end; piece++) {
        if (piece + PREFETCHED < last) {
            __builtin_prefetch(piece[PREFETCHED].records + RECORDS_A_LINE - 1);
            __builtin_prefetch(piece[PREFETCHED].records);
        }
        read_piece(work, slot, piece);
    }
    if (work->is_irregular) merge_rings(work, slot);
    const uint32_t cut_rings = find_gaps(work, slot);
    if (work->ns.count) refine_times(work, slot);
    if (work->request->is_last) count_trailing_losses(work, slot);
    follow_warps(work, slot, cut_rings);
    if (work->request->is_last && work->request->tallies) {
        ((uint32_t *)
             work->request->ordinals)[work->source->sms * work->source->slots_per_sm + work->slot] =
            slot->ordinal;
    }
    work->counts.disordered_slots += slot->is_disordered && !was_disordered;
}

static void decode_sm(Work *work, Sm *sm) {
    const int32_t slots = work->source->slots_per_sm;
    uint32_t ends[UINT8_MAX + 2];
    if (!locate_pieces(work, ends) && !sm->slots) return;
    if (!sm->slots) {
        sm->slots = allocate(work, slots, sizeof(Slot));
        for (int32_t at = 0; at < slots; at++)
            sm->slots[at].coarse_ns = sm->slots[at].fine_ns = LONG_AGO;
    }
    work->on_sm.count = 0;
    for (int32_t at = 0; at < slots; at++) {
        Slot *slot = &sm->slots[at];
        const Located *first = work->pieces.at + (at ? ends[at - 1] : 0),
                      *end = work->pieces.at + ends[at];
        work->slot = work->sm * slots + at;
        if (first < end || slot->warp.is_open || slot->waiting.count || work->request->is_last)
            decode_slot(work, slot, first, end);
    }
    if (work->request->tallies) give_parts(work, sm);
}

typedef struct {
    Decoder *decoder;
    Work *work;
    const int32_t *sms;
    int64_t count;
} Call;

// A list that grew bit by bit would touch three times the memory. Most markers take two records.
static void make_room_for_markers(const Call *call) {
    const Request *request = call->work->request;
    size_t records = 0;
    for (int64_t feed = 0; feed < request->feed_count; feed++) {
        const SmStart *starts = (const SmStart *)((const Feed *)request->feeds)[feed].sm_starts;
        for (const int32_t *sm = call->sms; sm < call->sms + call->count; sm++)
            records += starts[*sm + 1].record - starts[*sm].record;
    }
    (void)RESERVE(call->work, call->work->markers, call->work->markers.count + records / 2 + 1);
}

// Return NULL if memory ran out.
static void *decode_sms(void *argument) {
    const Call *call = argument;
    if (setjmp(call->work->out_of_memory)) return NULL;
    if (call->work->request->gives_markers) make_room_for_markers(call);
    for (int64_t at = 0; at < call->count; at++)
        decode_sm(call->work, &call->decoder->sms[call->work->sm = call->sms[at]]);
    give_cells(call->work);
    return argument;
}

#ifdef __linux__
static void *decode_politely(void *argument) {
    setpriority(PRIO_PROCESS, 0, LOW_PRIORITY);
    return decode_sms(argument);
}
#endif

// Feed a segment to some SMs, and add to the results. Return false if memory ran out.
PUBLIC bool kt_decode(Decoder *decoder, Work *work, const Request *request, const int32_t *sms,
                      int64_t count) {
    work->source = &decoder->source;
    work->request = request;
    Call call = {decoder, work, sms, count};
#ifdef __linux__
    // A thread of low priority must never hold Python's lock, or the drain would wait for it.
    pthread_t thread;
    void *result = NULL;
    if (request->is_polite && !pthread_create(&thread, NULL, decode_politely, &call)) {
        pthread_join(thread, &result);
        return result;
    }
#endif
    return decode_sms(&call);
}

PUBLIC void kt_clear_results(Work *work) {
    work->warps.count = work->markers.count = work->losses.count = work->parts.count = 0;
    work->cells.count = work->remains.count = work->latest.count = work->overflows.count = 0;
    work->unusual.count = 0;
    work->counts = (Counts){.newest_ns = LONG_AGO};
}

PUBLIC Counts *kt_counts(Work *work) { return &work->counts; }

PUBLIC void kt_free_work(Work *work) {
    for (int at = 0; at < LISTS; at++) {
        AnyList list;
        memcpy(&list, (char *)work + at * sizeof list, sizeof list);
        free(list.at);
    }
    free(work);
}

// Even an empty list has an address, since C allows no arithmetic on a null pointer.
PUBLIC Work *kt_new_work(void) {
    Work *work = calloc(1, sizeof(Work));
    for (int at = 0; work && at < LISTS; at++) {
        const AnyList list = {malloc(1), 0, 0};
        memcpy((char *)work + at * sizeof list, &list, sizeof list);
        if (!list.at) {
            kt_free_work(work);
            work = NULL;
        }
    }
    return work;
}

PUBLIC Decoder *kt_new_decoder(const Source *source) {
    Decoder *decoder = calloc(1, sizeof(Decoder) + source->sms * sizeof(Sm));
    if (decoder) decoder->source = *source;
    return decoder;
}

PUBLIC void kt_free_decoder(Decoder *decoder) {
    for (Sm *sm = decoder->sms; sm < decoder->sms + decoder->source.sms; sm++) {
        for (int32_t at = 0; sm->slots && at < decoder->source.slots_per_sm; at++) {
            Slot *slot = &sm->slots[at];
            free(slot->sides);
            free(slot->waiting.at);
            free(slot->markers.at);
            free(slot->episodes.at);
        }
        free(sm->slots);
        free(sm->exited.at);
    }
    free(decoder);
}

// Give a new decoder the state of another. Return false if memory ran out.
PUBLIC bool kt_copy_decoder(Decoder *to, const Decoder *from, Work *work) {
    if (setjmp(work->out_of_memory)) return false;
    for (int32_t sm = 0; sm < from->source.sms; sm++) {
        if (!from->sms[sm].slots) continue;
        ASSIGN(work, to->sms[sm].exited, from->sms[sm].exited);
        to->sms[sm].slots = allocate(work, from->source.slots_per_sm, sizeof(Slot));
        for (int32_t at = 0; at < from->source.slots_per_sm; at++) {
            const Slot *slot = &from->sms[sm].slots[at];
            Slot *copy = &to->sms[sm].slots[at];
            *copy = *slot;
            copy->sides = NULL;
            copy->waiting = (Events){0};
            copy->markers = (Markers){0};
            copy->episodes.at = NULL;
            copy->episodes.room = 0;
            if (slot->sides) {
                copy->sides =
                    memcpy(allocate(work, LANES, sizeof(Ring)), slot->sides, LANES * sizeof(Ring));
            }
            ASSIGN(work, copy->waiting, slot->waiting);
            ASSIGN(work, copy->markers, slot->markers);
            ASSIGN(work, copy->episodes, slot->episodes);
        }
    }
    return true;
}
