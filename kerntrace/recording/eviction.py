"""Chooses the chunks that the size cap lets go.

The oldest records go to make room. The timeline, which is all the activity, goes only when it is
too large by itself. Whatever is cut is cut deeply, since each time the whole file is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kerntrace.recording import format

GAP_BYTES = format.CHUNK_HEADER.size + format.GAP.size


class Data(NamedTuple):
    """What a chunk that may be let go accounts for."""

    records: int = 0
    activities: int = 0
    until_ns: int = 0
    timeline_bytes: int = 0  # of a chunk of activity, unpacked


class FileEntry(NamedTuple):
    start: int
    offset: int  # where it would start, had nothing been let go
    size: int
    data: Data | None

    @property
    def timeline_bytes(self) -> int:
        return self.data.timeline_bytes if self.data else 0

    @property
    def cost(self) -> int:
        """The most that it takes in a copy, where a gap may follow it."""
        return self.size + GAP_BYTES


def choose_evicted(
    entries: Sequence[FileEntry], cap: int, head_bytes: int, *, is_full: bool
) -> set[FileEntry]:
    """The last entry is yet to be written. Unless the file `is_full`, it has room for that."""
    timeline = [each for each in entries if each.timeline_bytes]
    records = [each for each in entries if each.data and not each.timeline_bytes]
    if sum(each.timeline_bytes for each in timeline) > cap:
        timeline = _newest(timeline, cap * 5 // 8, lambda each: each.timeline_bytes)
    room = cap - head_bytes - _cost([each for each in entries if not each.data])
    if is_full:
        if _cost(timeline) > room * 3 // 4:
            timeline = _newest(timeline, room // 2, lambda each: each.cost)
        left = room - _cost(timeline)
        records = _newest(records, max(left - cap * 3 // 8, left // 2), lambda each: each.cost)
    kept = {*timeline, *records}
    if entries[-1].cost <= room - _cost(timeline) - _cost(records):
        kept.add(entries[-1])
    return {each for each in entries if each.data} - kept


def _cost(entries: Sequence[FileEntry]) -> int:
    return sum(each.cost for each in entries)


def _newest(
    entries: list[FileEntry], most: int, weigh: Callable[[FileEntry], int]
) -> list[FileEntry]:
    first = len(entries)
    while first and (most := most - weigh(entries[first - 1])) >= 0:
        first -= 1
    return entries[first:]
