"""Activity stays in the file until all of it is wanted, and is then read into one array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, pick
from kerntrace.recording.activity_packing import most_rows_in, unpack_activity
from kerntrace.recording.contents import STORED_ACTIVITY
from kerntrace.recording.fields import LATEST_NS
from kerntrace.recording.format import ACTIVITY, ACTIVITY_HEADER, ActivityKind, Chunk
from kerntrace.recording.stored import StoredChunk

# NumPy would copy a row field by field.
_OPAQUE = np.dtype([("row", f"V{ACTIVITY.itemsize}"), ("pid", STORED_ACTIVITY["pid"])])


@dataclass(eq=False)
class StoredActivity(StoredChunk):
    """All but its place in the file is only what its header claims."""

    pid: int
    rows: int
    dropped: int

    @classmethod
    def from_header(cls, chunk: StoredChunk) -> StoredActivity:
        """Raise ValueError if it claims more than a chunk of its size can hold."""
        header = chunk.file.read(chunk.start, ACTIVITY_HEADER.size)
        room = chunk.size - ACTIVITY_HEADER.size
        if room < 0 or len(header) < ACTIVITY_HEADER.size:
            raise ValueError("no header")
        pid, rows, dropped = ACTIVITY_HEADER.unpack(header)
        is_plain = chunk.kind == Chunk.ACTIVITY
        fits = rows * ACTIVITY.itemsize == room if is_plain else rows <= most_rows_in(room)
        if not fits or pid >= 1 << 31 or dropped < 0:
            raise ValueError("impossible header")
        place = chunk.file, chunk.kind, chunk.start, chunk.size, chunk.checksum
        return cls(*place, pid, rows, dropped)

    def load(self) -> Array | None:
        """Give its rows, unless it is damaged."""
        if (body := self.read()) is None:
            return None
        body = body[ACTIVITY_HEADER.size :]
        if self.kind == Chunk.ACTIVITY:
            return np.frombuffer(body, ACTIVITY)
        try:
            return unpack_activity(body, self.rows)
        except ValueError:
            self.count_as_damaged()
            return None


def load_activity(chunks: Sequence[StoredActivity]) -> tuple[Array, int]:
    """Return their rows, and how many more were dropped or are impossible."""
    table, filled, dropped = np.empty(sum(each.rows for each in chunks), _OPAQUE), 0, 0
    for chunk in chunks:
        if (written := chunk.load()) is not None:
            rows = _possible(written)
            place = table[filled : filled + len(rows)]
            place["row"], place["pid"] = rows.view(_OPAQUE["row"]), chunk.pid
            filled += len(rows)
            dropped += chunk.dropped + len(written) - len(rows)
    return table[:filled].view(STORED_ACTIVITY), dropped


def _possible(rows: Array) -> Array:
    kind, first, last = rows["kind"], rows["start_ns"], rows["end_ns"]
    is_possible = (kind >= min(ActivityKind).value) & (kind <= max(ActivityKind).value)
    is_possible &= (first > -LATEST_NS) & (first <= last) & (last < LATEST_NS)
    is_possible &= rows["device"] < 1 << 16
    return rows if is_possible.all() else pick(rows, is_possible)
