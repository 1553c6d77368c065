"""Overhead checks of whole functions and commands. The times here are made up, or not judged."""

import itertools
import random
import shutil
import sys

import pytest

import kerntrace
from kerntrace.cli import overhead
from kerntrace.config import Auto
from kerntrace.device import driver
from kerntrace.testing import assert_overhead, measure_overhead, wall_time
from kerntrace.testing.wall_time import compare_times
from tests.support.commands import DATA, cli_in_process, write


@pytest.mark.parametrize(
    ("percent", "noise", "verdict", "pairs"),
    [(2, 0.001, "pass", 8), (9, 0.001, "fail", 8), (5, 0.2, "inconclusive", 16)],
)
def test_a_verdict_takes_a_second_look_only_if_it_must(percent, noise, verdict, pairs):
    errors = itertools.cycle([noise, -noise])
    result = compare_times(
        "p", lambda: 1e9, lambda: 1e9 * (1 + percent / 100 + next(errors)), (8, 8), 1000, 5
    )
    assert (result.verdict, result.pairs) == (verdict, pairs)
    assert result.percent == pytest.approx(percent)
    assert str(result).endswith("outputs are not compared")


def test_a_drift_favours_neither_side_and_the_programs_randomness_is_left_alone():
    clock, state = itertools.count(100), random.getstate()
    result = compare_times("p", lambda: next(clock), lambda: next(clock), (8,), 1, 5)
    assert result.interval[0] < 1 < result.interval[1]
    assert result.percent == pytest.approx(0, abs=0.1)
    assert random.getstate() == state


def test_a_function_that_records_nothing_is_an_error_and_not_a_pass():
    calls = []
    with pytest.raises(kerntrace.KerntraceError, match="a capture of step recorded nothing"):
        assert_overhead(type("step", (), {"__call__": lambda _: calls.append(1)})(), max_percent=5)
    assert len(calls) == 2


def test_a_function_is_refused_where_both_sides_would_be_traced():
    with kerntrace.capture(), pytest.raises(kerntrace.KerntraceError, match="outside any capture"):
        measure_overhead(int)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {"arrays": [1]}, "takes only max_percent and auto"),
        ((), {"identical": True}, "leave out `identical`"),
        (((1,), (32,)), {}, "needs its grid, its block and its args"),
    ],
)
def test_options_that_would_do_nothing_are_refused(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        assert_overhead(int, *arguments, max_percent=5, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("raise SystemExit('no data')", "p failed by itself, with status 1: no data"),
        (
            "import os; os._exit(4 * ('KERNTRACE_SOCKET' in os.environ))",
            "p failed only under `kerntrace run`, with status 4",
        ),
        ("pass", "p recorded nothing"),
    ],
)
def test_a_command_that_fails_or_records_nothing_is_not_judged(tmp_path, no_gpu, text, message):
    with pytest.raises(kerntrace.KerntraceError, match=message):
        wall_time.measure_command("p", [sys.executable, "-c", text], 5, Auto.OFF, tmp_path)


@pytest.mark.parametrize(
    ("words", "command", "status"),
    [
        (["--auto", "s.py", "--max-percent", "20", "x"], [sys.executable, "s.py", "x"], 0),
        (["-m", "s"], [sys.executable, "-m", "s"], 1),
        (["--", "sh", "--max-percent=20"], ["sh", "--max-percent=20"], 1),
        (["--max-percent=20", "--", sys.executable, "s.py"], [sys.executable, "s.py"], 0),
    ],
)
def test_the_command_times_any_program_as_a_whole(tmp_path, monkeypatch, words, command, status):
    ran = []

    def ten_percent_slower(given, _):
        ran.append(given)
        if "kerntrace" not in given:
            return 1e9
        output = given[given.index("-o") + 1]
        shutil.copy(DATA / "markers.v1.ktrace", output.replace(".pftrace", ".ktrace"))
        return 1.1e9

    monkeypatch.setattr(driver, "why_no_gpu", str)
    monkeypatch.setattr(wall_time, "_time_command", ten_percent_slower)
    monkeypatch.setattr(overhead, "_measure_kernels", None)
    write(tmp_path / "s.py", "")
    done = cli_in_process("overhead", *words, cwd=tmp_path, status=status)
    assert "+10.0% traced" in done.stderr
    assert (len(ran), ran.count(command)) == (18, 9)
    assert ran[1][-len(command) - 1 :] == ["--", *command]
    assert ("--auto=waits" in ran[1]) == ("--auto" in words)
