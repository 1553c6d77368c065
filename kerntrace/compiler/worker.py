"""Makes twins for supervisor/twins.py, which writes its jobs to this process's input."""

from __future__ import annotations

import contextlib
import gc
import pickle
import sys

from kerntrace.common.symbols import demangle
from kerntrace.compiler import cache
from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.sass.twin import make_twin
from kerntrace.errors import KerntraceError, explain


def main() -> None:
    gc.freeze()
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
    cache.make_room()
