"""Which launches get their probes. The boundary, the gate and the sampler are real; no GPU is."""

import shutil

import pytest

import kerntrace
from kerntrace.config import LaunchChoice
from kerntrace.device.collector import Collector
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.reader import read_recording
from kerntrace.supervisor.traced_process import TracedProcess

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.usefixtures("remembered_tools"),
]

ONE_AFTER_ONE = LaunchChoice(skip=1, count=1, may_sample=False)
SAMPLED = LaunchChoice(budget_percent=2)
# What a Python process says to the supervisor, on a link of its own.
ASK = """
        import json, os, socket
        (link := socket.socket(socket.AF_UNIX)).connect("socket")
        def ask(do, **fields):
            link.sendall(json.dumps({"do": do, "pid": os.getpid(), **fields}).encode() + b"\\n")
            assert link.recv(99) == b"{}\\n"
"""


def log():
    return LaunchLog.join(read_recording("k.ktrace").launch_logs)


def counts():
    """By kernel and size: those probed, excluded and passed over."""
    return {(each.kernel, each.size): tuple(count) for each, count in log().counts.items()}


def test_skip_and_count_go_by_kernel_whatever_the_shape(run):
    (said,), notes = run(
        """
        twice, scaled = function_in(), kernel_in(name=b"scaled")
        grids = [(1, 1, 1), (2, 3, 4), (1, 1, 1), (1 << 30, 9, 1), (1, 1, 1)]
        say([(launch(twice, grid=grid), launch(scaled)) for grid in grids])
        """,
        launches=LaunchChoice(skip=2, count=2, may_sample=False),
    )
    assert said == [(each, each) for each in ("own", "own", "twin", "twin", "own")]
    assert counts() == {(1, 1): (1, 2, 0), (1, 5): (0, 1, 0), (1, 34): (1, 0, 0), (2, 1): (2, 3, 0)}
    assert "6 launches ran without probes, as --skip 2 --count 2 asks" in notes


def test_every_way_to_launch_is_counted_with_its_blocks(run):
    said, _ = run(
        """
        function = function_in()
        for suffix in ("", "_ptsz"):
            launch(function, 5, "cuLaunchKernel" + suffix, (2, 2, 2))
            launch(function, 5, "cuLaunchCooperativeKernel" + suffix, (2, 2, 2))
            call("cuLaunchKernelEx" + suffix, words(2 | 2 << 32, 2, 0, 0, 5), function, 0, 0)
            say(whose())
        """,
        launches=LaunchChoice(skip=5),
    )
    assert (said, counts()) == (["own", "twin"], {(1, 4): (1, 5, 0)})


def test_a_launch_that_is_left_out_gets_no_copy_of_its_constants(run):
    said, _ = run(
        """
        scaled = function_in(name=b"scaled")
        for _ in range(3):
            calls.clear(), launch(scaled), say(calls.count("cuMemcpyDtoDAsync_v2"))
        """,
        launches=ONE_AFTER_ONE,
    )
    assert said == [0, 1, 0]


def test_threads_share_one_count(run):
    run(
        """
        from threading import Thread
        function = function_in()
        variable("before_call").value = 0
        work = lambda: [try_launch(function) for _ in range(5000)]
        threads = [Thread(target=work) for _ in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        """,
        launches=LaunchChoice(skip=7000, count=6000, may_sample=False),
    )
    assert counts() == {(1, 1): (6000, 14_000, 0)}


def test_a_graph_keeps_its_probes_and_is_not_counted(run):
    said, _ = run(
        """
        function = function_in()
        variable("capturing").value = 77
        say(launch(function, 77), launch(function), launch(function), launch(function, 77))
        """,
        launches=ONE_AFTER_ONE,
    )
    assert (said, counts()) == (["twin", "own", "twin", "twin"], {(1, 1): (1, 1, 0)})


def test_a_capture_has_every_launch_and_is_not_counted(run):
    said, _ = run(
        ASK
        + """
        function = function_in()
        for begins in (True, True, False, False):
            ask("capture", begins=begins), say(launch(function))
        """,
        launches=ONE_AFTER_ONE,
    )
    assert (said, counts()) == (["twin", "twin", "twin", "own"], {(1, 1): (0, 1, 0)})


def test_a_front_ends_launches_share_the_table_and_a_pause_counts_none(run):
    said, _ = run(
        ASK
        + """
        from kerntrace.frontends.gate import admits
        ask("set_paused", paused=True), say(admits(9, 4, 0))
        ask("set_paused", paused=False), say(launch(function_in()))
        variable("capturing").value = 77
        say(admits(9, 4, 77), admits(9, 0, 0), *(admits(9, 4, 0) for _ in range(3)))
        """,
        launches=ONE_AFTER_ONE,
    )
    assert said == [True, "own", True, True, False, True, False]
    assert counts() == {(1, 1): (0, 1, 0), (9, 3): (1, 2, 0)}


def test_a_forked_child_counts_by_itself(run):
    said, _ = run(
        """
        import os
        from kerntrace.frontends.gate import admits
        say(admits(9, 1, 0))
        if not (child := os.fork()):
            say(admits(9, 1, 0), admits(9, 1, 0)), os._exit(0)
        os.waitpid(child, 0), say(admits(9, 1, 0))
        """,
        launches=ONE_AFTER_ONE,
    )
    assert said == [False, False, True, True]
    assert list(map(tuple, log().counts.values())) == [(1, 1, 0)] * 2


def test_sampling_probes_the_first_launch_and_then_the_one_with_the_ticket(run):
    (first, between), _ = run(
        """
        import time
        function, between = function_in(), 0
        say(launch(function))
        calls.clear()
        while launch(function) == "own":
            between += 1
            time.sleep(0.002)
        assert not [each for each in calls if "Synchronize" in each or "Query" in each]
        assert {launch(function) for _ in range(5)} == {"own"}
        say(between)
        """,
        launches=SAMPLED,
    )
    (pick,) = log().picks
    assert (first, pick.passed_over) == ("twin", between)
    assert 0 < log().onset.host_ns < pick.host_ns < 60e9
    assert counts() == {(1, 1): (2, 0, between + 5)}


@pytest.mark.parametrize("choice", [LaunchChoice(), LaunchChoice(may_sample=False)])
def test_a_run_that_fits_probes_every_launch_and_says_nothing(run, choice):
    said, notes = run("f = function_in(); say({launch(f) for _ in range(99)})", launches=choice)
    assert (said, notes, read_recording("k.ktrace").launch_logs) == ([{"twin"}], [], [])


@pytest.fixture
def switched(monkeypatch):
    """The program can ask for what SIGUSR2 does. Gives each state that the rings are put in."""
    states = []

    def toggle(process, _):
        process._run.switch.toggle()

    monkeypatch.setattr(TracedProcess, "_on_toggle", toggle, raising=False)
    monkeypatch.setattr(Collector, "switch", lambda *_, on: states.append(on))
    return states


@pytest.mark.parametrize("choice", [LaunchChoice(), LaunchChoice(may_sample=False)])
def test_a_process_follows_the_outside_switch_at_its_next_launch(run, switched, choice):
    said, _ = run(
        ASK
        + """
        function = function_in()
        for _ in range(4):
            say(launch(function)), ask("toggle")
        """,
        launches=choice,
        KERNTRACE_STANDBY="1",
    )
    assert (said, switched) == (["own", "twin", "own", "twin"], [True, False, True])
    (pause,) = kerntrace.load("k.ktrace").activity.to_pylist()
    assert (pause["name"], pause["kind"]) == ("recording paused", "host_range")


@pytest.mark.parametrize("is_idle", [True, False])
def test_a_graphs_replay_follows_it_too_but_only_once_the_gpu_is_idle(run, switched, is_idle):
    said, _ = run(
        ASK
        + f"""
        call("cuGraphAddKernelNode", 0, 0, 0, 0, words(function_in()))
        replay(5), ask("toggle"), fail("cuStreamQuery", NOT_READY)
        say(replay(5), replay(5)), ask("toggle"), ask("toggle")
        if {is_idle}:
            hooks.clear()
        replay(5), replay(5)
        """,
        LD_PRELOAD="./libhasty.so",
        KERNTRACE_STANDBY="1",
    )
    assert (said, switched) == (["twin", "twin"], [False, True] if is_idle else [False])


def test_a_switch_that_gets_no_answer_stops_holding_launches_up(run, switched, monkeypatch):
    monkeypatch.setattr(TracedProcess, "_on_follow_switch", lambda *_: None)
    said, _ = run(
        ASK
        + """
        launch(function := function_in()), ask("toggle")
        for _ in range(5):
            calls.clear(), launch(function), say("cuStreamQuery" in calls)
        """,
        KERNTRACE_STANDBY="1",
    )
    assert said == [True] * 3 + [False] * 2
