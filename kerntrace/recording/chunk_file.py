"""A recording's file as it is written: chunks are appended, and at the size cap the oldest go."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kerntrace.common.files import replace_atomically
from kerntrace.recording import format
from kerntrace.recording.format import Chunk, Cut
from kerntrace.ring_layout import RECORD_BYTES

_CUT_BYTES = 256  # fixed, since what it says depends on its own length
_COPY_BYTES = 8 << 20


class Data(NamedTuple):
    """What a chunk that may be let go accounts for."""

    records: int = 0
    activities: int = 0
    until_ns: int = 0


class _Entry(NamedTuple):
    start: int
    size: int
    data: Data | None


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
        self._entries: list[_Entry] = []
        self._size, self._data_bytes = format.FILE_HEADER.size, 0
        self._cut = Cut()

    @property
    def written(self) -> int:
        """The size that the file would have if nothing had been let go."""
        return self._size + self._cut.shift

    def append(self, kind: Chunk, *parts: bytes | memoryview, data: Data | None = None) -> None:
        size = format.CHUNK_HEADER.size + sum(map(len, parts))
        if cap := self._max_bytes:
            # Site tables and names stay. If they fill the file, cutting again would gain nothing.
            if self._size + size > cap and self._data_bytes > cap // 4:
                self._evict_oldest(self._size + size - cap * 5 // 8)
            self._entries.append(_Entry(self._size, size, data))
            self._data_bytes += size if data else 0
        self._write(_header(kind, *parts), *parts)

    def close(self) -> None:
        self._file.close()

    def _write(self, *parts: bytes | memoryview) -> None:
        for part in parts:
            rest = memoryview(part)
            while rest:
                rest = rest[self._file.write(rest) :]
        self._size = self._file.tell()

    def _evict_oldest(self, excess: int) -> None:
        """Put a copy without the oldest data in the file's place. Either one opens at any time."""
        kept, gone, until_offset = [], [], 0
        for entry in self._entries:
            if entry.data and excess > 0:
                gone.append(entry.data)
                excess -= entry.size
                until_offset = entry.start + entry.size + self._cut.shift
            else:
                kept.append(entry)
        start = format.FILE_HEADER.size + format.CHUNK_HEADER.size + _CUT_BYTES
        size = start + sum(entry.size for entry in kept)
        cut = Cut(
            records=self._cut.records + sum(data.records for data in gone),
            activities=self._cut.activities + sum(data.activities for data in gone),
            until_ns=max(self._cut.until_ns, *(data.until_ns for data in gone)),
            until_offset=until_offset,
            shift=self.written - size,
        )
        text, moved = as_json(dataclasses.asdict(cut), _CUT_BYTES), []
        with replace_atomically(self._path) as copy:
            copy.write(format.FILE_HEADER.pack(format.MAGIC, format.VERSION))
            copy.write(_header(Chunk.CUT, text) + text)
            for entry in kept:
                moved.append(entry._replace(start=copy.tell()))
                self._file.seek(entry.start)
                for done in range(0, entry.size, _COPY_BYTES):
                    copy.write(self._file.read(min(entry.size - done, _COPY_BYTES)))
        self._file.close()
        self._file = self._path.open("a+b", buffering=0)
        self._entries, self._size, self._cut = moved, size, cut
        self._data_bytes = sum(entry.size for entry in kept if entry.data)
