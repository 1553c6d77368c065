"""`kerntrace.capture` and `kerntrace.Kernel`."""

import os
import pickle
import threading

import numpy as np
import pytest

import kerntrace
from tests.support import kernels
from tests.support.kernels import HEAD
from tests.support.rows import count, rows

pytestmark = pytest.mark.requires_gpu


def tick(kernel, marks, period_ns=0, blocks=1):
    kernel((blocks,), (32,), (np.int32(marks), np.int32(period_ns)))


@pytest.fixture
def ticks():
    return kerntrace.Kernel(kernels.TICKS, "ticks")


def test_captures_repeat_and_nest_and_see_only_their_own_launches(ticks, tmp_path):
    tick(ticks, 1)
    with kerntrace.capture() as first:
        tick(ticks, 20)
    tick(ticks.traced, 1)
    with kerntrace.capture(ring_size="2G") as outer:
        tick(ticks, 300)
        with kerntrace.capture() as inner:
            tick(ticks, 4000)
        assert len(outer.trace.marks) == 4300
        tick(ticks, 5)
    with kerntrace.capture() as empty:
        pass
    traces = [each.trace for each in (first, outer, inner, empty)]
    assert [(len(t.marks), t.lost) for t in traces] == [(20, 0), (4305, 0), (4000, 0), (0, 0)]
    for trace in traces:
        trace.save(tmp_path / "x.pftrace")
        assert (tmp_path / "x.pftrace").stat().st_size > 0


@pytest.mark.alone
def test_a_capture_gives_its_memory_back(ticks, cupy):
    free = []
    for _ in range(3):
        with kerntrace.capture():
            tick(ticks, 1)
        free.append((cupy.cuda.Device().mem_info[0], len(os.listdir("/proc/self/fd"))))
    assert free[1] == free[2]
    assert "kerntrace-drain" not in [thread.name for thread in threading.enumerate()]


def test_a_graph_replayed_after_its_capture_touches_no_freed_memory(ticks, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with kerntrace.capture() as capture:
            ticks.compile()
            stream.begin_capture()
            tick(ticks, 10)
            graph = stream.end_capture()
            graph.launch()
        graph.launch()
        stream.synchronize()
    assert len(capture.trace.marks) == 10


def test_plain_cupy_kernels(cupy):
    options = (f"-I{kerntrace.get_include()}",)
    early, late = (
        cupy.RawKernel(kernels.TICKS.replace("ticks", name), name, options)
        for name in ("compiled_early", "compiled_inside")
    )
    tick(early, 1)
    too_early = pytest.warns(kerntrace.KerntraceWarning, match="compiled_early cannot be traced")
    with too_early, kerntrace.capture():
        tick(early, 1)
    for _ in range(2):
        with kerntrace.capture() as capture:
            tick(late, 3)
            tick(early, 1)
        assert count(capture.trace.marks, "kernel") == {"compiled_inside": 3}
        assert "compiled_early" in capture.trace.notes[0]
        assert "compiled_inside" not in capture.trace.notes[0]
    tick(late, 3)
    cupy.cuda.Device().synchronize()
    cupy.clear_memo()


@pytest.mark.alone
def test_batches_arrive_while_the_kernel_runs(cupy):
    source = f"""{HEAD} extern "C" __global__ void paced() {{
        KT_RANGE("all");
        for (int i = 0; i < 500; ++i) {{ KT_RANGE("step", i); spin(1000000); }}
    }}"""
    kernel, seen, early = kerntrace.Kernel(source, "paced"), [], 0
    with kerntrace.capture() as capture:
        assert len(capture.trace.ranges) == 0  # the first table imports much, which takes long
        kernel((3,), (32,), ())
        for batch in capture.batches():
            early += not cupy.cuda.get_current_stream().done and len(batch.ranges) > 0
            seen += rows(batch.ranges, "name", "block_x", "payload_int", "status")
    assert early >= 3
    everything = rows(capture.trace.ranges, "name", "block_x", "payload_int", "status")
    assert len(everything) == 1503
    assert sorted(seen, key=str) == sorted(everything, key=str)


def test_an_exception_in_the_consumer_reaches_the_caller(ticks):
    def consume(capture):
        with capture:
            tick(ticks, 100, period_ns=1_000_000)
            for _ in capture.batches():
                raise ZeroDivisionError

    capture = kerntrace.capture()
    with pytest.raises(ZeroDivisionError):
        consume(capture)
    assert len(capture.trace.marks) == 100


def test_kernel_acts_like_raw_kernel(cupy):
    source = f"""{HEAD} template <typename T> __global__ void fill(T* out, T value) {{
        extern __shared__ char space[];
        KT_MARK("fill");
        ((T*)space)[10000] = value;
        *out = ((volatile T*)space)[10000];
    }}"""
    kernel, out = kerntrace.Kernel(source, "fill<double>"), cupy.zeros(1)
    kernel.max_dynamic_shared_size_bytes = 90_000
    kernel = pickle.loads(pickle.dumps(kernel))
    kernel((1,), (1,), (out, 1.5), shared_mem=90_000)
    assert (out.get()[0], kernel.num_regs) == (1.5, kernel.untraced.num_regs)
    with kerntrace.capture() as capture:
        kernel((1,), (1,), (out, 2.5), shared_mem=90_000)
    assert (out.get()[0], count(capture.trace.marks, "kernel")) == (2.5, {"fill<double>": 1})


def test_a_kernels_variables_carry_into_and_out_of_a_capture(cupy):
    source = f"""{HEAD} __device__ int calls;
    extern "C" __global__ void k(int* out) {{ KT_MARK("k"); *out = ++calls; }}"""
    kernel, out = kerntrace.Kernel(source, "k"), cupy.zeros(1, np.int32)
    kernel((1,), (1,), (out,))
    with kerntrace.capture():
        kernel((1,), (1,), (out,))
    kernel((1,), (1,), (out,))
    assert out.get()[0] == 3


def test_a_cooperative_kernel_can_still_fill_the_gpu(cupy):
    source = "#include <cooperative_groups.h>\n" + kernels.register_hog(22).replace(
        "p += threadIdx.x;", "p += threadIdx.x; cooperative_groups::this_grid().sync();"
    )
    kernel = kerntrace.Kernel(source, "hog", enable_cooperative_groups=True)
    per_sm = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(kernel.kernel.ptr, 128, 0)
    blocks = per_sm * cupy.cuda.Device().attributes["MultiProcessorCount"]
    with kerntrace.capture() as capture:
        kernel((blocks,), (128,), (cupy.zeros(22 * 1024, np.float32), np.int32(1)))
    assert len(capture.trace.ranges) == 4 * blocks
