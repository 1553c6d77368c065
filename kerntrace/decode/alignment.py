"""Puts the host and every GPU on one clock: the first GPU's, so that its warps keep their times.

A GPU's timer and the host's clock drift apart by tens of parts in a million. Anchors, taken while
the GPU is idle, give the line between them. A launch that CUPTI has timed is a second witness: its
warps ran within CUPTI's interval. The line gives way to that where it must.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, distinct
from kerntrace.recording.contents import Recording
from kerntrace.recording.format import Anchor

_WINDOW_NS = 50_000_000  # knots lie about this far apart at least, so that noise gives no slope
_MARGIN_NS = 250
# Assumed where nothing was measured: the drift's change between anchors, and its size after them.
_WANDER, _DRIFT = 1e-6, 50e-6
_UNANCHORED_ERROR_NS = 50_000


@dataclass(frozen=True)
class _Line:
    """Moments on a GPU's timer and on the host's clock. Between them, both run steadily."""

    timer: Array
    host: Array

    @classmethod
    def through(cls, timer: Array, shift: Array) -> _Line:
        return cls(timer, np.maximum.accumulate(timer + shift))

    def to_host(self, ns: Array) -> Array:
        return _shifted(ns, self.timer, self.host)

    def to_timer(self, ns: Array) -> Array:
        return _shifted(ns, self.host, self.timer)


def _shifted(ns: Array, before: Array, after: Array) -> Array:
    shift = np.interp(ns, before, after - before)
    shifted: Array = np.rint(shift, out=shift).astype(np.int64)
    shifted += ns
    return shifted


class Alignment:
    def __init__(self, recording: Recording) -> None:
        self._anchors = {
            source: _thinned([each for each in recording.anchors if each.source == source])
            for source in recording.sources
        }
        self._lines = {}
        for source, anchors in self._anchors.items():
            timer, host = np.array([(each.timer_ns, each.host_ns) for each in anchors]).T
            self._lines[source] = _Line.through(timer, host - timer)
        self._first = min(recording.records or recording.sources, default=None)
        self.error_ns = 0  # between the host and a GPU

    def to_host(self, source: int, ns: Array) -> Array:
        return self._lines[source].to_host(ns)

    def from_host(self, ns: Array) -> Array:
        return ns if self._first is None else self._lines[self._first].to_timer(ns)

    def from_gpu(self, source: int, ns: Array) -> Array:
        return ns if source == self._first else self.from_host(self.to_host(source, ns))

    def refine(self, source: int, spans: Array, intervals: Array, last_ns: int) -> None:
        """`spans` and `intervals` are the starts and ends of some launches' warps, and CUPTI's.

        The plain loop would take each window of time, and find the smallest correction that puts
        all its launches' warps inside their intervals, or failing that the one that is least wrong.
        """
        anchors, line = self._anchors[source], self._lines[source]
        error = max(anchor.error_ns for anchor in anchors)
        if not spans.size:
            gap = np.diff(line.timer).max(initial=0)
            error += int(_WANDER * gap / 2 + _DRIFT * max(last_ns - line.timer[-1], 0))
            self.error_ns = max(self.error_ns, error)
            return
        windows, which = np.unique(spans // _WINDOW_NS, return_inverse=True)
        (at_start, at_end), (least, most) = which.reshape(2, -1), intervals - line.to_host(spans)
        low, high = np.full((2, len(windows)), [[-1e18], [1e18]])
        np.maximum.at(low, at_start, least + _MARGIN_NS)
        np.minimum.at(high, at_end, most - _MARGIN_NS)
        correction = np.where(low > high, (low + high) / 2, np.clip(0, low, high))

        middles = windows * _WINDOW_NS + _WINDOW_NS // 2
        knots = distinct(middles, line.timer)
        shift = line.to_host(knots) - knots + np.interp(knots, middles, correction).astype(np.int64)
        self._lines[source] = line = _Line.through(knots, shift)
        least, most = intervals - line.to_host(spans)
        left = max(least.max(), -most.min(), 0)
        self.error_ns = max(self.error_ns, int(error + np.abs(correction).max() + left))


def _thinned(anchors: list[Anchor]) -> list[Anchor]:
    """Keep the best of anchors that are close together. With none, use the source's origin."""
    kept: list[Anchor] = []
    for anchor in sorted(anchors, key=lambda each: each.timer_ns):
        if not kept or anchor.timer_ns - kept[-1].timer_ns > _WINDOW_NS:
            kept.append(anchor)
        elif anchor.error_ns < kept[-1].error_ns:
            kept[-1] = anchor
    return kept or [Anchor(0, 0, 0, _UNANCHORED_ERROR_NS)]
