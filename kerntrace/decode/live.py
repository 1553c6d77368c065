"""Decodes a recording while it grows, giving each range and mark once."""

from __future__ import annotations

import dataclasses

import numpy as np

from kerntrace.common.arrays import Array, changes, offsets, order_by
from kerntrace.decode.batches import read_batch, split_into_batches
from kerntrace.decode.catalog import Action, Catalog
from kerntrace.decode.pairing import Ranges, pair_ranges
from kerntrace.decode.parts import Part
from kerntrace.decode.survey import Survey
from kerntrace.decode.tables import Tables
from kerntrace.decode.timeline import Timeline
from kerntrace.recording.contents import STORED_PIECE, Recording
from kerntrace.recording.format import Cut
from kerntrace.ring_layout import RECORD_BYTES, WARP_BITS


class LiveDecoder:
    """Holds back the records of unfinished business, and decodes them again with what follows."""

    def __init__(self) -> None:
        self._held = np.zeros(0, STORED_PIECE)  # placed as if nothing had been let go

    def decode(self, recording: Recording, pieces: Array, *, is_last: bool) -> Tables:
        """`pieces` are those of `recording` that have not been given before."""
        catalog, cut = Catalog(recording.modules), recording.cut
        earlier = self._held[self._held["first_word"] * RECORD_BYTES >= cut.until_offset]
        earlier["first_word"] -= cut.shift // RECORD_BYTES
        pieces = np.concatenate([earlier, pieces])
        pieces = pieces[order_by(pieces["source"], pieces["ring"])]
        parts, held = [], [pieces[:0]]
        for some in split_into_batches(pieces):
            timeline = read_batch(recording, catalog, some)
            found = pair_ranges(timeline, catalog)
            is_held = _unfinished(timeline, found) & (not is_last)
            held.append(_as_pieces(timeline, some, np.flatnonzero(is_held)))
            part = Part.of(timeline, found.select(~is_held[found.marker]), some, catalog)
            outline = dataclasses.replace(
                part.outline,
                kept=part.outline.kept - int(held[-1]["count"].sum()),
                events=part.outline.events - int((timeline.action[is_held] > Action.EXIT).sum()),
            )
            parts.append(dataclasses.replace(part, outline=outline))
        self._held = np.concatenate(held)
        self._held["first_word"] += cut.shift // RECORD_BYTES
        just_these = dataclasses.replace(recording, activity=recording.activity[:0], cut=Cut())
        return Tables(
            Survey(just_these, catalog, [part.outline for part in parts]), parts, is_whole=False
        )


def _unfinished(timeline: Timeline, ranges: Ranges) -> Array:
    """The events that later ones may need: a running warp's START, EXITs, role, open ranges."""
    warps = timeline.warps
    is_last_in_slot = np.roll(changes(warps["slot"]), -1)
    # A split warp's last records can arrive after the first of the next warp in its slot.
    is_running = ~warps["has_exit"] & (is_last_in_slot | (warps["lost"] == 0))
    # What is held comes back with no gap after it, so nothing from before a gap may be paired.
    gaps = np.cumsum(timeline.lost_before > 0)
    horizon = np.where(is_last_in_slot, timeline.warp_last, timeline.warp_last + 1)
    no_gap_follows = gaps == gaps[horizon][timeline.warp]
    is_needed = np.isin(timeline.action, (Action.START, Action.EXIT, Action.ROLE))
    is_needed |= ranges.is_open & no_gap_follows
    unfinished: Array = is_running[timeline.warp] & is_needed
    return unfinished


def _as_pieces(timeline: Timeline, pieces: Array, rows: Array) -> Array:
    events, starts = timeline.events, offsets(pieces["count"])
    index = np.searchsorted(starts, events.record[rows], "right") - 1
    pieces, within = pieces[index], events.record[rows] - starts[index]
    pieces["position"] += within
    pieces["first_word"] += within
    pieces["count"], pieces["overwritten"] = events.size[rows], 0
    warps = timeline.warps[timeline.warp[rows]]
    yz = warps["block_y"] | warps["block_z"].astype(np.uint32) << 16
    who = warps["kernel"] << WARP_BITS | warps["warp"]
    pieces["identity"] = np.column_stack([warps["block_x"], yz, warps["grid_id"], who])
    return pieces
