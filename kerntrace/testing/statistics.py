"""From pairs of timings to a ratio that can be trusted."""

from __future__ import annotations

import math

import numpy as np

from kerntrace.common.arrays import Array

CONFIDENCE = 0.99


def median_interval(ratios: Array) -> tuple[float, float, float]:
    """Return the median, and the bounds within which the true median lies with CONFIDENCE.

    The bounds are order statistics. They assume nothing about the noise's shape, so a few launches
    that another process has interrupted do not move them.
    """
    ordered, count = np.sort(ratios), len(ratios)
    outside, tail = 0, 1  # in the ways that at most `outside` samples fall below the true median
    while 2 * tail / 2**count <= 1 - CONFIDENCE:
        outside += 1
        tail += math.comb(count, outside)
    if not outside:
        return float(np.median(ordered)), 0.0, math.inf
    return float(np.median(ordered)), float(ordered[outside - 1]), float(ordered[-outside])
