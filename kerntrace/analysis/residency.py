"""How many warps are resident, and how many SMs are busy, over time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, distinct, merge_spans, pick
from kerntrace.decode.replay import Excerpt, Scope, replay_warps
from kerntrace.decode.survey import Survey

MAX_SAMPLES = 40_000
_MOST_SAMPLES_OF_A_LAUNCH = 2000


@dataclass(frozen=True)
class Residency:
    """Means from each time to the next."""

    times: Array
    warps: Array
    sms: Array
    is_exact: bool  # there is a time at every change
    sms_are_bounds: bool = False  # where launches overlap, an SM may count once for each


def measure_residency(survey: Survey, source: int, is_detailed: Array) -> Residency:
    """With many warps, only detailed launches are decoded. Any other has one mean."""
    warps = pick(survey.scan.few_warps, survey.scan.few_warps["source"] == source)
    if len(warps):
        warps = survey.place_warps(warps, survey.launches_of(warps))
        times = distinct(warps["start_ns"], warps["end_ns"])
        return Residency(
            times, resident_warps(warps, times), _mean_open(*_busy(warps)[1:], times), True
        )

    numbers = np.flatnonzero(survey.launches["source"] == source)
    launches = pick(survey.launches, numbers)
    burst, start, end = merge_spans(launches["source"], launches["start_ns"], launches["end_ns"])
    is_fine = np.bincount(burst, ~is_detailed[numbers]) == 0
    times = _sample_times(start, end, is_fine)

    def measure(excerpt: Excerpt) -> tuple[Array, tuple[Array, Array, Array]]:
        warps = excerpt.warps
        return resident_warps(warps, times), _busy(warps)

    resident, busy = np.zeros(len(times)), _busy(warps)
    for some, spans in replay_warps(survey, Scope(numbers[is_fine[burst]]), measure):
        resident += some
        busy = _merged(*map(np.append, busy, spans))
    coarse = pick(launches, ~is_fine[burst])
    at = np.minimum(
        np.searchsorted(times, start[burst][~is_fine[burst]], "right") - 1, len(times) - 1
    )
    lengths = np.append(np.diff(times), np.inf)
    resident += np.bincount(at, coarse["warp_ns"], len(times)) / lengths
    sms = _mean_open(*busy[1:], times) + np.bincount(at, coarse["busy_ns"], len(times)) / lengths
    are_bounds = bool((np.bincount(burst)[~is_fine] > 1).any())
    return Residency(
        times, resident, np.minimum(sms, survey.recording.sources[source].sms), False, are_bounds
    )


def resident_warps(warps: Array, times: Array) -> Array:
    return _mean_open(warps["start_ns"], warps["end_ns"], times)


def _sample_times(start: Array, end: Array, is_fine: Array) -> Array:
    bounds = distinct(start, end)
    bounds = np.append(bounds[:: 1 + 2 * len(bounds) // MAX_SAMPLES], bounds[-1])
    start, end = start[is_fine, None], end[is_fine, None]
    steps = np.linspace(
        0, 1, min(MAX_SAMPLES // 2 // max(len(start), 1), _MOST_SAMPLES_OF_A_LAUNCH)
    )
    return distinct(bounds, start + ((end - start) * steps).astype(np.int64))


def _busy(warps: Array) -> tuple[Array, Array, Array]:
    return _merged(warps["sm"], warps["start_ns"], warps["end_ns"])


def _merged(sm: Array, start: Array, end: Array) -> tuple[Array, Array, Array]:
    merged, start, end = merge_spans(sm, start, end)
    whose = np.empty(len(start), sm.dtype)
    whose[merged] = sm
    return whose, start, end


def _mean_open(start: Array, end: Array, times: Array) -> Array:
    """The plain loop would add up how much of each span lies between one time and the next."""

    def time_since(moments: Array) -> Array:
        moments = np.sort(moments)
        passed = np.searchsorted(moments, times)
        total: Array = passed * times - np.append(0, np.cumsum(moments))[passed]
        return total  # this can wrap around, but its differences do not

    return np.append(np.diff(time_since(start) - time_since(end)) / np.diff(times), 0)
