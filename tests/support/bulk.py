"""Large made-up recordings: launches that fill an H100 once, with one warp in each slot."""

import numpy as np

from kerntrace import ring_layout
from kerntrace.recording import format
from kerntrace.recording.format import PIECE, KernelInfo, ModuleInfo, SourceInfo
from kerntrace.recording.sites import Kind, Site
from kerntrace.recording.writer import RecordingWriter
from kerntrace.ring_layout import FIRST_SITE, LANES, SITE_SHIFT, WARP_BITS, Tag

SLOTS_PER_SM, WARPS_PER_BLOCK, KERNEL = 64, 8, 1
TIMER_ORIGIN = 1_800_000_000 * 10**9


def write_bulk(path, launches, ranges, *, sms=132, packs=False):
    """A warp's events are 40 to 400 ns apart. Unless it `packs`, format 2's readers open it too."""
    writer = RecordingWriter(path, origin_ns=1, packs=packs)
    writer.add_source(
        SourceInfo(
            0, 1, 0, "made up", sms, SLOTS_PER_SM, 1 << 16, 1024, 32, 2_000_000, TIMER_ORIGIN
        )
    )
    sites = [Site(kind, "a", "k.cu", 1) for kind in (Kind.BEGIN, Kind.END)]
    writer.add_module(ModuleInfo(KERNEL, [KernelInfo("k", 10, 20, [])], sites))
    rng, slot, now = np.random.default_rng(0), np.arange(sms * SLOTS_PER_SM), 1000
    block, warp = np.divmod(slot, WARPS_PER_BLOCK)
    tags = np.array([Tag.START, *[FIRST_SITE, FIRST_SITE + 1] * ranges, Tag.EXIT])
    count = len(tags) + ring_layout.TRAILER_RECORDS
    for launch in range(launches):
        ns = now + rng.integers(40, 400, (len(slot), len(tags))).cumsum(1)
        words = np.zeros((len(slot), count, 2), np.uint32)
        low, high = words[..., 0], words[..., 1]
        low[:, :-3] = (TIMER_ORIGIN + ns) >> ring_layout.TICK_SHIFT
        high[:, :-3] = (
            tags << SITE_SHIFT
            | (LANES - 1) << ring_layout.LANES_SHIFT
            | 2 * ns % (1 << ring_layout.CYCLE_BITS)
        )
        trailer = (Tag.BLOCK_X, block, warp), (Tag.BLOCK_YZ, 0, KERNEL), (Tag.GRID, launch + 1, 0)
        for at, (tag, value, extra) in enumerate(trailer, -3):
            low[:, at], high[:, at] = value, tag << SITE_SHIFT | extra << 1 | 1
        cursors = (launch * count + np.arange(count)) * ring_layout.RECORD_BYTES
        high += cursors.astype(np.uint32) * np.uint32(ring_layout.LAP_FACTOR)

        pieces = np.zeros(len(slot), PIECE)
        pieces["ring"], pieces["count"], pieces["position"] = slot * LANES, count, launch * count
        pieces["identity"][:, 0], pieces["identity"][:, 2] = block, launch + 1
        pieces["identity"][:, 3] = KERNEL << WARP_BITS | warp
        now = int(ns.max()) + 1000
        writer.now = lambda now=now: now
        writer.add_records(0, now, pieces, words.reshape(-1).view("<u8"))
        writer.flush()
    writer.close()
    if not packs:
        with path.open("r+b") as file:
            file.write(format.FILE_HEADER.pack(format.MAGIC, 2))
    return path
