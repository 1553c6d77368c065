"""Putting the host and the GPU on one clock, with made-up clocks whose truth is known."""

import numpy as np
import pytest

import kerntrace
from kerntrace.decode.activity import find_kernels
from kerntrace.recording.contents import STORED_ACTIVITY
from kerntrace.recording.format import ActivityKind
from tests.support.exported import check_export
from tests.support.scene_checks import misalignment, on_streams, spans
from tests.support.synthetic import Rings
from tests.support.trace_processor import open_trace

SECOND = 10**9


def drifting(tmp_path, anchors, wobble_ns=0):
    """Replays of one graph node, while the host's clock gains 11 parts in a million."""
    rings = Rings()

    def host(ns):
        return int(ns * (1 + 11e-6) + 5000 + wobble_ns * np.sin(np.pi * ns / (30 * SECOND)))

    starts = np.arange(1, 300) * SECOND // 10
    for number, at in enumerate(starts.tolist(), 1):
        rings.warp(at).exit(at + 10_000)
        work = {"correlation": number, "track": 7, "amount": 1}
        rings.act(ActivityKind.CALL, "launch", host(at - 9000), host(at - 4000), **work)
        rings.act(ActivityKind.KERNEL, "k", host(at - 900), host(at + 10_900), **work)
    rings.anchors = [(host(at), at, 400) for at in anchors]
    rings.save(tmp_path / "r")
    trace = kerntrace.load(tmp_path / "r")
    return trace, np.abs(spans(on_streams(trace)[1])[0] - (starts - 9000)).max()


def test_two_anchors_take_out_a_steady_drift(tmp_path):
    trace, worst = drifting(tmp_path, [0, 30 * SECOND])
    assert worst <= 2
    assert trace.clock_error_ns == 400
    check_export(tmp_path / "r", tmp_path)
    with open_trace(tmp_path / "check.pftrace") as processor:
        assert processor.rows("select to_realtime(0) as it") == [(trace.unix_ns,)]
        assert len(processor.rows("select 1 from slice where name like '%aligned to 400 ns%'")) == 1


@pytest.mark.parametrize("anchors", [[0, 30 * SECOND], [0]])
def test_where_anchors_are_not_enough_launches_correct_them_and_the_error_says_so(
    tmp_path, anchors
):
    trace, worst = drifting(tmp_path, anchors, wobble_ns=20_000)
    assert misalignment(trace)[0] <= 250
    assert worst <= 1000 < trace.clock_error_ns


@pytest.mark.parametrize("seed", range(30))
def test_finding_kernels_against_the_plain_loop(seed):
    rng = np.random.default_rng(seed)
    times = rng.permutation(np.cumsum(rng.integers(1, 10**6, 40)))
    activity, (grid, ns) = np.zeros(20, STORED_ACTIVITY), (rng.integers(5, size=20), times[20:])
    activity["kind"], activity["start_ns"] = ActivityKind.KERNEL, times[:20]
    activity["amount"] = rng.integers(5, size=20)
    expected = np.full(20, -1)
    for each in range(5):
        ours = sorted(np.flatnonzero(grid == each), key=lambda row: ns[row])
        theirs = sorted(np.flatnonzero(activity["amount"] == each), key=lambda row: times[row])
        if len(ours) == len(theirs):
            expected[ours] = theirs
        elif theirs:
            nearest = [min((abs(ns[a] - times[b]), a, b) for b in theirs) for a in ours]
            for _, launch, kernel in sorted(nearest):
                if kernel not in expected:
                    expected[launch] = kernel
    assert find_kernels(activity, 0 * grid, 0 * grid, grid, ns).tolist() == expected.tolist()
