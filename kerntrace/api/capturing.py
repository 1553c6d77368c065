"""Tracing inside the process."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from types import TracebackType

from kerntrace.api.results import Events, Trace, events_of
from kerntrace.client import cupti
from kerntrace.client.hooks import watch_imports
from kerntrace.client.recorders import cupy_hook, flush, host_log, recorder
from kerntrace.common.units import parse_size
from kerntrace.config import Auto, parse_budget
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.live import LiveDecoder
from kerntrace.device.driver import wait_for_gpus
from kerntrace.errors import DeviceError, KerntraceError, KerntraceWarning
from kerntrace.frontends.cupy import COMPILER_MODULE
from kerntrace.recording.contents import Recording
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.reader import Window, read_recording

_BATCH_SECONDS = 0.02
_RUNS_OWN_MODE = recorder.config.auto
_asked: dict[object, Auto] = {}  # by each open capture, the oldest first
_deciding = threading.Lock()


class Capture:
    """One `with kerntrace.capture()` block."""

    def __init__(
        self, ring_size: int | None, auto: Auto = Auto.OFF, budget: float | None = None
    ) -> None:
        self._ring_size, self._auto, self._budget = ring_size, auto, budget
        self._launched_before = LaunchLog()
        self._stack = contextlib.ExitStack()
        self._start = self._given_until = 0
        self._recording: Recording | None = None
        self._trace: Trace | None = None
        self._live = LiveDecoder()

    def __enter__(self) -> Capture:
        if self._start:
            raise KerntraceError("a capture is used once; call kerntrace.capture() again")
        watch_imports()
        wait_for_gpus()
        with contextlib.ExitStack() as stack:
            self._is_outermost = not recorder.is_recording
            stack.enter_context(recorder.recording(self._ring_size, self._budget))
            stack.enter_context(_asking_for(self._auto))
            self._start = self._given_until = flush(is_idle=False)[1]
            if self._budget is not None:
                self._launched_before = recorder.launch_log()
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        fault = None
        with self._stack:
            try:
                wait_for_gpus()
            except DeviceError as failure:
                fault = failure
            host_log.flush(is_last=self._is_outermost)
            self._recording = recording = self._read_all()
            early = cupy_hook().compiled_too_early() if COMPILER_MODULE in sys.modules else []
        if self._auto is not Auto.OFF and not cupti.is_injected():
            recording.notes.append(
                "kernels that came only as machine code, or that CuPy or torch.compile loaded "
                "before the first capture, ran untouched. `kerntrace run --auto` lists them"
            )
        if fault:
            recording.notes.append(
                f"the GPU faulted ({fault}), and the newest records went with its context. "
                "`kerntrace run` keeps them"
            )
            if error is None:
                raise fault
        if early:
            recording.notes.append(
                f"{'; '.join(early)} cannot be traced: CuPy compiled it before any capture, and "
                "reuses that build. Launch it first inside a capture, or use kerntrace.Kernel"
            )
            if not recording.records and error is None:
                warnings.warn(recording.notes[-1], KerntraceWarning, stacklevel=2)

    @property
    def trace(self) -> Trace:
        """All that was recorded. Inside the `with` block, it waits for the GPU: all so far."""
        self._check_started()
        if self._recording is None:
            wait_for_gpus()
            return Trace(self._read_all())
        self._trace = self._trace or Trace(self._recording)
        return self._trace

    def batches(self) -> Iterator[Events]:
        """Yield ranges and marks as they are drained, until the GPU has nothing left to do.

        Each comes once, a range when it has ended. `trace` still has them all afterwards.
        """
        self._check_started()
        is_done = False
        while not is_done:
            waiter = threading.Thread(target=_wait_quietly, daemon=True)
            waiter.start()
            is_idle, is_done = False, True
            while not is_idle:
                waiter.join(_BATCH_SECONDS)
                is_idle = not waiter.is_alive()
                events = self._next_batch(is_idle=is_idle)
                if events.kept or events.lost or len(events.ranges) or len(events.waits):
                    is_done = False  # the consumer may launch more
                    yield events

    def _check_started(self) -> None:
        if not self._start:
            raise KerntraceError("the capture has not started; use it in a `with` block")

    def _next_batch(self, *, is_idle: bool) -> Events:
        recording = self._recording or self._read_from(self._given_until, is_idle=False)
        catalog, is_last = Catalog(recording.modules), self._recording is not None
        batches = self._live.decode(
            recording, catalog, self._given_until, is_idle=is_idle, is_last=is_last
        )
        self._given_until = recording.end
        return events_of(batches, catalog, recording)

    def _read_all(self) -> Recording:
        recording = self._read_from(self._start, is_idle=True)
        if self._budget is not None:
            recording.launch_logs.append(recorder.launch_log().since(self._launched_before))
        return recording

    def _read_from(self, start: int, *, is_idle: bool) -> Recording:
        path, end = flush(is_idle=is_idle)
        recording = read_recording(path, Window(start, end, os.getpid()))
        recording.config = recording.config.with_auto(recorder.config.auto)
        return recording


@contextlib.contextmanager
def _asking_for(auto: Auto) -> Iterator[None]:
    """The newest open capture that asks for a mode decides it. Captures may end in any order."""

    def decide() -> None:
        modes = [_RUNS_OWN_MODE, *(each for each in _asked.values() if each is not Auto.OFF)]
        recorder.config = recorder.config.with_auto(modes[-1])

    with _deciding:
        _asked[token := object()] = auto
        decide()
    try:
        yield
    finally:
        with _deciding:
            del _asked[token]
            decide()


def _wait_quietly() -> None:
    with contextlib.suppress(DeviceError):  # the end of the capture reports it
        wait_for_gpus()


def capture(
    *, ring_size: int | str | None = None, auto: bool | str = False, budget: float | None = None
) -> Capture:
    """Trace the kernels launched inside a `with` block, which waits for the GPU at both ends.

    It traces each `kerntrace.Kernel`, Triton and Numba kernel, and each CuPy kernel that was first
    compiled in a capture. With `auto`, they need no markers: `True` records their warps and every
    wait, and `"warps"` only the warps.
    `ring_size` is the device memory for the rings, such as `"256M"`. With a `budget`, it samples
    launches, so that probes take at most so many percent of the time. Under `kerntrace run`, or
    inside another capture, the rings and the sampling that are already there are used.
    """
    return Capture(
        None if ring_size is None else parse_size(str(ring_size)),
        Auto.parse(auto),
        None if budget is None else parse_budget(str(budget)),
    )
