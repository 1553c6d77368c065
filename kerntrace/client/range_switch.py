"""Keeps a process paused, except inside the host ranges whose names fit a pattern."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from fnmatch import fnmatchcase

from kerntrace.errors import DeviceError


class RangeSwitch:
    """Counts those ranges across threads. The first to begin resumes, and the last to end pauses.

    A GPU's fault is left for the script's own next call to report.
    """

    def __init__(self, pattern: str, resume: Callable[[], None], pause: Callable[[], None]) -> None:
        self._pattern, self._resume, self._pause = pattern, resume, pause
        self._open_ranges = 0
        self._make_lock()
        os.register_at_fork(after_in_child=self._make_lock)

    def _make_lock(self) -> None:
        # Held while switching, so that another thread's range cannot begin unrecorded.
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        return self._open_ranges > 0

    def enter(self, name: str) -> None:
        if fnmatchcase(name, self._pattern):
            with self._lock, contextlib.suppress(DeviceError):
                self._open_ranges += 1
                if self._open_ranges == 1:
                    self._resume()

    def leave(self, name: str) -> None:
        if fnmatchcase(name, self._pattern):
            with self._lock, contextlib.suppress(DeviceError):
                self._open_ranges = max(self._open_ranges - 1, 0)
                if not self._open_ranges:
                    self._pause()
