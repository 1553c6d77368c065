"""Writes the warps and the markers that nest in them, which are nearly all of a trace.

slices.c makes the packets. It is given what each begin says, as a text of protobuf fields.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    BUILTIN_CLOCK_BOOTTIME,
    Trace,
    TracePacket,
    TracePacketDefaults,
    TrackEventDefaults,
)

from kerntrace.common import native
from kerntrace.common.arrays import Array, changes
from kerntrace.perfetto import wire

LEFT_OUT = -1  # in place of a text
_OWN_CLOCK = 64  # the first of those that a sequence may define
_MOST_BYTES_OF_A_SLICE = 64  # besides its text
_SPARE_BYTES = 16  # that C may read and write beyond the ends


class MarkerTexts(NamedTuple):
    by_site: Array
    unusual: Array  # the rows of those that have a text of their own
    of_unusual: Array


class NestedSlices:
    def __init__(self, sequence_id: int) -> None:
        self._id, self._count = sequence_id, 1
        self._groups: list[tuple[Array, wire.Columns]] = [(np.arange(1), [b""])]

    def add_texts(self, count: int, columns: wire.Columns) -> Array:
        """Return their numbers."""
        numbers, self._count = self._count + np.arange(count), self._count + count
        self._groups.append((numbers, columns))
        return numbers

    def encode(
        self,
        warps: Array,
        warp_texts: Array,
        tracks: Array,
        markers: Array,
        marker_texts: MarkerTexts,
    ) -> Iterator[bytes]:
        """These must be the last packets of their sequence, since they change its defaults."""
        drawn, switches = np.flatnonzero(warp_texts != LEFT_OUT), np.zeros(len(warps), np.int64)
        firsts = drawn[changes(tracks[drawn])]
        switches[firsts] = self.add_texts(len(firsts), self._switch_to(tracks[firsts]))
        texts, ends = wire.interleave(
            [*self._groups, (np.array([self._count]), [bytes(_SPARE_BYTES)])]
        )
        bounds, lengths = np.append(0, ends), np.diff(ends, prepend=0)
        size = sum(
            int(lengths.take(each).sum())
            for each in (warp_texts, switches, marker_texts.of_unusual)
        )
        longest = int(lengths.take(marker_texts.by_site).max()) + _MOST_BYTES_OF_A_SLICE
        size += longest * (len(warps) + len(markers)) + _SPARE_BYTES
        data, block_ends = (
            np.empty(size, np.uint8),
            np.empty(size // wire.BLOCK_BYTES + 1, np.int64),
        )
        blocks = native.call(
            "kt_encode_slices",
            *(warps, warp_texts, switches, len(warps), markers, len(markers)),
            *(marker_texts.by_site, np.append(marker_texts.unusual, -1), marker_texts.of_unusual),
            *(texts, bounds, self._id, wire.BLOCK_BYTES, data, block_ends),
            returns=ctypes.c_int64,
        )
        return wire.compress_blocks(data, block_ends[:blocks].tolist())

    def _switch_to(self, tracks: Array) -> wire.Columns:
        """Packets that make a track the default, and start the time again from zero."""
        reset = Trace()
        clocks = reset.packet.add(trusted_packet_sequence_id=self._id).clock_snapshot.clocks
        clocks.add(clock_id=BUILTIN_CLOCK_BOOTTIME, timestamp=0)
        clocks.add(clock_id=_OWN_CLOCK, timestamp=0, is_incremental=True)
        track = wire.number(TrackEventDefaults, "track_uuid", tracks)
        defaults = wire.number(TracePacketDefaults, "timestamp_clock_id", _OWN_CLOCK)
        defaults += wire.nested(TracePacketDefaults, "track_event_defaults", track)
        packet = wire.number(TracePacket, "trusted_packet_sequence_id", self._id)
        packet += wire.nested(TracePacket, "trace_packet_defaults", defaults)
        return [reset.SerializeToString(), *wire.nested(Trace, "packet", packet)]
