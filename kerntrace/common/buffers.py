"""Large arrays whose memory is used again, since fresh memory costs more to touch than to fill."""

from __future__ import annotations

import threading
import weakref
from collections import deque

import numpy as np

from kerntrace.common.arrays import Array

_SMALLEST = 1 << 16


class Buffers:
    """Any thread may take one. It comes back when the last view of it is gone."""

    def __init__(self, least_bytes: int = 0) -> None:
        """Untouched memory costs nothing, so one of `least_bytes` serves any smaller size."""
        # glibc keeps freed blocks up to the size of the largest it has seen. Without this one, it
        # hands all the other arrays of this work back to the system, only to fault them in again.
        np.empty(30 << 20, np.uint8)
        self._least_bytes = least_bytes
        self._free: list[Array] = []
        self._returned: deque[Array] = deque()  # a finaliser must not take the lock
        self._lock = threading.Lock()

    def take(self, size: int) -> Array:
        if size < _SMALLEST:
            return np.empty(size, np.uint8)
        with self._lock:
            self._free[:0] = [self._returned.pop() for _ in range(len(self._returned))]
            self._free.sort(key=len)
            at = next((at for at, each in enumerate(self._free) if len(each) >= size), None)
            if at is not None:
                memory = self._free.pop(at)
            else:
                del self._free[:1]  # so that there are never more than were once in use together
                memory = np.empty(max(1 << (size - 1).bit_length(), self._least_bytes), np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lent, self._returned.append, memory).atexit = False
        return lent
