"""Which host ranges, or which operators, were open at each call that queued work.

The plain loop would walk each thread's rows with a list of what is open. It is in
tests/test_contexts.py.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from kerntrace.common.arrays import Array, alike
from kerntrace.decode.survey import Survey
from kerntrace.recording.format import (
    AUTOGRAD_THREAD,
    PAUSED_RANGE,
    ActivityKind,
    Name,
    OwnWork,
    range_name_id,
    thread_name_id,
)

MISSING = -1
_OWN = np.array([range_name_id(PAUSED_RANGE), *(each.name_id for each in OwnWork)], np.uint64)
_DEEPEST = 32  # names in a path, so that recursion cannot make it endless


class HostPaths:
    """`names` has each path that was met, with the outermost first. The first is empty."""

    def __init__(self, survey: Survey, *kinds: ActivityKind) -> None:
        self._survey, activity = survey, survey.activity
        self.names: list[tuple[Name, ...]] = [()]
        self._of_call = np.full(len(activity) + 1, MISSING)
        is_call = activity["kind"] == ActivityKind.CALL
        self._of_call[:-1][is_call] = 0

        spans: dict[int, dict[int, _Spans]] = defaultdict(dict)
        is_span = np.isin(activity["kind"], kinds) & ~np.isin(activity["name"], _OWN)
        for (pid, thread), rows in _by_thread(activity, is_span).items():
            spans[pid][thread] = _Spans(activity, rows)
        for (pid, thread), calls in _by_thread(activity, is_call).items() if spans else ():
            if own := spans[pid].get(thread):
                self._prepend(own, calls)
            if ActivityKind.HOST_RANGE in kinds and self._runs_backward(pid, thread):
                others = (
                    each for at, each in spans[pid].items() if not self._runs_backward(pid, at)
                )
                self._borrow(list(others), calls)

    def of_work(self, rows: Array) -> Array:
        """Number the paths of these rows of the activity, where -1 is work that it lacks."""
        calls = np.full(len(rows), -1)
        calls[rows >= 0] = self._survey.causes[rows[rows >= 0]]
        found: Array = self._of_call[calls]
        return found

    def _runs_backward(self, pid: int, thread: int) -> bool:
        name = self._survey.recording.names.get(thread_name_id(pid, thread))
        return bool(name and name.text.startswith(AUTOGRAD_THREAD))

    def _borrow(self, threads: list[_Spans], calls: Array) -> None:
        """Some thread waits for a backward pass. It is taken to be the only one inside a range."""
        is_inside = [each.innermost(calls, each.latest(calls)) >= 0 for each in threads]
        is_alone = np.sum(is_inside, axis=0) == 1
        for spans, own in zip(threads, is_inside, strict=True):
            self._prepend(spans, calls[own & is_alone])

    def _prepend(self, spans: _Spans, calls: Array) -> None:
        known, at = self._survey.recording.names, spans.latest(calls)
        for _ in range(_DEEPEST):
            at = spans.innermost(calls, at)
            calls, at = calls[at >= 0], at[at >= 0]
            if not len(calls):
                break
            inner, ids = self._of_call[calls], spans.name_ids[at]
            for some in alike(inner, ids.view(np.int64) >> 32, ids.astype(np.uint32)):
                number = int(ids[some[0]])
                outer = known.get(number, Name(number, "unknown"))
                self._of_call[calls[some]] = len(self.names)
                self.names.append((outer, *self.names[inner[some[0]]]))
            at -= 1


class _Spans:
    """One thread's, in the order of their starts. They need not nest."""

    def __init__(self, activity: Array, rows: Array) -> None:
        self._rows, self._times = rows, activity["start_ns"]
        self.name_ids = activity["name"][rows]
        # A last one stands for none, and never ends.
        self._ends = np.append(activity["end_ns"][rows], np.iinfo(np.int64).max)
        # For each, the latest before it that ends later.
        self._outlasting = np.arange(-1, len(rows))
        unsure = np.arange(len(rows))
        while len(unsure := unsure[self._ends[self._outlasting[unsure]] <= self._ends[unsure]]):
            self._outlasting[unsure] = self._outlasting[self._outlasting[unsure]]

    def latest(self, calls: Array) -> Array:
        found: Array = np.searchsorted(self._rows, calls) - 1
        return found

    def innermost(self, calls: Array, at: Array) -> Array:
        """Go back from these spans to the first that is open at each call, or to -1."""
        at, times, unsure = at.copy(), self._times[calls], np.arange(len(calls))
        while len(unsure := unsure[self._ends[at[unsure]] < times[unsure]]):
            at[unsure] = self._outlasting[at[unsure]]
        return at


def _by_thread(activity: Array, is_wanted: Array) -> dict[tuple[int, int], Array]:
    rows = np.flatnonzero(is_wanted)
    pid, thread = activity["pid"][rows], activity["track"][rows]
    return {(int(pid[own[0]]), int(thread[own[0]])): rows[own] for own in alike(pid, thread)}
