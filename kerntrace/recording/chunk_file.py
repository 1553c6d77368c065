"""A recording's file as it is written: chunks are appended, and at the size cap the oldest go."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, BinaryIO

from kerntrace.common.files import replace_atomically
from kerntrace.recording import format
from kerntrace.recording.eviction import GAP_BYTES, Data, FileEntry, choose_evicted
from kerntrace.recording.format import Chunk, Cut
from kerntrace.ring_layout import RECORD_BYTES

_CUT_BYTES = 256  # fixed, since what it says depends on its own length
_HEAD_BYTES = format.FILE_HEADER.size + format.CHUNK_HEADER.size + _CUT_BYTES
_COPY_BYTES = 8 << 20


def as_json(fields: dict[str, Any], at_least: int = 0) -> bytes:
    text = json.dumps(fields, separators=(",", ":")).encode().ljust(at_least)
    return text + b" " * (-len(text) % RECORD_BYTES)


def _header(kind: Chunk, *parts: bytes | memoryview) -> bytes:
    size, crc = sum(map(len, parts)), format.checksum(kind.value, *parts)
    return format.CHUNK_HEADER.pack(format.SYNC, kind.value, size, crc)


def append_index(path: Path, index: bytes, max_bytes: int | None = None) -> None:
    """Add it to a closed recording, if the cap leaves room. Half of one would do no harm."""
    chunk = _header(Chunk.INDEX, index) + index
    if not max_bytes or path.stat().st_size + len(chunk) <= max_bytes:
        with path.open("ab") as file:
            file.write(chunk)


class ChunkFile:
    """Use it from one thread at a time."""

    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self._path, self._max_bytes = path, max_bytes
        with replace_atomically(path) as file:  # someone may have the old one open
            file.write(format.FILE_HEADER.pack(format.MAGIC, format.VERSION))
        self._file: BinaryIO = path.open("a+b", buffering=0)
        self._entries: list[FileEntry] = []
        self._size, self._data_bytes, self._timeline_bytes = format.FILE_HEADER.size, 0, 0
        self._cut = Cut()

    @property
    def written(self) -> int:
        """The size that the file would have if nothing had been let go."""
        return self._size + self._cut.shift

    def append(self, kind: Chunk, *parts: bytes | memoryview, data: Data | None = None) -> None:
        size = format.CHUNK_HEADER.size + sum(map(len, parts))
        if cap := self._max_bytes:
            entry = FileEntry(self._size, self.written, size, data)
            if gone := self._to_make_room(entry, cap):
                self._evict(gone, entry)
            if entry in gone:
                return
            self._note(entry._replace(start=self._size))
        self._write(_header(kind, *parts), *parts)

    def close(self) -> None:
        self._file.close()

    def _write(self, *parts: bytes | memoryview) -> None:
        for part in parts:
            rest = memoryview(part)
            while rest:
                rest = rest[self._file.write(rest) :]
        self._size = self._file.tell()

    def _note(self, entry: FileEntry) -> None:
        self._entries.append(entry)
        self._data_bytes += entry.size if entry.data else 0
        self._timeline_bytes += entry.timeline_bytes

    def _to_make_room(self, new: FileEntry, cap: int) -> set[FileEntry]:
        # Site tables and names stay. If they fill the file, cutting often would gain nothing.
        is_worth_it = self._size - self._data_bytes < cap * 15 // 16 or self._data_bytes > cap // 4
        is_full = self._size + new.size > cap and is_worth_it
        if not is_full and self._timeline_bytes + new.timeline_bytes <= cap:
            return set()
        # The first copy is longer by its first chunk.
        is_full |= self._size + new.size + _HEAD_BYTES > cap
        return choose_evicted([*self._entries, new], cap, _HEAD_BYTES + GAP_BYTES, is_full=is_full)

    def _evict(self, gone: set[FileEntry], new: FileEntry) -> None:
        """Put a copy without those in the file's place. Either one opens at any time."""
        written = new.offset + new.size if new in gone else new.offset
        kept, offset = [], format.FILE_HEADER.size
        with replace_atomically(self._path) as copy:
            copy.seek(_HEAD_BYTES)
            for entry in self._entries:
                if entry not in gone:
                    copy.write(_gap(offset, entry.offset))
                    kept.append(entry._replace(start=copy.tell()))
                    offset = entry.offset + entry.size
                    self._file.seek(entry.start)
                    for done in range(0, entry.size, _COPY_BYTES):
                        copy.write(self._file.read(min(entry.size - done, _COPY_BYTES)))
            copy.write(_gap(offset, written))
            size = copy.tell()
            cut = _with_evicted(self._cut, gone, shift=written - size)
            text = as_json(dataclasses.asdict(cut), _CUT_BYTES)
            copy.seek(0)
            copy.write(format.FILE_HEADER.pack(format.MAGIC, format.VERSION))
            copy.write(_header(Chunk.CUT, text) + text)
        self._file.close()
        self._file = self._path.open("a+b", buffering=0)
        self._entries, self._size, self._cut = [], size, cut
        self._data_bytes = self._timeline_bytes = 0
        for entry in kept:
            self._note(entry)


def _gap(start: int, end: int) -> bytes:
    """The chunk that stands for what was between these offsets, if anything was."""
    body = format.GAP.pack(end)
    return _header(Chunk.GAP, body) + body if end > start else b""


def _with_evicted(cut: Cut, gone: set[FileEntry], shift: int) -> Cut:
    for _, offset, size, data in gone:
        if data and data.timeline_bytes:
            cut = dataclasses.replace(
                cut,
                activities=cut.activities + data.activities,
                activity_until_ns=max(cut.activity_until_ns, data.until_ns),
                activity_until_offset=max(cut.activity_until_offset, offset + size),
            )
        elif data:
            cut = dataclasses.replace(
                cut,
                records=cut.records + data.records,
                until_ns=max(cut.until_ns, data.until_ns),
                until_offset=max(cut.until_offset, offset + size),
            )
    return dataclasses.replace(cut, shift=shift)
