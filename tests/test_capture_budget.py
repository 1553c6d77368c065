"""A capture with a budget. Its gate and its sampler are real, and nothing is launched."""

import time

import pytest

import kerntrace
from kerntrace.client.recorders import recorder
from kerntrace.errors import KerntraceError
from kerntrace.frontends import gate
from kerntrace.recording.launch_log import LaunchCount, LaunchLog, Onset, Pick, Stop, Stratum

pytestmark = pytest.mark.usefixtures("no_gpu")


def admitted(times):
    return [gate.admits(7, 200, 0) for _ in range(times)]


def counts_of(captured):
    (log,) = captured.trace._survey.recording.launch_logs
    return list(log.counts.values())


def test_each_such_capture_starts_afresh_and_no_other_leaves_anything_out():
    for _ in range(2):
        with kerntrace.capture(budget=1) as captured:
            assert admitted(3) == [True, False, False]
        assert counts_of(captured) == [(1, 0, 2)]
        with kerntrace.capture():
            assert admitted(3) == [True] * 3


def test_one_inside_it_gets_every_launch_unless_it_has_a_budget_too():
    with kerntrace.capture(budget=1) as outer:
        admitted(2)
        with kerntrace.capture():
            assert admitted(3) == [True] * 3
        with kerntrace.capture(budget=50) as inner:
            admitted(4)
    assert [sum(count) for each in (outer, inner) for count in counts_of(each)] == [6, 4]


def test_a_budget_takes_nothing_from_a_capture_around_it():
    with kerntrace.capture(), kerntrace.capture(budget=1):
        assert admitted(3) == [True] * 3


def test_it_makes_picks_on_every_sm():
    with kerntrace.capture(budget=50):
        deadline = time.monotonic() + 30
        admitted(1)
        while not any(admitted(1)) and time.monotonic() < deadline:
            time.sleep(0.005)
        log = recorder.launch_log()
    assert ([each.stride for each in log.picks], log.thins) == ([1], False)


@pytest.mark.parametrize("budget", [0, -1, 101, float("nan"), True, "some"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(KerntraceError, match="write a percentage"):
        kerntrace.capture(budget=budget)


def test_a_log_since_an_earlier_one_counts_from_there():
    busy, idle, onset = Stratum(1, 1, 1), Stratum(1, 2, 1), Onset(5, "asked", 2.0)
    earlier = LaunchLog(
        None, {busy: LaunchCount(2, 0, 10), idle: LaunchCount(1, 0, 0)}, [Pick(busy, 6, 4)]
    )
    counts = {**earlier.counts, busy: LaunchCount(3, 1, 30)}
    later = LaunchLog(onset, counts, [*earlier.picks, Pick(busy, 9, 25)], stops=[Stop(1, 7)])
    assert later.since(earlier) == LaunchLog(
        onset, {busy: (1, 1, 20)}, [Pick(busy, 9, 15)], stops=[Stop(1, 7)]
    )
