"""Blame at barriers, and what to fix: on real recordings, and on made-up ones for the edges."""

import itertools
import json

import pytest

import kerntrace
from kerntrace.analysis import meetings as meetings_module
from kerntrace.analysis.occupancy import block_limits
from kerntrace.analysis.warp_groups import group_warps
from kerntrace.compiler.occupancy import resident_blocks
from kerntrace.recording.format import ActivityKind, KernelInfo, ModuleInfo
from kerntrace.recording.sites import RESUME, Kind, Site
from kerntrace.ring_layout import FIRST_SITE
from tests.support.commands import DATA, cli_in_process
from tests.support.reading import coverage_of, in_small_steps
from tests.support.rows import rows
from tests.support.synthetic import ALL, Rings
from tests.support.trace_processor import open_trace

TO_LATECOMERS = """
select a.name as wait, p.name as waiting, q.name as late, b.ts <= a.ts + a.dur + 32 as is_meanwhile
from flow join slice a on slice_out = a.id join slice b on slice_in = b.id
join slice p on a.parent_id = p.id join slice q on b.parent_id = q.id"""
US = 1024  # nearly, and a whole number of the timer's steps


def summary(path):
    return json.loads(cli_in_process("summary", path, "--json", cwd=DATA).stdout)


def saved(rings, tmp_path, **options):
    rings.save(tmp_path / "r", **options)
    return summary(tmp_path / "r")


def causes(found):
    return [each["cause"] for each in found["findings"]]


def meetings(work_of, count=20, blocks=4, release=32, inside=None):
    """Blocks of four warps meet `count` times, each warp after `work_of(warp, turn)` of work."""
    rings = Rings(auto=True)
    for block in range(blocks):
        warps = [
            rings.warp(0, slot=4 * block + at, block=(block, 0, 0), warp=at) for at in range(4)
        ]
        now = 0
        for turn in range(count):
            arrivals = [now + work_of(index, turn) for index in range(4)]
            for warp, at in zip(warps, arrivals, strict=True):
                if inside:
                    warp.begin(inside, now + 32).end(inside, at - 32)
                warp.wait("barrier", at, max(arrivals) + release)
            now = max(arrivals) + release
        for warp in warps:
            warp.exit(now + 32)
    return rings


def slow(late):
    return lambda warp, turn: 5 * US if warp in late else US


def test_blame_names_the_planted_warp_in_every_barrier_of_a_real_kernel():
    for name, kernel, place, since, barriers in [
        ("waits", "imbalance", "waiting.py:22", "waiting.py:20", 16),
        ("before", "normalise", "normalise.py:34", "normalise.py:28", 264),
    ]:
        kernels = {each["name"]: each for each in summary(DATA / f"{name}.v2.ktrace")["kernels"]}
        (blame,) = kernels[kernel]["blame"]
        expected = {"place": place, "since": since, "barriers": barriers, "warp": 0, "share": 1}
        assert {key: blame[key] for key in expected} == expected


@pytest.mark.parametrize(("name", "line", "count"), [("waits", 22, 16), ("before", 34, 264)])
def test_perfetto_has_an_arrow_to_the_planted_warp(tmp_path, name, line, count):
    cli_in_process("export", DATA / f"{name}.v2.ktrace", "-o", "t.pftrace", cwd=tmp_path)
    with open_trace(tmp_path / "t.pftrace") as processor:
        arrows = [row[1:] for row in processor.rows(TO_LATECOMERS) if f":{line})" in row[0]]
    assert len(arrows) == count
    for waiting, late, is_meanwhile in arrows:
        assert (late, is_meanwhile) == (waiting.rpartition(" ")[0] + " 0", 1)


def test_a_block_that_is_drawn_in_part_has_no_arrows(tmp_path):
    meetings(slow({2})).save(tmp_path / "r.ktrace")
    cli_in_process("export", "r.ktrace", "--max-slices=150", cwd=tmp_path)
    with open_trace(tmp_path / "r.pftrace") as processor:
        late = [row[2] for row in processor.rows(TO_LATECOMERS)]
    assert late == ["block 0 warp 2"] * 20


def test_a_real_fix_saves_no_more_than_the_bound_and_loses_the_finding():
    before, after = (summary(DATA / f"{name}.v2.ktrace") for name in ("before", "after"))
    (finding,) = before["findings"]
    assert (finding["cause"], finding["place"]) == ("uneven warps", "normalise.py:34")
    was, now = (
        next(row["total_ns"] for row in each["gpu_time"] if row["name"] == "normalise")
        for each in (before, after)
    )
    assert was - now <= finding["bound_ns"] < 3 * (was - now)
    assert after["findings"] == []


@pytest.mark.parametrize("in_steps", [False, True])
def test_blame_says_where_the_late_warp_was(tmp_path, monkeypatch, in_steps):
    if in_steps:
        in_small_steps(monkeypatch)
    found = saved(meetings(slow({2}), inside="b"), tmp_path, drains=range(0, 100 * US, 7 * US))
    (blame,) = found["kernels"][0]["blame"]
    expected = {"warp": 2, "share": 1, "barriers": 80, "late_ns": 4 * US, "inside": "b"}
    assert {key: blame[key] for key in expected} == expected
    assert found["findings"][0]["bound_ns"] == pytest.approx(20 * 4 * US, rel=0.01)


def test_a_large_launch_is_judged_by_a_part(tmp_path, monkeypatch):
    monkeypatch.setattr(meetings_module, "_MOST_SLICES", 200)
    (blame,) = saved(meetings(slow({2})), tmp_path)["kernels"][0]["blame"]
    assert (blame["warp"], blame["share"], blame["barriers"]) == (2, 1, 40)


def test_warps_that_take_turns_at_being_late_are_no_finding(tmp_path):
    found = saved(meetings(lambda warp, turn: 5 * US if warp == turn % 4 else US), tmp_path)
    assert found["kernels"][0]["blame"][0]["share"] == 0.25
    assert causes(found) == []


@pytest.mark.parametrize(
    "rings",
    [meetings(slow({1, 2})), meetings(slow({2}), release=9 * US)],
    ids=["a tie", "all wait for one that only arrives"],
)
def test_nobody_is_blamed_on_a_guess(tmp_path, rings):
    found = saved(rings, tmp_path)
    assert (found["kernels"][0]["blame"], causes(found)) == ([], [])


def test_a_block_that_lost_records_is_not_judged(tmp_path):
    def spoil(ring, position, word):
        return word ^ 1 << 63 if (ring, position) == (32, 9) else word

    found = saved(meetings(slow({2})), tmp_path, spoil=spoil)
    (blame,) = found["kernels"][0]["blame"]
    assert (found["lost"] > 0, blame["warp"], blame["share"], blame["barriers"]) == (True, 2, 1, 60)


def test_groups_by_code_are_the_roles_that_a_real_kernel_names():
    coverage = coverage_of(path := DATA / "pipeline.v1.ktrace")
    launch = meetings_module.read_last_launch(coverage, coverage.survey.launches["kernel"][0])
    groups = {
        tuple(each.warps): each.shares for each in group_warps(coverage.survey.catalog, launch)
    }
    named = set(rows(kerntrace.load(path).warps, "warp", "role"))
    for row in summary(path)["kernels"][0]["rows"]:
        members = tuple(sorted(warp for warp, role in named if role == row["role"]))
        if row["kind"] == "range":
            assert groups[members][row["name"]] == pytest.approx(row["self_share"])
    assert len(groups) == 3


@pytest.mark.parametrize("first_kind", ["async copy", "mbarrier"])
def test_warps_that_wait_elsewhere_are_a_role(tmp_path, first_kind):
    rings = Rings(auto=True)
    for index, kind in enumerate([first_kind, *["mbarrier"] * 3]):
        rings.warp(0, slot=index, warp=index).wait(kind, 0, US if index else 3 * US).exit(4 * US)
    found = [each["evidence"] for each in saved(rings, tmp_path)["kernels"][0]["inferred_roles"]]
    expected = [
        "Warp 0, a role by the code that ran: 75% in async copy wait (k.cu:60)",
        "Warps 1-3, a role by the code that ran: 25% in mbarrier wait (k.cu:61)",
    ]
    assert found == (expected if first_kind == "async copy" else [])


def blocks_of(lengths, beside=False):
    """One block on each of as many SMs, of four."""
    rings = Rings()
    for sm, ns in enumerate(lengths):
        rings.warp(0, slot=4 * sm, block=(sm, 0, 0)).exit(ns)
    if beside:
        rings.act(ActivityKind.KERNEL, "other", 0, max(lengths))
    return rings


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([20 * US] * 3 + [50 * US], [("a tail", 30 * US)]),
        ([20 * US] * 3 + [21 * US], []),
        ([40 * US], [("too few SMs", 30 * US)]),
        ([4 * US], []),
    ],
)
def test_idle_sms_are_found_with_their_bound(tmp_path, lengths, expected):
    found = saved(blocks_of(lengths), tmp_path)["findings"]
    assert [(each["cause"], each["bound_ns"]) for each in found] == [
        (cause, pytest.approx(ns, abs=64)) for cause, ns in expected
    ]


def test_a_part_filled_last_wave_is_told_from_a_slow_block(tmp_path):
    for last_ns, is_wave in [(20 * US, True), (60 * US, False)]:
        rings = blocks_of([20 * US] * 4)
        rings.warp(20 * US, block=(4, 0, 0)).exit(20 * US + last_ns)
        (finding,) = saved(rings, tmp_path)["findings"]
        assert ("5 like blocks do not divide among 4 SMs" in finding["evidence"]) == is_wave


def loading(resident, waves=1, count=40, load_ns=320, rest_ns=96, warps=4, **shape):
    """On each of four SMs, `resident` blocks at a time each wait for `count` loads."""
    sites = [Site(Kind.WAIT, "load", "k.cu", 9), RESUME]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k", 10, 10, [])], sites)])
    rings.slots_per_sm, period, blocks = 64, load_ns + rest_ns, 4 * resident * waves
    for block, index in itertools.product(range(blocks), range(warps)):
        wave, place = divmod(block, 4 * resident)
        start, slot = wave * count * period, place % 4 * 64 + place // 4 * warps + index
        warp = rings.warp(start, slot=slot, block=(block, 0, 0), warp=index)
        for at in range(start, start + count * period, period):
            warp.wait("load", at, at + load_ns)
        warp.exit(start + count * period)
    shape = {"grid": (blocks, 1, 1), "block": (32 * warps, 1, 1), "registers": 32, **shape}
    rings.act(ActivityKind.KERNEL, "k", 0, waves * count * period, amount=1, **shape)
    return rings


@pytest.mark.parametrize(
    ("rings", "cause"),
    [
        (loading(2, 2, shared_bytes=100_000), "100,000 bytes of shared memory a block leave room"),
        (loading(2, 2, registers=200), "200 registers a thread leave room for 2 blocks of 4 warps"),
        (loading(2), "a grid of 8 blocks gives it 2 blocks of 4 warps"),
    ],
    ids=["shared memory", "registers", "grid"],
)
def test_low_occupancy_is_found_with_its_cause(tmp_path, rings, cause):
    found = saved(rings, tmp_path)
    (finding,) = found["findings"]
    assert (finding["cause"], finding["place"]) == ("low occupancy", "k.cu:9")
    assert finding["evidence"].startswith(f"An SM holds 8.0 of its 64 warps on average, as {cause}")
    assert finding["bound_ns"] == pytest.approx(found["gpu_time"][0]["total_ns"] * 7 / 8, rel=0.01)


@pytest.mark.parametrize(
    "rings", [loading(8), loading(2, 8)], ids=["enough warps", "no limit explains so few"]
)
def test_loads_one_after_another_are_found_with_their_bound(tmp_path, rings):
    found = saved(rings, tmp_path)
    (finding,) = found["findings"]
    assert (finding["cause"], finding["place"]) == ("exposed load latency", "k.cu:9")
    assert "77% of their time, 320 ns at a go. A warp waits for 40," in finding["evidence"]
    assert finding["bound_ns"] == pytest.approx(found["gpu_time"][0]["total_ns"] / 1.3, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"resident": 2, "load_ns": 1280},
        {"resident": 2, "load_ns": 64, "rest_ns": 32, "count": 120},
        {"resident": 2, "rest_ns": 1280},
        {"resident": 2, "count": 8},
        {"resident": 8, "count": 2, "waves": 16},
    ],
    ids=["memory is the limit", "hits", "mostly other work", "a short launch", "two loads a warp"],
)
def test_loads_that_show_no_cure_are_no_finding(tmp_path, options):
    assert causes(saved(loading(**options), tmp_path)) == []


def test_hits_that_are_seldom_held_up_are_no_finding(tmp_path):
    sites = [Site(Kind.WAIT, "load", "k.cu", 9), RESUME]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k", 10, 10, [])], sites)])
    for sm in range(4):
        warp, now = rings.warp(0, slot=4 * sm, block=(sm, 0, 0)), 0
        for ns in ([64] * 9 + [704]) * 10:
            warp.wait("load", now, now + ns)
            now += ns + 32
        warp.exit(now)
    found = saved(rings, tmp_path)
    assert (found["kernels"][0]["waits"][0]["mean_ns"], causes(found)) == (128, [])


def test_loads_that_other_work_can_hide_are_no_finding(tmp_path):
    rings = loading(2)
    rings.act(ActivityKind.KERNEL, "other", 0, 20 * US)
    assert causes(saved(rings, tmp_path)) == []


def test_the_limits_on_blocks_are_nvidias():
    shapes = (1, 3, 4, 8, 12, 32), (16, 32, 33, 64, 72, 168, 255), (0, 7000, 32_300, 115_713)
    for warps, registers, shared in itertools.product(*shapes):
        ours = min(64 // warps, *block_limits(warps, registers, shared).values())
        assert ours == resident_blocks("sm_90", 32 * warps, registers, 1, 0, shared)


def test_sms_that_other_work_can_use_are_no_finding(tmp_path):
    assert causes(saved(blocks_of([40 * US], beside=True), tmp_path)) == []


@pytest.mark.parametrize(("gap", "is_found"), [(8000, True), (100, False), (10**7, False)])
def test_only_many_short_gaps_are_a_finding(tmp_path, gap, is_found):
    rings = Rings()
    for at in range(0, 21 * (2000 + gap), 2000 + gap):
        rings.act(ActivityKind.KERNEL, "small", at, at + 2000)
    found = [(each["cause"], each["bound_ns"]) for each in saved(rings, tmp_path)["findings"]]
    assert found == [("gaps between launches", 20 * gap)] * is_found


@pytest.mark.parametrize(
    ("name_of", "gap_of"),
    [(lambda at: f"k{at // 10}", lambda at: 8000), (lambda at: "k", lambda at: 700_000 * (at < 3))],
    ids=["many kernels, each a few times", "only as a loop begins"],
)
def test_gaps_outside_a_loop_are_no_finding(tmp_path, name_of, gap_of):
    rings, now = Rings(), 0
    for at in range(100):
        rings.act(ActivityKind.KERNEL, name_of(at), now, now + 2000)
        now += 2100 + gap_of(at)
    assert causes(saved(rings, tmp_path)) == []


def test_a_helpers_waits_are_told_apart_by_the_caller_that_differs(tmp_path):
    inductor = "/cache/c" + "abcdefg234" * 5 + "q.py"
    chains = [(("pipe.h", 5), ("k.cu", line), ("k.cu", 90)) for line in (36, 45)]
    sites = [Site(Kind.WAIT, "mbarrier", "pipe.h", 16, callers=each) for each in chains]
    sites += [Site(Kind.WAIT, "barrier", inductor, 7, callers=(("k.cu", 90),)), RESUME]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k", 10, 10, [])], sites)])
    for index in range(3):
        rings.warp(0, slot=index, warp=index).raw(FIRST_SITE + index, US, ALL, [], False)
    hung = "\n".join(saved(rings, tmp_path)["unfinished"])
    for warp, place in enumerate(["pipe.h:16 from k.cu:36", "pipe.h:16 from k.cu:45"]):
        assert f"warp {warp}: in mbarrier wait ({place})" in hung
    assert "warp 2: in barrier wait (<inductor>:7)" in hung
