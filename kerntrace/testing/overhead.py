"""How much slower a kernel is when traced, and whether it still gives the same bits."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kerntrace.api.capturing import capture
from kerntrace.client.recorders import recorder
from kerntrace.config import Auto
from kerntrace.errors import KerntraceError
from kerntrace.testing.launches import Request, device_arrays, on_stream_of
from kerntrace.testing.timing import Launch, Workspace, differing, time_pairs
from kerntrace.testing.verdict import Overhead as Overhead
from kerntrace.testing.verdict import judge
from kerntrace.testing.wall_time import measure_function

_WARM_UP_SECONDS, _TIMING_SECONDS = 0.05, 0.5
_FEWEST_PAIRS, _MOST_PAIRS = 16, 128
_SECOND_LOOK = 4  # times as many pairs, if the first look is inconclusive


def measure_overhead(
    kernel: Any,
    grid: Any = None,
    block: Sequence[int] | int | None = None,
    args: Sequence[Any] | None = None,
    *,
    shared_mem: int = 0,
    max_percent: float = 5.0,
    arrays: Sequence[Any] = (),
    baseline: Callable[..., None] | None = None,
    auto: bool | str = False,
    kwargs: Mapping[str, Any] | None = None,
) -> Overhead:
    """Time a launch's traced and untraced builds against each other, on the current stream.

    `kernel` is a `kerntrace.Kernel`, or a Triton or Numba kernel. Triton's takes None for `block`,
    and its keyword arguments in `kwargs`. `auto` is as for `capture`. A compiled TileLang kernel
    takes only `args`, and must be measured under `kerntrace run`.
    Every launch starts from what the device arrays in `args` hold now, and they are left so.
    List in `arrays` any others that the kernel writes, through pointers or tensor maps.
    `baseline`, called like the kernel, takes the place of its untraced build.

    Given only a function of no arguments, it times calls of that inside and outside a capture, by
    the wall clock. It then neither restores nor compares any array.
    """
    _check_budget(max_percent)
    if grid is None and block is None and args is None:
        if shared_mem or arrays or baseline or kwargs:
            raise TypeError("a function takes only max_percent and auto; a kernel needs its grid")
        return measure_function(kernel, max_percent, Auto.parse(auto))
    if args is None:
        raise TypeError("a kernel needs its grid, its block and its args")
    mode, request = Auto.parse(auto), Request(grid, block, tuple(args), kwargs or {}, shared_mem)
    name, untraced, traced = request.both_builds(kernel, baseline, mode)
    named = device_arrays("args", args) | device_arrays("arrays", arrays)
    named |= device_arrays("kwargs", request.kwargs)
    with on_stream_of(kernel):
        return compare(name, untraced, traced, named, max_percent, auto=mode)


def assert_overhead(
    kernel: Any,
    grid: Any = None,
    block: Sequence[int] | int | None = None,
    args: Sequence[Any] | None = None,
    *,
    max_percent: float,
    identical: bool = False,
    shared_mem: int = 0,
    arrays: Sequence[Any] = (),
    baseline: Callable[..., None] | None = None,
    auto: bool | str = False,
    kwargs: Mapping[str, Any] | None = None,
) -> Overhead:
    """Fail unless `measure_overhead` passes and, if asked, the outputs are the same."""
    __tracebackhide__ = True
    if identical and args is None:
        raise TypeError("a function's outputs are not compared; leave out `identical`")
    result = measure_overhead(
        kernel,
        grid,
        block,
        args,
        shared_mem=shared_mem,
        max_percent=max_percent,
        arrays=arrays,
        baseline=baseline,
        auto=auto,
        kwargs=kwargs,
    )
    if result.verdict == "inconclusive":
        raise AssertionError(f"{result}. Use a quieter GPU, a larger problem or another budget.")
    if result.verdict == "fail" or (identical and not result.identical):
        raise AssertionError(str(result))
    return result


def compare(
    name: str,
    untraced: Launch,
    traced: Launch,
    arrays: Mapping[str, Any],
    max_percent: float,
    scratch: Mapping[str, Any] | None = None,
    auto: Auto = Auto.OFF,
) -> Overhead:
    """`scratch` arrays are restored like the others, but not compared."""
    _check_budget(max_percent)
    with Workspace(arrays, scratch or {}) as workspace:
        workspace.outputs(untraced)  # which may autotune, and so launch many times
        expected = workspace.outputs(untraced)
        unstable = differing(expected, workspace.outputs(untraced))
        captured = capture()

        def launch_captured() -> None:
            with captured:
                traced()

        changed = differing(expected, workspace.outputs(launch_captured))
        trace = captured.trace
        events = trace.events or (0 if auto is Auto.OFF else 2 * len(trace.warps))
        if not events:
            raise KerntraceError(
                f"the traced build of {name} recorded nothing, so its overhead would mean nothing; "
                "check that this launch reaches a marker, and that no warning says it runs untraced"
            )
        slots = len(trace.warps.group_by(["sm", "slot"]).aggregate([]))
        per_slot = events * (trace.kept + trace.lost) / trace.kept / slots
        # A drain would not slow the kernel, only fill the disk with these launches.
        with recorder.recording(None, drained=False):
            measure = functools.partial(time_pairs, untraced, traced, workspace)
            pairs = _warm_up(measure)
            for count in (pairs, _SECOND_LOOK * pairs):
                result = judge(name, measure(count), events, per_slot, max_percent)
                if result.verdict != "inconclusive":
                    break
    if by_tracing := set(changed) - set(unstable):
        return replace(result, identical=False, differing=tuple(sorted(by_tracing)))
    return replace(result, identical=None if unstable else True, differing=tuple(unstable))


def _check_budget(max_percent: float) -> None:
    if not max_percent >= 0:
        raise ValueError(f"max_percent is a number of 0 or more, not {max_percent}")


def _warm_up(measure: Callable[[int], Any]) -> int:
    """Bring the GPU's clocks up. Return how many pairs there is time for."""
    start, pairs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _WARM_UP_SECONDS:
        pairs += len(measure(1))
    return int(np.clip(pairs * _TIMING_SECONDS / elapsed, _FEWEST_PAIRS, _MOST_PAIRS))
