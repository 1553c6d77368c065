"""Shrinks rows of activity, and restores them exactly.

Four numbers change from row to row, and are stored as small differences. The rest of a row recurs
whenever its kernel or its call does, so it is left in one piece for deflate to find.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kerntrace.common.arrays import Array, offsets
from kerntrace.recording.format import ACTIVITY
from kerntrace.recording.packing import deflate, inflate
from kerntrace.ring_layout import RECORD_BYTES

MOST_PACKED_ROWS = 4096  # in one chunk
_LEAST_ROW_BYTES = 2  # so that a small file cannot claim much memory
_NUMBERS = 4
_PLANES = _NUMBERS * 8
_RECURRING = np.dtype([("kind", "<u4"), ("name", "<u8"), ("rest", "V40")])
_ROW = np.dtype([*ACTIVITY.descr[:6], ("rest", "V40")])  # a view of ACTIVITY
_INFLATED_ROW_BYTES = _PLANES + _RECURRING.itemsize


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


def inflate_activity(body: memoryview, count: int) -> bytes:
    """Return what `restore_activity` needs of a chunk with `count` rows, or raise ValueError."""
    if count > most_rows_in(len(body)):
        raise ValueError("impossible size")
    return inflate(body, count * _INFLATED_ROW_BYTES)


def restore_activity(chunks: Sequence[bytes], out: Array) -> None:
    """Fill `out`, whose rows begin as ACTIVITY's do, with those of some inflated chunks.

    A chunk has too few rows to outweigh the Python, so many are taken at once. The plain loop would
    take each by itself.
    """
    if not (chunks := [each for each in chunks if each]):
        return
    counts = np.array(list(map(len, chunks))) // _INFLATED_ROW_BYTES
    cuts = list(zip(chunks, (counts * _PLANES).tolist(), strict=True))
    planes = np.hstack(
        [np.frombuffer(each, np.uint8, at).reshape(_PLANES, -1) for each, at in cuts]
    )
    recurring = np.frombuffer(b"".join(memoryview(each)[at:] for each, at in cuts), _RECURRING)

    numbers = _from_planes(planes.reshape(_NUMBERS, 8, -1))
    differences, firsts = numbers[:-1], offsets(counts)
    # Each chunk counts from zero, so its first difference must undo the chunk before.
    differences[:, firsts[1:]] -= np.add.reduceat(differences, firsts, axis=1)[:, :-1]
    np.cumsum(differences, axis=1, out=differences)
    numbers[-1] += numbers[1]

    rows: Array = np.ndarray(len(out), _ROW, out.view(np.uint8), 0, out.itemsize)
    for name in _RECURRING.names or ():
        rows[name] = recurring[name]
    order = _by_chunk_and_kind(counts, recurring["kind"].copy())
    for name, values in zip(("correlation", "start_ns", "amount", "end_ns"), numbers, strict=True):
        rows[name][order] = values.astype(_ROW[name], copy=False)


def _by_chunk_and_kind(counts: Array, kinds: Array) -> Array:
    span = int(kinds.max()) + 1
    keys = np.repeat(np.arange(len(counts)) * span, counts) + kinds
    # NumPy sorts keys of one or two bytes by counting, which is several times faster.
    return np.argsort(keys.astype(np.min_scalar_type(len(counts) * span)), kind="stable")


def _from_planes(planes: Array) -> Array:
    folded = np.empty((_NUMBERS, planes.shape[2], 8), np.uint8)
    for place in range(8):  # several times as fast as one transposed copy
        folded[..., place] = planes[:, place]
    words = folded.view("<u8")[..., 0]
    signs = words & 1
    words >>= 1
    words ^= np.negative(signs, out=signs)
    return words.view(np.int64)
