"""Works out host ranges' slices on streams, from the calls and the work that CUPTI timed.

A stream reaches a moment of the host's once it has finished the work queued on it by then, by any
thread. A slice runs from when its stream reached the range's beginning until it reached the end.
Later moments are never reached sooner, so slices nest as their ranges do.

CUPTI does not show a stream waiting for another, and some of its rows may be missing. A slice's
error covers both, and a slice whose end has no bound is left open.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kerntrace.common.arrays import Array, alike, changes, join, number_runs, order_by, pick
from kerntrace.decode.launches import NEVER
from kerntrace.recording.format import QUEUES_WORK, ActivityKind, RangeFlag

if TYPE_CHECKING:
    from kerntrace.recording.contents import Recording

_NO_THREAD = -1
_QUEUED_WORK = np.dtype(
    [
        ("stream", "<i8"),  # with its device
        ("thread", "<i8"),
        ("queued_ns", "<i8"),  # the best guess, between the next two
        ("earliest_ns", "<i8"),
        ("latest_ns", "<i8"),
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
    ]
)


@dataclass(frozen=True)
class ActivityGaps:
    """Where CUPTI's rows may be missing without a sign in those that are left."""

    until_ns: int = -NEVER  # work that had ended by then
    last_of: frozenset[int] = frozenset()  # these processes' last work

    @classmethod
    def of(cls, recording: Recording) -> ActivityGaps:
        is_damaged = any(file.damage for file in recording.files)
        return cls(
            NEVER if is_damaged else recording.cut.activity_until_ns or -NEVER,
            frozenset(
                pid
                for pid in recording.pids
                if not recording.has_all_activity or recording.process(pid).has_lost_activity
            ),
        )


NO_GAPS = ActivityGaps()


def flagged_ranges(activity: Array, flags: RangeFlag) -> Array:
    """Whether each row is a host range with any of these flags."""
    found: Array = (activity["kind"] == ActivityKind.HOST_RANGE) & (activity["amount"] & flags > 0)
    return found


def add_stream_ranges(activity: Array, causes: Array, gaps: ActivityGaps) -> Array:
    """Append the slices, given the rows in order of time.

    Here, SENT_OPEN must be left only on the ranges whose earlier row is missing: what was queued
    before those is missing too. The plain loop is in tests/test_stream_ranges.py.
    """
    activity, slices = activity.copy(), list[Array]()
    for own in alike(activity["pid"]):
        rows = pick(activity, own)
        queues = _Queues(rows, _queued_work(activity, own, causes[own]), gaps)
        is_wanted = flagged_ranges(rows, RangeFlag.DERIVED) & (rows["is_open"] == 0)
        slices += _derive_slices(pick(rows, is_wanted), queues)
        for row, start_ns, error_ns in _derive_beginnings(rows, queues):
            activity["start_ns"][own[row]], activity["amount"][own[row]] = start_ns, error_ns
    return join(activity.dtype, [activity, *slices])


def _stream_of(rows: Array) -> Array:
    streams: Array = rows["device"].astype(np.int64) << 32 | rows["track"]
    return streams


def _queued_work(activity: Array, own: Array, causes: Array) -> Array:
    """One process's kernels, copies and memsets, in the order in which they were queued."""
    kind = activity["kind"][own]
    is_work = kind <= ActivityKind.MEMSET
    rows, causes = pick(activity, own[is_work]), causes[is_work]
    work, has_call = np.empty(len(rows), _QUEUED_WORK), causes >= 0
    work["stream"], work["start_ns"] = _stream_of(rows), rows["start_ns"]
    work["end_ns"] = rows["end_ns"]
    work["thread"] = np.where(has_call, activity["track"][causes].astype(np.int64), _NO_THREAD)
    called, returned = activity["start_ns"][causes], activity["end_ns"][causes]
    # Calls are numbered in order, so one that is missing came after those with lower numbers.
    calls = own[kind == ActivityKind.CALL]
    after = _HighestSoFar(activity["correlation"][calls], activity["start_ns"][calls])
    earliest = np.minimum(after.at(rows["correlation"]), rows["start_ns"])
    work["earliest_ns"] = np.where(has_call, called, earliest)
    work["latest_ns"] = np.where(has_call, returned, rows["start_ns"])
    # The middle of a call stays inside its range, even if CUPTI's clock is a little off.
    work["queued_ns"] = np.where(has_call, (called + returned) // 2, rows["start_ns"])

    # A graph holds up the stream that launched it until its branches on other streams end too.
    nodes = np.flatnonzero(rows["graph"])
    if len(nodes):
        nodes = nodes[order_by(rows["correlation"][nodes])]
        is_first = changes(rows["correlation"][nodes])
        ends = np.maximum.reduceat(rows["end_ns"][nodes], np.flatnonzero(is_first))
        work["end_ns"][nodes] = ends[number_runs(is_first)]
    return pick(work, order_by(work["queued_ns"]))


class _HighestSoFar:
    """`max(value for key, value in zip(keys, values) if key <= limit)`, for many limits."""

    def __init__(self, keys: Array, values: Array) -> None:
        order = order_by(keys)
        self._keys = keys[order]
        self._highest = np.maximum.accumulate(np.append(-NEVER, values[order]))

    def at(self, limits: Array) -> Array:
        highest: Array = self._highest[np.searchsorted(self._keys, limits, "right")]
        return highest


class _Queues:
    """What one process queued on its streams."""

    def __init__(self, rows: Array, work: Array, gaps: ActivityGaps) -> None:
        self.work = work
        self._by_stream = {int(work["stream"][own[0]]): own for own in alike(work["stream"])}
        self._missing_until_ns = gaps.until_ns
        self._lacks_last = int(rows["pid"][0]) in gaps.last_of
        self._all_ended = _HighestSoFar(work["earliest_ns"], work["end_ns"])
        # Such a call's work never ended, or went into a graph, or is a function on the host.
        numbers = rows["correlation"]
        is_unanswered = (rows["kind"] == ActivityKind.CALL) & (rows["amount"] == QUEUES_WORK)
        is_unanswered &= ~np.isin(numbers, numbers[rows["kind"] <= ActivityKind.MEMSET])
        called = rows["start_ns"][is_unanswered]
        self._last_unanswered = _HighestSoFar(called, called)

    def on(self, stream: int) -> Array:
        return pick(self.work, self._by_stream.get(stream, np.zeros(0, int)))

    def reach(self, stream: int, ns: Array, lacks_past: Array) -> tuple[Array, Array, Array]:
        """When a stream reached these moments, and the soonest and the latest that it can have."""
        work = self.on(stream)
        reached = np.maximum(ns, _HighestSoFar(work["queued_ns"], work["end_ns"]).at(ns))
        soonest = np.maximum(ns, _HighestSoFar(work["latest_ns"], work["end_ns"]).at(ns))

        # It may have waited for any work queued by then, but not beyond the start of its own next.
        next_start = -_HighestSoFar(-work["earliest_ns"], -work["start_ns"]).at(-ns - 1)
        last_answered = _HighestSoFar(work["latest_ns"], work["earliest_ns"]).at(ns)
        is_unknown = lacks_past | (self._last_unanswered.at(ns) > last_answered)
        is_unknown |= self._lacks_last & (next_start == NEVER)
        all_ended = np.maximum(self._all_ended.at(ns), self._missing_until_ns)
        latest = np.minimum(next_start, np.where(is_unknown, NEVER, all_ended))
        return reached, soonest, np.maximum(reached, latest)


def _any_within(ranges: Array, times: Array) -> Array:
    before, until = (np.searchsorted(times, ranges[end], "right") for end in ("start_ns", "end_ns"))
    found: Array = until > before
    return found


def _choose_streams(ranges: Array, queues: _Queues) -> Iterator[tuple[int, Array]]:
    """Give each stream with the ranges that have a slice on it.

    Those are the ranges in which their own thread queued work on it. A thread that queued nothing
    may have left that to another, as in PyTorch's backward pass, so its last stream counts then.
    """
    work, chosen = queues.work, dict[int, list[Array]]()
    by_thread = {int(work["thread"][own[0]]): own for own in alike(work["thread"])}
    for numbers in alike(ranges["track"]):
        some = pick(ranges, numbers)
        own = pick(work, by_thread.get(int(some["track"][0]), np.zeros(0, int)))
        earlier = np.searchsorted(own["queued_ns"], some["start_ns"], "right")
        last_stream = np.append(-1, own["stream"])[earlier]
        last_stream[_any_within(some, own["queued_ns"])] = -1
        for rows in alike(own["stream"]):
            stream = int(own["stream"][rows[0]])
            is_used = _any_within(some, own["queued_ns"][rows]) | (last_stream == stream)
            chosen.setdefault(stream, []).append(numbers[is_used])
    for stream, parts in chosen.items():
        some = pick(ranges, np.sort(np.concatenate(parts)))
        yield stream, pick(some, _any_within(some, queues.on(stream)["queued_ns"]))


def _error(reached: Array, soonest: Array, latest: Array) -> Array:
    error: Array = np.maximum(reached - soonest, np.where(latest < NEVER, latest - reached, 0))
    return error


def _derive_slices(ranges: Array, queues: _Queues) -> Iterator[Array]:
    for stream, rows in _choose_streams(ranges, queues):
        lacks_past = flagged_ranges(rows, RangeFlag.SENT_OPEN)
        start, soonest, latest = queues.reach(stream, rows["start_ns"], lacks_past)
        end, soonest_end, latest_end = queues.reach(stream, rows["end_ns"], np.zeros(1, bool))
        start_error = _error(start, soonest, np.minimum(latest, latest_end))
        rows["kind"], rows["start_ns"], rows["end_ns"] = ActivityKind.STREAM_RANGE, start, end
        rows["device"], rows["track"] = divmod(stream, 1 << 32)
        rows["amount"] = np.maximum(start_error, _error(end, soonest_end, latest_end))
        rows["is_open"] = latest_end == NEVER
        yield rows


def _derive_beginnings(rows: Array, queues: _Queues) -> Iterator[tuple[Array, Array, Array]]:
    """Give the slices that an event only ended, with their starts and their errors."""
    ranges = pick(rows, flagged_ranges(rows, RangeFlag.DERIVED_BEGIN))
    is_theirs = np.isin(rows["correlation"], ranges["correlation"])
    numbers = np.flatnonzero(is_theirs & (rows["kind"] == ActivityKind.STREAM_RANGE))
    without_past = ranges["correlation"][flagged_ranges(ranges, RangeFlag.SENT_OPEN)]
    for own in alike(_stream_of(rows[numbers])):
        some = rows[numbers[own]]
        lacks_past = np.isin(some["correlation"], without_past)
        times = queues.reach(int(_stream_of(some)[0]), some["start_ns"], lacks_past)
        start, soonest, latest = np.minimum(times, some["end_ns"])
        yield numbers[own], start, np.maximum(some["amount"], _error(start, soonest, latest))
