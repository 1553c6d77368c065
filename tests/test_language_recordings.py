"""Real recordings of the languages' examples, from an H200."""

import pytest

import kerntrace
from tests.support import language_checks
from tests.support.commands import DATA
from tests.support.rows import count
from tests.support.scene_checks import where


@pytest.mark.parametrize("language", ["cute", "gluon", "pallas"])
def test_an_example_has_exactly_its_markers(language):
    getattr(language_checks, f"check_{language}")(kerntrace.load(DATA / f"{language}.v3.ktrace"))


def test_tilelangs_ranges_and_waits_have_their_python_lines():
    """In each of eight blocks, one warp of four produces and eight consume, for 32 steps."""
    trace, blocks, steps = kerntrace.load(DATA / "tilelang.v3.ktrace"), 8, 32
    assert trace.lost == 0
    assert count(trace.ranges, "name", "status") == {
        ("load", "complete"): blocks * steps,
        ("mma", "complete"): blocks * 8 * steps,
        ("store", "complete"): blocks * 8,
    }
    loads = count(where(trace.ranges, name="load"), "warp", "payload_int")
    assert loads == {(0, step): blocks for step in range(steps)}
    assert count(where(trace.waits, kind="wgmma"), "status") == {"complete": blocks * 8 * steps}
    assert count(trace.warps, "kernel", "status") == {("gemm_kernel", "complete"): blocks * 12}
    files = language_checks.files_of
    assert files(trace.ranges) == files(trace.waits) == {"tilelang_gemm.py"}
    # Each T.copy and the T.gemm stand just under their range.
    line = dict(count(trace.ranges, "name", "line").keys())
    assert set(count(where(trace.waits, kind="wgmma"), "line")) == {line["mma"] + 1}
    assert set(count(where(trace.waits, kind="mbarrier"), "warp", "line")) == {
        (0, line["load"] + 1),
        *((warp, line["mma"] + 1) for warp in range(4, 12)),
    }
