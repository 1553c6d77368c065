"""How many warps are resident, and how many SMs are busy, over time."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, merge_spans

MAX_SAMPLES = 40_000


def sample_times(warps: Array, launches: Array, is_detailed: Array) -> tuple[Array, bool]:
    """When to take samples, and whether that is at every change."""
    if 2 * len(warps) <= MAX_SAMPLES:
        return np.union1d(warps["start_ns"], warps["end_ns"]), True
    bounds = np.union1d(launches["start_ns"], launches["end_ns"])
    bounds = np.append(bounds[:: 1 + 2 * len(bounds) // MAX_SAMPLES], bounds[-1])
    start, end = (launches[name][is_detailed, None] for name in ("start_ns", "end_ns"))
    steps = np.linspace(0, 1, min(MAX_SAMPLES // 2 // max(len(start), 1), 2000))
    return np.union1d(bounds, start + ((end - start) * steps).astype(np.int64)), False


def resident_warps(warps: Array, times: Array) -> Array:
    return _mean_open(warps["start_ns"], warps["end_ns"], times)


def busy_sms(warps: Array, sm: Array, times: Array) -> Array:
    return _mean_open(*merge_spans(sm, warps["start_ns"], warps["end_ns"])[1:], times)


def _mean_open(start: Array, end: Array, times: Array) -> Array:
    """The plain loop would add up how much of each span lies between one time and the next."""

    def time_since(moments: Array) -> Array:
        moments = np.sort(moments)
        passed = np.searchsorted(moments, times)
        total: Array = passed * times - np.append(0, np.cumsum(moments))[passed]
        return total  # this can wrap around, but its differences do not

    return np.append(np.diff(time_since(start) - time_since(end)) / np.diff(times), 0)
