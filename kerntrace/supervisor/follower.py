"""Scans the recording while it is written, so that little is left to do when the script exits.

The hang watch, snapshots and the index all come from this one scan.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from kerntrace.common.progress import Progress
from kerntrace.decode import segments
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.index import encode_index
from kerntrace.decode.scan import Scan, Scanner
from kerntrace.decode.survey import Survey
from kerntrace.errors import KerntraceError
from kerntrace.recording.contents import Recording
from kerntrace.recording.reader import Reader, Window
from kerntrace.recording.writer import RecordingWriter

_PAUSE_SECONDS = 0.05
# None of these may end the run. They come up again where the recording is needed.
_OBSTACLES = KerntraceError, OSError, MemoryError


class Follower:
    def __init__(self, writer: RecordingWriter, must_give_way: Callable[[], bool]) -> None:
        """It does nothing of its own accord while it `must_give_way`."""
        self._writer, self._must_give_way = writer, must_give_way
        self._reader: Reader | None = None
        self._scanner, self._catalog, self._modules = Scanner(), Catalog([]), 0
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kerntrace-follow", daemon=True)
        self._thread.start()

    def scan(self) -> Scan | None:
        """How things stand, by all that is in the file."""
        with self._lock:
            return self._scan_so_far()

    def survey(self) -> Survey | None:
        with self._lock:
            scan = self._scan_so_far()
            return (
                Survey(self._reader.recording(), self._catalog, scan)
                if scan and self._reader
                else None
            )

    def finish(self, progress: Progress) -> None:
        """Add the index. A recording of one segment is as quickly scanned, and gets none."""
        self._stopping.set()
        self._thread.join()
        self._writer.flush()
        with contextlib.suppress(*_OBSTACLES):
            if self._writer.has_records and not self._writer.failure:
                recording = self._read_on()
                words = sum(chunk.words for own in recording.records.values() for chunk in own)
                if words > segments.SEGMENT_WORDS:
                    scan = self._scanner.finish(recording, self._catalog, progress)
                    self._writer.add_index(encode_index(scan, recording))
        self._reader = None

    def _run(self) -> None:
        is_behind = False
        with contextlib.suppress(*_OBSTACLES):
            while not self._stopping.wait(1e-6 if is_behind else _PAUSE_SECONDS):
                is_behind = self._writer.has_records and not self._must_give_way()
                if is_behind:
                    with self._lock:
                        is_behind = self._advance(self._read_on(), is_polite=True)

    def _scan_so_far(self) -> Scan | None:
        if not self._writer.has_data:
            return None
        recording = self._read_on()
        self._advance(recording, is_polite=False)
        return self._scanner.copy().finish(recording, self._catalog)

    def _advance(self, recording: Recording, *, is_polite: bool) -> bool:
        reader, self._reader = self._reader, None  # a scan that fails halfway is begun again
        has_advanced = self._scanner.advance(recording, self._catalog, is_polite=is_polite)
        self._reader = reader
        return has_advanced

    def _read_on(self) -> Recording:
        # At its size cap the file is replaced, and the figures must be those of what is left.
        if self._reader is None or self._reader.file.is_replaced():
            self._reader, self._scanner = Reader(self._writer.path, Window(0, None)), Scanner()
        recording = self._reader.read_on()
        if len(recording.modules) != self._modules:
            self._catalog, self._modules = Catalog(recording.modules), len(recording.modules)
        return recording
