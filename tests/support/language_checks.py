"""What each language's example must record, on a GPU and in tests/data."""

from pathlib import Path

from tests.support.rows import count

BLOCKS, STEPS, WARPS = 8, 16, 8 * 4


def files_of(table):
    return {Path(each).name for each in count(table, "file")}


def check_loop_and_steps(trace, example):
    assert trace.lost == 0
    assert count(trace.ranges, "name", "status", "lanes") == {
        ("loop", "complete", 32): WARPS,
        ("step", "complete", 32): WARPS * STEPS,
    }
    assert files_of(trace.ranges) == {example}


def check_gluon(trace):
    check_loop_and_steps(trace, "gluon_scopes.py")


def check_pallas(trace):
    check_loop_and_steps(trace, "pallas_scopes.py")


def check_cute(trace):
    check_loop_and_steps(trace, "cute_iket.py")
    assert count(trace.ranges, "payload_int") == dict.fromkeys([None, *range(STEPS)], WARPS)
    assert count(trace.marks, "name", "payload_int") == {("stored", at): 4 for at in range(BLOCKS)}
