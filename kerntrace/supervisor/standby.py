"""`--standby`: recording is switched from outside, and each process follows at its next launch."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.recording.format import (
    PAUSED_RANGE,
    ActivityKind,
    Name,
    host_range_row,
    range_name_id,
    thread_name_id,
)
from kerntrace.recording.writer import RecordingWriter
from kerntrace.sampling.gate import Gate


class OutsideSwitch:
    """Its times are those of switching: on, off, on again and so forth."""

    def __init__(self, writer: RecordingWriter) -> None:
        self._writer, self._lock = writer, threading.Lock()
        self._asked: list[int] = []
        self._followed: dict[int, list[int]] = {}  # by each process that launches kernels
        self._gates: list[Gate] = []

    @property
    def was_ever_on(self) -> bool:
        return bool(self._asked)

    def toggle(self) -> bool:
        """Return whether recording is now wanted."""
        with self._lock:
            self._asked.append(host_clock_ns())
            for gate in self._gates:
                gate.head["wants_standby"] = not _is_on(self._asked)
            return _is_on(self._asked)

    def is_on(self, pid: int) -> bool:
        return _is_on(self._followed.get(pid, self._asked))

    def join(self, gate: Gate) -> None:
        with self._lock:
            self._gates.append(gate)
            self._followed[gate.pid] = list(self._asked)
            gate.head["wants_standby"] = gate.head["is_on_standby"] = not _is_on(self._asked)

    def follow(self, gate: Gate, switch_rings: Callable[[], None]) -> None:
        """Its process has found its GPU idle. Its other threads wait until the gate says so."""
        with self._lock:
            times = self._followed[gate.pid]
            if _is_on(times) != _is_on(self._asked):
                self._show_pause(gate.pid, now := host_clock_ns())
                times.append(now)
                switch_rings()
            gate.head["is_on_standby"] = not _is_on(times)

    def leave(self, gate: Gate) -> None:
        with self._lock:
            self._gates.remove(gate)
            self._show_pause(gate.pid, host_clock_ns())

    def keep(self, pid: int, rows: Array) -> Array:
        """Give the activity that began while it was on."""
        times = np.array(self._followed.get(pid, self._asked), np.int64)
        began, ended = (
            np.searchsorted(times, rows[end], "right") for end in ("start_ns", "end_ns")
        )
        rows = rows.copy()
        # Some of such a range's work is missing, so its slices on streams cannot be worked out.
        rows["amount"][(rows["kind"] == ActivityKind.HOST_RANGE) & (ended > began)] = 0
        kept: Array = rows[began % 2 == 1]
        return kept

    def _show_pause(self, pid: int, end_ns: int) -> None:
        """Put one that has just ended on a track of its own, lest it be taken for idle time."""
        times = self._followed[pid]
        if times and not _is_on(times):
            name = Name(range_name_id(PAUSED_RANGE), PAUSED_RANGE)
            self._writer.add_names([name, Name(thread_name_id(pid, 0), "--standby")])
            self._writer.add_activity(pid, host_range_row(name, 0, times[-1], end_ns))


def _is_on(times: list[int]) -> bool:
    return len(times) % 2 == 1
