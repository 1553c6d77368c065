"""What the probes write, in a model of a warp. The GPU tests check the same on hardware."""

import itertools
import re
from string import Template

import pytest

from kerntrace.compiler.sequences import read_sequences
from kerntrace.config import Auto, ProbeConfig
from tests.support.modelled_run import GRID_ID, run_modelled
from tests.support.rows import count, rows
from tests.support.warp_model import BLOCKED_NS

ONE, WARP = (1, 1, 1), (32, 1, 1)
WAITS = ProbeConfig(auto=Auto.WAITS)


def ptx(body, helper="ret;"):
    """A line such as `begin a`, or `mark a s32 %r1`, becomes that marker. %r0 is the lane."""

    def marker(match):
        kind, name, *payload = match[0].split()
        above = f"// kerntrace payload {' '.join(payload)}\n" if payload else ""
        return f'{above}// kerntrace {kind}{"+" if payload else ""} 1 "{name}" @k.cu;'

    start = "mov.u32 %r0, %laneid;"
    text = f""".version 8.0 .target sm_90a .address_size 64
        .file 1 "k.cu"
        .func helper() {{ {start}\n{helper}\n}}
        .entry other() {{\nmark unused\nret; }}
        .entry k() {{ {start}\n{body}\n}}"""
    return re.sub(r"(?m)^ *(begin|end|mark) .*", marker, text)


def loop(trips, body):
    step = f"add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, {trips}; @%p0 bra AGAIN;"
    return f"mov.u32 %r1, 0;\nAGAIN:\n{body}\n{step}\n"


def lengths(table, *columns):
    """Rounded to the planted lengths, which the probes' own instructions add a little to."""
    return [(*row[:-1], round(row[-1] / 400) * 400) for row in rows(table, *columns, "duration_ns")]


def check_clean(trace, warps):
    assert (trace.lost, trace.notes, count(trace.warps, "status")) == (0, [], {"complete": warps})


def ranges_and_payloads(path):
    body = """
        begin outer
        nanosleep.u32 4000;
        mov.u64 %d1, 0x123456789abcdef0;
        begin inner s64 %d1
        // kerntrace keep s64 %d1
        nanosleep.u32 8000;
        end inner
        mov.u32 %r1, -7;
        mark small s32 %r1
        end outer
        ret;"""
    trace, _ = run_modelled(path, ptx(body), ONE, WARP, drain_every=1)
    check_clean(trace, 1)
    assert lengths(trace.ranges, "name", "payload_int", "lanes", "status") == [
        ("outer", None, 32, "complete", 12_000),
        ("inner", 0x123456789ABCDEF0, 32, "complete", 8000),
    ]
    assert rows(trace.marks, "name", "payload_int") == [("small", -7)]


def times_finer_than_the_timer(path):
    body = loop(8, "begin short\nnanosleep.u32 5;\nend short\nnanosleep.u32 3;")
    trace, _ = run_modelled(path, ptx(body), ONE, WARP)
    durations = trace.ranges["duration_ns"].to_pylist()
    assert (len(durations), max(durations) - min(durations) <= 4) == (8, True)


def identities(path):
    grid, block = (2, 1, 4), (5, 3, 3)
    trace, _ = run_modelled(path, ptx("mark here\nret;"), grid, block, drain_every=None)
    check_clean(trace, 16)
    columns = "kernel", "block_x", "block_y", "block_z", "warp", "lanes"
    assert sorted(rows(trace.marks, *columns)) == [
        ("k", *place, warp, lanes)
        for place in itertools.product(*map(range, grid))
        for warp, lanes in enumerate((32, 13))
    ]
    assert rows(trace.launches, "grid_id", "blocks") == [(GRID_ID, 8)]
    assert len(count(trace.warps, "sm", "slot")) == 6


def divergence(path):
    body = """
        begin whole
        setp.lt.u32 %p1, %r0, 3; @%p1 exit;
        setp.lt.u32 %p1, %r0, 12; @%p1 bra LOW;
        begin high s32 %r0
        nanosleep.u32 2000;
        end high
        bra JOIN;
        LOW:
        mark low s32 %r0
        JOIN:
        end whole
        ret;"""
    trace, _ = run_modelled(path, ptx(body), ONE, (64, 1, 1))
    check_clean(trace, 2)
    assert count(trace.marks, "name", "payload_int", "lanes") == {("low", 3, 9): 2}
    assert lengths(trace.ranges, "name", "payload_int", "lanes", "status") == 2 * [
        ("whole", None, 32, "split", 2000),
        ("high", 12, 20, "complete", 2000),
    ]


WRAPPING = ptx(
    loop(70, "mark all s32 %r1\nsetp.lt.u32 %p1, %r0, 5; @%p1 bra ON;\nmark some s32 %r1\nON:")
)


def wraps_while_it_is_drained(path):
    trace, _ = run_modelled(path, WRAPPING, ONE, WARP)
    check_clean(trace, 1)
    assert rows(trace.marks, "name", "payload_int", "lanes") == [
        (name, trip, lanes) for trip in range(70) for name, lanes in (("all", 32), ("some", 27))
    ]


def overflows_keep_the_newest(path):
    trace, _ = run_modelled(path, WRAPPING, ONE, WARP, drain_every=None)
    assert (trace.kept, trace.lost) == (128 + 32, 5 + 4 * 70 - 128 - 32)
    kept = rows(trace.marks, "name", "payload_int")
    assert [trip for name, trip in kept if name == "all"] == list(range(8, 70))
    assert [trip for name, trip in kept if name == "some"] == list(range(54, 70))


def many_warps_in_each_slot(path):
    body = loop(9, "mark trip s32 %r1") + "ret;"
    trace, _ = run_modelled(path, ptx(body), (40, 1, 1), WARP, drain_every=211)
    check_clean(trace, 40)
    assert count(trace.marks, "payload_int") == dict.fromkeys(range(9), 40)


def waits(path):
    body = """
        bar.sync 0;
        nanosleep.u32 2000;
        .loc 1 10 0
        SPIN: mbarrier.try_wait.parity.shared.b64 %p1, [%r9], 0; @!%p1 bra SPIN;
        nanosleep.u32 2000;
        .loc 1 20 0
        POLL: mbarrier.try_wait.shared.b64 %p1, [%r9], 0; @%p1 bra DONE; bra POLL;
        nanosleep.u32 1;
        DONE:
        wgmma.mma_async.sync.aligned %r5;
        wgmma.wait_group.sync.aligned 0;
        nanosleep.u32 2000;
        ret;"""
    trace, _ = run_modelled(path, ptx(body), ONE, WARP, config=WAITS)
    check_clean(trace, 1)
    tries = [("barrier", 1), ("mbarrier", 3), ("mbarrier", 3), ("wgmma", 1)]
    assert lengths(trace.waits, "kind", "lanes") == [(k, 32, n * BLOCKED_NS) for k, n in tries]


def calls_and_an_exit_inside_one(path):
    helper = "mark inside\nsetp.eq.u32 %p1, %r0, 0; @%p1 exit;\nret;"
    body = "mark before\ncall.uni helper;\nmark between\ncall.uni helper;\nmark after\nret;"
    trace, _ = run_modelled(path, ptx(body, helper), (2, 1, 1), WARP)
    check_clean(trace, 2)
    passed = [("before", 32), ("inside", 32), ("between", 31), ("inside", 31), ("after", 31)]
    assert sorted(rows(trace.marks, "block_x", "name", "lanes"), key=lambda row: row[0]) == [
        (block, *each) for block in range(2) for each in passed
    ]


def a_warp_that_stops_is_still_known(path):
    body = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p1, %r1, 1;\nbegin doomed s32 %r1\n@%p1 trap;"
    trace, _ = run_modelled(path, ptx(f"{body}\nend doomed\nret;"), (2, 1, 1), WARP)
    assert sorted(rows(trace.ranges, "block_x", "payload_int", "status")) == [
        (0, 0, "complete"),
        (1, 1, "no_end"),
    ]


def filters(path):
    source, some_blocks = ptx("mark here\nret;"), ProbeConfig(blocks=((1, 2), (7, 7)))
    trace, _ = run_modelled(path, source, (2, 2, 2), WARP, config=some_blocks)
    places = rows(trace.marks, "block_x", "block_y", "block_z")
    assert sorted(places) == [(0, 1, 0), (1, 0, 0), (1, 1, 1)]
    trace, _ = run_modelled(path, source, (6, 1, 1), WARP, config=ProbeConfig(sms=((1, 1),)))
    assert count(trace.marks, "sm") == {1: 3}
    # What was built with no filter must keep to the SMs that have rings too.
    trace, _ = run_modelled(path, source, (6, 1, 1), WARP, state="first SM")
    assert count(trace.marks, "sm") == {0: 3}


def nothing_is_stored_unless_it_is_on(path):
    for state in ("off", "unlinked"):
        trace, stores = run_modelled(path, WRAPPING, ONE, WARP, state=state, drain_every=None)
        assert (stores, trace.kept) == (0, 0)


SCENES = [
    ranges_and_payloads,
    times_finer_than_the_timer,
    identities,
    divergence,
    wraps_while_it_is_drained,
    overflows_keep_the_newest,
    many_warps_in_each_slot,
    waits,
    calls_and_an_exit_inside_one,
    a_warp_that_stops_is_still_known,
    filters,
    nothing_is_stored_unless_it_is_on,
]


@pytest.mark.parametrize("scene", SCENES)
def test_the_probes(tmp_path, scene):
    scene(tmp_path / "r")


MUTATIONS = {
    "words swapped": ("store", "%kt_low, %kt_high", "%kt_high, %kt_low", ranges_and_payloads),
    "cursor counts down": ("publish", "add.u32", "sub.u32", wraps_while_it_is_drained),
    "no wrap": (
        "attach",
        "%kt_mask, %kt_r3, 1",
        "%kt_mask, 0x100000, 1",
        overflows_keep_the_newest,
    ),
    "no lap tag": ("lead", "%kt_cursor, ${LAP_FACTOR}", "0, 0", wraps_while_it_is_drained),
    "every lane leads": ("lead", "%kt_r1, 0, ${among}", "0, 0, ${among}", divergence),
    "lanes miscounted": ("lead", "popc.b32 %kt_r0, %kt_r0", "mov.u32 %kt_r0, 32", divergence),
    "side rings shared": ("attach", "${LANES}, %kt_r1", "${LANES}, 1", divergence),
    "slots collide": ("attach", "%kt_r0, %smid", "%kt_r0, 0", identities),
    "block y and z mixed": (
        "identify",
        "%kt_r1, 0x10000, %kt_r0",
        "%kt_r0, 0x10000, %kt_r1",
        identities,
    ),
    "ticks too coarse": ("clock", "${TICK_SHIFT}", "6", ranges_and_payloads),
    "no cycles": ("event", "${CYCLE_MASK}", "0", times_finer_than_the_timer),
    "halves swapped": (
        "hold64",
        "low, %kt_payload_high",
        "high, %kt_payload_low",
        ranges_and_payloads,
    ),
    "clears records": ("clear_ahead", "%kt_cursor, 31", "%kt_cursor, -32", identities),
    "trailer overwritten": ("skip_trailer", "${TRAILER_BYTES}", "0", identities),
    "stale after a call": ("reload", "%kt_cursor, [", "%kt_r0, [", calls_and_an_exit_inside_one),
    "wait starts late": ("keep_tick", "%kt_tick", "%kt_resumed", waits),
    "warp not announced": ("announce", "%kt_who}", "0}", a_warp_that_stops_is_still_known),
    "filter off by one": ("within", "setp.le", "setp.lt", filters),
    "records while off": (
        "attach",
        "%kt_on, %kt_r3, 0",
        "%kt_on, 1, 0",
        nothing_is_stored_unless_it_is_on,
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_wrong_probe_is_caught(tmp_path, monkeypatch, mutation):
    name, right, wrong, scene = MUTATIONS[mutation]
    text = read_sequences("probes.ptx")[name].template
    assert right in text
    monkeypatch.setitem(read_sequences("probes.ptx"), name, Template(text.replace(right, wrong)))
    with pytest.raises(AssertionError):
        scene(tmp_path / "r")
