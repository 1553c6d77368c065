"""One Perfetto packet sequence: its tracks, its interned strings and its slices."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    BUILTIN_CLOCK_BOOTTIME,
    BUILTIN_CLOCK_REALTIME,
    DebugAnnotation,
    Trace,
    TracePacket,
    TrackDescriptor,
    TrackEvent,
)

from kerntrace.common.arrays import Array
from kerntrace.perfetto import wire
from kerntrace.perfetto.wire import Columns


@dataclass(frozen=True)
class Slices:
    """Columns. `begin_at` and `end_at` order the packets, which decides between equal times."""

    track: Array
    start_ns: Array
    end_ns: Array
    begin_at: Array
    end_at: Array  # negative for an instant


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


class PacketSequence:
    def __init__(self, sequence_id: int) -> None:
        self.id = sequence_id
        self._head = Trace()
        self._first = self._head.packet.add(
            trusted_packet_sequence_id=sequence_id,
            sequence_flags=TracePacket.SEQ_INCREMENTAL_STATE_CLEARED,
        )
        self._tracks: list[tuple[Array, Columns]] = []
        self._interned: dict[str, dict[object, int]] = {}
        self._groups: list[tuple[Array, Columns]] = []

    def add_wall_clock(self, unix_ns: int) -> None:
        """Say what the time of day was at the trace's zero."""
        snapshot = self._head.packet.add(trusted_packet_sequence_id=self.id).clock_snapshot
        snapshot.clocks.add(clock_id=BUILTIN_CLOCK_BOOTTIME, timestamp=0)
        snapshot.clocks.add(clock_id=BUILTIN_CLOCK_REALTIME, timestamp=unix_ns)

    def add_group(self, uuid: int, name: str, parent: int = 0, rank: int = 0) -> None:
        self.add_track(uuid, name, parent, rank).child_ordering = TrackDescriptor.EXPLICIT

    def add_track(
        self, uuid: int, name: str, parent: int, rank: int, *, is_counter: bool = False
    ) -> Any:
        track = self._head.packet.add(trusted_packet_sequence_id=self.id).track_descriptor
        track.uuid, track.name, track.sibling_order_rank = uuid, _valid(name), rank
        if parent:
            track.parent_uuid = parent
        if is_counter:
            track.counter.SetInParent()
        return track

    def add_tracks(
        self, uuid: Array, name: Columns, parent: Array, rank: Array, *, is_group: bool
    ) -> None:
        track = [
            *wire.number(TrackDescriptor, "uuid", uuid),
            *wire.number(TrackDescriptor, "parent_uuid", parent),
            *wire.number(TrackDescriptor, "sibling_order_rank", rank),
            *wire.nested(TrackDescriptor, "name", name),
        ]
        if is_group:
            track += wire.number(TrackDescriptor, "child_ordering", TrackDescriptor.EXPLICIT)
        packet = wire.number(TracePacket, "trusted_packet_sequence_id", self.id)
        packet += wire.nested(TracePacket, "track_descriptor", track)
        places = sum(len(places) for places, _ in self._tracks) + np.arange(len(uuid))
        self._tracks.append((places, wire.nested(Trace, "packet", packet)))

    def name(self, text: str) -> int:
        return self._intern("event_names", name=_valid(text))

    def category(self, text: str) -> int:
        return self._intern("event_categories", name=_valid(text))

    def location(self, file: str, line: int) -> int:
        return self._intern("source_locations", file_name=_valid(file), line_number=line)

    def argument(self, name: str, values: Array) -> Columns:
        if values.dtype.kind == "f":
            return self._annotation(name, wire.double(DebugAnnotation, "double_value", values))
        field = {"b": "bool_value", "i": "int_value", "u": "uint_value"}[values.dtype.kind]
        return self._annotation(name, wire.number(DebugAnnotation, field, values))

    def text_argument(self, name: str, texts: Iterable[str], which: Array) -> Columns:
        table = "debug_annotation_string_values"
        ids = np.array([self._intern(table, str=_valid(text).encode()) for text in texts], int)
        return self._annotation(name, wire.number(DebugAnnotation, "string_value_iid", ids[which]))

    def add_begins(self, slices: Slices, rows: Array, details: Columns) -> None:
        """Begin some of the slices. `details` are more TrackEvent fields, for these rows."""
        kind = np.where(
            slices.end_at[rows] < 0, TrackEvent.TYPE_INSTANT, TrackEvent.TYPE_SLICE_BEGIN
        )
        self._add(slices.begin_at[rows], slices.start_ns[rows], slices.track[rows], kind, details)

    def add_ends(self, slices: Slices) -> None:
        rows = slices.end_at >= 0
        kind = TrackEvent.TYPE_SLICE_END
        self._add(slices.end_at[rows], slices.end_ns[rows], slices.track[rows], kind, [])

    def add_counters(self, track: Array, ns: Array, values: Array) -> None:
        details = wire.double(TrackEvent, "double_counter_value", values)
        self._add(self.packets + np.arange(len(ns)), ns, track, TrackEvent.TYPE_COUNTER, details)

    @property
    def packets(self) -> int:
        """How many places have been taken by events."""
        return sum(len(places) for places, _ in self._groups)

    def serialise(self) -> bytes:
        parts = (wire.interleave(groups) for groups in (self._tracks, self._groups))
        blocks = (block for part in parts for block in wire.compress(*part))
        return b"".join([self._head.SerializeToString(), *blocks])

    def _intern(self, table: str, **fields: object) -> int:
        ids = self._interned.setdefault(table, {})
        key = tuple(fields.values())
        if key not in ids:
            ids[key] = len(ids) + 1
            getattr(self._first.interned_data, table).add(iid=ids[key], **fields)
        return ids[key]

    def _annotation(self, name: str, value: Columns) -> Columns:
        name_id = self._intern("debug_annotation_names", name=name)
        columns = wire.number(DebugAnnotation, "name_iid", name_id) + value
        return wire.nested(TrackEvent, "debug_annotations", columns)

    def _add(
        self, places: Array, ns: Array, track: Array, kind: Array | int, details: Columns
    ) -> None:
        event = wire.number(TrackEvent, "track_uuid", track) + wire.number(TrackEvent, "type", kind)
        # The time comes last, so that all that repeats is in one piece for the compressor.
        packet = [
            *wire.number(TracePacket, "trusted_packet_sequence_id", self.id),
            *wire.number(TracePacket, "sequence_flags", TracePacket.SEQ_NEEDS_INCREMENTAL_STATE),
            *wire.nested(TracePacket, "track_event", event + details),
            *wire.number(TracePacket, "timestamp", np.maximum(ns, 0)),
        ]
        self._groups.append((places, wire.nested(Trace, "packet", packet)))
