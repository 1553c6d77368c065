"""Probed cubins on an sm_90 GPU. The tests load them by themselves, to choose the loans."""

import ctypes

import numpy as np
import pyarrow.compute as pc
import pytest

import kerntrace
from kerntrace.client.recorders import recorder
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.table import describe_module
from tests.support import waiting
from tests.support.cubins import built, by_nvrtc, probed, squeezed
from tests.support.rows import count, rows

pytestmark = pytest.mark.requires_gpu

WORDS = 65_536
# It times itself, so that the measured waits can be held to an untraced run.
MISSES = r"""extern "C" __global__ void misses(long long* out, const unsigned* next) {
    unsigned long long start, end;
    unsigned at = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    #pragma unroll 1
    for (int step = 0; step < 2000; ++step)
        at = __ldcg(next + at);
    out[1] = at;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(end) :: "memory");
    out[0] = end - start;
}"""


@pytest.fixture
def load(cupy, sm_90, tmp_path):
    """Loads a cubin as it is, or a probed one with all its kernels linked to the rings."""

    def load_module(image):
        if not isinstance(image, bytes):
            tables = {each.report.symbol: image.module(each) for each in image.kernels}
            ids = {
                symbol: recorder.add_module(describe_module(module, Origin()))
                for symbol, module in tables.items()
            }
            image = image.linked(*recorder.attach(0), ids)
        (path := tmp_path / f"{hash(image):x}.cubin").write_bytes(image)
        return cupy.RawModule(path=str(path))

    return load_module


def outputs_of(module, names, cupy):
    inputs = cupy.asarray(np.random.default_rng(15).integers(0, 1 << 32, WORDS, np.uint32))
    outputs = {}
    for name in names:
        out = cupy.zeros(WORDS, np.uint32)
        module.get_function(name)((4,), (128,), (out, inputs, np.int32(5)))
        outputs[name] = out.get().tobytes()
    return outputs


@pytest.mark.parametrize(
    ("build", "how"),
    [("nvcc", ""), ("nvcc_rdc", ""), ("nvrtc", ""), ("nvcc", "uniform"), ("nvcc", "ordinary")],
)
def test_results_are_the_same_unlinked_recording_and_switched_off(
    build, how, load, cupy, monkeypatch, capfd
):
    result = squeezed(built(build), how, monkeypatch)
    names = [each.report.symbol for each in result.kernels]
    expected = outputs_of(load(result.original), names, cupy)
    assert outputs_of(load(result.image), names, cupy) == expected
    with kerntrace.capture() as capture:
        assert outputs_of(module := load(result), names, cupy) == expected
    assert outputs_of(module, names, cupy) == expected
    trace = capture.trace
    assert count(trace.warps, "kernel", "status") == {(name, "complete"): 16 for name in names}
    assert (trace.lost, set(count(trace.waits, "status"))) == (0, {"complete"})
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.count("thread 77 has") == 4


@pytest.mark.alone
def test_a_planted_barrier_wait(load, cupy):
    with kerntrace.capture() as capture:
        kernel = load(probed(by_nvrtc(waiting.IMBALANCE, "-lineinfo"))).get_function("imbalance")
        kernel((4,), (256,), (cupy.zeros(5 * 256, "i4"), np.int32(waiting.LATE_NS)))
    (line,) = (
        at for at, name in waiting.named_lines(waiting.IMBALANCE).items() if name == "uneven"
    )
    uneven = capture.trace.waits.filter((pc.field("line") == line) & (pc.field("warp") > 0))
    assert count(uneven, "kind") == {"barrier": 4 * 7 * 4}
    assert pc.mean(uneven["duration_ns"]).as_py() == pytest.approx(waiting.LATE_NS, rel=0.05)


@pytest.mark.alone
def test_a_planted_chain_of_cache_misses(load, cupy):
    result, stride = probed(by_nvrtc(MISSES, "-lineinfo")), 1 << 15
    chain, out = cupy.zeros(2001 * stride, np.uint32), cupy.zeros(2, np.int64)
    chain[::stride] = cupy.arange(1, 2002, dtype=np.uint32) * stride

    def chase(image):
        cupy.ones(1 << 26, np.float32)  # which empties the cache
        load(image).get_function("misses")((1,), (1,), (out, chain))
        return int(out[0])

    untraced_ns = chase(result.original)
    with kerntrace.capture() as capture:
        chase(result)
    waits = rows(capture.trace.waits, "kind", "duration_ns")
    assert {site.load.line for site in result.kernels[0].sites if site.load} == {7}
    assert sum(ns for kind, ns in waits if kind == "load") == pytest.approx(untraced_ns, rel=0.05)
