"""Large made-up recordings: launches with a warp in each slot of an H100, and long timelines."""

from collections import Counter

import numpy as np

from kerntrace import ring_layout
from kerntrace.recording import format
from kerntrace.recording.format import (
    ACTIVITY,
    PIECE,
    ActivityKind,
    KernelInfo,
    ModuleInfo,
    Name,
    SourceInfo,
    range_name_id,
)
from kerntrace.recording.launch_log import LaunchCount, LaunchLog, Onset, Pick, Stratum
from kerntrace.recording.sites import Kind, Site
from kerntrace.recording.writer import RecordingWriter
from kerntrace.ring_layout import FIRST_SITE, LANES, SITE_SHIFT, WARP_BITS, Tag

SLOTS_PER_SM, WARPS_PER_BLOCK, KERNEL = 64, 8, 1
TIMER_ORIGIN = 1_800_000_000 * 10**9
BATCH_ROWS, LAUNCH_PERIOD_NS = 1024, 33_333
LAUNCH_CALL = Name(range_name_id("cudaLaunchKernel"), "cudaLaunchKernel")


def _source(sms):
    return SourceInfo(
        0, 1, 0, "made up", sms, SLOTS_PER_SM, 1 << 16, 1024, 32, 2_000_000, TIMER_ORIGIN
    )


def _module(kernel, name):
    sites = [Site(kind, "a", "k.cu", 1) for kind in (Kind.BEGIN, Kind.END)]
    return ModuleInfo(kernel, [KernelInfo(name, 10, 20, [])], sites)


def _add_launch(writer, ns, earlier, grid_id, kernel=KERNEL, waves=1):
    """`ns` has a row for each warp, slot by slot: its start, its ranges' ends and its exit.

    Each ring has taken `earlier` warps like these. Return when it was drained.
    """
    slot, wave = np.divmod(np.arange(len(ns)), waves)
    block, warp = np.divmod(wave * (len(ns) // waves) + slot, WARPS_PER_BLOCK)
    tags = np.array([Tag.START, *[FIRST_SITE, FIRST_SITE + 1] * (ns.shape[1] // 2 - 1), Tag.EXIT])
    count = len(tags) + ring_layout.TRAILER_RECORDS
    words = np.zeros((len(slot), count, 2), np.uint32)
    low, high = words[..., 0], words[..., 1]
    low[:, :-3] = (TIMER_ORIGIN + ns) >> ring_layout.TICK_SHIFT
    high[:, :-3] = (
        tags << SITE_SHIFT
        | (LANES - 1) << ring_layout.LANES_SHIFT
        | 2 * ns % (1 << ring_layout.CYCLE_BITS)
    )
    trailer = (Tag.BLOCK_X, block, warp), (Tag.BLOCK_YZ, 0, kernel), (Tag.GRID, grid_id, 0)
    for at, (tag, value, extra) in enumerate(trailer, -3):
        low[:, at], high[:, at] = value, tag << SITE_SHIFT | extra << 1 | 1
    places = (earlier + wave[:, None]) * count + np.arange(count)
    high += (places * ring_layout.RECORD_BYTES).astype(np.uint32) * np.uint32(
        ring_layout.LAP_FACTOR
    )

    slot, block, warp = (each[wave == waves - 1] for each in (slot, block, warp))
    pieces = np.zeros(len(slot), PIECE)
    pieces["ring"] = slot * LANES
    pieces["count"], pieces["position"] = waves * count, earlier * count
    pieces["identity"][:, 0], pieces["identity"][:, 2] = block, grid_id
    pieces["identity"][:, 3] = kernel << WARP_BITS | warp
    now = int(ns.max()) + 1000
    writer.now = lambda: now
    writer.add_records(0, now, pieces, words.reshape(-1).view("<u8"))
    writer.flush()
    return now


def write_bulk(path, launches, ranges, *, sms=132, packs=False):
    """A warp's events are 40 to 400 ns apart. Unless it `packs`, format 2's readers open it too."""
    writer = RecordingWriter(path, origin_ns=1, packs=packs)
    writer.add_source(_source(sms))
    writer.add_module(_module(KERNEL, "k"))
    rng, now = np.random.default_rng(0), 1000
    for launch in range(launches):
        steps = rng.integers(40, 400, (sms * SLOTS_PER_SM, 2 * ranges + 2))
        now = _add_launch(writer, now + steps.cumsum(1), launch, launch + 1)
    writer.close()
    if not packs:
        with path.open("r+b") as file:
            file.write(format.FILE_HEADER.pack(format.MAGIC, 2))
    return path


def timeline_batches(count, names=100):
    """A training loop's kernels and their launch calls, 60,000 rows a second, as CUPTI sends them.

    Each step launches the same 1,500 kernels. Every time has noise down to its last bit.
    """
    rng = np.random.default_rng(0)
    kernels = np.zeros(names, ACTIVITY)
    kernels["kind"], kernels["track"] = ActivityKind.KERNEL, 7
    kernels["name"] = [name.id for name in timeline_names(names)[1:]]
    kernels["grid"], kernels["block"] = 1, 1
    kernels["grid"][:, 0] = rng.integers(1, 50_000, names)
    kernels["block"][:, 0] = 32 << rng.integers(0, 5, names)
    kernels["registers"] = rng.integers(16, 255, names)
    kernels["shared_bytes"] = 1024 * rng.integers(0, 48, names)
    usual_ns, step = rng.integers(2_000, 20_000, names), rng.integers(0, names, 1500)
    for first in range(0, count, BATCH_ROWS):
        launch, is_kernel = np.divmod(np.arange(first, min(first + BATCH_ROWS, count)), 2)
        which, is_call = step[launch % len(step)], is_kernel == 0
        rows = kernels[which]
        rows["amount"] = launch + 1
        rows[is_call] = np.zeros(1, ACTIVITY)
        rows["kind"][is_call], rows["track"][is_call] = ActivityKind.CALL, 1
        rows["name"][is_call], rows["correlation"] = LAUNCH_CALL.id, 3 * launch + 1
        noise = rng.integers(0, 4_000, (2, len(rows)))
        rows["start_ns"] = 1000 + launch * LAUNCH_PERIOD_NS + is_kernel * 8_000 + noise[0]
        rows["end_ns"] = rows["start_ns"] + np.where(is_call, 3_000, usual_ns[which]) + noise[1]
        yield rows


def timeline_names(count=100):
    texts = (f"kernel_{number}" for number in range(count))
    return [LAUNCH_CALL, *(Name(range_name_id(text), text) for text in texts)]


def write_timeline(path, count, **options):
    writer = RecordingWriter(path, origin_ns=1, **options)
    writer.add_source(_source(132))
    writer.add_names(timeline_names())
    for rows in timeline_batches(count):
        writer.now = lambda rows=rows: int(rows["end_ns"].max())
        writer.add_activity(1, rows)
    writer.close()
    return path


def write_sampled_run(path, count, picks, *, ranges=20, sms=132):
    """That timeline under sampling. Its kernels take turns to have a launch that fills every slot.

    At most one launch in a batch is picked.
    """
    writer, rng = RecordingWriter(path, origin_ns=1), np.random.default_rng(0)
    writer.add_source(_source(sms))
    writer.add_names(timeline_names())
    writer.add_launch_log(LaunchLog(Onset(0, "--budget was given", 2.0)))
    blocks, strata = sms * SLOTS_PER_SM // WARPS_PER_BLOCK, {}
    for kernel, name in enumerate(timeline_names()[1:], 1):
        writer.add_module(_module(kernel, name.text))
        strata[name.id] = Stratum(1, kernel, blocks.bit_length())
    launched, probed = Counter(), Counter()

    def counts(*names):
        return {strata[at]: LaunchCount(probed[at], 0, launched[at] - probed[at]) for at in names}

    for number, rows in enumerate(timeline_batches(count)):
        kernels = rows[1::2]
        kernels["grid"][:, 0], kernels["block"][:, 0] = blocks, LANES * WARPS_PER_BLOCK
        kernels["registers"], kernels["shared_bytes"] = 10, 0
        names = kernels["name"].tolist()
        if probed.total() * count <= number * BATCH_ROWS * picks:
            at = names.index(name := min(names, key=probed.__getitem__))
            passed_over, pick = launched[name] - probed[name] + names[:at].count(name), kernels[at]
            shape = sms * SLOTS_PER_SM, 2 * ranges + 2
            step_ns = (pick["end_ns"] - pick["start_ns"] - 1000) // shape[1]
            ns = pick["start_ns"] + 500 + rng.integers(step_ns // 2, step_ns, shape).cumsum(1)
            chosen = Pick(strata[name], int(rows["start_ns"][2 * at]), passed_over)
            writer.add_launch_log(LaunchLog(counts=counts(name), picks=[chosen]))
            _add_launch(writer, ns, probed.total(), int(pick["amount"]), strata[name].kernel)
            probed[name] += 1
        launched.update(names)
        writer.now = lambda rows=rows: int(rows["end_ns"].max())
        writer.add_activity(1, rows)
    writer.add_launch_log(LaunchLog(counts=counts(*launched)))
    writer.close()
    return path
