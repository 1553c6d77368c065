"""Writes a recording as a Perfetto trace."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.common.files import replace_atomically
from kerntrace.common.threads import meanwhile
from kerntrace.config import Selection
from kerntrace.decode.decoder import ALL, Wishes
from kerntrace.decode.replay import replay
from kerntrace.perfetto.arrows import Arrows
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.focus import Focus
from kerntrace.perfetto.keyed_slices import KeyedSlices
from kerntrace.perfetto.occupancy import OccupancyCounters
from kerntrace.perfetto.overview import Overview, add_notes
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.warp_slices import WarpDrawer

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
    shown, focus = [np.zeros(0, np.int64)], Focus()
    occupancy = OccupancyCounters(survey, choice)

    def draw_warps() -> Iterator[bytes]:
        for scope, most in scopes:
            wishes = Wishes(gives_markers=True, most_held=min(most, ALL))
            for drawn in replay(survey, scope, wishes, draw, "Writing"):
                shown.append(drawn.keyed)
                focus.add(drawn)
                occupancy.add(drawn)
                yield drawn.packets

    with replace_atomically(path) as file:
        # The overview comes first in the file, but drawing the warps need not wait for it.
        with meanwhile(lambda: file.write(_encode_overview(coverage, choice, arrows))) as overview:
            early, packets = [], draw_warps()
            while not overview.done() and (each := next(packets, None)) is not None:
                early.append(each)
        overview.result()
        file.writelines(itertools.chain(early, packets))
        occupancy.encode(sequence := PacketSequence(_CLOSING))
        keyed.add_async_ranges(np.concatenate(shown), sequence)
        add_notes(coverage, choice, sequence)  # last, since reading the warps may find damage
        file.write(sequence.serialise())
        file.write(focus.encode(survey, _VIEW))
    return choice.notes


def _encode_overview(coverage: Coverage, choice: Choice, arrows: Arrows) -> bytes:
    Overview(coverage, choice, arrows, sequence := PacketSequence(_OVERVIEW)).encode()
    return sequence.serialise()
