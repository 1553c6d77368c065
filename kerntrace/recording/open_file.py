"""A recording's file as it is read, with what has been found wrong in it so far."""

from __future__ import annotations

import io
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from kerntrace.common.units import counted, format_size, format_time
from kerntrace.errors import RecordingError
from kerntrace.recording import format

_MOST_COPIED_BYTES = 32 << 20
_SEEKING = threading.Lock()
_SEARCH_BYTES = 1 << 16
_LONGEST_STALL_NS = 100 * 10**9  # a record's time wraps every 137 s
# No ring fills faster than 5 ns a record, so a cursor takes at least this long to wrap.
_CURSOR_WRAP_NS = 2 * 10**9


class OpenFile:
    """Any thread may read it. It is not mapped: a file that shrinks must not end the process."""

    def __init__(self, path: Path, *, is_growing: bool) -> None:
        self.path, self.label = path, ""  # the label tells it from others in a merge
        self.damage: dict[int, int] = {}  # how many bytes, by where
        self.is_complete = is_growing
        self.stall_ns = self.lossy_stall_ns = 0  # the longest between two drains
        try:
            file = path.open("rb", buffering=0)
            close = weakref.finalize(self, file.close)
            self._status = os.fstat(file.fileno())
            self._check_header(file.read(format.FILE_HEADER.size))
            self._file: io.FileIO | io.BytesIO = file
            if not is_growing and self._status.st_size <= _MOST_COPIED_BYTES:
                file.seek(0)
                self._file = io.BytesIO(file.read())
                close()
        except OSError as error:
            raise RecordingError(f"cannot read {path}: {error.strerror}") from None

    def size(self) -> int:
        with _SEEKING:
            return self._file.seek(0, os.SEEK_END)

    def is_replaced(self) -> bool:
        return not os.path.samestat(self._status, self.path.stat())

    def read(self, start: int, size: int) -> bytes:
        return bytes(self.read_into(start, memoryview(bytearray(size))))

    def read_into(self, start: int, buffer: memoryview) -> memoryview:
        """Give the part of the buffer that the file could fill."""
        if isinstance(self._file, io.FileIO) and hasattr(os, "preadv"):
            # A forked process shares the file's position, but not the lock.
            return buffer[: os.preadv(self._file.fileno(), [buffer], start)]
        with _SEEKING:
            self._file.seek(start)
            return buffer[: self._file.readinto(buffer)]

    def __getstate__(self) -> dict[str, object]:
        """A copy takes the file's bytes along."""
        return vars(self) | {"_file": io.BytesIO(self.read(0, self.size()))}

    def find(self, word: bytes, start: int, end: int) -> int:
        """Return `end` if it is not there."""
        for at in range(start, end, _SEARCH_BYTES):
            if (found := self.read(at, _SEARCH_BYTES + len(word)).find(word)) >= 0:
                return min(at + found, end)
        return end

    def caveats(self) -> Iterator[str]:
        if self.damage:
            yield (
                f"{format_size(sum(self.damage.values()))} of the recording is damaged, and was "
                "skipped. Not all of its records can be counted; if you have another copy, use that"
            )
        if not self.is_complete:
            yield "the recording is cut short: what came after is neither shown nor counted as lost"
        if self.stall_ns > _LONGEST_STALL_NS:
            yield (
                f"the drain was held up for {format_time(self.stall_ns)}: events from that "
                "time may be shown late by multiples of 137 s"
            )
        if self.lossy_stall_ns > _CURSOR_WRAP_NS:
            yield (
                f"the drain was held up for {format_time(self.lossy_stall_ns)}: a ring that lost "
                f"over {counted(1 << 28, 'record')} in that time is undercounted"
            )

    def _check_header(self, header: bytes) -> None:
        if len(header) < format.FILE_HEADER.size or not header.startswith(format.MAGIC):
            raise RecordingError(
                f"{self.path} is not a kerntrace recording; name the .ktrace file that "
                "`kerntrace run` wrote"
            )
        _, version = format.FILE_HEADER.unpack(header)
        if version > format.VERSION:
            raise RecordingError(
                f"{self.path} has format {version}, and this kerntrace reads up to "
                f"{format.VERSION}; upgrade kerntrace"
            )
