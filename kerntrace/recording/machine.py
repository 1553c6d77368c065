"""What a recording must know of its machine in order to be merged with others."""

from __future__ import annotations

import ctypes
import socket
import struct
from pathlib import Path

from kerntrace.recording.format import Machine

_TIME_ERROR = 5  # adjtimex's answer for a clock that nothing keeps synchronised
_TIMEX_BYTES, _MAX_ERROR_AT = 256, 24


def this_machine(origin_ns: int) -> Machine:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot = ""
    return Machine(socket.gethostname(), boot, origin_ns, _wall_error_ns())


def _wall_error_ns() -> int | None:
    timex = ctypes.create_string_buffer(_TIMEX_BYTES)  # with no mode set, it only reads
    adjtimex = getattr(ctypes.CDLL(None), "adjtimex", None)
    if adjtimex is None or adjtimex(timex) in (-1, _TIME_ERROR):
        return None
    return int(struct.unpack_from("l", timex, _MAX_ERROR_AT)[0]) * 1000
