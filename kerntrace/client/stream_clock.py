"""Timestamps on the script's streams, taken with CUDA events and read on the host's clock."""

from __future__ import annotations

import ctypes
import time
from dataclasses import dataclass
from typing import Any

from kerntrace.client import cupti
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.device import driver
from kerntrace.device.driver import call, cuda

_DEFAULT_STREAMS = (0, 1)  # the null and the legacy handle
_PATIENCE_NS, _TRIES, _LONG_PATIENCE_NS = 200_000, 4, 200_000_000
_DRIFT = 50e-6  # the most that two clocks are taken to differ in rate


@dataclass
class Stamp:
    """An event in a stream. It gets its time once the stream has reached it."""

    event: Any
    track: int
    ns: int | None = None
    error_ns: int = 0


class StreamClock:
    """One device's. Use it with that device's context current."""

    def __init__(self) -> None:
        flags = cuda().CUstream_flags
        self._own = call("cuStreamCreate", flags.CU_STREAM_NON_BLOCKING)
        # An event in the default stream would make other streams wait for each other. One in a
        # stream that merely follows the default stream has the same time, and holds nothing up.
        self._follower = call("cuStreamCreate", flags.CU_STREAM_DEFAULT)
        self._spare: list[Any] = []
        self._reference: Stamp | None = None
        self._latest: dict[int, int] = {}  # by track
        # Through this, a call keeps the GIL: getting it back would take longer than the call.
        self._quick = ctypes.PyDLL("libcuda.so.1")

    def stamp(self, stream: int, track: int | None = None) -> Stamp | None:
        """Return nothing during a graph capture, where an event would not be timed."""
        status, capture = cuda().cuStreamIsCapturing(stream)
        if status or capture:
            return None
        if track is None:
            track = cupti.stream_id(int(call("cuCtxGetCurrent")), stream)
        if track is None:
            track = int(call("cuStreamGetId", stream)) & 0xFFFFFFFF
        event = self._new_event()
        call("cuEventRecord", event, self._follower if stream in _DEFAULT_STREAMS else stream)
        return Stamp(event, track)

    def read(self, stamps: list[Stamp]) -> list[Stamp]:
        """Give each stamp its time if it has been reached, and return the others."""
        waiting: list[Stamp] = []
        blocked, reference = set(), None
        for stamp in stamps:
            if stamp.track in blocked or not driver.has_happened(stamp.event):
                blocked.add(stamp.track)
            elif reference := reference or self._take_reference():
                assert reference.ns is not None
                age = round(call("cuEventElapsedTime", stamp.event, reference.event) * 1e6)
                # References differ by their error, which must not reorder a stream's events.
                stamp.ns = max(reference.ns - age, self._latest.get(stamp.track, 0))
                stamp.error_ns = reference.error_ns + int(abs(age) * _DRIFT)
                self._latest[stamp.track] = stamp.ns
                self._spare.append(stamp.event)
                continue
            waiting.append(stamp)
        return waiting

    def _new_event(self) -> Any:
        try:
            return self._spare.pop()
        except IndexError:
            return call("cuEventCreate", 0)

    def _take_reference(self) -> Stamp | None:
        """An event whose host time is known. On a GPU that is too busy, the last one has to do."""
        tries = [each for _ in range(_TRIES) if (each := self._bracket(_PATIENCE_NS))]
        if not tries and not self._reference and (late := self._bracket(_LONG_PATIENCE_NS)):
            tries = [late]  # other processes are taking turns on the GPU
        if tries:
            best = min(tries, key=lambda each: each.error_ns)
            others = (*tries, self._reference)
            self._spare += [each.event for each in others if each and each is not best]
            self._reference = best
        return self._reference

    def _bracket(self, patience_ns: int) -> Stamp | None:
        event = self._new_event()
        handle, stream = ctypes.c_void_p(int(event)), ctypes.c_void_p(int(self._own))
        record, query = self._quick.cuEventRecord, self._quick.cuEventQuery
        before = host_clock_ns()
        has_failed = record(handle, stream)
        while not has_failed:
            has_happened, after = not query(handle), host_clock_ns()
            if has_happened:
                return Stamp(event, 0, (before + after) // 2, (after - before) // 2)
            has_failed = after - before > patience_ns
            if not has_failed and after - before > _PATIENCE_NS:
                time.sleep(_PATIENCE_NS / 1e9)
        self._spare.append(event)
        return None
