"""How many of a kernel's blocks an SM holds, by NVIDIA's own calculator. Needs no GPU."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

from kerntrace.common.files import native_library


@functools.cache
def _calculator() -> Any:
    library = ctypes.CDLL(str(native_library("compiler/libkerntrace_occupancy.so")))
    library.kerntrace_resident_blocks.argtypes = [ctypes.c_int] * 4 + [ctypes.c_size_t] * 2
    return library.kerntrace_resident_blocks


@functools.lru_cache(maxsize=1 << 14)
def resident_blocks(
    arch: str, threads: int, registers: int, barriers: int, shared: int, dynamic_shared: int
) -> int | None:
    """Count the blocks that fit. None for a card newer than the headers of kerntrace's build."""
    capability = int(re.sub(r"\D", "", arch))
    blocks = _calculator()(capability, threads, registers, barriers, shared, dynamic_shared)
    return None if blocks < 0 else int(blocks)
