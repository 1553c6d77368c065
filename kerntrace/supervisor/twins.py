"""Makes probed twins for one process's kernels, from the cache or in a process of their own.

Probing is Python for the most part, and in this process it would hold up the drain.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading

from kerntrace.common.symbols import demangle
from kerntrace.compiler import cache
from kerntrace.compiler.module import CONTROL, FIRST_KERNEL, SLOTS, ZERO, InstrumentedModule, fill
from kerntrace.compiler.sass.closed import closed_library, label_of
from kerntrace.compiler.sass.elf import ELF_MAGIC
from kerntrace.compiler.sass.fatbin import FATBIN_MAGIC, cubins_for
from kerntrace.config import ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.protocol import BLANK, TWIN_HEADER

COPIES_CONSTANTS = (
    "kerntrace adds a copy on the device before each launch of a kernel that reads __constant__ "
    "variables, and those copies are on the streams' tracks"
)
_PATIENCE_SECONDS = 600.0
_WORKER = "from kerntrace.compiler.worker import main; main()"


class TwinMaker:
    def __init__(self, config: ProbeConfig) -> None:
        self._config = config
        self._worker: subprocess.Popen[bytes] | None = None

    def make(self, image_file: int, symbol: str) -> InstrumentedModule | None:
        """Return nothing if the driver must first compile the image's PTX."""
        if closed := closed_library([symbol]):
            return InstrumentedModule.without_probes({demangle(symbol): label_of(closed[0])})
        image = os.pread(image_file, os.fstat(image_file).st_size, 0)
        has_cubin = image.startswith(FATBIN_MAGIC) and cubins_for(image)
        if not (has_cubin or image.startswith(ELF_MAGIC)):
            return None
        key = cache.twin_key(image, symbol, self._config)
        return cache.recall(key) or self._ask_worker(key, image, symbol, self._config)

    def close(self) -> None:
        """The worker trims the cache and ends, once its input does."""
        if worker := self._worker:
            self._worker = None
            with contextlib.suppress(OSError):
                worker.communicate()

    def _ask_worker(self, *job: object) -> InstrumentedModule:
        if not self._worker:
            self._worker = subprocess.Popen(
                [sys.executable, "-I", "-c", f"import sys; sys.path = {sys.path!r}; {_WORKER}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the program
            )
        assert self._worker.stdin
        assert self._worker.stdout
        # The program waits for this, so a tool that hangs must not hang that too.
        alarm = threading.Timer(_PATIENCE_SECONDS, _kill_with_its_tools, [self._worker])
        alarm.daemon = True
        alarm.start()
        try:
            pickle.dump(job, self._worker.stdin)
            self._worker.stdin.flush()
            twin: InstrumentedModule = pickle.load(self._worker.stdout)
        except (OSError, EOFError, pickle.PickleError):
            self.close()
            raise InstrumentError(
                f"the process that probes kernels ended, or took over {_PATIENCE_SECONDS:g} s; "
                "please report that"
            ) from None
        finally:
            alarm.cancel()
        return twin


def _kill_with_its_tools(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(worker.pid, signal.SIGKILL)


def file_of(twin: InstrumentedModule, slots: int, kernel_id: int) -> int:
    """Fill in what is known here, and list the rest for the boundary. Return a file descriptor."""
    known = {SLOTS: slots, FIRST_KERNEL: kernel_id, ZERO: 0}
    cubin = fill(twin.traced.cubin, (each for each in twin.blanks if each.name in known), known)
    blanks = [each for each in twin.blanks if each.name not in known]
    constants, constants_bytes = twin.constants
    start, names, names_at = TWIN_HEADER.size + len(blanks) * BLANK.size, bytearray(), {CONTROL: 0}
    for name in (constants, *(each.name for each in blanks)):
        if name not in names_at:
            names_at[name] = start + len(names)
            names += name.encode() + b"\0"
    names += bytes(-(start + len(names)) % 16)
    cubin_at = start + len(names)
    header = TWIN_HEADER.pack(len(blanks), cubin_at, names_at[constants], constants_bytes)
    rows = (
        BLANK.pack(each.addend, cubin_at + each.offset, names_at[each.name], each.is_high)
        for each in blanks
    )
    with open(os.memfd_create("kerntrace-twin"), "wb") as file:
        file.writelines([header, *rows, names, cubin])
        return os.dup(file.fileno())
