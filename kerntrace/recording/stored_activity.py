"""Activity stays in the file until all of it is wanted, and is then read into one array."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, changes, offsets, pick, share_out
from kerntrace.recording.activity_packing import inflate_activity, most_rows_in, restore_activity
from kerntrace.recording.contents import STORED_ACTIVITY
from kerntrace.recording.fields import LATEST_NS
from kerntrace.recording.format import ACTIVITY, ACTIVITY_HEADER, ActivityKind, Chunk
from kerntrace.recording.stored import StoredChunk

_GROUP_ROWS = 1 << 14  # of the chunks that are unpacked together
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

    def load(self) -> bytes | None:
        """Give its rows' bytes, which may still need restoring, unless it is damaged."""
        if (body := self.read()) is None:
            return None
        body = body[ACTIVITY_HEADER.size :]
        if self.kind == Chunk.ACTIVITY:
            return bytes(body)
        try:
            return inflate_activity(body, self.rows)
        except ValueError:
            self.count_as_damaged()
            return None


def load_activity(chunks: Sequence[StoredActivity]) -> tuple[Array, int]:
    """Return their rows, and how many more were dropped or are impossible."""
    counts = np.array([each.rows for each in chunks], np.int64)
    table, places = np.empty(counts.sum(), STORED_ACTIVITY), offsets(counts)
    is_plain = np.array([each.kind == Chunk.ACTIVITY for each in chunks], bool)
    firsts = np.flatnonzero(changes(places // _GROUP_ROWS, is_plain)).tolist()
    groups = [
        _ChunkGroup(chunks[first:end], int(places[first]))
        for first, end in itertools.pairwise([*firsts, len(chunks)])
    ]
    share_out(lambda group: group.load_into(table), groups)
    filled, opaque = 0, table.view(f"V{table.itemsize}")
    for group in groups:
        if filled < group.place:  # an earlier one had fewer rows than it claimed
            opaque[filled : filled + group.rows] = opaque[group.place : group.place + group.rows]
        filled += group.rows
    return table[:filled], sum(each.dropped for each in groups)


@dataclass
class _ChunkGroup:
    """Chunks of one kind, which have the table's rows from `place` on to themselves."""

    chunks: Sequence[StoredActivity]
    place: int
    rows: int = 0
    dropped: int = 0

    def load_into(self, table: Array) -> None:
        loaded = {chunk: data for chunk in self.chunks if (data := chunk.load()) is not None}
        counts = [each.rows for each in loaded]
        rows = table[self.place : self.place + sum(counts)]
        if self.chunks[0].kind == Chunk.ACTIVITY:
            rows.view(_OPAQUE)["row"] = np.frombuffer(b"".join(loaded.values()), _OPAQUE["row"])
        else:
            restore_activity(list(loaded.values()), rows)
        rows["pid"] = np.repeat([each.pid for each in loaded], counts)
        is_possible = _is_possible(rows)
        self.rows = int(np.count_nonzero(is_possible))
        if self.rows < len(rows):
            rows[: self.rows] = pick(rows, is_possible)
        self.dropped = sum(each.dropped for each in loaded) + len(rows) - self.rows


def _is_possible(rows: Array) -> Array:
    kind, first, last = (rows[name].copy() for name in ("kind", "start_ns", "end_ns"))
    is_possible: Array = (kind >= min(ActivityKind).value) & (kind <= max(ActivityKind).value)
    is_possible &= (first > -LATEST_NS) & (first <= last) & (last < LATEST_NS)
    is_possible &= rows["device"] < 1 << 16
    return is_possible
