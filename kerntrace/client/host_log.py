"""Collects a process's `kerntrace.range`s, and hands them to the recorder from its own thread."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from kerntrace.client.stream_clock import Stamp, StreamClock
from kerntrace.common.arrays import Array
from kerntrace.common.files import short_path
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.device import driver
from kerntrace.errors import DeviceError
from kerntrace.frontends.streams import current_streams
from kerntrace.recording.format import (
    ACTIVITY,
    PAUSED_RANGE,
    ActivityKind,
    Name,
    range_name_id,
    thread_name_id,
)

_PERIOD_SECONDS = 0.05
_COLUMNS = [
    "kind",
    "correlation",
    "start_ns",
    "end_ns",
    "name",
    "amount",
    "device",
    "track",
    "is_open",
]


class Sink(Protocol):
    def add_activity(self, rows: Array, names: list[Name], dropped: int) -> None: ...


@dataclass
class _OnStream:
    device: int
    stream: int
    begin: Stamp
    end: Stamp | None = None


@dataclass(eq=False)
class OpenRange:
    serial: int
    place: tuple[str, str, int]  # name, file and line
    thread: threading.Thread
    start_ns: int = 0
    end_ns: int | None = None
    streams: list[_OnStream] = field(default_factory=list)
    is_before_cuda: bool = False
    is_sent: bool | None = None  # False once it has been sent as still open


class HostLog:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self._flush_at_exit)

    def _start_afresh(self) -> None:
        self._lock, self._flushing = threading.RLock(), threading.RLock()
        self._serials = itertools.count(1)
        self._ranges: list[OpenRange] = []
        self._stamps: dict[int, list[Stamp]] = defaultdict(list)  # not yet read, by device
        self._clocks: dict[int, StreamClock] = {}
        self._names: dict[object, int] = {}
        self._thread: threading.Thread | None = None
        self._has_finaliser = self._is_exiting = False
        self._pause: OpenRange | None = None

    def begin(self, name: str, file: str, line: int, *, on_streams: bool = True) -> OpenRange:
        entry = OpenRange(next(self._serials), (name, file, line), threading.current_thread())
        with self._lock:
            self._ranges.append(entry)
            if self._thread is None:
                self._start_thread()
            streams = self._streams() if on_streams else []
            entry.is_before_cuda = on_streams and not streams
            entry.start_ns = host_clock_ns()  # after all that may take long the first time
            for device, stream in streams:
                if stamp := self._stamp(device, stream):
                    entry.streams.append(_OnStream(device, stream, stamp))
        return entry

    def end(self, entry: OpenRange) -> None:
        with self._lock:
            end_ns = host_clock_ns()
            for each in entry.streams:
                each.end = self._stamp(each.device, each.stream)
            for device, stream in self._streams() if entry.is_before_cuda else ():
                if stamp := self._stamp(device, stream):
                    # With nothing queued yet, the stream would have reached an event at once.
                    begin = Stamp(None, stamp.track, entry.start_ns)
                    entry.streams.append(_OnStream(device, stream, begin, stamp))
            entry.end_ns = end_ns
        if self._is_exiting:  # in an exit handler that runs after ours
            self.flush(is_last=True)

    def show_pause(self, paused: bool) -> None:
        """Put the pause on the calling thread's track, so that it is not taken for idle time."""
        if self._pause:
            self.end(self._pause)
        self._pause = self.begin(PAUSED_RANGE, "", 0, on_streams=False) if paused else None

    def flush(self, *, is_last: bool = False) -> None:
        """Send what is known. After the last flush of a recording, nothing is left over."""
        with self._flushing:
            with self._lock:
                entries, self._ranges = self._ranges, []
                stamps, self._stamps = self._stamps, defaultdict(list)
            unread = {device: self._read(device, some) for device, some in stamps.items()}
            rows: list[tuple[int, ...]] = []
            names: list[Name] = []
            unsettled = [each for each in entries if not self._describe(each, rows, names, is_last)]
            dropped = sum(len(entry.streams) for entry in unsettled) if is_last else 0
            with self._lock:
                if is_last:
                    self._names.clear()
                else:
                    self._ranges[:0] = unsettled
                    for device, some in unread.items():
                        self._stamps[device][:0] = some
            if rows or dropped:
                table = np.zeros(len(rows), ACTIVITY)
                table[_COLUMNS] = rows
                with contextlib.suppress(DeviceError):  # `kerntrace run` has gone
                    self._sink.add_activity(table, names, dropped)

    def _flush_at_exit(self) -> None:
        self._is_exiting = True
        self.flush(is_last=True)

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name="kerntrace-ranges", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is exiting, and atexit will flush
            self._thread.start()
        # A forked worker ends without atexit.
        if not self._has_finaliser and (util := sys.modules.get("multiprocessing.util")):
            util.Finalize(None, self._flush_at_exit, exitpriority=0)
            self._has_finaliser = True

    def _run(self) -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            self.flush()
            with self._lock:
                if not self._ranges:
                    self._thread = None
                    return

    def _streams(self) -> list[tuple[int, int]]:
        """The current streams on devices that the script has begun to use, each with a clock."""
        streams = current_streams() if self._clocks or driver.has_started() else []
        for device, _ in streams:
            with contextlib.suppress(DeviceError):
                if device not in self._clocks and driver.is_active(device):
                    with driver.on_device(device):
                        self._clocks[device] = StreamClock()
        return [(device, stream) for device, stream in streams if device in self._clocks]

    def _stamp(self, device: int, stream: int) -> Stamp | None:
        try:
            with driver.on_device(device):
                stamp = self._clocks[device].stamp(stream)
        except DeviceError:  # the script will get this error from its own next call
            return None
        self._stamps[device] += [stamp] if stamp else []
        return stamp

    def _read(self, device: int, stamps: list[Stamp]) -> list[Stamp]:
        try:
            with driver.on_device(device):
                return self._clocks[device].read(stamps)
        except DeviceError:
            return []

    def _describe(
        self, entry: OpenRange, rows: list[tuple[int, ...]], names: list[Name], is_last: bool
    ) -> bool:
        """Add the rows that are ready, and return whether that was all of them."""
        name, serial = self._name(entry, names), entry.serial & 0xFFFFFFFF
        end_ns, thread = entry.end_ns, entry.thread.native_id or 0
        is_open = end_ns is None
        if entry.is_sent is None or (not entry.is_sent and (is_last or not is_open)):
            span = entry.start_ns, end_ns or host_clock_ns()
            rows.append((ActivityKind.HOST_RANGE, serial, *span, name, 0, 0, thread, is_open))
            entry.is_sent = not is_open
        if is_open:
            return False
        waiting = []
        for each in entry.streams:
            begin, end = each.begin, each.end
            if begin.ns is None or end is None or end.ns is None:
                waiting.append(each)
            else:
                place = name, max(begin.error_ns, end.error_ns), each.device, begin.track
                rows.append(
                    (
                        ActivityKind.STREAM_RANGE,
                        serial,
                        min(begin.ns, end.ns),
                        end.ns,
                        *place,
                        False,
                    )
                )
        entry.streams = waiting
        return not waiting

    def _name(self, entry: OpenRange, new: list[Name]) -> int:
        thread = entry.thread.native_id or 0
        if thread not in self._names:
            self._names[thread] = thread_name_id(os.getpid(), thread)
            new.append(Name(self._names[thread], entry.thread.name))
        if entry.place not in self._names:
            self._names[entry.place] = number = range_name_id(*entry.place)
            text, file, line = entry.place
            new.append(Name(number, text, short_path(file) if os.path.isabs(file) else file, line))
        return self._names[entry.place]
