"""Which ranges and operators work is counted for, and how that is shown."""

import json
import random
import re
from collections import Counter

import pytest

from kerntrace.recording.format import ActivityKind, thread_name_id
from tests.support.commands import DATA, cli_in_process
from tests.support.synthetic import Rings


def summary(tmp_path, *options):
    return cli_in_process("summary", "r", *options, cwd=tmp_path).stdout


def launch(rings, at, ns, thread=1, name="gemm"):
    number = len(rings.activity) + 1
    rings.act(ActivityKind.CALL, "launch", at, at, track=thread, correlation=number)
    start = 10**6 + 10**4 * number
    rings.act(ActivityKind.KERNEL, name, start, start + ns, correlation=number)


def totals(tmp_path):
    found = json.loads(summary(tmp_path, "--json", "--by", "range"))["gpu_time_by_range"]
    return {tuple(each["ranges"]): each["total_ns"] for each in found}


@pytest.mark.parametrize("seed", range(5))
def test_ranges_that_nest_or_overlap_give_what_a_plain_loop_does(tmp_path, seed):
    choice, rings, spans, expected = random.Random(seed), Rings(), [], Counter()
    for start in sorted(choice.sample(range(0, 4000, 2), 300)):
        end = start + int(choice.paretovariate(0.7) * 4)
        spans.append((choice.choice("abcd"), start, end, choice.randrange(1, 3)))
        rings.act(ActivityKind.HOST_RANGE, *spans[-1][:3], track=spans[-1][3])
    for at in choice.sample(range(1, 4000, 2), 300):
        launch(rings, at, ns := choice.randrange(1, 999), thread := choice.randrange(1, 4))
        path = [name for name, start, end, own in spans if own == thread and start <= at <= end]
        expected[tuple(path)] += ns
    rings.save(tmp_path / "r")
    assert totals(tmp_path) == expected


def test_recursion_keeps_the_innermost_ranges(tmp_path):
    rings = Rings()
    for depth in range(100):
        rings.act(ActivityKind.HOST_RANGE, str(depth), depth, 1000 - depth, track=1)
    launch(rings, 500, 7)
    rings.save(tmp_path / "r")
    assert totals(tmp_path) == {tuple(map(str, range(68, 100))): 7}


def test_a_backward_pass_takes_a_threads_ranges_only_if_no_other_has_any(tmp_path):
    rings = Rings()
    rings.names["pt_autograd_0"] = thread_name_id(1, 9)
    rings.act(ActivityKind.HOST_RANGE, "backward", 0, 1000, track=1)
    rings.act(ActivityKind.HOST_RANGE, "loading", 500, 1000, track=2)
    rings.act(ActivityKind.HOST_RANGE, "sort", 200, 300, track=9)
    for at, ns, thread in [(100, 1, 9), (250, 2, 9), (600, 4, 9), (100, 8, 3)]:
        launch(rings, at, ns, thread)
    rings.save(tmp_path / "r")
    assert totals(tmp_path) == {("backward",): 1, ("backward", "sort"): 2, (): 12}


def test_the_table_names_the_operator_that_has_most_of_a_kernels_time(tmp_path):
    rings = Rings()
    for name, start, end in [
        ("aten::linear", 0, 90),
        ("MmBackward0", 100, 290),
        ("aten::mm", 110, 190),
    ]:
        rings.act(ActivityKind.OPERATOR, name, start, end, track=1)
    for at, ns, name in [(50, 100, "gemm"), (150, 300, "gemm"), (60, 50, "bias"), (500, 9, "own")]:
        launch(rings, at, ns, name=name)
    rings.save(tmp_path / "r")
    text = summary(tmp_path)
    assert re.search(
        r"gemm .*\n   75% from aten::mm in MmBackward0\n"
        r" bias .*\n   from aten::linear\n own .*\n \(idle",
        text,
    )
    assert re.search(r"\(in no operator\) +1 +9 ns", summary(tmp_path, "--by", "operator"))
    launchers = [row["launcher"] for row in json.loads(summary(tmp_path, "--json"))["gpu_time"]]
    assert [each and (each["operator"], each["share"]) for each in launchers] == [
        ("aten::mm", 0.75),
        ("aten::linear", 1),
        None,
        None,
    ]


@pytest.mark.parametrize("by", ["operator", "line"])
def test_grouping_by_what_was_not_recorded_gives_the_remedy(by):
    done = cli_in_process("summary", "eager.v3.ktrace", "--by", by, cwd=DATA, status=1)
    assert "kerntrace run --operators" in done.stderr
