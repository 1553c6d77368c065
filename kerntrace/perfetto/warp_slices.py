"""Draws one part's warps, and what lies inside them."""

from __future__ import annotations

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kerntrace.analysis import nesting
from kerntrace.common.arrays import Array, alike, order_by
from kerntrace.common.units import with_role
from kerntrace.decode.catalog import PAYLOAD_TYPES, Action, Catalog
from kerntrace.decode.pairing import STATUSES, Status
from kerntrace.decode.parts import Part
from kerntrace.decode.payloads import as_numbers, payload_values
from kerntrace.decode.survey import Survey
from kerntrace.decode.timeline import WARP_STATUSES, warp_status
from kerntrace.perfetto import wire
from kerntrace.perfetto.arrows import Arrows
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.packets import PacketSequence, Slices
from kerntrace.perfetto.tracks import Track, Tracks
from kerntrace.recording.sites import PayloadType
from kerntrace.ring_layout import LANES


def status_suffix(status: str) -> str:
    """A slice whose length is not a measurement says so in its name."""
    return "" if status in ("complete", "split") else f" ({status.replace('_', ' ')})"


def name_sites(
    sequence: PacketSequence, catalog: Catalog, site: Array, status: Array
) -> tuple[Array, Array]:
    """The interned name of each marker, and its interned source line."""
    label = site * len(Status) + status
    ids = np.zeros((2, label.max(initial=0) + 1), np.int32)
    for each in np.flatnonzero(np.bincount(label)).tolist():
        found = catalog.sites[each // len(Status)]
        text = catalog.names[catalog.name_id[each // len(Status)]]
        name = sequence.name(text + status_suffix(STATUSES[each % len(Status)]))
        ids[:, each] = name, sequence.location(found.file, found.line)
    return ids[0].take(label), ids[1].take(label)


def grid_dimensions(warps: Array) -> Array:
    """Count the dimensions that each kernel's grids are seen to have, by kernel id."""
    dimensions = np.ones(warps["kernel"].max(initial=0) + 1, np.int8)
    for count, axis in ((2, "block_y"), (3, "block_z")):
        dimensions[warps["kernel"][warps[axis] > 0]] = count
    return dimensions


class PartEncoder:
    """Turns decoded slots into packets. Slices are numbered warps first, then markers."""

    def __init__(
        self,
        survey: Survey,
        choice: Choice,
        arrows: Arrows,
        dimensions: Array,
        number: int,
        part: Part,
        sequence: PacketSequence,
    ) -> None:
        self._catalog, self._arrows, self._dimensions = survey.catalog, arrows, dimensions
        self._part, self._sequence = part, sequence
        source = survey.recording.sources[part.outline.source]
        self._tracks = Tracks(sequence, source.id, source.slots_per_sm)
        self._first_warp = int(survey.first_warps[number])
        own = slice(self._first_warp, self._first_warp + len(part.outline.warps))
        self._warps, self._quota = survey.warps[own], choice.quota[own]
        self._markers = markers = survey.markers_of(part, self._first_warp)
        self._keyed = keyed = np.full(len(markers), -1)
        keyed[part.keyed_rows] = survey.first_keyed[number] + np.arange(len(part.keyed_rows))
        self._status = np.where(markers.is_unfinished, Status.UNFINISHED, markers.status).astype(
            "i1"
        )
        self._status[part.keyed_rows] = survey.pairs.status[keyed[part.keyed_rows]]

    def encode(self) -> Array:
        """Return the keyed markers that are to be shown. Async ranges are left to the caller."""
        part, markers = self._part, self._markers
        is_drawn = self._within_quota()
        keyed = self._keyed[part.keyed_rows[is_drawn[part.keyed_rows]]]
        instants = part.range_count + np.flatnonzero(is_drawn[part.range_count :])
        action = self._catalog.action.take(markers.site[instants])
        is_drawn[instants[(action == Action.ASYNC_BEGIN) | (action == Action.ASYNC_END)]] = False

        # A value that was lost, or that no graph can show, becomes an instant.
        counters = instants[(action == Action.COUNTER) & (markers.payload_type[instants] > 0)]
        values = as_numbers(markers.payload_type[counters], markers.payload[counters])[0]
        counters, values = counters[np.isfinite(values)], values[np.isfinite(values)]
        is_drawn[counters] = False
        self._add_slices(np.flatnonzero(np.append(self._quota > 0, is_drawn)))
        self._add_counters(counters, values)
        return keyed

    def _within_quota(self) -> Array:
        markers, quota, slices = self._markers, self._quota, self._warps["slices"]
        is_drawn: Array = (quota == slices)[markers.warp]
        if (is_trimmed := (quota > 1) & (quota < slices)).any():
            rows = np.flatnonzero(is_trimmed[markers.warp])
            rows = rows[order_by(markers.warp[rows], -markers.last[rows])]
            warp = markers.warp[rows]
            is_drawn[rows] = 1 + np.arange(len(rows)) - np.searchsorted(warp, warp) < quota[warp]
        return is_drawn

    def _add_slices(self, numbers: Array) -> None:
        part, markers, warps, tracks = self._part, self._markers, self._warps, self._tracks
        first = np.append(part.warp_first, markers.first)[numbers]
        last = np.append(part.warp_last, markers.last)[numbers]
        slot = np.append(warps["slot"], warps["slot"][markers.warp])
        start_ns = np.append(warps["start_ns"], markers.start_ns)
        end_ns = np.append(warps["end_ns"], markers.end_ns)

        fitting, begin_at, end_at = nesting.nest(first, last)
        nested = numbers[fitting]
        if (is_instant := nested >= len(warps) + part.range_count).any():
            is_taken = np.ones(2 * len(nested), bool)
            is_taken[end_at[is_instant]] = False
            place = np.cumsum(is_taken) - 1
            begin_at, end_at = place[begin_at], np.where(is_instant, -1, place[end_at])
        tracks.add(Track.SLOT, tracks.uuid(Track.SLOT, warps["slot"][self._quota > 0]))
        track = tracks.uuid(Track.SLOT, slot[nested])
        self._add(nested, Slices(track, start_ns[nested], end_ns[nested], begin_at, end_at))

        if len(nested) < len(numbers):
            rest = np.delete(numbers, fitting)
            span = slot[rest], start_ns[rest], end_ns[rest]
            self._add(rest, tracks.side_by_side(Track.OVERLAPPING, *span))

    def _add(self, numbers: Array, slices: Slices) -> None:
        rows = np.flatnonzero(numbers < len(self._warps))
        self._begin_warps(slices, rows, numbers[rows])
        rows = np.flatnonzero(numbers >= len(self._warps))
        self._begin_markers(slices, rows, numbers[rows] - len(self._warps))
        self._sequence.add_ends(slices)

    def _begin_warps(self, slices: Slices, rows: Array, numbers: Array) -> None:
        warps, flows = self._warps[numbers], self._arrows.warps
        kernels, which = np.unique(warps["kernel"], return_inverse=True)
        names = (self._catalog.kernels[kernel].name for kernel in kernels.tolist())
        category = np.array([self._sequence.category(name) for name in names], int)[which]
        dimensions, status = self._dimensions[warps["kernel"]], warp_status(warps)
        status[warps["is_live"]] = len(WARP_STATUSES)
        is_trimmed = self._quota[numbers] < warps["slices"]
        places = [
            warps[name].astype(np.int64) for name in ("block_x", "block_y", "block_z", "warp")
        ]
        lengths = [wire.count_digits(each) for each in places]
        numbers = numbers + self._first_warp
        shape = warps["role"], status, is_trimmed, flows.count(numbers), dimensions, *lengths
        for some in alike(*shape):
            one = some[0]
            *block, warp = (
                wire.digits(each[some], int(length[one]))
                for each, length in zip(places, lengths, strict=True)
            )
            name: wire.Columns = [b"block ", *block[0]]
            for coordinate in block[1 : dimensions[one]]:
                name += [b",", *coordinate]
            role = self._catalog.names[warps["role"][one]]
            remarks = with_role("", role) + status_suffix(
                [*WARP_STATUSES, "unfinished"][status[one]]
            )
            if is_trimmed[one]:
                remarks += " (earlier slices left out)"
            name += [b" warp ", *warp, remarks.encode(errors="replace")]
            details = [
                *wire.number(TrackEvent, "category_iids", category[some]),
                *self._sequence.argument("grid id", warps["grid_id"][some]),
                *wire.nested(TrackEvent, "name", name),
                *flows.field(numbers[some]),
            ]
            self._sequence.add_begins(slices, rows[some], details)

    def _begin_markers(self, slices: Slices, rows: Array, numbers: Array) -> None:
        sequence, markers, flows = self._sequence, self._markers, self._arrows.keyed
        status, lanes = self._status[numbers], markers.lanes[numbers]
        name, location = name_sites(sequence, self._catalog, markers.site[numbers], status)
        types, is_unusual = (
            markers.payload_type[numbers],
            (status != Status.COMPLETE) | (lanes != LANES),
        )
        keyed, shape = self._keyed[numbers], [types * 2 + is_unusual]
        if len(self._part.keyed_rows):
            shape += [keyed >= 0, flows.count(keyed)]
        for some in alike(*shape):
            one = some[0]
            details = [
                *wire.number(TrackEvent, "name_iid", name[some]),
                *wire.number(TrackEvent, "source_location_iid", location[some]),
            ]
            if is_unusual[one]:
                details += sequence.text_argument("status", STATUSES, status[some])
                details += sequence.argument("lanes", lanes[some])
            if kind := PAYLOAD_TYPES[types[one]]:
                values = payload_values(kind, markers.payload[numbers[some]])
                values = values != 0 if kind is PayloadType.BOOL else values
                details += sequence.argument("key" if keyed[one] >= 0 else "payload", values)
            if keyed[one] >= 0:
                details += flows.field(keyed[some])
            sequence.add_begins(slices, rows[some], details)

    def _add_counters(self, rows: Array, values: Array) -> None:
        markers, names = self._markers, self._catalog.names
        slot, name = (
            self._warps["slot"][markers.warp[rows]],
            self._catalog.name_id[markers.site[rows]],
        )
        track = self._tracks.uuid(Track.COUNTER, slot, name)
        self._tracks.add(Track.COUNTER, track, lambda slot, name: f"slot {slot}: {names[name]}")
        self._sequence.add_counters(track, markers.start_ns[rows], values)
