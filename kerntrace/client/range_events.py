"""Times host ranges on the current streams with CUDA events, for when CUPTI is not watching."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from dataclasses import dataclass

from kerntrace.client.stream_clock import Stamp, StreamClock
from kerntrace.device import driver
from kerntrace.errors import DeviceError
from kerntrace.frontends.streams import current_streams


@dataclass(slots=True)
class EventPair:
    """One range on one stream."""

    device: int
    stream: int
    begin: Stamp
    end: Stamp | None = None

    def measured(self) -> tuple[int, int, int] | None:
        """Its start, its end and their error, once the stream has reached both events."""
        begin, end = self.begin, self.end
        if begin.ns is None or end is None or end.ns is None:
            return None
        return min(begin.ns, end.ns), end.ns, max(begin.error_ns, end.error_ns)


class RangeEvents:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stamps: dict[int, list[Stamp]] = defaultdict(list)  # not yet read, by device
        self._clocks: dict[int, StreamClock] = {}

    def streams(self) -> list[tuple[int, int]]:
        """The current streams on devices that the script has begun to use, each with a clock."""
        if not self._clocks and not driver.has_started():
            return []
        streams = current_streams()
        for device, _ in streams:
            if device not in self._clocks:
                with self._lock, contextlib.suppress(DeviceError):
                    if device not in self._clocks and driver.is_active(device):
                        with driver.on_device(device):
                            self._clocks[device] = StreamClock()
        return [(device, stream) for device, stream in streams if device in self._clocks]

    def begin(self, streams: list[tuple[int, int]]) -> list[EventPair]:
        return [EventPair(*each, stamp) for each in streams if (stamp := self._stamp(*each))]

    def end(self, pairs: list[EventPair]) -> None:
        for each in pairs:
            each.end = self._stamp(each.device, each.stream, each.begin.track)

    def end_only(self, start_ns: int) -> list[EventPair]:
        """For a range that began without events. The host's time stands for its beginning."""
        return [
            EventPair(*each, Stamp(None, stamp.track, start_ns), stamp)
            for each in self.streams()
            if (stamp := self._stamp(*each))
        ]

    def read(self, *, is_last: bool) -> None:
        """Give their times to the events that have been reached. Call it from one thread only."""
        with self._lock:
            stamps, self._stamps = self._stamps, defaultdict(list)
        for device, some in stamps.items():
            with contextlib.suppress(DeviceError):
                with driver.on_device(device):
                    unread = self._clocks[device].read(some)
                with self._lock:
                    self._stamps[device][:0] = [] if is_last else unread

    def _stamp(self, device: int, stream: int, track: int | None = None) -> Stamp | None:
        with self._lock:  # so that the stamps are listed in their streams' order
            try:
                with driver.on_device(device):
                    stamp = self._clocks[device].stamp(stream, track)
            except DeviceError:  # the script will get this error from its own next call
                return None
            if stamp:
                self._stamps[device].append(stamp)
            return stamp
