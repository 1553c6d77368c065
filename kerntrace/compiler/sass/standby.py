"""Starts nvdisasm before its input is known.

It takes a third of a second to start, several times what reading a kernel takes. It opens its
input once before that and once after, and a lease on a file holds up whoever opens it. Whenever
that does not work out, the answer is empty, and the caller runs nvdisasm as usual.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from typing import IO, NamedTuple

from kerntrace.compiler import tools
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES

_PATIENCE_SECONDS = 1


class _HeldUp(NamedTuple):
    process: subprocess.Popen[bytes]
    file: IO[bytes]


class Standby:
    def __init__(self) -> None:
        self.count = 0  # to keep waiting. None are started before the first is needed
        self._waiting: deque[_HeldUp] = deque()

    def read(self, code: bytes) -> str:
        """The kernel lets one go on by itself after 45 s, so the answer may be cut short."""
        try:
            for each in [each for each in self._waiting if each.process.poll() is not None]:
                self._waiting.remove(each)
                _finish(each)
            while len(self._waiting) < self.count:
                self._waiting.append(_start())
            if not self._waiting:
                return ""
            self._waiting[0].file.write(code)
        except OSError:
            self.close()
            return ""
        return _finish(self._waiting.popleft())

    def close(self) -> None:
        self.count = 0
        while self._waiting:
            self._waiting[0].process.kill()
            _finish(self._waiting.popleft())


def _leased(files: contextlib.ExitStack) -> IO[bytes]:
    file = files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, unlike the usual one
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    return file


def _start() -> _HeldUp:
    with contextlib.ExitStack() as files:
        first, second = _leased(files), _leased(files)
        first.write(bytes(INSTRUCTION_BYTES))
        command = tools.command_for_sm90(f"/proc/{os.getpid()}/fd/{first.fileno()}")
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while fcntl.fcntl(first, fcntl.F_GETLEASE) == fcntl.F_WRLCK:
            if time.monotonic() > deadline:
                process.kill()
                process.communicate()
                raise TimeoutError
            time.sleep(0.0005)
        # This ends the first lease, and gives the second file the first one's name.
        os.dup2(second.fileno(), first.fileno(), inheritable=False)
        second.close()
        files.pop_all()
    return _HeldUp(process, first)


def _finish(waiting: _HeldUp) -> str:
    with waiting.file:
        with contextlib.suppress(OSError):  # the lease may have run out
            fcntl.fcntl(waiting.file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        output, _ = waiting.process.communicate()
    return "" if waiting.process.returncode else output.decode(errors="replace")


standby = Standby()
