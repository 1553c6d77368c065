"""Shrinks rows of activity, and restores them exactly.

Four numbers change from row to row, and are stored as small differences. The rest of a row recurs
whenever its kernel or its call does, so it is left in one piece for deflate to find.
"""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.recording.format import ACTIVITY
from kerntrace.recording.packing import deflate, inflate
from kerntrace.ring_layout import RECORD_BYTES

MOST_PACKED_ROWS = 4096  # in one chunk
_LEAST_ROW_BYTES = 2  # so that a small file cannot claim much memory
_NUMBERS = 4
_PLANES = _NUMBERS * 8
_RECURRING = np.dtype([("kind", "<u4"), ("name", "<u8"), ("rest", "V40")])
_ROW = np.dtype([*ACTIVITY.descr[:6], ("rest", "V40")])  # a view of ACTIVITY


def most_rows_in(size: int) -> int:
    return min(size // _LEAST_ROW_BYTES, MOST_PACKED_ROWS)


def pack_activity(rows: Array) -> bytes:
    """Return what follows the header that all chunks of activity have."""
    if len(rows) > MOST_PACKED_ROWS:
        raise ValueError("these could not be unpacked")
    rows, recurring = rows.view(_ROW), np.empty(len(rows), _RECURRING)
    for name in _RECURRING.names or ():
        recurring[name] = rows[name]
    duration = rows["end_ns"] - rows["start_ns"]
    numbers = np.array([rows["correlation"], rows["start_ns"], rows["amount"], duration], "<i8")
    numbers = numbers.take(np.argsort(rows["kind"], kind="stable"), axis=1)
    numbers[:-1, 1:] = np.diff(numbers[:-1])
    numbers = numbers << 1 ^ numbers >> 63  # the high bytes of a small negative one become 0
    planes = numbers.view(np.uint8).reshape(_NUMBERS, len(rows), 8).transpose(0, 2, 1)
    packed = deflate(planes.tobytes() + recurring.tobytes())
    size = max(len(packed), len(rows) * _LEAST_ROW_BYTES)
    return packed.ljust(size + -size % RECORD_BYTES, b"\0")


def unpack_activity(body: memoryview, count: int) -> Array:
    """Return the `count` rows, or raise ValueError."""
    if count > most_rows_in(len(body)):
        raise ValueError("impossible size")
    data = inflate(body, count * (_PLANES + _RECURRING.itemsize))
    planes = np.frombuffer(data, np.uint8, count * _PLANES).reshape(_NUMBERS, 8, count)
    recurring, rows = np.frombuffer(data, _RECURRING, count, planes.size), np.empty(count, _ROW)
    for name in _RECURRING.names or ():
        rows[name] = recurring[name]
    folded = np.empty((_NUMBERS, count, 8), np.uint8)
    for place in range(8):  # several times as fast as one transposed copy
        folded[..., place] = planes[:, place]
    words = folded.view("<u8")[..., 0]
    numbers = (words >> 1 ^ -(words & 1)).view(np.int64)
    np.cumsum(numbers[:-1], axis=1, out=numbers[:-1])
    numbers[-1] += numbers[1]
    order = np.argsort(recurring["kind"], kind="stable")
    for name, values in zip(("correlation", "start_ns", "amount", "end_ns"), numbers, strict=True):
        rows[name][order] = values
    return rows.view(ACTIVITY)
