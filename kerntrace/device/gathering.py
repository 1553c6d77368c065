"""Takes a round's records out of the staging buffer, while the drain gets on with the next."""

from __future__ import annotations

import ctypes
import weakref

from kerntrace.common import native
from kerntrace.common.arrays import Array
from kerntrace.common.buffers import Buffers
from kerntrace.common.cores import usable_cores
from kerntrace.ring_layout import RECORD_BYTES

_RECORDS_A_THREAD = 1 << 18
_MOST_THREADS = 4  # one core cannot read memory as fast as the drain fills it


class Gathering:
    def __init__(self, staging: Array, starts: Array, lengths: Array, buffers: Buffers) -> None:
        self._records = records = buffers.take(int(lengths.sum()) * RECORD_BYTES).view("<u8")
        threads = min(len(records) // _RECORDS_A_THREAD, usable_cores() // 4, _MOST_THREADS)
        arguments = staging, starts, lengths, len(starts), records, threads
        work = native.call("kt_start_gathering", *arguments, returns=ctypes.c_void_p)
        # However this ends, the arrays outlive the threads.
        self._finish = weakref.finalize(self, _finish, work or 0, threads, arguments)

    def records(self) -> Array:
        """Wait for the spans, which lie end to end."""
        self._finish()
        return self._records


def _finish(work: int, threads: int, _: object) -> None:
    native.call("kt_finish_gathering", work, threads)
