"""Asks client/helper/gate.c which launches `kerntrace run` wants probed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable

from kerntrace.protocol import HELPER_VARIABLE


def admits(kernel_id: int, blocks: int, stream: int) -> bool:
    """Ask once for each launch, as this also counts it."""
    admit = _admit()
    return admit is None or bool(admit(kernel_id, blocks, stream))


@functools.cache
def _admit() -> Callable[[int, int, int], int] | None:
    if path := os.environ.get(HELPER_VARIABLE):
        with contextlib.suppress(OSError):
            ctypes.CDLL(path).kerntrace_admit(0, ctypes.c_uint64(0), None)  # waits for the table
            # This one keeps the GIL: beside a busy thread, getting it back takes milliseconds.
            admit = ctypes.PyDLL(path).kerntrace_admit
            admit.argtypes = ctypes.c_uint32, ctypes.c_uint64, ctypes.c_void_p
            return admit
    return None
