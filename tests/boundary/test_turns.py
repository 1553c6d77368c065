"""Turns and graphs' replays, over the stand-in driver. No GPU is involved."""

import shutil

import pytest

from kerntrace.config import LaunchChoice, ProbeConfig
from kerntrace.ring_layout import NO_SMS, TURN_AT
from kerntrace.sampling.gate import SIFTED
from kerntrace.supervisor.traced_process import TracedProcess
from tests.boundary.conftest import CONTROL
from tests.boundary.test_gate import ASK, ONE_AFTER_ONE, SAMPLED, counts

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.usefixtures("remembered_tools"),
]

HELPERS = f"""{ASK}
        def turn():
            given, variable("turn").value = variable("turn").value, -1
            return given
        def node_of(function, value):
            global argument, arguments
            arguments = words(ctypes.addressof(argument := words(value)))
            shape = 1 | 1 << 32, 1 | 32 << 32, 1 | 1 << 32, 0
            return words(function, *shape, ctypes.addressof(arguments))
        def instantiate(function, flags=0):
            call("cuGraphAddKernelNode_v2", 0, 7, 0, 0, node_of(function, 42))
            return get("cuGraphInstantiateWithFlags", 7, flags)
        turn()
"""


@pytest.fixture(autouse=True)
def told_to_the_drain(monkeypatch):
    """Tickets are issued by hand."""

    def issue(process, request):
        process._gate.issue(0, 0, request["turn"])

    def sifted(process, request):
        told.append(process._gate.sifted)

    told = []
    monkeypatch.setattr(TracedProcess, "_on_ticket", issue, raising=False)
    monkeypatch.setattr(TracedProcess, "_on_sifted", sifted, raising=False)
    monkeypatch.setattr("kerntrace.sampling.sampler.Sampler.start", lambda _: None)
    return told


@pytest.mark.parametrize(("blocks", "turn"), [(128, 0xFFFE), (127, 0)])
def test_a_pick_gets_its_turn_on_its_own_stream(run, blocks, turn):
    said, _ = run(
        HELPERS
        + f"""
        function = function_in()
        step = lambda: say((launch(function, 5, grid=({blocks}, 1, 1)), turn()))
        step(), step(), ask("ticket", turn=0xFFFE), step(), step()
        say(variable("turn_on").value, variable("turn_at").value)
        """,
        launches=SAMPLED,
    )
    assert said == [("twin", 0), ("own", -1), ("twin", turn), ("own", -1), 5, CONTROL + TURN_AT]


@pytest.mark.parametrize(("blocks", "sifted"), [(128, (1, 0xFFFE)), (127, (0, 0))])
def test_a_sifted_pick_runs_on_every_sm_and_the_drain_is_told_until_the_next(
    run, told_to_the_drain, blocks, sifted
):
    said, _ = run(
        HELPERS
        + f"""
        function = function_in()
        step = lambda: (say((launch(function, grid=({blocks}, 1, 1)), turn())), ask("sifted"))
        step(), ask("ticket", turn={0xFFFE | SIFTED}), step(), step(), ask("ticket", turn=0), step()
        """,
        launches=SAMPLED,
    )
    assert said == [("twin", 0), ("twin", 0), ("own", -1), ("twin", 0)]
    assert told_to_the_drain == [(0, 0), sifted, sifted, (0, 0)]


def test_a_capture_gets_one_turn_for_all_its_launches(run):
    said, _ = run(
        HELPERS
        + """
        launch(function := function_in()), turn()
        for _ in range(2):
            ask("capture", begins=True)
            say([(launch(function), turn()) for _ in range(3)])
            ask("capture", begins=False)
        """,
        launches=SAMPLED,
    )
    assert said == [[("twin", 0), ("twin", -1), ("twin", -1)]] * 2


def test_a_run_that_fits_gives_no_turns_and_changes_no_graph(run):
    said, _ = run(
        HELPERS
        + """
        graph = instantiate(function := function_in())
        say(launch(function), replay(5, graph), replay(5, graph), turn())
        say([each for each in calls if "SetParams" in each])
        """
    )
    assert said == ["twin", "twin", "twin", -1, []]


def test_of_many_graphs_each_is_followed_until_it_is_destroyed(run):
    run(
        HELPERS
        + """
        function, handles = function_in(), [1 + 37 * each % 101 for each in range(100)]
        for handle in handles + handles[:10]:  # the driver may give a name out again
            variable("next_graph").value = handle
            instantiate(function)
        for handle in handles[::4]:
            call("cuGraphExecDestroy", handle)
        for handle in handles:
            for _ in range(handle):
                replay(5, handle)
        """,
        launches=SAMPLED,
    )
    alive = [1 + 37 * each % 101 for each in range(100) if each % 4]
    assert sum(counts()[1, 1]) == sum(alive)


def test_graphs_are_not_looked_into_while_nothing_is_probed(run):
    said, _ = run(
        HELPERS + "        instantiate(function_in()), say('cuGraphGetNodes' in calls)",
        config=ProbeConfig(),
    )
    assert said == [False]


def test_a_replay_has_the_twin_only_when_it_is_picked_and_keeps_its_arguments(run):
    said, _ = run(
        HELPERS
        + """
        graph = instantiate(function_in())
        step = lambda: say((replay(5, graph), turn(), stand_in.node_argument()))
        step()
        argument[0] = 13
        call("cuGraphDestroy", 7), say("cuGraphDestroy" in calls)
        step(), step(), ask("ticket", turn=0xFFFE), step(), step()
        call("cuGraphExecDestroy", graph), say(calls.count("cuGraphDestroy"))
        """,
        launches=SAMPLED,
    )
    probed, passed_over = ("twin", 0, 42), ("own", -1, 42)
    assert said == [probed, False, passed_over, passed_over, probed, passed_over, 1]
    assert counts() == {(1, 1): (2, 0, 3)}


@pytest.mark.parametrize(
    "change",
    [
        'call("cuGraphExecKernelNodeSetParams", graph, 1, node)',
        'call("cuGraphExecKernelNodeSetParams_v2", graph, 1, node)',
        'call("cuGraphExecNodeSetParams", graph, 1, words(0, 0, *node[:9]))',
    ],
)
def test_it_keeps_the_arguments_that_the_program_sets_later(run, change):
    said, _ = run(
        HELPERS
        + f"""
        graph = instantiate(function := function_in())
        say(replay(5, graph))
        node = node_of(function, 43)
        {change}
        argument[0] = 13
        for _ in range(2):
            say((replay(5, graph), stand_in.node_argument()))
        """,
        launches=ONE_AFTER_ONE,
    )
    assert (said[0], said[2]) == ("own", ("own", 43))
    assert (said[1][0], counts()) == ("twin", {(1, 1): (1, 2, 0)})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", 'call("cuGraphExecUpdate_v2", graph, 8, 0)'),
        ("", 'call("cuGraphDestroyNode", 1)'),
        ("", 'fail("cuGraphExecKernelNodeSetParams_v2")'),
        ('variable("is_updatable").value = 1', ""),
        ('fail("cuFuncGetParamInfo")', ""),
        ('fail("cuFuncGetParamInfo", 1)', ""),
    ],
)
@pytest.mark.parametrize("choice", [SAMPLED, LaunchChoice(count=1, may_sample=False)])
def test_a_node_that_cannot_be_changed_safely_only_takes_turns(run, before, after, choice):
    said, _ = run(
        HELPERS
        + f"""
        {before}
        graph = instantiate(function_in())
        {after}
        for _ in range(3):
            say((replay(5, graph), turn()))
        """,
        launches=choice,
    )
    turns, count = ([0, NO_SMS, -1], (1, 0, 2)) if choice.may_sample else ([-1] * 3, (3, 0, 0))
    assert (said, counts()) == ([("twin", each) for each in turns], {(1, 1): count})


def test_a_disabled_node_is_not_counted_and_nor_is_a_graph_for_the_device(run):
    said, _ = run(
        HELPERS
        + """
        graph = instantiate(function := function_in())
        for is_enabled in (0, 0, 1):
            call("cuGraphNodeSetEnabled", graph, 1, is_enabled), replay(5, graph)
        graph = instantiate(function, flags=4)
        say(replay(5, graph), replay(5, graph))
        """,
        launches=SAMPLED,
    )
    assert (said, counts()) == (["twin", "twin"], {(1, 1): (1, 0, 0)})


def test_a_front_ends_module_without_an_original_records_only_in_its_turns(run):
    said, notes = run(
        HELPERS
        + """
        from kerntrace.frontends import boundary
        with boundary.hands_off(boundary.MODULES):
            module = load("cuModuleLoadData", read("k.cubin"))
        boundary.adopt(module, "twice", 9, 4096, None)
        function = get("cuModuleGetFunction", module, b"twice")
        step = lambda: say((launch(function), turn()))
        step(), step(), step(), ask("ticket", turn=0), step(), step()
        say(variable("turn_at").value)
        """,
        launches=SAMPLED,
    )
    assert said == [*(("own", each) for each in (0, NO_SMS, -1, 0, NO_SMS)), 4096 + TURN_AT]
    assert counts() == {(9, 1): (2, 0, 3)}
    assert any("could only have their probes switched off" in each for each in notes)


def test_with_an_original_that_gets_its_launches_and_its_attributes(run):
    said, _ = run(
        HELPERS
        + """
        from kerntrace.frontends import boundary
        with boundary.hands_off(boundary.MODULES):
            original, module = function_in(), get("cuModuleLoadData", read("k.cubin"))
        boundary.adopt(module, "twice", 9, 4096, original)
        function = get("cuModuleGetFunction", module, b"twice")
        for shared_bytes in (70_000, 80_000, 90_000):
            call("cuFuncSetAttribute", function, DYNAMIC_SHARED, shared_bytes)
            say((launch(function), turn(), thing_of(launched()).values[DYNAMIC_SHARED]))
        """,
        launches=SAMPLED,
    )
    assert said == [("twin", 0, 70_000), ("own", -1, 80_000), ("own", -1, 90_000)]


def test_a_front_ends_twin_gives_way_to_its_original_in_a_graph(run):
    said, _ = run(
        HELPERS
        + """
        from kerntrace.frontends import boundary, gate
        original = function_in()
        with boundary.hands_off(boundary.MODULES):
            twin = function_in()
        own_modules.remove(module_of(twin))
        boundary.adopt_in_graphs(twin, 9, 4096, original)
        graph = instantiate(twin)
        say(replay(5, graph), replay(5, graph), launch(twin), turn(), turn())
        say(gate.admits(10, 1, 6, 8192), turn(), variable("turn_at").value)
        """,
        launches=SAMPLED,
    )
    assert said == ["twin", "own", "twin", 0, -1, True, 0, 8192 + TURN_AT]
    assert counts() == {(9, 1): (1, 0, 1), (10, 1): (1, 0, 0)}
