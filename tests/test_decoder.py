"""Particular cases for the decoder, on made-up recordings."""

import random

import numpy as np
import pytest

import kerntrace
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import Kind, Site
from tests.support.rows import count, rows
from tests.support.synthetic import ALL, Rings

LOW, HIGH = 0xFFFF, 0xFFFF0000
SECOND = 10**9


@pytest.fixture
def decode(tmp_path):
    def save_and_load(rings, *arguments, **options):
        rings.save(tmp_path / "r", *arguments, **options)
        return kerntrace.load(tmp_path / "r")

    return save_and_load


def spans(trace):
    """Name, status, start and end, in microseconds."""
    found = rows(trace.ranges, "name", "status", "start_ns", "duration_ns")
    return [
        (name, status, round(at / 1e3), round((at + ns) / 1e3)) for name, status, at, ns in found
    ]


def play(script):
    """One warp, a microsecond a step. `+a` begins a range, and `-a` ends it."""
    rings = Rings()
    warp = rings.warp(0)
    for at, step in enumerate(script, 1):
        word, lanes = (step, ALL) if isinstance(step, str) else step
        (warp.begin if word[0] == "+" else warp.end)(word[1], 1000 * at, lanes)
    warp.exit(1000 * (len(script) + 1))
    return rings


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["+a", ("-a", HIGH), ("-a", LOW)], [("a", "split", 1, 3)]),
        ([("+a", HIGH), ("+a", LOW), "-a"], [("a", "split", 1, 3)]),
        (["+a", ("-a", LOW)], [("a", "split", 1, 2)]),
        (
            [("+a", LOW), ("+a", HIGH), ("-a", LOW), ("-a", HIGH)],
            [("a", "complete", 1, 3), ("a", "complete", 2, 4)],
        ),
        (
            [("+a", LOW), ("+a", HIGH), "-a", "+a", ("-a", LOW), ("-a", HIGH)],
            [("a", "split", 1, 3), ("a", "split", 4, 6)],
        ),
        (
            ["+a", ("-a", LOW), ("+a", LOW), ("-a", LOW), ("-a", HIGH)],
            [("a", "split", 1, 5), ("a", "complete", 3, 4)],
        ),
        (
            ["+a", ("-a", HIGH), ("+a", LOW), ("-a", 0xFF), ("-a", 0xFF00), ("-a", LOW)],
            [("a", "split", 1, 6), ("a", "split", 3, 5)],
        ),
        (["+a", "+a", "-a", "-a"], [("a", "complete", 1, 4), ("a", "complete", 2, 3)]),
        (["-a", "+a"], [("a", "no_begin", 1, 1), ("a", "no_end", 2, 3)]),
        (
            ["+a", "+b", "-b", "+a"],
            [("a", "no_end", 1, 3), ("b", "complete", 2, 3), ("a", "no_end", 4, 5)],
        ),
    ],
    ids=[
        "early return",
        "begun apart",
        "some lanes never end it",
        "one name on both paths",
        "split one way, then the other",
        "half the warp runs ahead",
        "recursion with early returns",
        "recursion",
        "strays",
        "begun again",
    ],
)
def test_pairing(decode, script, expected):
    assert spans(decode(play(script))) == expected


def test_no_pair_crosses_a_gap(decode):
    trace = decode(play(["+a", *["-a", "+a"] * 20, "-a"]), [1500], capacity=7)
    assert spans(trace) == [
        ("a", "end_lost", 1, 1),
        ("a", "begin_lost", 40, 40),
        ("a", "complete", 41, 42),
    ]
    assert rows(trace.warps, "status", "lost") == [("complete", 38)]


def test_a_warp_whose_start_was_overwritten_is_still_identified(decode):
    rings = Rings()
    first = rings.warp(0, block=(7, 8, 9), warp=3)
    for at in range(100):
        first.mark("a", 100 + at)
    first.exit(500)
    running = rings.warp(600, slot=1, block=(5, 0, 0), grid=2)
    for at in range(100):
        running.mark("b", 700 + at)
    rings.warp(600, block=(1, 0, 0), grid=2).exit(900)
    trace = decode(rings, capacity=16)
    assert rows(trace.warps, "block_x", "block_y", "block_z", "warp", "status") == [
        (7, 8, 9, 3, "no_start"),
        (1, 0, 0, 0, "complete"),
        (5, 0, 0, 0, "no_start_or_exit"),
    ]
    assert count(trace.marks, "name", "block_x") == {("a", 7): 7, ("b", 5): 16}


def test_names_never_cross_modules_and_unknown_sites_are_counted(decode):
    def module(kernel_id, *names):
        sites = [Site(Kind.MARK, name, "k.cu", 1) for name in names]
        return ModuleInfo(kernel_id, [KernelInfo(f"k{kernel_id}", 1, 1, [])], sites)

    rings = Rings(modules=[module(1, "one"), module(2, "two", "extra"), module(3, "three")])
    warp = rings.warp(0, kernel=1).mark("one", 100)
    warp.raw(17, 200, ALL)  # the second site, which only the next module has
    warp.mark("one", 300).exit(400)
    rings.warp(500, kernel=2, grid=2).mark("two", 600).exit(700)
    rings.warp(800, kernel=3, grid=3).mark("three", 900).exit(1000)
    rings.modules.pop()
    trace = decode(rings)
    assert rows(trace.marks, "kernel", "name") == [("k1", "one"), ("k1", "one"), ("k2", "two")]
    assert (trace.lost, trace.kept + trace.lost) == (7, rings.written)
    assert "7 records could not be used" in trace.notes[0]


def test_a_slot_with_two_writers_is_reported(decode):
    rings = Rings()
    moved = rings.warp(0).mark("a", 100)
    rings.warp(5000, block=(1, 0, 0)).mark("b", 6000).exit(7000)
    moved.mark("a", 5500).exit(8000)
    assert any("1 slot" in note and "two writers" in note for note in decode(rings).notes)


@pytest.mark.parametrize("silence", [10, 300, 100_000])
def test_a_long_silence_inside_a_warp(decode, silence):
    rings = Rings()
    rings.warp(0).begin("a", 1000).end("a", 1000 + silence * SECOND).exit(2000 + silence * SECOND)
    (duration,) = decode(rings, [SECOND // 20]).ranges["duration_ns"].to_pylist()
    assert duration == pytest.approx(silence * SECOND, abs=32)


@pytest.mark.parametrize("step", [32, 1024])
@pytest.mark.parametrize("ghz", [1.35, 2.0])
def test_cycles_resolve_what_the_timer_cannot(decode, step, ghz):
    rng, rings, now, truth = random.Random(0), Rings(step), 0, []
    warp = rings.warp(0)
    warp.ghz = ghz
    for _ in range(2000):
        start = now + rng.randrange(10, 400)
        now = start + rng.choice([0, 7, 20, 150])
        warp.begin("a", start).end("a", now)
        truth.append((start, now - start))
    warp.exit(now + 1)
    trace = decode(rings)
    error = np.abs(np.array(rows(trace.ranges, "start_ns", "duration_ns")) - truth)
    assert trace.time_error_ns == step
    assert error[:, 0].max() < step
    assert np.percentile(error[:, 1], 90) <= 3
    assert not error[np.array(truth)[:, 1] == 0, 1].any()


def test_times_stay_within_a_step_when_the_clock_rate_jumps(decode):
    rng, rings, times = random.Random(0), Rings(), range(100, 400_000, 170)
    warp = rings.warp(0)
    for at in times:
        warp.ghz = rng.choice([1.2, 1.5]) if rng.random() < 0.05 else warp.ghz
        warp.mark("a", at)
    found = np.array(decode(rings).marks["time_ns"].to_pylist())
    assert np.abs(found - times).max() < 32


def test_graph_replays_are_launches_of_their_own_but_waves_are_not(decode):
    rings = Rings()
    for replay in range(3):
        for block in range(4):
            at = 100_000 * replay + 10_000 * block
            rings.warp(at, slot=(block + replay) % 2, block=(block, 0, 0), grid=9).exit(at + 5000)
    rings.warp(12_000, slot=7, grid=10).exit(250_000)
    trace = decode(rings)
    assert rows(trace.launches, "grid_id", "blocks") == [(9, 4), (10, 1), (9, 4), (9, 4)]
    assert count(trace.warps, "launch") == {0: 4, 1: 1, 2: 4, 3: 4}
