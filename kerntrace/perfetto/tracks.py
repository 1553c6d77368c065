"""The tree of tracks: CPU > thread, GPU > stream, GPU > launches, and GPU > SM > warp slot."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from kerntrace.common.arrays import Array, alike, changes, distinct, number_runs, order_by
from kerntrace.perfetto import nesting, wire
from kerntrace.perfetto.packets import PacketSequence, Slices

Namer = Callable[[int, int], str]  # from a track's index and row


class Track(IntEnum):
    """Kinds of track, in the order in which siblings are shown."""

    SLOT = 1  # this and the next three are numbered by slot
    OVERLAPPING = 2
    SLOT_LOSSES = 3
    COUNTER = 4
    IN_FLIGHT = 5  # numbered by SM
    GROUP = 6  # a CPU's, a GPU's or the notes'
    NOTES = 7
    THREAD = 8
    STREAM = 9
    LAUNCHES = 10
    LOSSES = 11
    OCCUPANCY = 12
    SM = 13


_SLOT_SUFFIXES = {
    Track.SLOT: b"",
    Track.OVERLAPPING: b", overlapping",
    Track.SLOT_LOSSES: b", lost",
}
_NAMES = {
    Track.IN_FLIGHT: "in flight",
    Track.NOTES: "Notes",
    Track.LAUNCHES: "Launches",
    Track.LOSSES: "Lost records",
}
_INDEX_SHIFT, _OWNER_SHIFT, _ROW_SHIFT = 4, 24, 40
_INDEX_BITS = _OWNER_SHIFT - _INDEX_SHIFT


class Tracks:
    """One group's tracks. A uuid packs the kind, an index, the group and the row.

    Perfetto shows the rows of one index as one track, since they have one name.
    """

    def __init__(self, sequence: PacketSequence, owner: int, slots_per_sm: int = 1) -> None:
        self._sequence, self._owner, self._slots_per_sm = sequence, owner, slots_per_sm

    def uuid(self, kind: Track, index: Array | int = 0, row: Array | int = 0) -> Array:
        index, row = np.asarray(index, np.int64), np.asarray(row, np.int64)
        return int(kind) | index << _INDEX_SHIFT | self._owner << _OWNER_SHIFT | row << _ROW_SHIFT

    def add_group(self, label: str) -> None:
        self._sequence.add_group(int(self.uuid(Track.GROUP)), label)

    def add_sms(self, sms: Array) -> None:
        sms = distinct(sms).astype(np.int64)
        parents = self.uuid(Track.GROUP, 0 * sms)
        self._add_numbered(
            b"SM ",
            sms,
            b"",
            self.uuid(Track.SM, sms),
            parents,
            Track.SM << _INDEX_BITS | sms,
            is_group=True,
        )

    def add(self, kind: Track, uuids: Array, name: Namer | None = None) -> None:
        uuids = distinct(uuids)
        index = uuids >> _INDEX_SHIFT & (1 << _INDEX_BITS) - 1
        if kind <= Track.COUNTER:
            sms, index = np.divmod(index, self._slots_per_sm)
            parents, ranks = self.uuid(Track.SM, sms), index * 4 + kind
        elif kind is Track.IN_FLIGHT:
            parents, ranks = self.uuid(Track.SM, index), 0 * index
        else:
            parents = self.uuid(Track.GROUP, 0 * index)
            ranks = kind << _INDEX_BITS | index
        if kind in _SLOT_SUFFIXES:  # there are thousands of these
            self._add_numbered(b"slot ", index, _SLOT_SUFFIXES[kind], uuids, parents, ranks)
            return
        is_counter = kind in (Track.COUNTER, Track.OCCUPANCY)
        for uuid, number, parent, rank in np.column_stack([uuids, index, parents, ranks]).tolist():
            label = name(number, uuid >> _ROW_SHIFT) if name else _NAMES[kind]
            self._sequence.add_track(uuid, label, parent, rank, is_counter=is_counter)

    def side_by_side(self, kind: Track, index: Array | int, start: Array, end: Array) -> Slices:
        """Place slices that need not nest."""
        index = np.broadcast_to(index, start.shape)
        track = self.uuid(kind, index, nesting.spread(index, start, end))
        self.add(kind, track)
        begin_at = np.empty(len(start), np.int64)
        begin_at[order_by(start)] = self._sequence.packets + 2 * np.arange(len(start))
        return Slices(track, start, end, begin_at, begin_at + 1)

    def nested(self, kind: Track, index: Array, start: Array, end: Array, name: Namer) -> Slices:
        """Nest slices by their times, and put those that do not fit in further rows."""
        # What ends at the moment that another begins comes before it.
        indices, moments = np.tile(index, 2), np.append(2 * start + 1, 2 * end + (start == end))
        order, event = order_by(indices, moments), np.empty(len(moments), np.int64)
        event[order] = number_runs(changes(indices[order], moments[order]))
        fitting, *places = nesting.nest(*event.reshape(2, -1))
        row, begin_at, end_at = np.full((3, len(start)), -1)
        row[fitting], (begin_at[fitting], end_at[fitting]) = 0, places

        rest = np.flatnonzero(row < 0)
        rest = rest[order_by(start[rest])]
        row[rest] = 1 + nesting.spread(index[rest], start[rest], end[rest])
        begin_at[rest] = 2 * (len(fitting) + np.arange(len(rest)))
        end_at[rest] = begin_at[rest] + 1
        self.add(kind, track := self.uuid(kind, index, row), name)
        taken = self._sequence.packets
        return Slices(track, start, end, begin_at + taken, end_at + taken)

    def _add_numbered(
        self, before: bytes, number: Array, after: bytes, *columns: Array, is_group: bool = False
    ) -> None:
        lengths = wire.count_digits(number)
        for some in alike(lengths):
            name: wire.Columns = [before, *wire.digits(number[some], int(lengths[some[0]])), after]
            uuid, parent, rank = (each[some] for each in columns)
            self._sequence.add_tracks(uuid, name, parent, rank, is_group=is_group)
