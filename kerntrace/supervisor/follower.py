"""Scans the recording while it is written, so that little is left to do when the script exits.

The hang watch, snapshots and the index all come from this one scan.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from kerntrace.common.progress import Progress
from kerntrace.common.threads import meanwhile
from kerntrace.decode import segments
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.index import encode_index, scan_key
from kerntrace.decode.scan import Scan, Scanner
from kerntrace.decode.survey import Survey, survey_recording
from kerntrace.errors import KerntraceError
from kerntrace.recording.chunk_file import append_index
from kerntrace.recording.contents import Recording
from kerntrace.recording.reader import Reader, Window, read_recording
from kerntrace.recording.writer import RecordingWriter

_PAUSE_SECONDS, _PATIENCE_SECONDS = 0.05, 0.2
_SMALL_BYTES = 4 << 20
# None of these may end the run. They come up again where the recording is needed.
_OBSTACLES = KerntraceError, OSError, MemoryError


class Follower:
    def __init__(self, writer: RecordingWriter, must_give_way: Callable[[], bool]) -> None:
        """It does nothing of its own accord while it `must_give_way`."""
        self._writer, self._must_give_way = writer, must_give_way
        self._reader: Reader | None = None
        self._scanner, self._catalog, self._modules = Scanner(), Catalog([]), 0
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._latest: dict[int, Scan] = {}  # by its key
        self._is_wanted = False
        self._thread = threading.Thread(target=self._run, name="kerntrace-follow", daemon=True)
        self._thread.start()

    def scan(self) -> Scan | None:
        """How things stand, by all that is in the file."""
        with self._taking_over():
            return self._scan_so_far()

    def is_free(self) -> bool:
        """Whether it has caught up, and a scan would not be in the way."""
        if self._must_give_way() or not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            return False
        self._lock.release()
        return not self._must_give_way()

    def survey(self) -> Survey | None:
        with self._taking_over():
            scan = self._scan_so_far()
            if not scan or not self._reader:
                return None
            return Survey(self._reader.recording(), self._catalog, scan)

    def look_ahead(self) -> None:
        """The run may be about to end. Scan a small recording while its process is torn down."""
        if self._writer.flush() < _SMALL_BYTES and not self._must_give_way():
            with contextlib.suppress(*_OBSTACLES):
                self.scan()

    def stop(self) -> None:
        self._stopping.set()

    def finish(self, progress: Progress) -> Survey:
        """Once the recording is closed, scan the rest, and add the index.

        One of a single segment is as quickly scanned, and gets none.
        """
        self.stop()
        self._thread.join()
        writer = self._writer
        if writer.failure:  # only a reader of finished files says that one is cut short
            return survey_recording(read_recording(writer.path), progress)
        reader, self._reader = self._read_on(), None
        with meanwhile(reader.recording) as whole:  # a scan needs no activity
            scan = self._latest.get(scan_key(reader.so_far))
            scan = scan or self._scanner.finish(reader.so_far, self._catalog, progress)
        recording = whole.result()
        words = sum(chunk.words for own in recording.records.values() for chunk in own)
        if words > segments.SEGMENT_WORDS and recording.is_intact:
            with contextlib.suppress(OSError):
                append_index(writer.path, encode_index(scan, recording), writer.max_bytes)
        return Survey(recording, self._catalog, scan, progress)

    def _run(self) -> None:
        def may_go_on() -> bool:
            return not (self._stopping.is_set() or self._is_wanted or self._must_give_way())

        with contextlib.suppress(*_OBSTACLES):
            while not self._stopping.wait(_PAUSE_SECONDS):
                if self._writer.has_records and may_go_on():
                    with self._lock:
                        self._advance(may_go_on)

    @contextlib.contextmanager
    def _taking_over(self) -> Iterator[None]:
        self._is_wanted = True
        with self._lock:
            self._is_wanted = False
            yield

    def _scan_so_far(self) -> Scan | None:
        if not self._writer.has_data:
            return None
        recording = self._advance(None)
        if (key := scan_key(recording)) not in self._latest:
            self._latest = {key: self._scanner.copy().finish(recording, self._catalog)}
        return self._latest[key]

    def _advance(self, may_go_on: Callable[[], bool] | None) -> Recording:
        reader, self._reader = self._read_on(), None  # a scan that fails halfway is begun again
        self._scanner.advance(reader.so_far, self._catalog, may_go_on)
        self._reader = reader
        return reader.so_far

    def _read_on(self) -> Reader:
        # At its size cap the file is replaced, and the figures must be those of what is left.
        if self._reader is None or self._reader.file.is_replaced():
            self._reader, self._scanner = Reader(self._writer.path, Window(0, None)), Scanner()
            self._latest = {}
        self._reader.read_on()
        modules = self._reader.so_far.modules
        if len(modules) != self._modules:
            self._catalog, self._modules = Catalog(modules), len(modules)
        return self._reader
