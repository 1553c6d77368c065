"""What streams and host threads did, and how that ties to the traced launches."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import (
    Array,
    changes,
    columns,
    distinct,
    in_blocks,
    is_among,
    number_runs,
    order_by,
    pick,
)
from kerntrace.decode.stream_ranges import (
    NO_GAPS,
    ActivityGaps,
    add_stream_ranges,
    flagged_ranges,
)
from kerntrace.recording.format import ActivityKind, RangeFlag


def settle(activity: Array, gaps: ActivityGaps = NO_GAPS) -> Array:
    """Put the rows in order of time, with one for each range and its slices on streams."""
    kinds, start_ns, is_open = columns(activity, "kind", "start_ns", "is_open")
    if is_open.any():
        activity = _latest_rows(activity)
        kinds, start_ns = columns(activity, "kind", "start_ns")
    ranges = pick(activity, kinds == ActivityKind.HOST_RANGE)
    activity = _in_order(activity, start_ns)
    if flagged_ranges(ranges, RangeFlag.DERIVED | RangeFlag.DERIVED_BEGIN).any():
        activity = add_stream_ranges(activity, find_causes(activity), gaps)
        activity = _in_order(activity, *columns(activity, "start_ns"))
    return activity


def _in_order(activity: Array, start: Array) -> Array:
    """By their starts, and the longer first. They come nearly so, which suits a merge sort."""
    order = np.argsort(start, kind="stable")
    is_first = changes(start[order])
    tied = np.flatnonzero(~(is_first & np.roll(is_first, -1)))
    rows = order[tied]
    order[tied] = rows[order_by(start[rows], -activity["end_ns"][rows])]
    return pick(activity, order)


def _latest_rows(activity: Array) -> Array:
    """Keep each range's latest row, and draw those that never ended until their process did."""
    ranges = np.flatnonzero(activity["kind"] >= ActivityKind.HOST_RANGE)
    keys = [activity[name][ranges] for name in ("pid", "correlation", "start_ns")]
    order = order_by(*keys)
    is_first = changes(*(key[order] for key in keys))
    is_latest, follows_another = np.ones(len(activity), bool), np.zeros(len(activity), bool)
    is_latest[ranges[order]], follows_another[ranges[order]] = np.roll(is_first, -1), ~is_first
    activity = pick(activity, is_latest)
    activity["amount"][follows_another[is_latest]] &= ~RangeFlag.SENT_OPEN.value
    for pid in distinct(activity["pid"][activity["is_open"] > 0]).tolist():
        own = activity["pid"] == pid
        activity["end_ns"][own & (activity["is_open"] > 0)] = activity["end_ns"][own].max()
    return activity


def find_causes(activity: Array) -> Array:
    """Find the row of the host call that queued each piece of work on a stream, or -1."""
    kinds, keys, correlations = columns(activity, "kind", "pid", "correlation")
    keys <<= 32
    keys |= correlations
    causes, calls = np.full(len(activity), -1), np.flatnonzero(kinds == ActivityKind.CALL)
    if not len(calls):
        return causes
    calls = calls[order_by(keys[calls])]  # of two with one number, the outer comes first
    keys_of_calls = keys[calls]

    def look_up(some: slice) -> None:
        work = some.start + np.flatnonzero(kinds[some] <= ActivityKind.MEMSET)
        sought = keys[work]
        at = np.minimum(np.searchsorted(keys_of_calls, sought), len(calls) - 1)
        causes[work] = np.where(keys_of_calls[at] == sought, calls[at], -1)

    in_blocks(look_up, len(activity))
    return causes


def find_kernels(activity: Array, pid: Array, device: Array, grid_id: Array, ns: Array) -> Array:
    """Find CUPTI's row, or -1, for each launch that starts at about these host times.

    Every replay of a graph has the same grid id. The plain loop would pair those in order if both
    sides have as many, and otherwise each with the nearest in time that no nearer one takes.
    """
    found, count = np.full(len(ns), -1), len(ns)
    is_candidate, grid_ids = np.zeros(len(activity), bool), distinct(grid_id)

    def sift(some: slice) -> None:
        own = some.start + np.flatnonzero(activity["kind"][some] == ActivityKind.KERNEL)
        is_candidate[own] = is_among(activity["amount"][own] & 0xFFFFFFFF, grid_ids)

    in_blocks(sift, len(activity) if count else 0)
    rows = np.flatnonzero(is_candidate)
    if not len(rows):
        return found
    kernels = pick(activity, rows)
    theirs = kernels["pid"], kernels["device"], kernels["amount"] & 0xFFFFFFFF, kernels["start_ns"]
    *keys, times = map(np.concatenate, zip((pid, device, grid_id, ns), theirs, strict=True))
    order = order_by(*keys, times)
    group, times = number_runs(changes(*(key[order] for key in keys))), times[order]
    ours, others = np.flatnonzero(order < count), np.flatnonzero(order >= count)

    def bounds(side: Array) -> tuple[Array, Array]:
        groups = group[side]
        return np.searchsorted(groups, group[ours]), np.searchsorted(groups, group[ours], "right")

    (own_low, own_high), (low, high) = bounds(ours), bounds(others)
    after = np.searchsorted(others, ours)
    candidates = np.clip([after - 1, after], low, high - 1)
    distance = np.abs(times[others[candidates]] - times[ours])
    nearest = np.where(distance[0] <= distance[1], *candidates)
    chosen = np.where(high - low == own_high - own_low, low + np.arange(count) - own_low, nearest)

    usable = np.flatnonzero(high > low)
    usable = usable[order_by(chosen[usable], distance.min(axis=0)[usable])]
    usable = usable[changes(chosen[usable])]
    found[order[ours[usable]]] = rows[order[others[chosen[usable]]] - count]
    return found
