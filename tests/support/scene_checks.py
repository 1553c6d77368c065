"""What the scripts in scenes.py, and two examples, must give."""

import itertools

import numpy as np
import pyarrow.compute as pc
import pytest

from kerntrace.decode.stream_ranges import flagged_ranges
from kerntrace.recording.format import RangeFlag
from tests.support.rows import count, rows


def where(table, **values):
    for column, value in values.items():
        table = table.filter(pc.field(column) == value)
    return table


def spans(table):
    start = table["start_ns"].to_numpy()
    return start, start + table["duration_ns"].to_numpy()


def widest_spans(trace, stream_ranges):
    (start, end), error = spans(stream_ranges), stream_ranges["error_ns"].to_numpy()
    return start - error - trace.clock_error_ns, end + error + trace.clock_error_ns


def has_derived_slices(trace):
    """A run's slices on streams come from CUPTI's rows, but those in tests/data from events."""
    return flagged_ranges(trace._survey.activity, RangeFlag.DERIVED).any()


def on_streams(trace):
    """For each launch, its row on a stream and the call that queued it."""
    assert trace.launches["activity_id"].null_count == 0
    work = trace.activity.take(trace.launches["activity_id"])
    assert work["call_id"].null_count == 0
    return work, trace.activity.take(work["call_id"])


def misalignment(trace):
    """The most that a warp sticks out of CUPTI's interval, and that a launch precedes its call."""
    (start, end), (called, _) = map(spans, on_streams(trace))
    first, last = spans(trace.launches)
    outside = max((start - first).max(), (last - end).max())
    return int(outside), int((called - np.minimum(start, first)).max())


def check_alignment(trace):
    outside, early = misalignment(trace)
    assert outside <= 1000
    assert early <= 2000
    assert (trace.lost, 0 < trace.clock_error_ns < 20_000) == (0, True)


def check_half_a_minute(trace):
    check_alignment(trace)
    first, last = spans(trace.launches)
    assert len(first) == 158
    assert last[-1] - first[0] > 30e9
    # These times owe nothing to CUPTI. Each range ends after a synchronise.
    begun, ended = spans(where(trace.activity, kind="host_range"))
    burst = np.repeat(np.arange(31), [50, *[2] * 29, 50])
    assert ((begun[burst] < first) & (last < ended[burst])).all()
    begun, ended = widest_spans(trace, where(trace.activity, kind="stream_range"))
    assert ((begun[burst] < first) & (last < ended[burst])).all()


def delays(trace, launch):
    """From each sending of the token to its receipt on another SM."""
    marks = rows(where(trace.marks, launch=launch), "name", "payload_int", "time_ns", "sm")
    at = {(name, hop): (ns, sm) for name, hop, ns, sm in marks}
    hops = [(at["sent", hop], at["received", hop]) for hop in range(1, len(marks) // 2)]
    return [received - sent for (sent, sm), (received, other) in hops if sm != other]


def milliseconds(trace):
    """The mean of the 1 ms ranges, by the trace and by the host's own clock."""
    (told,) = (name for name in count(trace.activity, "name") if name.startswith("that took"))
    return pc.mean(trace.ranges["duration_ns"]).as_py(), int(told.split()[-1]) / 300


def check_relay(trace):
    check_alignment(trace)
    for launch, hops in enumerate((400, 2000)):
        assert len(delays(trace, launch)) == hops - 1
        assert min(delays(trace, launch)) >= -100
    assert trace.launches["duration_ns"][1].as_py() > 2e9
    traced, independent = milliseconds(trace)
    assert traced == pytest.approx(independent, rel=0.01)
    assert traced == pytest.approx(1e6, rel=0.5)


def check_streams(trace):
    check_alignment(trace)
    # The last two overlap, so either may start first. This is the order of their calls.
    last_two = 200 + np.argsort(spans(on_streams(trace)[1][200:])[0])
    assert count(trace.ranges, "launch", "payload_int") == {
        **{(2 * replay, replay): 6 for replay in range(100)},
        **{(last_two[0], 7): 6, (last_two[1], 77): 6},
    }
    assert sorted(rows(trace.marks, "launch", "payload_int")) == [
        (2 * replay + 1, replay + 1) for replay in range(100)
    ]
    work, calls = on_streams(trace)
    assert work["name"].to_pylist() == trace.launches["kernel"].to_pylist()
    assert set(count(calls[:200], "activity_id").values()) == {2}
    assert all("GraphLaunch" in name for name in count(calls[:200], "name"))

    start, end = spans(trace.launches[200:])
    assert start[1] < end[0]
    in_streams = where(trace.activity, kind="stream_range")
    overlapping = where(in_streams, name="overlapping")
    assert len(count(overlapping, "stream")) == 2
    streams = overlapping["stream"].to_pylist()
    overlapping = overlapping.take([streams.index(each) for (each,) in rows(work[200:], "stream")])
    begun, ended = widest_spans(trace, overlapping)
    assert ((begun < start) & (end < ended)).all()
    assert "in the capture" in count(where(trace.activity, kind="host_range"), "name")
    without_work = {} if has_derived_slices(trace) else {"around the capture": 1}
    assert count(in_streams, "name") == {**without_work, "replays": 1, "overlapping": 2}
    assert trace.notes == []


def check_vocabulary(trace):
    warps = where(trace.warps, kernel="vocabulary")
    assert count(warps, "warp", "role") == {(0, "producer"): 2, (1, "consumer"): 2}
    for block in range(2):
        loads = where(trace.async_ranges, block_x=block)
        assert rows(loads, "key", "status", "warp") == [(key, "complete", 0) for key in range(3)]
        assert np.argsort(spans(loads)[1]).tolist() == [2, 0, 1]
        assert count(trace.warps.take(loads["end_warp_id"]), "block_x", "warp") == {(block, 1): 3}
        flows = rows(where(trace.flows, block_x=block), "key", "status", "from_warp", "to_warp")
        assert flows == [(0, "complete", 0, 1), (1 << 40, "no_end", 0, None)]
        assert rows(where(trace.counters, block_x=block), "value") == [(1,), (2,), (3,)]


def check_variety(trace):
    check_alignment(trace)
    check_vocabulary(trace)
    assert count(trace.launches, "kernel", "warps") == {
        ("together", 8): 1,
        ("shapes::clustered<2>", 24): 1,
        ("vocabulary", 4): 1,
        ("numbered", 1): 15,
    }
    work, calls = on_streams(trace)
    (cluster,) = where(work, name="shapes::clustered<2>").to_pylist()
    shape = ("grid_x", "grid_y", "block_x", "block_y", "cluster_x", "shared_bytes")
    assert [cluster[each] for each in shape] == [4, 3, 32, 2, 2, 1024 + 512]
    assert cluster["registers"] > 0

    (library,) = where(trace.activity, kind="stream_range", name="library").to_pylist()
    kernels = where(trace.activity, kind="kernel", stream=library["stream"])
    assert any("gemm" in name for name in count(kernels, "name"))
    moved = set(count(trace.activity, "name", "bytes"))
    assert {("copy to device", 1 << 18), ("copy to host", 1 << 18), ("memset", 4096)} <= moved

    workers = count(where(trace.activity, kind="host_range", name="work"), "thread")
    assert count(calls[3:], "thread") == dict.fromkeys(workers, 5)
    assert len(count(work[3:], "stream")) == len(workers) == 3
    assert trace.notes == []


def check_workers(trace):
    check_alignment(trace)
    assert count(trace.marks, "launch") == {launch: 1 + launch // 5 for launch in range(15)}
    turns = where(trace.activity, kind="host_range")
    assert turns["pid"].to_pylist() == trace.launches["pid"].to_pylist()
    (begun, ended), (first, last) = spans(turns), spans(trace.launches)
    assert ((begun < first) & (last < ended)).all()
    assert (len(count(turns, "pid")), trace.notes) == (2, [])


def check_paused(trace):
    assert count(trace.marks, "launch", "block_x", "block_y") == {
        (launch, *block): marks
        for launch, marks in enumerate((2, 4))
        for block in ((1, 0), (2, 0), (1, 1))
    }
    assert count(where(trace.activity, kind="kernel"), "name") == {"ticks": 2, "payloads": 2}
    ranges = count(where(trace.activity, kind="host_range"), "name")
    assert ranges == {"2 marks": 1, "4 marks": 1, "recording paused": 2}
    assert trace.notes == [
        "nothing was recorded until the script called kerntrace.resume()",
        "only the warps that fit --kernel 'tick*' --blocks 1-2,5 were recorded",
    ]


def check_pipeline(trace, blocks):
    steps = 32
    assert count(trace.warps, "role") == {
        "producer": blocks,
        "watcher": blocks,
        None: 2 * blocks,
        "consumer": 8 * blocks,
    }
    assert count(trace.async_ranges, "name", "status") == {("load", "complete"): blocks * steps}
    assert count(trace.flows, "name", "status", "from_warp", "to_warp") == {
        **{("tile", "complete", 0, warp): blocks * steps for warp in (4, 8)},
        **{("free", "complete", warp, 0): blocks * (steps - 4) for warp in (4, 8)},
    }


def check_steps(trace):
    check_alignment(trace)
    assert count(trace.launches, "kernel", "blocks") == {("normalise", 264): 4}
    streams_of_a_step = 2 if has_derived_slices(trace) else 1
    for kind, steps in (("host_range", 4), ("stream_range", 4 * streams_of_a_step)):
        assert count(where(trace.activity, kind=kind), "name") == {"step": steps, "statistics": 4}
    assert len(count(where(trace.activity, kind="kernel"), "stream")) == 2


def check_smooth(trace, *, auto):
    """examples/cmake"""
    launches = (["fill"] if auto else []) + ["smooth<1>", "smooth<4>"] * 3
    assert trace.launches["kernel"].to_pylist() == launches
    assert count(trace.ranges, "name", "payload_int", "status") == {
        ("load", None, "complete"): 6 * 512,
        ("blend", 1, "complete"): 3 * 512,
        ("blend", 4, "complete"): 3 * 512,
    }
    assert count(trace.waits, "name") == {"barrier wait (smooth.cu:9)": 6 * 512} or not auto
    assert (len(trace.waits) > 0, trace.lost, trace.notes) == (auto, 0, [])


def check_ranks(trace):
    """ranks.py. Each launch waits for the other rank's, so their order shows the alignment."""
    assert count(trace.marks, "launch") == {turn: 4 * (10 + turn) for turn in range(5)}
    assert trace.launches["rank"].to_pylist() == [0, 1, 0, 1, 1]
    spans = rows(trace.launches, "start_ns", "duration_ns")
    assert all(start + ns < later for (start, ns), (later, _) in itertools.pairwise(spans))
    assert trace.lost == 0
