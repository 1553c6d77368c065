"""`kerntrace.testing`, `kerntrace overhead` and the pytest plugin. No speed target is set here."""

import functools

import numpy as np
import pytest

import kerntrace
from examples import normalise, reduction, saxpy, steps, tiled_gemm
from kerntrace.testing import assert_overhead, launch_outcome, measure_overhead
from tests.support import kernels
from tests.support.commands import cli, python, write
from tests.support.kernels import HEAD

pytestmark = pytest.mark.requires_gpu
WAIT = f'{HEAD} extern "C" __global__ void wait(int ns) {{ KT_RANGE("wait"); spin(ns); }}'


def check_bits(result):
    """Their speed is the business of benchmarks/slowdown.py and benchmarks/auto.py."""
    assert (result.identical, result.events > 0) == (True, True)


def test_every_example_keeps_its_bits(cupy):
    values = cupy.asarray(np.random.default_rng(0).random(1 << 22, np.float32))
    cases = [
        (kerntrace.Kernel(tiled_gemm.SOURCE, "tiled_gemm"), tiled_gemm.problem(512), 0),
        (kerntrace.Kernel(reduction.SOURCE, "block_sums<float>"), reduction.problem(values), 0),
        (kerntrace.Kernel(saxpy.SOURCE, "saxpy"), saxpy.problem(1 << 20), 0),
        (
            kerntrace.Kernel(steps.SOURCE, "normalise"),
            ((512,), (256,), (values, np.int32(8192))),
            0,
        ),
    ]
    if cupy.cuda.Device().compute_capability == "90":
        from examples import hopper_gemm

        kernel = kerntrace.Kernel(hopper_gemm.SOURCE, "hopper_gemm", hopper_gemm.OPTIONS)
        kernel.max_dynamic_shared_size_bytes = hopper_gemm.SHARED_BYTES
        cases.append((kernel, hopper_gemm.problem(2048), hopper_gemm.SHARED_BYTES))
    for kernel, (grid, block, args), shared_mem in cases:
        before = [arg.copy() for arg in args]
        check_bits(measure_overhead(kernel, grid, block, args, shared_mem=shared_mem))
        assert all((old == arg).all() for old, arg in zip(before, args, strict=True))


def test_the_examples_for_auto_keep_their_bits(cupy):
    from examples import triton_gemm

    rows = cupy.asarray(np.random.default_rng(0).random((normalise.ROWS, normalise.COLUMNS), "f4"))
    args = rows, cupy.zeros_like(rows), np.int32(normalise.COLUMNS)
    launch = kerntrace.Kernel(normalise.SOURCE, "normalise"), (len(rows),), (normalise.THREADS,)
    check_bits(measure_overhead(*launch, args, auto=True))
    grid, args = triton_gemm.problem(2048)
    for marked in (False, True):
        kwargs = {**triton_gemm.TILES, **triton_gemm.OPTIONS, "marked": marked}
        launch = triton_gemm.gemm, grid, None, args
        check_bits(measure_overhead(*launch, kwargs=kwargs, auto=not marked))


@pytest.mark.alone
def test_the_verdict_follows_a_planted_slowdown():
    kernel = kerntrace.Kernel(WAIT, "wait")

    def against(ns):
        def baseline(grid, block, _, shared_mem):
            kernel.traced(grid, block, (np.int32(ns),))

        return {"max_percent": 5, "baseline": baseline}

    same = assert_overhead(kernel, (1,), (32,), (np.int32(220_000),), **against(220_000))
    assert (same.verdict, same.events, same.identical) == ("pass", 2, True)
    slower = measure_overhead(kernel, (1,), (32,), (np.int32(220_000),), **against(200_000))
    assert slower.verdict == "fail"
    assert slower.percent == pytest.approx(10, abs=1)
    assert slower.ns_per_event == pytest.approx(10_000, rel=0.1)
    with pytest.raises(AssertionError, match="against a budget of 5%: fail"):
        assert_overhead(kernel, (1,), (32,), (np.int32(220_000),), **against(200_000))


def test_recording_nothing_is_an_error():
    kernel = kerntrace.Kernel(kernels.TICKS, "ticks")
    with pytest.raises(kerntrace.KerntraceError, match="recorded nothing"):
        measure_overhead(kernel, (1,), (32,), (np.int32(0), np.int32(0)))


def test_outputs_that_differ_are_named(cupy):
    source = f"""{HEAD} extern "C" __global__ void k(int* same, long long* out, int noisy) {{
        KT_MARK("k");
        *same += 1;
        *out = noisy ? now() : 1;
    #ifdef KERNTRACE_ENABLED
        *out += 1;
    #endif
    }}"""
    kernel, arrays = kerntrace.Kernel(source, "k"), (cupy.zeros(1, "i4"), cupy.zeros(1, "i8"))
    with pytest.raises(AssertionError, match=r"outputs differ in args\[1\]$"):
        assert_overhead(kernel, (1,), (1,), (*arrays, np.int32(0)), max_percent=900, identical=True)
    noisy = measure_overhead(kernel, (1,), (1,), (*arrays, np.int32(1)))
    assert (noisy.identical, noisy.differing) == (None, ("args[1]",))


@pytest.mark.alone
def test_the_overhead_command(tmp_path):
    source = f"""{HEAD} __constant__ int ns; __device__ int calls;
    extern "C" __global__ void cheap(int* out) {{ KT_RANGE("wait"); spin(ns); *out += ++calls; }}
    extern "C" __global__ void dear(int n) {{ for (int i = 0; i < n; ++i) KT_MARK("tick"); }}"""
    write(
        tmp_path / "script.py",
        f"""
        import sys, cupy, kerntrace, numpy as np
        source = {source!r}
        module, out = cupy.RawModule(code=source), cupy.zeros(1, "i4")
        cupy.ndarray(1, "i4", module.get_global("ns")).fill(200_000)
        for _ in range(2):
            module.get_function("cheap")((1,), (1,), (out,))
        if sys.argv[1:] == ["dear"]:
            kerntrace.Kernel(source, "dear")((1,), (1,), (np.int32(5000),))
        print(out.get()[0])
        """,
    )
    done = cli("overhead", "script.py", cwd=tmp_path)
    assert done.stdout == "3\n"
    assert done.stderr.count("budget of 5%: pass. 20") == 1
    done = cli("overhead", "script.py", "dear", "--max-percent", "20", cwd=tmp_path, status=1)
    cheap, dear = done.stderr.splitlines()
    assert cheap.startswith("cheap:")
    assert "budget of 20%: pass" in cheap
    assert "budget of 20%: fail" in dear


def test_launch_outcomes(cupy):
    hog = kerntrace.Kernel(kernels.register_hog(100), "hog")
    args = (cupy.zeros(100 * 1024, np.float32), np.int32(1))
    assert launch_outcome(lambda: hog((1,), (32,), args)).kind == "ran"

    outcome = launch_outcome(lambda: hog((1,), (1024,), args))
    assert outcome.kind == "too_many_resources"
    assert outcome.request["registers"] == 1024 * hog.num_regs > outcome.limits["registers"]
    assert f"threads is 1,024 and the limit is {hog.max_threads_per_block}" in outcome.message

    launch = functools.partial(hog.untraced, (1,), (32,), args)
    outcome = launch_outcome(launch, shared_mem=1 << 20)
    assert outcome.request["dynamic_shared_bytes"] == 1 << 20
    assert outcome.limits["dynamic_shared_bytes"] == 48 << 10
    assert launch_outcome(lambda: launch(shared_mem=1 << 20)).kind == "too_many_resources"

    big = 'extern "C" __global__ void k(int i) { __shared__ volatile char s[1 << 20]; s[i] = 1; }'
    outcome = launch_outcome(cupy.RawKernel(big, "k"), (1,), (1,), (np.int32(0),))
    assert (outcome.kind, outcome.request) == (
        "too_many_resources",
        {"static_shared_bytes": 1 << 20},
    )

    for kind in (cupy.RawKernel, kerntrace.Kernel):
        outcome = launch_outcome(kind("__global__ void k() { oops; }", "k"), (1,), (1,), ())
        assert outcome.kind == "did_not_compile"
        assert "oops" in outcome.message
    with pytest.raises(ZeroDivisionError):
        launch_outcome(lambda: 1 / 0)


def test_a_fault_is_blamed_on_its_own_launch_only(tmp_path):
    source = f'{HEAD} extern "C" __global__ void k(int* out) {{ KT_MARK("k"); *out = 1; }}'
    write(
        tmp_path / "script.py",
        f"""
        import kerntrace, numpy as np
        from kerntrace.testing import launch_outcome
        kernel = kerntrace.Kernel({source!r}, "k")
        with kerntrace.capture() as capture:
            print(launch_outcome(kernel, (1,), (1,), (np.uint64(8),)).kind)
            launch_outcome(kernel, (1,), (1,), (np.uint64(8),))
        """,
    )
    done = python("script.py", cwd=tmp_path, status=1)
    assert done.stdout == "faulted\n"
    assert "DeviceError: the GPU had failed before this launch" in done.stderr


def test_the_plugin_saves_the_trace_of_a_failed_test(pytester):
    pytester.makepyfile(
        f"""
        import numpy as np, pytest
        from kerntrace import Kernel

        @pytest.mark.parametrize("marks", [3, 4])
        def test_ticks(kerntrace, marks):
            Kernel({kernels.TICKS!r}, "ticks")((1,), (32,), (np.int32(marks), np.int32(0)))
            assert len(kerntrace.trace.marks) == 3
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    (saved,) = (pytester.path / "kerntrace-failures").iterdir()
    assert saved.name.startswith("test_ticks_4-")
    assert str(saved) in result.stdout.str()
