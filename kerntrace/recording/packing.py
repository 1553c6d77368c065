"""Shrinks a chunk's pieces and records to about a third, and restores them exactly."""

from __future__ import annotations

import ctypes

import numpy as np
from isal import igzip_lib

from kerntrace.common import native
from kerntrace.common.arrays import Array
from kerntrace.common.buffers import Buffers
from kerntrace.recording.format import PACKED_HEADER, PIECE
from kerntrace.ring_layout import LANES, RECORD_BYTES, TICK_SHIFT

MOST_PACKED_BYTES = 64 << 20  # of one chunk, before it is deflated
ALL_RINGS = 1 << 32
_PLANES = 9  # bytes for a record


def pack(pieces: Array, records: Array, clock_khz: int, buffers: Buffers) -> bytes:
    """Return what follows the header that all chunks of records have."""
    size = _size(len(pieces), len(records))
    if size > MOST_PACKED_BYTES or int(pieces["count"].sum(dtype=np.int64)) != len(records):
        raise ValueError("these could not be unpacked")
    rate = (clock_khz << 8 + TICK_SHIFT) // 10**6
    planes = buffers.take(size)
    native.call("kt_pack", pieces, len(pieces), records, len(records), rate, planes)
    deflated = deflate(planes.data)
    rings = pieces["ring"]
    kinds = bool((rings % LANES == 0).any()), bool((rings % LANES).any())
    header = PACKED_HEADER.pack(len(records), len(deflated), rate, rings[0], rings[-1], *kinds)
    return b"".join([header, deflated, bytes(-len(deflated) % RECORD_BYTES)])


def unpack(
    body: memoryview, count: int, buffers: Buffers, end_ring: int = ALL_RINGS
) -> tuple[Array, Array]:
    """Return the `count` pieces and their records, or raise ValueError.

    Records are restored only until the first piece of `end_ring` or of a later one.
    """
    total, length, rate, *_ = PACKED_HEADER.unpack_from(body)
    if (size := _size(count, total)) > MOST_PACKED_BYTES:
        raise ValueError("impossible size")
    planes = inflate(body[PACKED_HEADER.size :][:length], size)
    pieces, records = np.empty(count, PIECE), buffers.take(total * RECORD_BYTES).view("<u8")
    arguments = np.frombuffer(planes, np.uint8), count, total, rate, pieces, records, end_ring
    if not native.call("kt_unpack", *arguments, returns=ctypes.c_bool):
        raise ValueError("impossible pieces")
    return pieces, records


def deflate(data: bytes | memoryview) -> bytes:
    return igzip_lib.compress(data, 1)


def inflate(data: memoryview, size: int) -> bytes:
    """Raise ValueError unless it comes to just that size."""
    try:
        inflated = igzip_lib.IgzipDecompressor().decompress(data, size + 1)
    except igzip_lib.error as error:  # type: ignore[misc]
        raise ValueError from error
    if len(inflated) != size:
        raise ValueError("not the size that is claimed")
    return inflated


def _size(pieces: int, records: int) -> int:
    return pieces * PIECE.itemsize + records * _PLANES
