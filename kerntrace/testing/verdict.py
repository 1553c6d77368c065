"""From pairs of untraced and traced times to a verdict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from kerntrace.analysis.statistics import CONFIDENCE, median_interval
from kerntrace.common.arrays import Array
from kerntrace.common.units import counted, format_time


@dataclass(frozen=True)
class Overhead:
    """Times are medians. `ratio` is the median of traced over untraced, pair by pair."""

    kernel: str
    untraced_ns: float
    traced_ns: float
    ratio: float
    interval: tuple[float, float]  # holds the true ratio with 99% confidence
    pairs: int
    events: int  # kept from one launch
    ns_per_event: float  # the added time, over the events that a warp slot records in turn
    max_percent: float
    identical: bool | None  # None if even two untraced launches differ, or none were compared
    differing: tuple[str, ...]

    @property
    def percent(self) -> float:
        return 100 * (self.ratio - 1)

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        low, high = (100 * (bound - 1) for bound in self.interval)
        if high <= self.max_percent:
            return "pass"
        return "fail" if low > self.max_percent else "inconclusive"

    def __str__(self) -> str:
        low, high = (100 * (bound - 1) for bound in self.interval)
        outputs = {
            True: "outputs are bit-identical",
            False: f"outputs differ in {', '.join(self.differing)}",
            None: f"{', '.join(self.differing)} differs even between untraced launches",
        }[self.identical]
        if self.identical is None and not self.differing:
            outputs = "outputs are not compared"
        return (
            f"{self.kernel}: {self.percent:+.1f}% traced ({low:+.1f}% to {high:+.1f}% with "
            f"{CONFIDENCE:.0%} confidence) against a budget of {self.max_percent:g}%: "
            f"{self.verdict}. {format_time(self.untraced_ns)} -> {format_time(self.traced_ns)}, "
            f"{counted(self.events, 'event')} at {self.ns_per_event:.1f} ns each; {outputs}"
        )


def judge(name: str, times: Array, events: int, in_turn: float, max_percent: float) -> Overhead:
    """`times` has a row for each pair, the untraced first. So many events came `in_turn`."""
    ratio, low, high = median_interval(times[:, 1] / times[:, 0])
    untraced_ns, traced_ns = np.median(times, axis=0).tolist()
    return Overhead(
        kernel=name,
        untraced_ns=untraced_ns,
        traced_ns=traced_ns,
        ratio=ratio,
        interval=(low, high),
        pairs=len(times),
        events=events,
        ns_per_event=(ratio - 1) * untraced_ns / in_turn,
        max_percent=max_percent,
        identical=None,
        differing=(),
    )
