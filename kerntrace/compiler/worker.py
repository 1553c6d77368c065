"""Makes twins for supervisor/twins.py, which writes its jobs to this process's input."""

from __future__ import annotations

import contextlib
import gc
import pickle
import sys

from kerntrace.common.cores import usable_cores
from kerntrace.common.symbols import demangle
from kerntrace.compiler import cache
from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.sass.standby import standby
from kerntrace.compiler.sass.twin import make_twin
from kerntrace.errors import KerntraceError, explain

_MOST_ON_STANDBY = 8


def main() -> None:
    gc.freeze()
    standby.count = min(max(usable_cores() // 2, 2), _MOST_ON_STANDBY)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            key, image, symbol, config = pickle.load(sys.stdin.buffer)
            try:
                twin = make_twin(image, symbol, config)
                # Another nvdisasm may read it, and which one is used is not part of the key.
                if not any("nvdisasm" in reason for reason in twin.declined.values()):
                    cache.keep(key, twin)
            except (KerntraceError, OSError, MemoryError) as error:  # which may not happen again
                twin = InstrumentedModule.without_probes({demangle(symbol): explain(error)})
            pickle.dump(twin, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    standby.close()
    cache.make_room()
