"""Chooses the first view of a trace."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, distinct, order_by, pick
from kerntrace.decode import tally
from kerntrace.decode.catalog import Action
from kerntrace.decode.survey import Survey
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.view import MOST_SMS, View
from kerntrace.perfetto.warp_slices import Drawn

_SLICES_ACROSS = 30  # so that each has room for some of its name


class Focus:
    """The launch that did not finish, or as much of the last drawn one as can be read."""

    def __init__(self) -> None:
        self._best = False, -1  # whether it is live, and its number
        self._sms: Array = np.zeros(0, int)
        self._first = 0, 0  # of the first SM's first warp: that SM, and its start

    def add(self, drawn: Drawn) -> None:
        is_live = drawn.warps["is_live"][drawn.rows]
        if len(rows := drawn.rows[is_live == is_live.any()]):
            found = bool(is_live.any()), int(drawn.launch[rows].max())
            own = pick(drawn.warps, rows[drawn.launch[rows] == found[1]])
            first = own[order_by(own["sm"], own["start_ns"])[0]][["sm", "start_ns"]].item()
            if found >= self._best:
                self._first = min(first, self._first) if found == self._best else first
                known = self._sms if found == self._best else own["sm"]
                self._sms = distinct(own["sm"], known)[:MOST_SMS]
                self._best = found

    def encode(self, survey: Survey, sequence_id: int) -> bytes:
        if not len(self._sms):
            return b""
        start_ns, end_ns = survey.launches[self._best[1]][["start_ns", "end_ns"]].tolist()
        is_live, kernel = self._best[0], int(survey.launches["kernel"][self._best[1]])
        readable_ns = _SLICES_ACROSS * _usual_slice_ns(survey, kernel)
        if not is_live and 0 < readable_ns < end_ns - start_ns:
            start_ns = min(self._first[1], end_ns - readable_ns)
            end_ns = start_ns + readable_ns
        # The UI ignores a view that reaches outside the trace.
        margin = (end_ns - start_ns) // 30
        start_ns = max(start_ns - margin, int(survey.launches["start_ns"].min()))
        end_ns = min(end_ns + margin, int(survey.launches["end_ns"].max()))
        sequence = PacketSequence(sequence_id)
        sequence.name(str(View(start_ns, end_ns, tuple(self._sms.tolist()))))
        return sequence.serialise()


def _usual_slice_ns(survey: Survey, kernel: int) -> int:
    """Two thirds of the time in its ranges and waits is in those of this length or more."""
    cells = survey.scan.cells
    cells = pick(cells, (cells["kernel"] == kernel) & (cells["site"] > tally.BLOCKS))
    cells = pick(cells, (cells["value"] > 0) & (survey.catalog.action[cells["site"]] < Action.MARK))
    if not len(cells):
        return 0
    cells = pick(cells, order_by(cells["value"]))
    self_ns = np.cumsum(cells["total_ns"] - cells["inner_ns"])
    return int(cells["value"][np.argmax(self_ns >= self_ns[-1] / 3)])
