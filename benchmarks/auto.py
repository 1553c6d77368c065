"""Triton's GEMM with a range for each step, and with no markers under --auto."""

from benchmarks.shared import Row, by_both_routes, proton, shown
from benchmarks.slowdown import GEMM_SIZE, percent
from kerntrace.testing import measure_overhead


def measure():
    theirs = proton("slowdown")
    if not theirs:
        yield Row("Triton's GEMM", "needs Triton")
        return
    from examples import triton_gemm

    grid, args = triton_gemm.problem(GEMM_SIZE)
    for label, auto, target, other in (
        ("a range a step", False, "<= 2%", shown(theirs, "gemm", "{:+.1f}%")),
        ("--auto", True, "<= 5%", "no such mode"),
        ("--auto=warps", "warps", "", "no such mode"),
    ):
        kwargs = {**triton_gemm.TILES, **triton_gemm.OPTIONS, "marked": not auto}
        ours, by_ptx = by_both_routes(
            lambda _, kwargs=kwargs, auto=auto: measure_overhead(
                triton_gemm.gemm, grid, None, args, kwargs=kwargs, auto=auto
            )
        )
        rate = 2 * GEMM_SIZE**3 / ours.untraced_ns / 1e3
        yield Row(
            f"Triton's GEMM, {label} ({rate:.0f} TFLOP/s)",
            percent(ours),
            target,
            other,
            percent(by_ptx),
        )
