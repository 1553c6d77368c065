"""Draws the counters of resident warps and of busy SMs."""

from __future__ import annotations

import numpy as np

from kerntrace.analysis.residency import Residency, ResidencyMeter
from kerntrace.common.arrays import Array, distinct, offsets
from kerntrace.decode.survey import Survey
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.tracks import Track, Tracks
from kerntrace.perfetto.warp_slices import Drawn

_MOST_DECODED = 16  # slices, for each that is drawn
_ENOUGH_WARPS = 200_000  # to decode, of launches that are drawn only in part


class OccupancyCounters:
    """It is given all that is drawn, so that it need not decode those launches again."""

    def __init__(self, survey: Survey, choice: Choice) -> None:
        is_detailed = _worth_decoding(survey, choice)
        self._meters = {
            source: ResidencyMeter(survey, source, is_detailed, choice.quotas.fully_decoded)
            for source in distinct(survey.launches["source"]).tolist()
        }

    def add(self, drawn: Drawn) -> None:
        if len(drawn.warps):
            self._meters[int(drawn.warps["source"][0])].add(drawn.warps, drawn.launch)

    def encode(self, sequence: PacketSequence) -> None:
        for source, meter in self._meters.items():
            _add_counters(meter.finish(), Tracks(sequence, source), sequence)


def _worth_decoding(survey: Survey, choice: Choice) -> Array:
    """For a launch's occupancy, all of it is decoded. Those most nearly drawn come first."""
    slices, drawn = survey.launches["slices"], choice.quotas.drawn
    is_worth: Array = (slices <= _MOST_DECODED * drawn) & (not choice.selection.sms)
    in_part = np.flatnonzero(is_worth & (drawn < slices))
    in_part = in_part[np.argsort(slices[in_part] / drawn[in_part], kind="stable")]
    is_worth[in_part] = offsets(survey.launches["warps"][in_part]) < _ENOUGH_WARPS
    return is_worth


def _add_counters(found: Residency, tracks: Tracks, sequence: PacketSequence) -> None:
    mean = "" if found.is_exact else ", mean"
    bound = " at most" if found.sms_are_bounds else ""
    names = f"Resident traced warps{mean}", f"SMs busy with them{mean}{bound}"
    uuids = tracks.uuid(Track.OCCUPANCY, np.arange(len(names)))
    tracks.add(Track.OCCUPANCY, uuids, lambda index, _: names[index])
    for uuid, values in zip(uuids, (found.warps, found.sms), strict=True):
        is_new = np.diff(values, prepend=-1) != 0
        sequence.add_counters(np.full(is_new.sum(), uuid), found.times[is_new], values[is_new])
