"""Markers give the events they must, and leave results alone."""

import numpy as np
import pyarrow.compute as pc
import pytest

import kerntrace
from tests.support import expected, kernels
from tests.support.kernels import HEAD
from tests.support.rows import count, rows

pytestmark = [
    pytest.mark.requires_gpu,
    pytest.mark.filterwarnings("error"),
    pytest.mark.usefixtures("route"),
]
ZEROS = np.zeros(128, np.int32)
WORK = f"""{HEAD} extern "C" __global__ void work(float* out, int n) {{
    KT_RANGE("work");
    float x = *out;
    for (int i = 0; i < n; ++i) x = fmaf(x, 0.5f, 1);
    *out = x;
}}"""


def test_divergence_and_early_return(both_ways):
    trace = both_ways(kernels.DIVERGENT, "divergent", (2,), (64,), ZEROS, np.int32(116))
    expected.check_divergent(trace)
    assert (trace.lost, trace.notes) == (0, [])


def test_payloads_and_names(both_ways):
    expected.check_payloads(both_ways(kernels.PAYLOADS, "payloads", (1,), (1,), ZEROS, np.int32(7)))


def test_calls_recursion_and_exits(both_ways):
    expected.check_calls(both_ways(kernels.CALLS, "calls", (1,), (64,), ZEROS, np.int32(4)))


def test_a_kernel_with_markers_only_in_its_callees(both_ways):
    trace = both_ways(kernels.CALLS, "unmarked_caller", (3,), (32,), ZEROS)
    assert count(trace.marks, "kernel", "name") == {("unmarked_caller", "twice"): 3}
    assert both_ways(kernels.CALLS, "bystander", (3,), (32,), ZEROS).kept == 0


def test_misused_markers_are_labelled(both_ways):
    flags = np.arange(5, dtype=np.int32) // 2
    expected.check_misuse(both_ways(kernels.MISUSE, "misuse", (1,), (32,), flags))


def test_lanes_that_return_early_do_not_hold_up_barriers_or_shuffles(both_ways):
    source = f"""{HEAD} extern "C" __global__ void early(int* out, int first, int last) {{
        __shared__ int shared[64];
        KT_RANGE("all");
        if (threadIdx.x < first || threadIdx.x >= last) return;
        shared[threadIdx.x] = threadIdx.x;
        __syncthreads();
        KT_MARK("met");
        out[threadIdx.x] = __shfl_sync(~0u, shared[first + last - 1 - threadIdx.x], 10);
    }}"""
    trace = both_ways(source, "early", (1,), (64,), ZEROS, np.int32(3), np.int32(50))
    assert rows(trace.ranges, "name", "lanes") == [("all", 32)] * 2
    assert count(trace.marks, "warp", "lanes") == {(0, 29): 1, (1, 18): 1}


def test_every_warp_of_a_three_dimensional_launch_is_named(both_ways):
    source = f"""{HEAD} extern "C" __global__ void shape() {{
        KT_MARK("thread", (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
        KT_MARK("block", blockIdx.x + 100 * blockIdx.y + 100000 * blockIdx.z);
    }}"""
    trace = both_ways(source, "shape", (7, 300, 5), (5, 4, 4))
    for name, x, y, z, warp, lanes, value in rows(
        trace.marks, "name", "block_x", "block_y", "block_z", "warp", "lanes", "payload_int"
    ):
        assert value == (x + 100 * y + 100_000 * z if name == "block" else 32 * warp)
        assert lanes == (16 if warp == 2 else 32)
    assert rows(trace.launches, "blocks", "warps", "partial_warps") == [(10_500, 31_500, 0)]


def test_keep_makes_a_range_wait_for_a_load(both_ways):
    source = f"""{HEAD} extern "C" __global__ void chase(const int* in, int* out) {{
        KT_BEGIN("issued"); int a = __ldcv(in); KT_END("issued");
        KT_BEGIN("loaded"); int b = __ldcv(in + 4096); KT_KEEP(b); KT_END("loaded");
        *out = a + b;
    }}"""
    trace = both_ways(source, "chase", (1,), (1,), np.ones(8192, np.int32), ZEROS)
    durations = dict(rows(trace.ranges, "name", "duration_ns"))
    assert durations["loaded"] > 100  # no load from L2 is faster


def test_a_range_around_a_barrier_includes_the_wait(both_ways, cupy):
    barriers = {
        "block": "__syncthreads();",
        "named": 'asm volatile("bar.sync 1, 64;");',
        "unaligned": 'asm volatile("barrier.sync 2;");',
        "counting": "*out = __syncthreads_count(1);",
        "conditional": "if (n) __syncthreads();",
        "called": "meet();",
    }
    if int(cupy.cuda.Device().compute_capability) >= 90:
        barriers["cluster"] = 'asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");'
    steps = "\n".join(
        f'if (threadIdx.x >= 32) spin(50000); {{ KT_RANGE("{name}"); {code} }}'
        for name, code in barriers.items()
    )
    source = f"""{HEAD} __device__ __noinline__ void meet() {{ __syncthreads(); }}
    extern "C" __global__ void late(int* out, int n) {{ {steps} }}"""
    ranges = both_ways(source, "late", (1,), (64,), ZEROS, np.int32(1)).ranges
    waits = dict(rows(ranges.filter(pc.field("warp") == 0), "name", "duration_ns"))
    assert waits == pytest.approx(dict.fromkeys(barriers, 50_000), rel=0.05)


@pytest.mark.parametrize("route", ["ptx"], indirect=True)  # the other declines most of these
@pytest.mark.parametrize("case", kernels.FUSIONS)
def test_a_marker_between_multiply_and_add_changes_no_bit(both_ways, case):
    values = np.random.default_rng(0).standard_normal(1024, np.float32)
    trace = both_ways(
        kernels.fusion(kernels.FUSIONS[case]), "fusion", (1,), (256,), values, np.int32(5)
    )
    assert trace.events >= 8


def test_a_kernel_at_its_register_ceiling_still_launches(both_ways):
    values = np.random.default_rng(0).random(56 * 1024, np.float32)
    trace = both_ways(kernels.register_hog(56), "hog", (1,), (1024,), values, np.int32(3))
    assert count(trace.ranges, "name") == {"step": 96}


@pytest.mark.alone
def test_a_millisecond_agrees_with_cuda_events(cupy, route):
    kernel, out = kerntrace.Kernel(f"{WORK}// {route}", "work"), cupy.zeros(1, np.float32)
    events = [cupy.cuda.Event() for _ in range(11)]
    with kerntrace.capture() as capture:
        for event in events:
            kernel((1,), (1,), (out, np.int32(1_000_000)))
            event.record()
    by_events = cupy.cuda.get_elapsed_time(events[0], events[-1]) * 1e6
    by_trace = pc.sum(capture.trace.ranges.sort_by("start_ns")["duration_ns"][1:]).as_py()
    assert by_trace == pytest.approx(by_events, rel=0.01)


@pytest.mark.alone
@pytest.mark.parametrize("route", ["ptx"], indirect=True)
def test_a_millisecond_agrees_with_cuda_events_on_a_hot_gpu(cupy):
    """Each follows matrix products, which draw enough power to move the GPU's clock."""
    kernel, out = kerntrace.Kernel(WORK, "work"), cupy.zeros(1, np.float32)
    matrix = cupy.random.default_rng(0).standard_normal((8192, 8192), np.float32).astype("f2")
    product, rounds = (
        cupy.empty_like(matrix),
        [[cupy.cuda.Event() for _ in "abc"] for _ in range(20)],
    )
    kernel.compile()
    with kerntrace.capture() as capture:
        for number, (before, between, after) in enumerate(rounds):
            for _ in range(30 if number else 1500):
                cupy.dot(matrix, matrix, out=product)
            before.record()
            kernel((1,), (1,), (out, np.int32(500_000)))
            between.record()
            kernel((1,), (1,), (out, np.int32(0)))  # which takes a launch's own cost out
            after.record()
    elapsed = cupy.cuda.get_elapsed_time
    by_events = np.array([1e6 * (elapsed(a, b) - elapsed(b, c)) for a, b, c in rounds])
    durations = capture.trace.ranges.sort_by("start_ns")["duration_ns"].to_numpy()
    by_trace = durations[::2] - durations[1::2]
    print("ranges, in ns:", by_trace.tolist(), "errors:", (by_trace / by_events - 1).round(4))
    # The first includes loading the kernel.
    assert by_trace[1:] == pytest.approx(by_events[1:], rel=0.01)


@pytest.mark.alone
def test_all_sms_share_one_clock_for_as_long_as_a_warp_lives(both_ways):
    """A token goes round 32 blocks for a second. Each also notes the timer itself."""
    source = f"""{HEAD} extern "C" __global__ void relay(volatile int* token) {{
        const unsigned long long deadline = now() + 10000000000ull;
        for (int turn = blockIdx.x; turn < 4000; turn += gridDim.x) {{
            while (*token != turn) if (now() > deadline) return;
            KT_MARK("received", turn);
            spin(250000);
            KT_MARK("timer", now());
            KT_MARK("sent", turn + 1);
            *token = turn + 1;
        }}
    }}"""
    trace = both_ways(source, "relay", (32,), (1,), ZEROS)
    marks = {name: {} for name in ("received", "timer", "sent")}
    for name, payload, at in rows(trace.marks, "name", "payload_int", "time_ns"):
        marks[name][payload] = at
    assert len(count(trace.marks, "sm")) > 1
    assert min(marks["received"][turn] - marks["sent"][turn] for turn in range(1, 4000)) > 0
    offsets = [timer - at for timer, at in marks["timer"].items()]
    low, high = np.percentile(np.array(offsets) - offsets[0], [0.5, 99.5])
    assert high - low <= 3 * trace.time_error_ns
