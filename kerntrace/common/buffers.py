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

    def __init__(self) -> None:
        self._free: list[Array] = []
        self._returned: deque[Array] = deque()  # a finaliser must not take the lock
        self._lock = threading.Lock()

    def take(self, size: int) -> Array:
        if size < _SMALLEST:
            return np.empty(size, np.uint8)
        with self._lock:
            self._free += (self._returned.popleft() for _ in range(len(self._returned)))
            self._free.sort(key=len)
            at = next((at for at, each in enumerate(self._free) if len(each) >= size), None)
            if at is not None:
                memory = self._free.pop(at)
            else:
                del self._free[:1]  # so that there are never more than were once in use together
                memory = np.empty(1 << (size - 1).bit_length(), np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lent, self._returned.append, memory).atexit = False
        return lent
