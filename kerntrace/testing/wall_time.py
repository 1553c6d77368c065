"""What tracing costs a whole function or command, by the wall clock."""

from __future__ import annotations

import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from kerntrace.api.capturing import capture
from kerntrace.api.results import load
from kerntrace.client.recorders import recorder
from kerntrace.common.text import decode
from kerntrace.config import Auto
from kerntrace.device.driver import wait_for_gpus
from kerntrace.errors import KerntraceError
from kerntrace.testing.verdict import Overhead, judge

Timer = Callable[[], float]  # does the work once, and gives its time in ns

_COMMAND_PAIRS, _FUNCTION_PAIRS = (8, 8), (16, 48)  # for a first look, and added for a second
_LAST_WORDS_BYTES = 2000


def measure_function(function: Callable[[], object], max_percent: float, auto: Auto) -> Overhead:
    """The capture's own beginning and end are not timed."""
    if recorder.is_recording:
        raise KerntraceError(
            "a function cannot be timed untraced here; measure it outside any capture, and not "
            "under `kerntrace run`"
        )

    def untraced() -> float:
        wait_for_gpus()
        began_ns = time.perf_counter_ns()
        function()
        wait_for_gpus()
        return time.perf_counter_ns() - began_ns

    def traced() -> float:
        with capture(auto=auto):
            return untraced()

    name = getattr(function, "__name__", type(function).__name__)
    untraced()  # which may compile and tune
    with capture(auto=auto) as first:
        untraced()
    if not first.trace.kept:
        raise KerntraceError(
            f"a capture of {name} recorded nothing, so its overhead would mean nothing; give it "
            "markers or auto=True, or use `kerntrace overhead --auto` for other libraries' kernels"
        )
    return compare_times(name, untraced, traced, _FUNCTION_PAIRS, first.trace.events, max_percent)


def measure_command(
    name: str, command: Sequence[str], max_percent: float, auto: Auto, folder: Path
) -> Overhead:
    """`kerntrace run` is timed until it has written its trace."""
    output = folder / "overhead.pftrace"
    options = [f"--auto={auto.value}"] if auto else []
    under_run = [sys.executable, "-m", "kerntrace", "run", *options, "-o", str(output), "--"]

    def untraced() -> float:
        return _time_command(command, f"{name} failed by itself")

    def traced() -> float:
        return _time_command([*under_run, *command], f"{name} failed only under `kerntrace run`")

    untraced(), traced()  # these fill the caches
    recording = output.with_suffix(".ktrace")
    if not (recording.exists() and (trace := load(recording)).kept):
        raise KerntraceError(
            f"{name} recorded nothing, so its overhead would mean nothing; `kerntrace run` says "
            "why. Kernels with no markers need --auto"
        )
    return compare_times(name, untraced, traced, _COMMAND_PAIRS, trace.events, max_percent)


def compare_times(
    name: str, untraced: Timer, traced: Timer, looks: Sequence[int], events: int, max_percent: float
) -> Overhead:
    """Each side goes first equally often, in random order, so that a drift favours neither."""
    timers, times = (untraced, traced), np.zeros((0, 2))
    for pairs in looks:
        fresh = np.zeros((pairs, 2))
        for pair, leader in enumerate(random.Random().sample([0, 1] * (pairs // 2), pairs)):
            for side in (leader, 1 - leader):
                fresh[pair, side] = timers[side]()
        times = np.concatenate([times, fresh])
        result = judge(name, times, events, max(events, 1), max_percent)
        if result.verdict != "inconclusive":
            break
    return result


def _time_command(command: Sequence[str], failure: str) -> float:
    began_ns, nothing = time.perf_counter_ns(), subprocess.DEVNULL
    done = subprocess.run(command, stdin=nothing, stdout=nothing, stderr=subprocess.PIPE)
    if done.returncode:
        words = " ".join(decode(done.stderr[-_LAST_WORDS_BYTES:]).strip().splitlines()[-3:])
        raise KerntraceError(
            f"{failure}, with status {done.returncode}: {words or 'it said nothing'}"
        )
    return time.perf_counter_ns() - began_ns
