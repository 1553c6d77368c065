"""What probes cost a kernel, by CUPTI's times for its launches with them and without."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.statistics import median_interval
from kerntrace.common.arrays import Array

# Probed launches. The lowest and the highest of five hold their median 15 times in 16.
_FEWEST, _MOST = 5, 256
_NEIGHBOURS = 4  # on each side


@dataclass(frozen=True)
class Slowdown:
    percent: float
    interval: tuple[float, float]
    launches: int  # probed ones that were compared


def measure_slowdown(coverage: Coverage, kernel: int) -> Slowdown | None:
    """Take the median of each probed launch's time over that of its neighbours of one shape."""
    survey, left_out = coverage.survey, coverage.left_out
    if left_out.passed_over[kernel]:
        picks = left_out.representatives(kernel)  # on fewer SMs, probes cost the launch less
        launches = survey.launches[picks.launches[~picks.is_mixed]]
    elif left_out.excluded[kernel]:
        launches = survey.launches[survey.launches["kernel"] == kernel]
    else:
        return None
    probed = survey.activity[launches["activity"][launches["activity"] >= 0]]
    if len(probed) < _FEWEST:
        return None
    probed = probed[:: max(math.ceil(len(probed) / _MOST), 1)]
    unprobed = coverage.unprobed([kernel])
    unprobed_shapes = np.ascontiguousarray(_shapes(unprobed).T)

    ratios, by_shape = [], {}
    for row, shape in zip(probed, _shapes(probed), strict=True):
        if (key := shape.tobytes()) not in by_shape:
            own = unprobed[(unprobed_shapes == shape[:, None]).all(axis=0)]
            by_shape[key] = own["start_ns"].copy(), own["end_ns"] - own["start_ns"]
        starts, lengths = by_shape[key]
        at = int(np.searchsorted(starts, row["start_ns"]))
        if len(near := lengths[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]):
            ratios.append((row["end_ns"] - row["start_ns"]) / max(float(np.median(near)), 1))
    if len(ratios) < _FEWEST:
        return None
    within = np.clip(median_interval(np.array(ratios)), min(ratios), max(ratios))
    percent, low, high = (100 * (within - 1)).tolist()
    return Slowdown(percent, (low, high), len(ratios))


def _shapes(rows: Array) -> Array:
    names = "pid", "device", "grid", "block", "shared_bytes"
    return np.column_stack([rows[name] for name in names]).astype(np.int64)
