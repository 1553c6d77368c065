"""Writes a recording as a Perfetto trace."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.common.arrays import Array, distinct
from kerntrace.common.files import replace_atomically
from kerntrace.config import Selection
from kerntrace.decode.decoder import ALL, Wishes
from kerntrace.decode.replay import replay
from kerntrace.decode.survey import Survey
from kerntrace.perfetto.arrows import Arrows
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.keyed_slices import KeyedSlices
from kerntrace.perfetto.overview import Overview, add_notes
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.view import MOST_SMS, View
from kerntrace.perfetto.warp_slices import Drawn, WarpDrawer

# Each part of the file clears its sequence's state first, so the warps' can all share one.
# Perfetto keeps 1 for its own packets.
_OVERVIEW, _WARPS, _CLOSING, _VIEW = range(2, 6)


def write_perfetto(coverage: Coverage, path: Path, selection: Selection) -> list[str]:
    """Return notes on what was left out."""
    survey, choice = coverage.survey, Choice(coverage, selection)
    scopes = list(choice.quotas.scopes())
    keyed = KeyedSlices(survey, [scope for scope, _ in scopes])
    arrows = Arrows(survey, choice, keyed)
    drawer = WarpDrawer(survey, choice.quotas, arrows, keyed)
    draw = functools.partial(drawer.draw, sequence_id=_WARPS)
    shown, focus = [np.zeros(0, np.int64)], _Focus()
    with replace_atomically(path) as file:
        Overview(coverage, choice, arrows, sequence := PacketSequence(_OVERVIEW)).encode()
        file.write(sequence.serialise())
        for scope, most in scopes:
            for drawn in replay(
                survey, scope, Wishes(gives_markers=True, most_held=min(most, ALL)), draw, "Writing"
            ):
                file.write(drawn.packets)
                shown.append(drawn.keyed)
                focus.add(drawn)
        keyed.add_async_ranges(np.concatenate(shown), sequence := PacketSequence(_CLOSING))
        add_notes(coverage, choice, sequence)  # last, since reading the warps may find damage
        file.write(sequence.serialise())
        file.write(focus.encode(survey))
    return choice.notes


class _Focus:
    """The first view: the last launch that has its warps drawn, or the one that did not finish."""

    def __init__(self) -> None:
        self._best = False, -1  # whether it is live, and its number
        self._sms: Array = np.zeros(0, int)

    def add(self, drawn: Drawn) -> None:
        is_live = drawn.warps["is_live"]
        if len(rows := np.flatnonzero(is_live == is_live.any())):
            found = bool(is_live.any()), int(drawn.launch[rows].max())
            sms = drawn.warps["sm"][rows[drawn.launch[rows] == found[1]]]
            if found >= self._best:
                self._sms = distinct(sms, self._sms if found == self._best else sms)[:MOST_SMS]
                self._best = found

    def encode(self, survey: Survey) -> bytes:
        if not len(self._sms):
            return b""
        start_ns, end_ns = survey.launches[self._best[1]][["start_ns", "end_ns"]].tolist()
        # The UI ignores a view that reaches outside the trace.
        margin = (end_ns - start_ns) // 30
        start_ns = max(start_ns - margin, int(survey.launches["start_ns"].min()))
        end_ns = min(end_ns + margin, int(survey.launches["end_ns"].max()))
        sequence = PacketSequence(_VIEW)
        sequence.name(str(View(start_ns, end_ns, tuple(self._sms.tolist()))))
        return sequence.serialise()
