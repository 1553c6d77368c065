"""Appends chunks to a recording."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures  # whose pool cannot be imported once the main thread has ended
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kerntrace import __version__
from kerntrace.common.arrays import Array, changes
from kerntrace.common.buffers import Buffers
from kerntrace.common.cores import usable_cores
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.config import DEFAULT_CONFIG, ProbeConfig
from kerntrace.errors import KerntraceError
from kerntrace.recording import format
from kerntrace.recording.activity_packing import MOST_PACKED_ROWS, pack_activity
from kerntrace.recording.chunk_file import ChunkFile, as_json
from kerntrace.recording.eviction import Data
from kerntrace.recording.format import (
    Anchor,
    Checkpoint,
    Chunk,
    ModuleInfo,
    Name,
    Process,
    SourceInfo,
)
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.machine import this_machine
from kerntrace.recording.packing import pack
from kerntrace.ring_layout import RECORD_BYTES

_MAX_BACKLOG_BYTES = 384 << 20
_MOST_UNPACKED_BYTES = (
    128 << 20
)  # of backlog; beyond it, the drain's pace counts for more than size
_CHUNK_BYTES = 4 << 20
_MOST_PACKERS = 5  # more would keep the drain waiting for Python's lock
# Whatever keeps data from being packed must not keep it from being written.
_PACKING_FAILURES = KerntraceError, OSError, MemoryError, ValueError
_Body = tuple[Chunk, tuple[bytes | memoryview, ...]]


class _Waiting(NamedTuple):
    body: _Body | Callable[[], _Body]  # which the writing thread calls
    size: int
    data: Data


class RecordingWriter:
    """Safe to share between threads. The file is made only once there is something to put in it.

    A failed write, as on a full disk, ends the recording but raises nothing: the traced program
    must go on. `failure` then says what happened.
    """

    def __init__(
        self,
        path: Path,
        command: Sequence[str] = (),
        config: ProbeConfig = DEFAULT_CONFIG,
        max_bytes: int | None = None,
        origin_ns: int | None = None,
        *,
        packs: bool = True,
    ) -> None:
        self.path, self.max_bytes = path, max_bytes
        # The cap lets go of whole chunks, so each has to be a small share of it.
        self._chunk_bytes = min(max_bytes // 16, _CHUNK_BYTES) if max_bytes else _CHUNK_BYTES
        self.has_records = self.has_activity = False
        self.record_bytes = 0  # as written, whether or not the cap has let them go
        self.failure: OSError | None = None
        self.origin_ns = origin_ns or host_clock_ns()
        self._run = {
            "kerntrace": __version__,
            "unix_ns": time.time_ns() - self.now(),
            "command": command,
            "machine": dataclasses.asdict(this_machine(self.origin_ns)),
            "filter": config.as_fields(),
        }
        self._file: ChunkFile | None = None
        self._is_closed = False
        self._source_ids = itertools.count()
        self._lock = threading.RLock()
        self._early: list[tuple[Chunk, bytes]] = []  # what alone is not worth a file
        self._backlog: deque[_Waiting | None] = deque()
        self._backlog_bytes = 0
        self._backlog_changed = threading.Condition()
        self._scribe: threading.Thread | None = None
        self._clocks_khz: dict[int, int] = {}  # by source
        self._buffers = Buffers(2 * _CHUNK_BYTES)
        self._packers = _start_packers() if packs else None

    @property
    def has_data(self) -> bool:
        return self.has_records or self.has_activity

    @property
    def is_behind(self) -> bool:
        return self._backlog_bytes >= _MOST_UNPACKED_BYTES

    @property
    def is_idle(self) -> bool:
        return not self._backlog_bytes

    def now(self) -> int:
        return host_clock_ns() - self.origin_ns

    def new_source_id(self) -> int:
        return next(self._source_ids)

    def add_source(self, source: SourceInfo) -> None:
        self._clocks_khz[source.id] = source.clock_khz
        self._append(Chunk.SOURCE, as_json(dataclasses.asdict(source)))

    def add_module(self, module: ModuleInfo) -> None:
        self._append(Chunk.MODULE, as_json(dataclasses.asdict(module)))

    def add_anchor(self, anchor: Anchor) -> None:
        self._append(Chunk.ANCHOR, as_json(dataclasses.asdict(anchor)))

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._append(Chunk.CHECKPOINT, as_json(dataclasses.asdict(checkpoint)))

    def add_note(self, text: str) -> None:
        self._append_aside(Chunk.NOTE, {"text": text})

    def add_process(self, process: Process) -> None:
        self._append_aside(Chunk.PROCESS, dataclasses.asdict(process))

    def add_expected_kernels(self, names: Sequence[str]) -> None:
        self._append_aside(Chunk.EXPECTED, {"kernels": names})

    def add_untouched_kernel(self, name: str, reason: str) -> None:
        self._append_aside(Chunk.EXPECTED, {"kernels": [], "untouched": {name: reason}})

    def add_launch_log(self, log: LaunchLog) -> None:
        self._append_aside(Chunk.LAUNCH_LOG, log.as_fields())

    def add_names(self, names: Sequence[Name]) -> None:
        self._append_aside(Chunk.NAMES, {"names": list(map(dataclasses.astuple, names))})

    def add_records(self, source: int, since_ns: int, pieces: Array, records: Array) -> None:
        now, starts = self.now(), np.append(0, np.cumsum(pieces["count"], dtype=np.int64))
        sizes = starts[:-1] * RECORD_BYTES + np.arange(len(pieces)) * pieces.itemsize
        bounds = [*np.flatnonzero(changes(sizes // self._chunk_bytes)).tolist(), len(pieces)]
        for first, end in itertools.pairwise(bounds):
            some, words = pieces[first:end], records[starts[first] : starts[end]]
            header = format.RECORDS_HEADER.pack(source, len(some), since_ns, now)
            data = Data(records=len(words) + int(some["overwritten"].sum()), until_ns=now)
            body: _Body | Callable[[], _Body] = (
                Chunk.RECORDS,
                (header, some.tobytes(), words.data.cast("B")),
            )
            if self._packers and not self.is_behind:
                body = self._packers.submit(
                    _packed, header, some, words, self._clocks_khz[source], self._buffers
                ).result
            self._queue(_Waiting(body, len(header) + some.nbytes + words.nbytes, data))

    def add_activity(self, pid: int, rows: Array, dropped: int = 0) -> None:
        """The rows' times are readings of `host_clock_ns`."""
        rows = rows.copy()
        rows["start_ns"] -= self.origin_ns
        rows["end_ns"] -= self.origin_ns
        step = min(max(self._chunk_bytes // rows.itemsize, 1), MOST_PACKED_ROWS)
        for first in range(0, max(len(rows), 1), step):
            some, missing = rows[first : first + step], 0 if first else dropped
            header = format.ACTIVITY_HEADER.pack(pid, len(some), missing)
            size = len(header) + some.nbytes
            data = Data(activities=len(some) + missing, until_ns=self.now(), timeline_bytes=size)
            self._queue(_Waiting(functools.partial(self._activity_body, header, some), size, data))

    def flush(self) -> int:
        """Wait for all that has been added to be in the file, and return how much was written."""
        with self._backlog_changed:
            self._backlog_changed.wait_for(lambda: not self._backlog_bytes)
        with self._lock:
            return self._file.written if self._file else 0

    def start(self) -> None:
        """Make the file now, if it has not been made yet."""
        with self._lock:
            if self._file or self.failure:
                return
            try:
                self._file = ChunkFile(self.path, self.max_bytes)
            except OSError as error:
                self.failure = error
            for kind, text in [(Chunk.RUN, as_json(self._run)), *self._early]:
                self._append(kind, text)

    def close(self, exit_status: int | None = None) -> None:
        if self._scribe:
            with self._backlog_changed:
                self._backlog.append(None)
                self._backlog_changed.notify_all()
            self._scribe.join()
        if self._packers:
            self._packers.shutdown()
            self._packers = None
        with self._lock:
            if self._file:
                self._append(Chunk.END, as_json({"exit_status": exit_status}))
                self._file.close()
            self._is_closed = True

    def _activity_body(self, header: bytes, rows: Array) -> _Body:
        """A batch takes so little time to pack that the writing thread does it."""
        if self._packers and not self.is_behind:
            with contextlib.suppress(*_PACKING_FAILURES):
                if len(packed := pack_activity(rows)) < rows.nbytes:
                    return Chunk.PACKED_ACTIVITY, (header, packed)
        return Chunk.ACTIVITY, (header, rows.tobytes())

    def _queue(self, waiting: _Waiting) -> None:
        """Leave the writing to another thread, unless that is too far behind."""
        with self._backlog_changed:
            self._backlog_changed.wait_for(lambda: self._backlog_bytes < _MAX_BACKLOG_BYTES)
            self._backlog.append(waiting)
            self._backlog_bytes += waiting.size
            if self._scribe is None:
                self._scribe = threading.Thread(
                    target=self._write_backlog, name="kerntrace-writer", daemon=True
                )
                self._scribe.start()
            self._backlog_changed.notify_all()

    def _write_backlog(self) -> None:
        while True:
            with self._backlog_changed:
                self._backlog_changed.wait_for(lambda: self._backlog)
                waiting = self._backlog.popleft()
            if waiting is None:
                return
            kind, parts = waiting.body() if callable(waiting.body) else waiting.body
            self._append(kind, *parts, data=waiting.data)
            if not self.failure:
                self.has_records |= not waiting.data.timeline_bytes
                self.has_activity |= waiting.data.timeline_bytes > 0
                self.record_bytes += sum(map(len, parts)) if waiting.data.records else 0
            with self._backlog_changed:
                self._backlog_bytes -= waiting.size
                self._backlog_changed.notify_all()

    def _append_aside(self, kind: Chunk, fields: dict[str, Any]) -> None:
        with self._lock:
            if self._file:
                self._append(kind, as_json(fields))
            else:
                self._early.append((kind, as_json(fields)))

    def _append(self, kind: Chunk, *parts: bytes | memoryview, data: Data | None = None) -> None:
        with self._lock:
            if self._is_closed:
                return
            self.start()
            if self._file and not self.failure:
                try:
                    self._file.append(kind, *parts, data=data)
                except OSError as error:
                    self.failure = error


def _start_packers() -> futures.ThreadPoolExecutor:
    """All at once, since starting them as the first records come would hold up the drain."""
    count = min(max(usable_cores() // 2, 1), _MOST_PACKERS)
    packers, all_started = (
        futures.ThreadPoolExecutor(count, "kerntrace-pack"),
        threading.Barrier(count),
    )
    for _ in range(count):
        packers.submit(all_started.wait)
    return packers


def _packed(
    header: bytes, pieces: Array, records: Array, clock_khz: int, buffers: Buffers
) -> _Body:
    with contextlib.suppress(*_PACKING_FAILURES):
        return Chunk.PACKED_RECORDS, (header, pack(pieces, records, clock_khz, buffers))
    return Chunk.RECORDS, (header, pieces.tobytes(), records.data.cast("B"))
