"""Ratios from samples, with intervals that can be trusted."""

from __future__ import annotations

import math

import numpy as np

from kerntrace.common.arrays import Array, alike

CONFIDENCE = 0.99
# Student's t for that, by the inverse of its degrees of freedom. Between these, a line errs high.
_INVERSE_FREEDOM = 0, 1 / 10, 1 / 5, 1 / 4, 1 / 3, 1 / 2, 1
_STUDENT = 2.58, 3.17, 4.03, 4.6, 5.84, 9.92, 63.7
_FEWEST_IN_A_STRATUM = 3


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


def weighted_ratio(
    known: tuple[float, float], parts: Array, wholes: Array, weights: Array, strata: Array
) -> tuple[float, float]:
    """Estimate a part of a whole, and its margin of error.

    To a `known` part and whole, each sample adds its own as often as its weight says. The margin
    comes from how far samples stray from their stratum's mean or, in a stratum too small to have
    one, from the estimate. Each is judged as if it had no say in that. Few samples are seldom
    normal, so it takes CONFIDENCE for the margin to hold nine times in ten.
    """
    whole = max(known[1] + float(weights @ wholes), 1)
    ratio = (known[0] + float(weights @ parts)) / whole
    strays, say, means = parts - ratio * wholes, weights * wholes / whole, 0
    for own in alike(strata):
        if len(own) >= _FEWEST_IN_A_STRATUM and (total := weights[own].sum()):
            say[own], means = weights[own] / total, means + 1
            strays[own] -= say[own] @ strays[own]
    variance = float((weights * (weights + 1) * strays**2 / np.maximum(1 - say, 1e-6) ** 2).sum())
    sizes = weights * wholes
    freedom = sizes.sum() ** 2 / max(sizes @ sizes, 1) - max(means, 1)
    student = float(np.interp(1 / max(freedom, 1), _INVERSE_FREEDOM, _STUDENT))
    return ratio, min(student * math.sqrt(variance) / whole, 1.0)
