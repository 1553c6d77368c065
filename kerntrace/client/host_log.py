"""Collects a process's `kerntrace.range`s, and hands them to the recorder from its own thread.

While CUPTI is watching, a range takes two host times and no lock, and decode/stream_ranges.py finds
its slices on streams. Otherwise, CUDA events time those.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import Protocol

import numpy as np

from kerntrace.client import cupti
from kerntrace.client.range_events import EventPair, RangeEvents
from kerntrace.common.arrays import Array, join
from kerntrace.common.files import short_path
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.errors import DeviceError
from kerntrace.recording.format import (
    ACTIVITY,
    PAUSED_RANGE,
    ActivityKind,
    Name,
    RangeFlag,
    range_name_id,
    thread_name_id,
)

_PERIOD_SECONDS = 0.05
# As plain numbers, since an enum's member is slow to look up and to combine.
_DERIVED, _DERIVED_BEGIN = RangeFlag.DERIVED.value, RangeFlag.DERIVED_BEGIN.value
_SENT_OPEN = RangeFlag.SENT_OPEN.value
_STREAM_COLUMNS = ["correlation", "name", "device", "track", "start_ns", "end_ns", "amount"]

ScriptPlace = tuple[str, str, int]  # a range's name, file and line


class Sink(Protocol):
    def add_activity(self, rows: Array, names: list[Name], dropped: int) -> None: ...


class OpenRange:
    """`end_ns` is set last, so the flushing thread finds all else in place once it sees that."""

    __slots__ = ("end_ns", "events", "flags", "place", "serial", "start_ns", "thread")
    serial: int  # given when it is first flushed

    def __init__(self, place: ScriptPlace, flags: int, events: list[EventPair] | None) -> None:
        self.place, self.flags = place, flags
        self.events = events  # None if it has not looked for streams, or has found none
        self.thread = threading.current_thread()
        self.end_ns = 0
        self.start_ns = host_clock_ns()


class HostLog:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._cupti_is_watching = cupti.watching_flag()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self._flush_at_exit)

    def _start_afresh(self) -> None:
        self._starting, self._flushing = threading.RLock(), threading.RLock()
        self._events = RangeEvents()
        self._new: list[OpenRange] = []  # any thread appends, and only a flush takes away
        self._sent_open: list[OpenRange] = []
        self._awaiting_events: list[OpenRange] = []
        self._last_serial = 0
        self._name_ids: dict[ScriptPlace, int] = {}
        self._named_threads: set[int] = set()
        self._thread: threading.Thread | None = None
        self._has_finaliser = self._is_exiting = False
        self._pause: OpenRange | None = None

    def begin(self, place: ScriptPlace) -> OpenRange:
        if self._thread is None:  # before the range's time is taken
            self._start_thread()
        if self._cupti_is_watching.value:
            entry = OpenRange(place, _DERIVED, None)
        else:
            streams = self._events.streams()  # which may take long the first time
            entry = OpenRange(place, 0, None)
            entry.events = self._events.begin(streams) if streams else None
        self._new.append(entry)
        if self._thread is None:  # it has just run out of work
            self._start_thread()
        return entry

    def end(self, entry: OpenRange) -> None:
        end_ns = host_clock_ns()
        if entry.events is not None:
            self._events.end(entry.events)
        elif self._cupti_is_watching.value:
            entry.flags = _DERIVED  # even if CUDA started within it
        else:
            # Either nothing had been queued when it began, or CUPTI saw what had.
            entry.flags = _DERIVED_BEGIN if entry.flags else 0
            entry.events = self._events.end_only(entry.start_ns)
        entry.end_ns = end_ns
        if self._is_exiting:  # in an exit handler that runs after ours
            self.flush(is_last=True)

    def show_pause(self, paused: bool) -> None:
        """Put the pause on the calling thread's track, so that it is not taken for idle time."""
        if self._pause:
            self.end(self._pause)
        self._pause = OpenRange((PAUSED_RANGE, "", 0), 0, []) if paused else None
        if self._pause:
            self._new.append(self._pause)
            self._start_thread()

    def flush(self, *, is_last: bool = False) -> None:
        """Send what is known. After the last flush of a recording, nothing is left over."""
        with self._flushing:
            new = self._new[:]
            del self._new[: len(new)]
            for serial, entry in enumerate(new, self._last_serial + 1):
                entry.serial = serial & 0xFFFFFFFF
            self._last_serial += len(new)

            ended, still_open = _split_by_end(new)
            ended_since, long_open = _split_by_end(self._sent_open)
            self._sent_open = long_open + still_open
            self._awaiting_events += [each for each in ended_since + ended if each.events]
            self._events.read(is_last=is_last)

            names: list[Name] = []
            tables = [
                self._host_rows(ended_since, names, was_open=True),
                self._host_rows(ended, names),
                self._host_rows(self._sent_open if is_last else still_open, names, is_open=True),
                self._stream_rows(),
            ]
            dropped = 0
            if is_last:
                unsettled = self._sent_open + self._awaiting_events
                dropped = sum(len(each.events or ()) for each in unsettled)
                self._sent_open, self._awaiting_events = [], []
                self._name_ids, self._named_threads = {}, set()
            if len(rows := join(ACTIVITY, tables)) or dropped:
                with contextlib.suppress(DeviceError):  # `kerntrace run` has gone
                    self._sink.add_activity(rows, names, dropped)

    def _flush_at_exit(self) -> None:
        self._is_exiting = True
        self.flush(is_last=True)

    def _start_thread(self) -> None:
        with self._starting:
            if self._thread:
                return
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
            with self._flushing:
                self.flush()
                with self._starting:
                    # Cleared first: a range that begins now is either seen here, or starts another.
                    thread, self._thread = self._thread, None
                    if not (self._new or self._sent_open or self._awaiting_events):
                        return
                    self._thread = thread

    def _host_rows(
        self,
        entries: list[OpenRange],
        names: list[Name],
        *,
        is_open: bool = False,
        was_open: bool = False,
    ) -> Array:
        """A column at a time, since this holds the script's GIL."""
        rows = np.zeros(len(entries), ACTIVITY)
        if not entries:
            return rows
        places, threads = [each.place for each in entries], [each.thread for each in entries]
        thread_ids = {each: self._name_thread(each, names) for each in dict.fromkeys(threads)}
        self._name_places(places, names)
        rows["kind"], rows["is_open"] = ActivityKind.HOST_RANGE, is_open
        rows["correlation"] = [each.serial for each in entries]
        rows["start_ns"] = [each.start_ns for each in entries]
        rows["end_ns"] = host_clock_ns() if is_open else [each.end_ns for each in entries]
        rows["name"] = np.fromiter(map(self._name_ids.__getitem__, places), np.uint64)
        rows["track"] = np.fromiter(map(thread_ids.__getitem__, threads), np.uint32)
        if not is_open:
            rows["amount"] = [each.flags for each in entries]
        if was_open:
            rows["amount"][rows["amount"] > 0] |= _SENT_OPEN
        return rows

    def _stream_rows(self) -> Array:
        """Take the slices that events have timed."""
        found = []
        for entry in self._awaiting_events:
            pairs, entry.events = entry.events or [], []
            for pair in pairs:
                if times := pair.measured():
                    name = self._name_ids[entry.place]
                    found.append((entry.serial, name, pair.device, pair.begin.track, *times))
                else:
                    entry.events.append(pair)
        self._awaiting_events = [each for each in self._awaiting_events if each.events]
        rows = np.zeros(len(found), ACTIVITY)
        rows["kind"], rows[_STREAM_COLUMNS] = ActivityKind.STREAM_RANGE, found
        return rows

    def _name_thread(self, thread: threading.Thread, new: list[Name]) -> int:
        number = thread.native_id or 0
        if number not in self._named_threads:
            self._named_threads.add(number)
            new.append(Name(thread_name_id(os.getpid(), number), thread.name))
        return number

    def _name_places(self, places: list[ScriptPlace], new: list[Name]) -> None:
        for place in set(places).difference(self._name_ids):
            self._name_ids[place] = number = range_name_id(*place)
            text, file, line = place
            new.append(Name(number, text, short_path(file) if os.path.isabs(file) else file, line))


def _split_by_end(entries: list[OpenRange]) -> tuple[list[OpenRange], list[OpenRange]]:
    """Give those that have ended, and the others. Each is asked once, as it may end meanwhile."""
    ended: list[OpenRange] = []
    still_open: list[OpenRange] = []
    for entry in entries:
        (ended if entry.end_ns else still_open).append(entry)
    return ended, still_open
