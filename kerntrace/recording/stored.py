"""Chunks that stay in the file until they are needed. Their checksums are checked then."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.common.buffers import Buffers
from kerntrace.errors import RecordingError
from kerntrace.recording import format
from kerntrace.recording.format import PACKED_HEADER, PIECE, RECORDS_HEADER, Chunk
from kerntrace.recording.open_file import OpenFile
from kerntrace.recording.packing import ALL_RINGS, unpack
from kerntrace.ring_layout import LANES, RECORD_BYTES

_RING = struct.Struct("<I")


@dataclass(eq=False)
class StoredChunk:
    file: OpenFile
    kind: bytes
    start: int  # of its body
    size: int
    checksum: int

    def __post_init__(self) -> None:
        self._was_whole = False

    def read(self, buffers: Buffers | None = None) -> memoryview | None:
        """Give its body, unless that is damaged."""
        buffer = buffers.take(self.size) if buffers else np.empty(self.size, np.uint8)
        body = self.file.read_into(self.start, buffer.data)
        if len(body) == self.size and format.checksum(self.kind, body) == self.checksum:
            self._was_whole = True
            return body
        if self._was_whole:
            raise RecordingError(f"{self.file.path} has changed since it was opened; open it again")
        self.count_as_damaged()
        return None

    def count_as_damaged(self) -> None:
        self.file.damage[self.start] = self.size + format.CHUNK_HEADER.size


@dataclass(eq=False)
class StoredRecords(StoredChunk):
    """All but its place in the file is only what its header claims."""

    pieces: int
    since_ns: int
    drained_ns: int
    round: int  # of the drain over all its source's rings
    offset: int  # what its start would be, had nothing been let go

    @functools.cached_property
    def words(self) -> int:
        """How much memory it takes when it is loaded, in records."""
        if self.kind == Chunk.RECORDS:
            return self.size // RECORD_BYTES
        return int(self._packed_header[0]) + self.pieces * PIECE.itemsize // RECORD_BYTES

    @functools.cached_property
    def rings(self) -> tuple[int, int]:
        """Its first and its last."""
        if self.kind != Chunk.RECORDS:
            return self._packed_header[3], self._packed_header[4]
        table = self.start + RECORDS_HEADER.size
        first, last = (
            int.from_bytes(self.file.read(table + row * PIECE.itemsize, _RING.size), "little")
            for row in (0, self.pieces - 1)
        )
        return first, last

    @functools.cached_property
    def has_side_rings(self) -> bool:
        if self.kind != Chunk.RECORDS:
            return bool(self._packed_header[6])
        size = self.pieces * PIECE.itemsize
        table = self.file.read(self.start + RECORDS_HEADER.size, size).ljust(size, b"\0")
        return bool((np.frombuffer(table, PIECE)["ring"] % LANES).any())

    def load(self, buffers: Buffers, end_ring: int = ALL_RINGS) -> tuple[Array, Array] | None:
        """Give its pieces and their records before `end_ring`, unless it is damaged."""
        if (body := self.read(buffers)) is None:
            return None
        body = body[RECORDS_HEADER.size :]
        if self.kind == Chunk.RECORDS:
            pieces = np.frombuffer(body, PIECE, self.pieces)
            return pieces, np.frombuffer(body[pieces.nbytes :], "<u8")
        try:
            return unpack(body, self.pieces, buffers, end_ring)
        except ValueError:
            self.count_as_damaged()
            return None

    @functools.cached_property
    def _packed_header(self) -> tuple[int, ...]:
        header = self.file.read(self.start + RECORDS_HEADER.size, PACKED_HEADER.size)
        return PACKED_HEADER.unpack(header.ljust(PACKED_HEADER.size, b"\0"))
