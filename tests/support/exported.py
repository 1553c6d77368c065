"""Compares an exported trace with the tables of the same recording."""

import math
import re
from collections import Counter

import kerntrace
from kerntrace.recording.reader import read_recording
from tests.support.rows import rows
from tests.support.trace_processor import open_trace

SLICES = """select p.name as parent, t.name as track, s.name, s.ts, s.dur
from slice s join track t on s.track_id = t.id join track p on t.parent_id = p.id"""
ARROWS = """select a.name as origin, a.ts as sent, b.name as target, b.ts as received
from flow join slice a on slice_out = a.id join slice b on slice_in = b.id
where a.name not glob '*barrier* wait (*'"""
COUNTERS = """select p.name as parent, t.name as track, ts, value
from counter c join track t on c.track_id = t.id join track p on t.parent_id = p.id"""


def _label(status):
    return "" if status in ("complete", "split") else f" ({status.replace('_', ' ')})"


def _warp_name(x, y, z, index, role, status, is_live):
    status = "unfinished" if is_live else status
    return f"block {x},{y},{z} warp {index}{f' ({role})' if role else ''}{_label(status)}"


def _in_three_dimensions(name):
    if re.match(r"block \d", name):
        _, block, rest = name.split(" ", 2)
        return f"block {block}{',0' * (2 - block.count(','))} {rest}"
    return name


def _slices_on_sms(trace, place, warp_names):
    warps = rows(trace.warps, "unfinished", "start_ns", "duration_ns")
    live_until = [start + ns if is_live else None for is_live, start, ns in warps]
    span = "start_ns", "duration_ns"
    for table in (trace.ranges, trace.waits):
        for warp, name, status, *times in rows(table, "warp_id", "name", "status", *span):
            is_unfinished = status in ("no_end", "end_lost") and sum(times) == live_until[warp]
            yield *place[warp], name + _label("unfinished" if is_unfinished else status), *times
    for warp, name, time in rows(trace.marks, "warp_id", "name", "time_ns"):
        yield *place[warp], name, time, 0
    for warp, *times in rows(trace.warps, "warp_id", *span):
        yield *place[warp], warp_names[warp], *times
    for sm, slot, *times in rows(trace.losses, "sm", "slot", *span):
        yield f"SM {sm}", f"slot {slot}, lost", "lost records", *times
    for sm, name, status, *times in rows(trace.async_ranges, "sm", "name", "status", *span):
        yield f"SM {sm}", "in flight", name + _label(status), *times
    for side in ("from", "to"):
        columns = f"{side}_warp_id", "name", "status", f"{side}_ns", "key"
        for warp, name, status, time, _ in set(rows(trace.flows, *columns)):
            if warp is not None:
                yield *place[warp], name + _label(status), time, 0


def _arrows(trace, warp_names):
    activity, first_warps = rows(trace.activity, "name", "start_ns"), {}
    for work, call in rows(trace.activity, "activity_id", "call_id"):
        if call is not None:
            yield activity[call], activity[work]
    for time, warp, launch in sorted(rows(trace.warps, "start_ns", "warp_id", "launch")):
        first_warps.setdefault(launch, (warp_names[warp], time))
    for launch, work, *slice in rows(trace.launches, "launch", "activity_id", "kernel", "start_ns"):
        yield tuple(slice) if work is None else activity[work], first_warps[launch]
    for name, sent, received in rows(trace.flows, "name", "from_ns", "to_ns"):
        if None not in (sent, received):
            yield (name, sent), (name, received)


def _partial_launches(trace, is_filtered):
    """A filter can leave a small grid whole."""
    grids = list(rows(trace.activity, "grid_x", "grid_y", "grid_z"))
    columns = "launch", "partial_warps", "blocks", "activity_id"
    for launch, cut, blocks, work in rows(trace.launches, *columns):
        if cut or (is_filtered and (work is None or blocks < math.prod(grids[work]))):
            yield launch


def check_export(recording, folder):
    trace = kerntrace.load(recording)
    trace.save(folder / "check.pftrace")
    place = [(f"SM {sm}", f"slot {slot}") for sm, slot in rows(trace.warps, "sm", "slot")]
    columns = "block_x", "block_y", "block_z", "warp", "role", "status", "unfinished"
    warp_names = [_warp_name(*row) for row in rows(trace.warps, *columns)]
    stored = read_recording(recording)
    is_filtered = stored.config.cuts_launches or any(log.thins for log in stored.launch_logs)

    on_sms, launches, activity = Counter(), Counter(), Counter()
    with open_trace(folder / "check.pftrace") as processor:
        for parent, track, name, *span in processor.rows(SLICES):
            if parent.startswith("SM "):
                track = track.removesuffix(", overlapping")
                on_sms[(parent, track, _in_three_dimensions(name), *span)] += 1
            elif track == "Launches":
                launches[(name, *span)] += 1
            elif track not in ("Lost records", "Notes"):
                activity[(parent[:3], int(track.split()[-1]), name, *span)] += 1
        arrows = Counter(
            frozenset(
                (re.sub(r"^(\S+) \((partial|unfinished)\)$", r"\1", _in_three_dimensions(name)), ns)
                for name, ns in ends
            )
            for ends in ((row[:2], row[2:]) for row in processor.rows(ARROWS))
        )
        counters = Counter(row for row in processor.rows(COUNTERS) if row[0].startswith("SM "))

    assert on_sms == Counter(_slices_on_sms(trace, place, warp_names))
    assert arrows == Counter(map(frozenset, _arrows(trace, warp_names)))
    span = "start_ns", "duration_ns"
    live = {launch for launch, is_live in rows(trace.warps, "launch", "unfinished") if is_live}
    partial = set(_partial_launches(trace, is_filtered))
    assert launches == Counter(
        (kernel + (" (unfinished)" if at in live else " (partial)" * (at in partial)), *times)
        for at, kernel, *times in rows(trace.launches, "launch", "kernel", *span)
    )
    columns = "thread", "stream", "name", "status", *span
    assert activity == Counter(
        (*(("CPU", thread) if stream is None else ("GPU", stream)), name + _label(status), *times)
        for thread, stream, name, status, *times in rows(trace.activity, *columns)
    )
    assert counters == Counter(
        (place[warp][0], f"{place[warp][1]}: {name}", time, value)
        for warp, name, time, value in rows(trace.counters, "warp_id", "name", "time_ns", "value")
    )
