"""How much slower whole kernels run when traced. Proton runs Triton kernels of the same shapes."""

import functools

import kerntrace
from benchmarks.shared import Row, by_both_routes, proton, shown
from examples import hopper_gemm, saxpy, tiled_gemm
from kerntrace.analysis.statistics import median_interval
from kerntrace.config import Auto
from kerntrace.frontends.twins import forced
from kerntrace.testing import assert_resources, measure_overhead
from kerntrace.testing.timing import Workspace, time_pairs

SAXPY_VECTORS = 1 << 24  # 256 MiB in each of x and y
GEMM_SIZE, SGEMM_SIZE = 8192, 4096


def percent(result):
    assert result.identical, result
    low, high = (100 * (bound - 1) for bound in result.interval)
    return f"{result.percent:+.1f}% ({low:.1f}..{high:.1f})"


def rows(figure, target, other, source, name, launch, options=(), shared_mem=0):
    """With its markers, under `--auto` without them, and with probes that are switched off."""

    def kernel(*more):
        built = kerntrace.Kernel(source, name, (*options, *more))
        if shared_mem:
            with forced(Auto.WAITS if "-DKERNTRACE_DISABLE" in more else Auto.OFF):  # it compiles
                built.max_dynamic_shared_size_bytes = shared_mem
        return built

    def slowdown(built, **how):
        return percent(
            measure_overhead(built, *launch, shared_mem=shared_mem, max_percent=100, **how)
        )

    def switched_off(route):
        with forced(Auto.WAITS):
            built = kernel("-DKERNTRACE_DISABLE", *route)
            both = [
                functools.partial(each, *launch, shared_mem=shared_mem)
                for each in (built.untraced, built.traced)
            ]
        times = time_pairs(*both, Workspace({}, {}), 72)[8:]
        return f"{100 * (median_interval(times[:, 1] / times[:, 0])[0] - 1):+.1f}%"

    ours, by_ptx = by_both_routes(lambda route: slowdown(kernel(*route)))
    yield Row(figure, ours, target, other, by_ptx)
    ours, by_ptx = by_both_routes(
        lambda route: slowdown(kernel("-DKERNTRACE_DISABLE", *route), auto=True)
    )
    yield Row("  under --auto", ours, ptx=by_ptx)
    ours, by_ptx = by_both_routes(switched_off)
    yield Row("  that, switched off", ours, "<= 0.5%", ptx=by_ptx)


def measure():
    theirs = {
        name: shown(proton("slowdown"), name, "{:+.1f}%") for name in ("saxpy", "sgemm", "gemm")
    }
    launch = saxpy.problem(SAXPY_VECTORS)
    yield from rows(
        "saxpy, 256 MiB, one range", "<= 4%", theirs["saxpy"], saxpy.SOURCE, "saxpy", launch
    )
    figure, launch = "tiled SGEMM, three ranges a step", tiled_gemm.problem(SGEMM_SIZE)
    yield from rows(figure, "<= 6%", theirs["sgemm"], tiled_gemm.SOURCE, "tiled_gemm", launch)
    assert_resources(hopper_gemm.SOURCE, arch="sm_90a")  # no new spill, no serialised wgmma
    figure, launch = "Hopper GEMM, a range a step and role", hopper_gemm.problem(GEMM_SIZE)
    kernel = (
        hopper_gemm.SOURCE,
        "hopper_gemm",
        launch,
        hopper_gemm.OPTIONS,
        hopper_gemm.SHARED_BYTES,
    )
    yield from rows(figure, "<= 0.7%", theirs["gemm"], *kernel)
