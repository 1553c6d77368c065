"""How much slower a kernel is when traced, and whether it still gives the same bits."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kerntrace.analysis.statistics import CONFIDENCE, median_interval
from kerntrace.api.capturing import capture
from kerntrace.client.recorders import recorder
from kerntrace.common.units import counted, format_time
from kerntrace.config import Auto
from kerntrace.errors import KerntraceError
from kerntrace.testing.launches import Request, device_arrays, on_stream_of
from kerntrace.testing.timing import Launch, Workspace, differing, time_pairs

_WARM_UP_SECONDS, _TIMING_SECONDS = 0.05, 0.5
_FEWEST_PAIRS, _MOST_PAIRS = 16, 128
_SECOND_LOOK = 4  # times as many pairs, if the first look is inconclusive


@dataclass(frozen=True)
class Overhead:
    """Times are medians. `ratio` is the median of traced over untraced, pair by pair."""

    kernel: str
    untraced_ns: float
    traced_ns: float
    ratio: float
    interval: tuple[float, float]  # holds the true ratio with 99% confidence
    pairs: int
    events: int  # kept from one launch
    ns_per_event: float  # the added time, over the events that a warp slot records in turn
    max_percent: float
    identical: bool | None  # None if even two untraced launches differ
    differing: tuple[str, ...]

    @property
    def percent(self) -> float:
        return 100 * (self.ratio - 1)

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        low, high = (100 * (bound - 1) for bound in self.interval)
        if high <= self.max_percent:
            return "pass"
        return "fail" if low > self.max_percent else "inconclusive"

    def __str__(self) -> str:
        low, high = (100 * (bound - 1) for bound in self.interval)
        outputs = {
            True: "outputs are bit-identical",
            False: f"outputs differ in {', '.join(self.differing)}",
            None: f"{', '.join(self.differing)} differs even between untraced launches",
        }[self.identical]
        return (
            f"{self.kernel}: {self.percent:+.1f}% traced ({low:+.1f}% to {high:+.1f}% with "
            f"{CONFIDENCE:.0%} confidence) against a budget of {self.max_percent:g}%: "
            f"{self.verdict}. {format_time(self.untraced_ns)} -> {format_time(self.traced_ns)}, "
            f"{counted(self.events, 'event')} at {self.ns_per_event:.1f} ns each; {outputs}"
        )


def measure_overhead(
    kernel: Any,
    grid: Any,
    block: Sequence[int] | int | None,
    args: Sequence[Any],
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
    and its keyword arguments in `kwargs`. `auto` is as for `capture`.
    Every launch starts from what the device arrays in `args` hold now, and they are left so.
    List in `arrays` any others that the kernel writes, through pointers or tensor maps.
    `baseline`, called like the kernel, takes the place of its untraced build.
    """
    mode, request = Auto.parse(auto), Request(grid, block, tuple(args), kwargs or {}, shared_mem)
    name, untraced, traced = request.both_builds(kernel, baseline, mode)
    named = device_arrays("args", args) | device_arrays("arrays", arrays)
    named |= device_arrays("kwargs", request.kwargs)
    with on_stream_of(kernel):
        return compare(name, untraced, traced, named, max_percent, auto=mode)


def assert_overhead(
    kernel: Any,
    grid: Any,
    block: Sequence[int] | int | None,
    args: Sequence[Any],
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
    if not max_percent >= 0:
        raise ValueError(f"max_percent is a number of 0 or more, not {max_percent}")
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
                times = measure(count)
                ratio, low, high = median_interval(times[:, 1] / times[:, 0])
                untraced_ns, traced_ns = np.median(times, axis=0).tolist()
                result = Overhead(
                    kernel=name,
                    untraced_ns=untraced_ns,
                    traced_ns=traced_ns,
                    ratio=ratio,
                    interval=(low, high),
                    pairs=len(times),
                    events=events,
                    ns_per_event=(ratio - 1) * untraced_ns / per_slot,
                    max_percent=max_percent,
                    identical=False if set(changed) - set(unstable) else None if unstable else True,
                    differing=tuple(sorted(set(changed) - set(unstable)) or unstable),
                )
                if result.verdict != "inconclusive":
                    break
    return result


def _warm_up(measure: Callable[[int], Any]) -> int:
    """Bring the GPU's clocks up. Return how many pairs there is time for."""
    start, pairs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _WARM_UP_SECONDS:
        pairs += len(measure(1))
    return int(np.clip(pairs * _TIMING_SECONDS / elapsed, _FEWEST_PAIRS, _MOST_PAIRS))
