"""How many warps are resident, and how many SMs are busy, over time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, distinct, join, merge_spans, pick
from kerntrace.decode.replay import Scope, replay_warps
from kerntrace.decode.survey import Survey

MAX_SAMPLES = 40_000
_MOST_SAMPLES_OF_A_LAUNCH = 2000
_MOST_WAITING = 1 << 17  # warps
_SPAN = np.dtype([(name, "i8") for name in ("sm", "start_ns", "end_ns")])


@dataclass(frozen=True)
class Residency:
    """Means from each time to the next."""

    times: Array
    warps: Array
    sms: Array
    is_exact: bool  # there is a time at every change
    sms_are_bounds: bool = False  # where launches overlap, an SM may count once for each


class ResidencyMeter:
    """One source's. With many warps, only detailed launches are measured. Any other has a mean.

    The caller adds the warps of the launches that are `given`. It decodes the others itself.
    """

    def __init__(self, survey: Survey, source: int, is_detailed: Array, given: Array) -> None:
        self._survey, self._source = survey, source
        numbers = np.flatnonzero(survey.launches["source"] == source)
        launches = pick(survey.launches, numbers)
        burst, start, end = merge_spans(
            launches["source"], launches["start_ns"], launches["end_ns"]
        )
        is_fine = np.bincount(burst, ~is_detailed[numbers]) == 0
        self._times = _sample_times(start, end, is_fine)
        measured = numbers[is_fine[burst] & (not len(survey.scan.few_warps))]
        is_given = np.isin(measured, given)
        self._is_awaited = np.zeros(len(survey.launches), bool)
        self._is_awaited[measured], self._to_decode = is_given, Scope(measured[~is_given])
        self._coarse = pick(launches, ~is_fine[burst])
        self._coarse_starts = start[burst][~is_fine[burst]]
        self._are_bounds = bool((np.bincount(burst)[~is_fine] > 1).any())
        self._resident = np.zeros(len(self._times))
        self._busy = np.zeros(0, _SPAN)
        self._waiting: list[Array] = []

    def add(self, warps: Array, launch: Array) -> None:
        self._add(pick(_spans_of(warps), self._is_awaited[launch] & ~warps["is_open"]))

    def finish(self) -> Residency:
        survey, times, coarse = self._survey, self._times, self._coarse
        if len(few := pick(survey.scan.few_warps, survey.scan.few_warps["source"] == self._source)):
            few = survey.place_warps(few, survey.launches_of(few))
            times = distinct(few["start_ns"], few["end_ns"])
            busy = _merged(_spans_of(few))
            return Residency(times, resident_warps(few, times), resident_warps(busy, times), True)

        for spans in replay_warps(survey, self._to_decode, lambda each: _spans_of(each.warps)):
            self._add(spans)
        self._take_waiting()
        at = np.minimum(np.searchsorted(times, self._coarse_starts, "right") - 1, len(times) - 1)
        lengths = np.append(np.diff(times), np.inf)
        resident = self._resident + np.bincount(at, coarse["warp_ns"], len(times)) / lengths
        sms = resident_warps(self._busy, times)
        sms += np.bincount(at, coarse["busy_ns"], len(times)) / lengths
        most_sms = survey.recording.sources[self._source].sms
        return Residency(times, resident, np.minimum(sms, most_sms), False, self._are_bounds)

    def _add(self, spans: Array) -> None:
        if len(spans):
            self._waiting.append(spans)
        if sum(map(len, self._waiting)) > _MOST_WAITING:
            self._take_waiting()

    def _take_waiting(self) -> None:
        """This takes as long for a few warps as for thousands."""
        spans, self._waiting = join(_SPAN, self._waiting), []
        self._resident += resident_warps(spans, self._times)
        self._busy = _merged(join(_SPAN, [self._busy, spans]))


def resident_warps(warps: Array, times: Array) -> Array:
    """The plain loop would add up how much of each lies between one time and the next."""

    def time_since(moments: Array) -> Array:
        moments = np.sort(moments)
        passed = np.searchsorted(moments, times)
        total: Array = passed * times - np.append(0, np.cumsum(moments))[passed]
        return total  # this can wrap around, but its differences do not

    open_ns = np.diff(time_since(warps["start_ns"]) - time_since(warps["end_ns"]))
    return np.append(open_ns / np.diff(times), 0)


def _sample_times(start: Array, end: Array, is_fine: Array) -> Array:
    bounds = distinct(start, end)
    bounds = np.append(bounds[:: 1 + 2 * len(bounds) // MAX_SAMPLES], bounds[-1])
    start, end = start[is_fine, None], end[is_fine, None]
    steps = np.linspace(
        0, 1, min(MAX_SAMPLES // 2 // max(len(start), 1), _MOST_SAMPLES_OF_A_LAUNCH)
    )
    return distinct(bounds, start + ((end - start) * steps).astype(np.int64))


def _spans_of(warps: Array) -> Array:
    spans = np.empty(len(warps), _SPAN)
    for name in _SPAN.names or ():
        spans[name] = warps[name]
    return spans


def _merged(spans: Array) -> Array:
    """The stretches in which each SM is busy."""
    which, start, end = merge_spans(spans["sm"], spans["start_ns"], spans["end_ns"])
    merged = np.empty(len(start), _SPAN)
    merged["sm"][which], merged["start_ns"], merged["end_ns"] = spans["sm"], start, end
    return merged
