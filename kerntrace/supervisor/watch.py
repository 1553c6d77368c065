"""Waits for the script, and meanwhile acts on signals, the timeout and hangs."""

from __future__ import annotations

import queue
import signal
import threading
import time
from collections.abc import Callable

from kerntrace.analysis.unfinished import Running, running_launches
from kerntrace.common.messages import tell
from kerntrace.common.units import format_time
from kerntrace.config import TIMED_OUT
from kerntrace.decode.survey import Survey
from kerntrace.errors import KerntraceError, explain
from kerntrace.supervisor.script import ENDING_SIGNALS, Script
from kerntrace.supervisor.server import Supervisor

_GRACE_SECONDS = 2.0
_SILENCE_NS = 10**9  # within the grace period
_LOOK_SECONDS = 0.25
_REST = 10  # times as long as a look took, so that watching a large recording stays cheap


class Watch:
    def __init__(
        self,
        script: Script,
        supervisor: Supervisor,
        show: Callable[[Survey], None],
    ) -> None:
        """`show` writes a snapshot's trace and its summary."""
        self._script, self._supervisor, self._show = script, supervisor, show
        self._run, self._writer = supervisor.run, supervisor.run.writer
        self._timeout, self._hang_after = self._run.settings.timeout, self._run.settings.hang_after
        self._status: int | None = None  # if we have ended the script
        self._reported: dict[Running, int] = {}
        self._running: dict[Running, int] = {}
        self._looked_at = 0  # the recording's size then
        self._blocking: set[Running] = set()  # the launches that outlasted the last signal

    def wait(self) -> int:
        """Return the status to exit with."""
        timer = threading.Thread(target=self._time_out, daemon=True)
        timer.start()
        pause = _LOOK_SECONDS if self._hang_after else None
        while True:
            try:
                event = self._script.events.get(timeout=pause)
            except queue.Empty:
                began = time.monotonic()
                self._look_for_hangs()
                pause = max(_LOOK_SECONDS, _REST * (time.monotonic() - began))
                continue
            if event is None:
                timer.join()  # which may still be ending the script's workers
                status = self._script.process.wait()
                return status if self._status is None else self._status
            if event == signal.SIGUSR1:
                self._snapshot("a snapshot, as SIGUSR1 asks")
            elif event == signal.SIGUSR2 and self._run.switch:
                what = "records" if self._run.switch.toggle() else "stands by"
                tell(f"each process {what} from its next launch on, as SIGUSR2 asks")
            elif event in ENDING_SIGNALS:
                self._see_that_it_can_answer(signal.Signals(event))

    def _time_out(self) -> None:
        left = self._script.began + (self._timeout or 0) - time.monotonic()
        if self._timeout and not self._script.has_exited.wait(max(left, 0)):
            self._status = TIMED_OUT
            self._run.warn(f"the script reached its --timeout of {self._timeout:g} s")
            self._script.end(_GRACE_SECONDS)

    def _see_that_it_can_answer(self, number: signal.Signals) -> None:
        """Python handles no signal while it waits for the GPU. Any other script is left to it."""
        sent_ns = self._writer.now()
        before = self._look(whole=True)
        if self._blocking.isdisjoint(before):
            if self._script.has_exited.wait(_GRACE_SECONDS):
                return
            after = self._look(whole=True)
            self._blocking = before.keys() & after.keys()
            if not self._blocking:
                return
            if all(after[each] > sent_ns + _SILENCE_NS for each in self._blocking):
                tell(f"a kernel is still at work; send {number.name} again to end the script")
                return
        self._status = -number
        self._run.warn(
            f"the script could not answer {number.name} during a launch, so it was killed"
        )
        self._script.end(0)

    def _look_for_hangs(self) -> None:
        assert self._hang_after
        if not self._supervisor.follower.is_free():
            return
        deadline = self._writer.now() - self._hang_after * 1e9
        silent = {each: ns for each, ns in self._look(whole=False).items() if ns < deadline}
        if silent.items() - self._reported.items():
            self._reported |= silent
            self._snapshot(
                f"a launch has recorded nothing for {format_time(self._hang_after * 1e9)}"
            )

    def _look(self, *, whole: bool) -> dict[Running, int]:
        size = self._supervisor.snapshot() if whole else self._writer.flush()
        try:
            if size != self._looked_at and (scan := self._supervisor.follower.scan()):
                self._looked_at, self._running = size, running_launches(scan)
        except (KerntraceError, OSError, MemoryError) as error:
            self._run.warn(f"hangs cannot be watched for: {explain(error)}")
        return self._running

    def _snapshot(self, reason: str) -> None:
        self._supervisor.snapshot()
        try:
            if (survey := self._supervisor.follower.survey()) is None:
                tell("nothing has been recorded yet")
                return
            tell(f"{reason}. The script goes on")
            survey.recording.notes.append("this is a snapshot, taken while the script was running")
            self._show(survey)
        except (KerntraceError, OSError, MemoryError) as error:
            tell(f"no snapshot was written: {explain(error)}")
