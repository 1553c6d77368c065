"""Runs a script with kerntrace's bootstrap, and stays out of its way."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import NoReturn

from kerntrace import protocol
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.supervisor.processes import Life, family_of, life_of

_OF_ONE_RUN = (
    protocol.CHILD_VARIABLE,
    protocol.SOCKET_VARIABLE,
    protocol.CONFIG_VARIABLE,
    protocol.PAUSED_VARIABLE,
    protocol.RANGE_VARIABLE,
    protocol.CHOICE_VARIABLE,
    protocol.TURNS_VARIABLE,
    protocol.STANDBY_VARIABLE,
    protocol.HELPER_VARIABLE,
    protocol.BOUNDARY_VARIABLE,
    protocol.PROBES_ALL_VARIABLE,
    protocol.OPERATORS_VARIABLE,
)

LOADER_PATH = "LD_LIBRARY_PATH"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Script:
    """A running script. `events` gets each signal that kerntrace is sent, and None at its exit."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.began = time.monotonic()
        self.process = subprocess.Popen(command, env=environment, close_fds=False)
        self.events: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.has_exited = threading.Event()
        is_switched = protocol.STANDBY_VARIABLE in environment
        self._kept = {signal.SIGUSR1, signal.SIGUSR2} if is_switched else {signal.SIGUSR1}
        threading.Thread(target=self._await_exit, daemon=True).start()

    def pass_on(self, number: int, _: FrameType | None) -> None:
        from_keyboard = number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()
        if number not in self._kept and not from_keyboard:  # that reaches it by itself
            self.process.send_signal(number)
        self.events.put(number)

    def end(self, grace_seconds: float) -> None:
        """End it and all that it has started: with SIGTERM if there is time, then SIGKILL."""
        family = family_of(self.process.pid)
        deadline = time.monotonic() + grace_seconds
        for number in (signal.SIGTERM, signal.SIGKILL) if grace_seconds else (signal.SIGKILL,):
            for pid in family:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            while family and time.monotonic() < deadline:
                time.sleep(0.01)
                family = [pid for pid in family if life_of(pid) is Life.RUNNING]

    def _await_exit(self) -> None:
        self.process.wait()
        self.has_exited.set()
        self.events.put(None)


@contextlib.contextmanager
def running_script(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Script]:
    """Start a command. Until the block ends, signals are meant for it."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_ONE_RUN}
    for name in (protocol.INJECTION_VARIABLE, protocol.NVTX_VARIABLE):
        if protocol.is_helper(inherited.get(name, "")):
            del inherited[name]
    if outer := os.environ.get(protocol.BOUNDARY_VARIABLE):
        rest = (each for each in inherited.pop(LOADER_PATH, "").split(":") if each != outer)
        inherited |= {LOADER_PATH: joined} if (joined := ":".join(rest)) else {}
    if folder := variables.get(protocol.BOUNDARY_VARIABLE):
        inherited[LOADER_PATH] = ":".join(filter(None, [folder, inherited.get(LOADER_PATH)]))
    path = [str(PACKAGE_DIR / "client" / "boot"), *filter(None, [os.environ.get("PYTHONPATH")])]
    script = Script(command, {**inherited, **variables, "PYTHONPATH": os.pathsep.join(path)})
    others = signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
    heeded = [
        each for each in (*ENDING_SIGNALS, *others) if signal.getsignal(each) != signal.SIG_IGN
    ]
    previous = {number: signal.signal(number, script.pass_on) for number in heeded}
    try:
        yield script
    finally:
        script.has_exited.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)


def exit_like(status: int) -> NoReturn:
    """End as the script did: with its status, or by its signal."""
    if status < 0:
        import resource  # not at the top: `kerntrace export` also runs where this is missing

        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
