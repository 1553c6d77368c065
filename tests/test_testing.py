"""The parts of `kerntrace.testing` that need no GPU, and the package's shape."""

import numpy as np
import pytest

import kerntrace
from kerntrace.analysis.statistics import median_interval
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.compiler.resources import KernelReport, read_resources
from kerntrace.testing import assert_resources
from tests.support import kernels
from tests.support.commands import ROOT
from tests.support.compiling import built
from tests.support.trace_processor import open_trace

HOPPER_GEMM = ROOT / "examples" / "hopper_gemm.cu"


def test_resources_within_their_limits_pass():
    assert_resources(HOPPER_GEMM, arch="sm_90a", max_extra_registers=0)
    # With this much shared memory, registers are not what limits occupancy.
    assert_resources(kernels.register_hog(22), arch="sm_80", block=(16, 16), shared_mem=80_000)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (kernels.TICKS, {"max_extra_registers": 1}, r"ticks: tracing adds \d+ registers"),
        (kernels.register_hog(54), {}, "hog: tracing makes it spill"),
        (kernels.register_hog(22), {"block": 256}, "6 blocks of 256 threads on an SM instead of 8"),
    ],
    ids=["registers", "spills", "occupancy"],
)
def test_resources_beyond_their_limits_fail(source, options, message):
    with pytest.raises(AssertionError, match=message):
        assert_resources(source, **options)


def test_serialised_wgmma_fails():
    call = '\n#ifdef KERNTRACE_ENABLED\nif (!c) printf("%d", k);\n#endif\nKT_RANGE("multiply");'
    source = HOPPER_GEMM.read_text().replace('KT_RANGE("multiply");', call)
    with pytest.raises(AssertionError, match=r"ptxas reports C75\d\d.*serialized"):
        assert_resources(source)


def test_a_source_with_no_traced_kernel_is_an_error():
    template = '#include <kerntrace.cuh>\ntemplate <int> __global__ void k() { KT_MARK("x"); }'
    with pytest.raises(kerntrace.KerntraceError, match="name_expressions"):
        assert_resources(template)
    assert_resources(template, name_expressions=["k<1>"])


def test_shared_memory_is_read_from_the_log():
    (report,) = built((PACKAGE_DIR / "demo" / "attention.cu").read_text()).kernels
    assert (report.traced.shared_bytes, report.block_limit) == (2 * 32 * 32 * 4, 128)


def test_a_note_that_was_there_before_is_not_blamed_on_tracing():
    log = """ptxas info : (C7510) Potential Performance Loss: serialized in the function 'a'
    ptxas info : Compiling entry function 'a' for 'sm_90a'
    ptxas info : Used 9 registers
    ptxas info : Compiling entry function 'b' for 'sm_90a'
    ptxas info : Used 9 registers"""
    a, b = read_resources(log).values()
    assert KernelReport("a", "a", "sm_90a", None, a, a).side_effects() == []
    assert len(KernelReport("a", "a", "sm_90a", None, b, a).side_effects()) == 1


@pytest.mark.parametrize("pairs", [16, 128, 512])
def test_the_interval_holds_the_true_ratio_despite_outliers(pairs):
    rng = np.random.default_rng(0)
    noise = rng.standard_cauchy((2000, pairs)) / 100
    intervals = np.array([median_interval(1.1 + each)[1:] for each in noise])
    missed = np.mean((intervals[:, 0] > 1.1) | (intervals[:, 1] < 1.1))
    assert 0.001 < missed < 0.015


def test_too_few_pairs_prove_nothing():
    assert median_interval(np.ones(7)) == (1, 0, np.inf)


def test_the_plugin_is_found_and_skips_with_a_reason(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makepyfile(
        """
        import sys, pytest

        def test_nothing_heavy_is_loaded():
            assert not {"cupy", "cuda", "numpy", "pyarrow"} & set(sys.modules)

        @pytest.mark.requires_gpu
        def test_marked(): assert False

        def test_fixture(kerntrace): assert False
        """
    )
    result = pytester.runpytest_subprocess("-rs", "--strict-markers", "-p", "no:hypothesispytest")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["*needs a GPU: *"])


def test_an_empty_capture_gives_a_valid_empty_trace(tmp_path):
    with kerntrace.capture() as capture:
        assert list(capture.batches()) == []
    capture.trace.save(tmp_path / "x.pftrace")
    assert (len(capture.trace.ranges), capture.trace.lost, capture.trace.notes) == (0, 0, [])
    with open_trace(tmp_path / "x.pftrace") as processor:
        assert processor.rows("select name from slice") == []
    with pytest.raises(kerntrace.KerntraceError, match="used once"), capture:
        pass


def test_every_public_name_exists():
    for package in (kerntrace, kerntrace.testing):
        assert all(getattr(package, name).__doc__ for name in package.__all__)
