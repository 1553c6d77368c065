"""The rings and the drain lose nothing that they need not, and count the rest."""

import numpy as np
import pytest

import kerntrace
from kerntrace.client.recorders import recorder
from kerntrace.ring_layout import (
    CONTROL_BYTES,
    CONTROL_ENTRY_BYTES,
    IDENTITY_BYTES,
    LANES,
    ROW_BYTES,
)
from kerntrace.testing.launches import bytes_at
from tests.support import expected, kernels
from tests.support.kernels import HEAD
from tests.support.rows import count, rows

pytestmark = pytest.mark.requires_gpu


@pytest.mark.alone
def test_rings_that_wrap_twenty_times_in_two_seconds_lose_nothing(run):
    warps, marks = 244, 20 * 8192 + 100  # the ring size below gives main rings of 8192 records
    _, trace = run(
        f"""
        cupy.RawKernel(TICKS, "ticks")(({warps},), (32,), (np.int32({marks}), np.int32(12_190)))
        cupy.cuda.Device().synchronize()
        """,
        "--ring-size=1G",
        TICKS=kernels.TICKS,
    )
    assert (trace.lost, trace.kept, len(trace.marks)) == (0, warps * (marks + 5), warps * marks)
    ((duration,),) = rows(trace.launches, "duration_ns")
    assert duration == pytest.approx(2e9, rel=0.01)
    assert trace.kept / duration * 1e9 > 19.9e6
    assert count(trace.warps, "status") == {"complete": warps}


@pytest.mark.alone
def test_a_flood_is_counted_exactly(run):
    done, trace = run(
        """
        out = cupy.zeros(264 * 256, "i4")
        cupy.RawKernel(FLOOD, "flood")((264,), (256,), (out, np.int32(100_000)))
        out.get()
        """,
        "--ring-size=128M",
        FLOOD=kernels.FLOOD,
    )
    expected.check_flood(trace, warps=264 * 8, steps=100_000)
    assert f"lost {trace.lost:,} records" in done.stderr


@pytest.mark.parametrize("records", [511, 512, 513, 51_200])
def test_around_a_rings_capacity(both_ways, cupy, records):
    sms = cupy.cuda.Device().attributes["MultiProcessorCount"]
    room = sms * 64 * (4096 + 32 * 256)  # main rings of 512 records
    arguments = np.int32(records - 5), np.int32(0)
    trace = both_ways(kernels.TICKS, "ticks", (1,), (32,), *arguments, ring_size=room)
    assert trace.kept + trace.lost == records
    assert trace.kept >= min(records, 512)
    assert rows(trace.warps, "kernel", "block_x") == [("ticks", 0)]


def test_a_side_ring_can_overflow_alone(both_ways):
    source = f"""{HEAD} extern "C" __global__ void aside(int count) {{
        KT_RANGE("all");
        if (threadIdx.x == 9) for (int i = 0; i < count; ++i) KT_MARK("aside");
        __syncwarp();
    }}"""
    trace = both_ways(source, "aside", (1,), (32,), np.int32(10_000))
    assert trace.kept + trace.lost == 10_007
    assert rows(trace.ranges, "name", "status") == [("all", "complete")]
    assert set(count(trace.losses, "lane")) == {9}


def test_records_that_a_fault_left_unpublished_are_found(run):
    source = f"""{HEAD} extern "C" __global__ void fault(int* nowhere) {{
        KT_MARK("alive");
        __syncthreads();
        if (threadIdx.x != 37) return;
        spin(100000);
        KT_RANGE("doomed", 42);
        KT_KEEP(__ldcv(nowhere));
    }}"""
    done, trace = run(
        """
        cupy.RawKernel(FAULT, "fault")((1,), (64,), (np.uint64(8),))
        cupy.cuda.Device().synchronize()
        """,
        status=1,
        FAULT=source,
    )
    assert "cudaErrorIllegalAddress" in done.stderr
    assert count(trace.marks, "name") == {"alive": 2}
    assert rows(trace.ranges, "name", "status", "payload_int") == [("doomed", "no_end", 42)]


def test_nothing_is_written_outside_a_warps_own_rings(cupy):
    """All else is a canary: other slots' rings, the padding, and the room after the table."""
    source = f"""{HEAD} extern "C" __global__ void scatter(int count) {{
        for (int i = 0; i < count; ++i) {{
            KT_RANGE("all", 1ll * i);
            if (threadIdx.x % 32 > i % 5 * 7) KT_MARK("some", i);
        }}
    }}"""
    kernel, canary = kerntrace.Kernel(source, "scatter").traced, 0xA5
    with recorder.recording(100 << 20, drained=False):
        rings = recorder._rings[0]
        sizes, size = rings.geometry, sum(each.size for each in rings.mappings)
        memory = bytes_at(rings.control_address, size, rings)
        table_end = CONTROL_BYTES + rings.table_bytes
        table = memory[CONTROL_BYTES:table_end].reshape(sizes.slots, ROW_BYTES)
        cursors_end = IDENTITY_BYTES + 4 * LANES
        memory[2 * CONTROL_ENTRY_BYTES : CONTROL_BYTES] = memory[table_end:] = canary
        table[:, cursors_end:] = canary
        before = memory.get()
        kernel((40,), (96,), (np.int32(5000),))
        is_changed = memory.get() != before
        is_used = table[:, IDENTITY_BYTES:cursors_end].get().view("u4") > 0

    def part(start, *shape):
        return is_changed[start : start + np.prod(shape)].reshape(shape)

    main_at = rings.main_address - rings.control_address
    main = part(main_at, sizes.slots, sizes.main_bytes)
    side = part(main_at + sizes.side_offset, sizes.slots, LANES, sizes.side_bytes)
    assert (is_used[:, 0].sum(), is_used[:, 1:].sum()) == (120, 120 * 5)
    assert (main.any(1) == is_used[:, 0]).all()
    assert (side.any(2)[:, 1:] == is_used[:, 1:]).all()
    main[:] = side[:, 1:] = False
    part(CONTROL_BYTES, sizes.slots, ROW_BYTES)[is_used[:, 0], :cursors_end] = False
    assert not is_changed.any()
