"""Writes a recording as a Perfetto trace."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from kerntrace.analysis.figures import Durations, Figures, durations_of
from kerntrace.common.arrays import Array
from kerntrace.common.files import replace_atomically
from kerntrace.config import Selection
from kerntrace.decode.batches import (
    Progress,
    decode_batch,
    in_parallel,
    quietly,
    split_into_batches,
)
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.parts import Part
from kerntrace.decode.survey import Survey
from kerntrace.perfetto.arrows import Arrows
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.overview import Overview, add_async_ranges
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.view import MOST_SMS, View
from kerntrace.perfetto.warp_slices import PartEncoder, grid_dimensions
from kerntrace.recording.contents import Recording

MAX_HELD_SLICES = 16_000_000  # 43 bytes each
_VIEW_SEQUENCE = 1 << 30
_OVERVIEW = -1  # in place of a part's number


def write_perfetto(
    recording: Recording, path: Path, selection: Selection, progress: Progress = quietly
) -> tuple[Figures, list[str]]:
    """Return the summary's figures, and notes on what was left out.

    What to draw depends on all the parts. Those that are too many to hold are decoded twice.
    """
    catalog, batches = Catalog(recording.modules), split_into_batches(recording.pieces)

    def measure(pieces: Array) -> tuple[Part, Durations]:
        part = decode_batch(recording, catalog, pieces)
        return part, durations_of(part, catalog)

    outlines, durations, held = [], [], {}
    room = min(2 * selection.max_slices, MAX_HELD_SLICES)
    for number, (part, measured) in enumerate(
        progress(in_parallel(measure, batches), len(batches), "Decoding")
    ):
        outlines.append(part.outline)
        durations.append(measured)
        if (room := room - len(part.markers)) >= 0:
            held[number] = part

    survey = Survey(recording, catalog, outlines)
    choice, dimensions = Choice(survey, selection), grid_dimensions(survey.warps)
    arrows = Arrows(survey, choice)

    def encode(number: int) -> tuple[bytes, Array]:
        sequence, keyed = PacketSequence(number + 3), np.zeros(0, int)
        if number == _OVERVIEW:
            Overview(survey, choice, arrows, sequence).encode()
        else:
            part = held.pop(number, None) or decode_batch(recording, catalog, batches[number])
            keyed = PartEncoder(survey, choice, arrows, dimensions, number, part, sequence).encode()
        return sequence.serialise(), keyed

    drawn = np.searchsorted(survey.first_warps, np.flatnonzero(choice.quota), "right") - 1
    with replace_atomically(path) as file:
        shown_markers, numbers = [], [_OVERVIEW, *np.unique(drawn).tolist()]
        for packets, keyed in progress(in_parallel(encode, numbers), len(numbers), "Writing"):
            file.write(packets)
            shown_markers.append(keyed)
        add_async_ranges(survey, np.concatenate(shown_markers), sequence := PacketSequence(1))
        file.write(sequence.serialise())
        file.write(_first_view(survey, choice))
    return Figures(survey, durations), choice.notes


def _first_view(survey: Survey, choice: Choice) -> bytes:
    """The last launch that has its warps drawn, or the one that did not finish."""
    drawn = np.flatnonzero(choice.quota)
    if not len(drawn):
        return b""
    live = drawn[survey.warps["is_live"][drawn]]
    launch = survey.launch_of_warp[candidates := live if len(live) else drawn].max()
    sms = np.unique(survey.sm_of_warp[candidates[survey.launch_of_warp[candidates] == launch]])
    start_ns, end_ns = survey.launches[launch][["start_ns", "end_ns"]].tolist()
    # The UI ignores a view that reaches outside the trace.
    margin = (end_ns - start_ns) // 30
    start_ns = max(start_ns - margin, int(survey.launches["start_ns"].min()))
    end_ns = min(end_ns + margin, int(survey.launches["end_ns"].max()))
    sequence = PacketSequence(_VIEW_SEQUENCE)
    sequence.name(str(View(start_ns, end_ns, tuple(sms[:MOST_SMS].tolist()))))
    return sequence.serialise()
