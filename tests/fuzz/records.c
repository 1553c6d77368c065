// Drives all the C loops over records with whatever bytes it is given, and checks what must hold.
//
// `make fuzz` links it with libFuzzer. With -DREPLAY it is a program that takes input files.
#include <assert.h>
#include <stdio.h>

#include "../../kerntrace/decode/native/state.h"

int kt_check_chunk(const Piece *, int64_t, int64_t, int64_t, int64_t, void *);
bool kt_decode(Decoder *, Work *, const Request *, const int32_t *, int64_t);
void kt_clear_results(Work *);
Work *kt_new_work(void);
void kt_free_work(Work *);
Decoder *kt_new_decoder(const Source *);
void kt_free_decoder(Decoder *);
bool kt_copy_decoder(Decoder *, const Decoder *, Work *);
void kt_pack(const Piece *, int64_t, const uint64_t *, int64_t, int64_t, uint8_t *);
bool kt_unpack(const uint8_t *, int64_t, int64_t, int64_t, Piece *, uint64_t *, int64_t);
int64_t kt_encode_slices(const Warp *, const int64_t *, const int64_t *, int64_t, const Marker *,
                         int64_t, const int64_t *, const int64_t *, const int64_t *,
                         const uint8_t *, const int64_t *, int64_t, int64_t, uint8_t *, int64_t *);

enum {
    SMS = 2,
    SLOTS_PER_SM = 2,
    RINGS = SMS * SLOTS_PER_SM * LANES,
    MOST_PIECES = 7,
    MOST_CHUNKS = 3,
    PLANES = 9
};
static const Site SITES[] = {
    {0, START, 0, 0, true},   {0, EXIT, 0, 0, true},        {1, BEGIN, 0, 0, true},
    {1, END, 0, 0, true},     {2, BEGIN, 5, 2, true},       {2, END, 0, 0, true},
    {3, MARK, 2, 1, true},    {4, ROLE, 0, 0, true},        {5, WAIT, 0, 0, false},
    {0, RESUME, 0, 0, false}, {6, ASYNC_BEGIN, 2, 1, true}, {7, COUNTER, 4, 1, true},
};
enum { SITE_COUNT = sizeof SITES / sizeof *SITES };
static const Kernel KERNELS[] = {{0}, {1, 2, 10, true, true, true}, {2, 2, 5, false, false, false}};
static const int32_t ALL_SMS[SMS] = {0, 1};

typedef struct {
    const uint8_t *at, *end;
    int64_t written[RINGS];
    uint32_t tick, round;
} Input;

static uint64_t take(Input *input, int bytes) {
    uint64_t value = 0;
    for (int at = 0; at < bytes && input->at < input->end; at++)
        value |= (uint64_t)*input->at++ << 8 * at;
    return value;
}

// Most records take two bytes, so that a small change of the input is a small change of the story.
static uint64_t take_record(Input *input, int64_t position) {
    const uint32_t what = take(input, 1), how = take(input, 1), tag = what % 32;
    if (tag == 31) return take(input, 8);
    const bool is_data = tag >= TAG_PAYLOAD && tag <= TAG_GRID;
    const uint32_t lanes = what >> 6 == 3 ? how % LANES : (LANES - 1) >> (what >> 6);
    if (!is_data) input->tick += what & 32 ? take(input, 4) : how % 4 * (how >> 6);
    const uint32_t fields =
        tag << SITE_SHIFT |
        (is_data ? how % 4 << 1 | 1 : lanes << LANES_SHIFT | (how * 37 & CYCLE_MASK));
    return (uint64_t)(fields + (uint32_t)position * LAP_STEP) << 32 |
           (is_data ? how >> 6 : input->tick);
}

static void check_packing(const Piece *pieces, int64_t count, const uint64_t *records,
                          int64_t total, int64_t rate) {
    uint8_t *planes = malloc(count * sizeof(Piece) + total * PLANES + 1);
    Piece *same_pieces = malloc(count * sizeof(Piece));
    uint64_t *same_records = malloc(total * sizeof(uint64_t) + 1);
    kt_pack(pieces, count, records, total, rate, planes);
    assert(kt_unpack(planes, count, total, rate, same_pieces, same_records, INT64_MAX));
    assert(!memcmp(pieces, same_pieces, count * sizeof(Piece)) &&
           !memcmp(records, same_records, total * sizeof(uint64_t)));
    planes[rate % (count * sizeof(Piece))] ^= (uint8_t)(rate >> 8);
    kt_unpack(planes, count, total, rate, same_pieces, same_records, rate % RINGS);
    free(planes);
    free(same_pieces);
    free(same_records);
}

// Return false if it is refused. Each array is just as large as it says, so that any excess shows.
static bool take_chunk(Input *input, Feed *feed) {
    const uint32_t options = take(input, 1);
    const int64_t count = 1 + options % MOST_PIECES;
    Piece *pieces = calloc(count, sizeof(Piece));
    uint64_t *records = NULL, *starts = calloc(SMS + 1, sizeof(uint64_t));
    int64_t total = 0, written[RINGS];
    memcpy(written, input->written, sizeof written);
    for (Piece *piece = pieces; piece < pieces + count; piece++) {
        const uint32_t where = take(input, 1), who = take(input, 1);
        piece->ring = (piece > pieces ? piece[-1].ring : 0) + (where & 64 ? where % 64 : where % 3);
        piece->count = take(input, 1);
        piece->overwritten = where & 128 ? take(input, 1) : 0;
        piece->position = written[piece->ring % RINGS] + piece->overwritten;
        if (who == 255) {
            piece->position = take(input, 8);
            piece->overwritten = take(input, 8);
        }
        piece->identity[0] = who >> 6;
        piece->identity[3] = who % 4 << WARP_BITS | who / 4 % 4;
        records = realloc(records, (total + piece->count) * sizeof *records + 1);
        for (uint32_t at = 0; at < piece->count; at++)
            records[total++] = take_record(input, plus(piece->position, at));
        written[piece->ring % RINGS] =
            plus(MAX(written[piece->ring % RINGS], piece->position), piece->count) & INT64_MAX / 2;
    }
    check_packing(pieces, count, records, total, take(input, 2));
    input->round += options >> 7;
    const int64_t drained_ns =
        options & 64 ? take(input, 8) >> 3 : (int64_t)input->tick << TICK_SHIFT;
    *feed = (Feed){(uint64_t)pieces,
                   (uint64_t)records,
                   (uint64_t)starts,
                   drained_ns,
                   input->round,
                   true,
                   true};
    if (kt_check_chunk(pieces, count, total, SMS, SLOTS_PER_SM, starts) < 0) {
        free(pieces);
        free(records);
        free(starts);
        return false;
    }
    memcpy(input->written, written, sizeof written);
    return true;
}

static void check_encoding(const Work *work) {
    static const uint8_t texts[200 + 16];
    const int64_t bounds[] = {0, 0, 5, 200}, ends_here = -1, warps = work->warps.count,
                  block_bytes = 100;
    int64_t by_site[SITE_COUNT], *of_warps = calloc(2 * warps + 1, sizeof(int64_t));
    for (int site = 0; site < SITE_COUNT; site++) by_site[site] = site % 4 - 1;
    for (int64_t row = 0; row < warps; row++) {
        of_warps[row] = 1;
        of_warps[warps + row] = row % 2;
    }
    const size_t size = (warps + work->markers.count) * (64 + 195) + 16;
    uint8_t *bytes = malloc(size);
    int64_t *ends = malloc((size / block_bytes + 1) * sizeof *ends);
    kt_encode_slices(work->warps.at, of_warps, of_warps + warps, warps, work->markers.at,
                     work->markers.count, by_site, &ends_here, NULL, texts, bounds, 3, block_bytes,
                     bytes, ends);
    free(of_warps);
    free(bytes);
    free(ends);
}

static void check_results(const Work *work) {
    for (size_t at = 0; at < work->markers.count; at++) {
        const Marker *row = &work->markers.at[at];
        assert(row->warp >= 0 && (size_t)row->warp < work->warps.count &&
               (!at || row[-1].warp <= row->warp));
        const Warp *warp = &work->warps.at[row->warp];
        assert(warp->start_ns <= row->start_ns && row->start_ns <= row->end_ns &&
               row->end_ns <= warp->end_ns);
        assert(row->site >= 2 && row->site < SITE_COUNT && row->first <= row->last &&
               row->status <= BEGIN_LOST);
    }
    for (size_t at = 0; at < work->latest.count; at++) {
        bool is_live = false;
        for (size_t row = 0; row < work->remains.count; row++) {
            is_live |= work->remains.at[row].is_live &&
                       work->remains.at[row].slot == work->latest.at[at].warp;
        }
        assert(is_live);
    }
    check_encoding(work);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Input input = {data, data + size, {0}, 0, 0};
    const uint32_t mode = take(&input, 1);
    Source source = {0, 0, SMS, SLOTS_PER_SM, 32, 2000000, false, false};
    if (mode & 128) {  // anything that the reader lets through
        source.timer_origin_ns = (int64_t)take(&input, 8) / 2;
        source.step_ns = 32 + take(&input, 4) % ((1 << 30) - 32);
        source.clock_khz = 1 + take(&input, 4) % ((1 << 30) - 1);
        source.lacks_start = source.resumes = mode & 64;
    }
    uint32_t ordinals[2 * SMS * SLOTS_PER_SM] = {0};
    Request request = {.sites = (uint64_t)SITES,
                       .kernels = (uint64_t)KERNELS,
                       .kernel_count = 3,
                       .ordinals = mode & 1 ? (uint64_t)ordinals : 0,
                       .most_warps = mode & 32 ? 0 : 1000,
                       .precision = mode & 16 ? 9 : 63,
                       .tallies = (mode & 3) == 3,
                       .by_launch = mode & 8,
                       .gives_markers = mode & 4};
    static const int64_t grids[] = {(int64_t)1 << 32, (int64_t)1 << 32 | 2, (int64_t)2 << 32 | 1};
    if ((mode & 3) == 2) {
        request.grids = (uint64_t)grids;
        request.grid_count = mode >> 4 & 3;
    }
    request.most_held = !request.tallies && mode & 8 ? 2 : 0;
    Decoder *decoder = kt_new_decoder(&source);
    Work *work = kt_new_work();
    int64_t accounted = 0, slices_by_parts = 0, slices_by_cells = 0;
    for (; !request.is_last; request.segment++) {
        const uint32_t options = take(&input, 1);
        Feed feeds[MOST_CHUNKS];
        request.feed_count = 0;
        for (uint32_t left = options % (MOST_CHUNKS + 1); left--;)
            request.feed_count += take_chunk(&input, &feeds[request.feed_count]);
        request.feeds = (uint64_t)feeds;
        request.ripe_round = (int64_t)input.round - options / 4 % 4;
        request.is_last = input.at == input.end;
        if (options & 16) {
            Decoder *copy = kt_new_decoder(&source);
            assert(kt_copy_decoder(copy, decoder, work));
            kt_free_decoder(decoder);
            decoder = copy;
        }
        kt_clear_results(work);
        assert(kt_decode(decoder, work, &request, ALL_SMS, SMS));
        check_results(work);
        accounted += work->counts.kept;
        for (size_t at = 0; at < work->losses.count; at++) accounted += work->losses.at[at].records;
        for (size_t at = 0; at < work->parts.count; at++)
            slices_by_parts += work->parts.at[at].slices;
        for (size_t at = 0; at < work->cells.count; at++) {
            const Cell *cell = &work->cells.at[at];
            // An unnested slice is also in the cell of its duration, as is one of a launch.
            if (cell->value > UNNESTED) slices_by_cells += cell->count;
        }
        for (size_t at = 0; at < work->markers.count; at++)
            slices_by_cells += work->markers.at[at].action == ASYNC_BEGIN;
        for (Feed *feed = feeds; feed < feeds + request.feed_count; feed++) {
            free((void *)feed->pieces);
            free((void *)feed->records);
            free((void *)feed->sm_starts);
        }
    }
    for (int ring = 0; ring < RINGS; ring++) accounted -= input.written[ring];
    assert(source.lacks_start || !accounted);
    assert(!request.tallies || slices_by_parts == slices_by_cells);
    kt_free_decoder(decoder);
    kt_free_work(work);
    return 0;
}

#ifdef REPLAY
int main(int count, char **names) {
    static uint8_t data[1 << 20];
    while (--count) {
        FILE *file = fopen(names[count], "rb");
        assert(file);
        LLVMFuzzerTestOneInput(data, fread(data, 1, sizeof data, file));
        fclose(file);
    }
}
#endif
