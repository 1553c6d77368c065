"""Figures and verdicts from recordings that lack something. They say so, or are right anyway."""

import json
import re

import pytest

import kerntrace
from kerntrace.config import Auto, ProbeConfig
from kerntrace.recording.format import ActivityKind, KernelInfo, ModuleInfo, OwnWork
from kerntrace.recording.merge import read_recordings
from tests.support.commands import DATA, cli_in_process
from tests.support.synthetic import SITES, Rings, random_rings

GAP = 10**7


def launches(
    path, ns, *, count=7, timed=True, recorded=range(99), slots=(0, 4), marks=0, **options
):
    """Launches of two blocks. The one in slot 4 takes `ns`, and the other always 10 µs."""
    rings = options.pop("rings", None) or Rings()
    for grid in range(count):
        at, length = GAP * (grid + 1), ns + 100 * (grid % 3)
        if timed:
            shape = {"grid": (2, 1, 1), "block": (32, 1, 1), "registers": 20, "amount": grid + 1}
            rings.act(ActivityKind.KERNEL, "k", at - 500, at + length + 500, **shape)
        for slot in slots if grid in recorded else ():
            warp = rings.warp(at, slot=slot, block=(slot, 0, 0), grid=grid + 1)
            for step in range(marks):
                warp.mark("a", at + step)
            warp.exit(at + (length if slot else 10_000))
    rings.save(path, [GAP * grid + GAP * 3 // 2 for grid in range(count - 1)], **options)
    return path


def summary(path):
    return " ".join(cli_in_process("summary", path, cwd=path.parent).stdout.split())


def diff(tmp_path, *arguments, status):
    return cli_in_process("diff", *arguments, cwd=tmp_path, status=status).stdout


@pytest.mark.parametrize(("timed", "status"), [(True, 1), (False, 3)])
def test_a_tenfold_slowdown_never_passes_as_partial_launches(tmp_path, timed, status):
    lossy = {"timed": timed, "marks": 100, "capacity": 32}
    both = (launches(tmp_path / f"{ns}", ns, **lossy) for ns in (100_000, 1_000_000))
    text = diff(tmp_path, *both, "--fail-above=5", status=status)
    assert ("Over 5%: k, launch, by 89" if timed else "Cannot be judged: k, launch") in text


def test_one_launch_cannot_be_judged(tmp_path):
    both = [launches(tmp_path / f"{ns}", ns, count=1) for ns in (100_000, 200_000)]
    assert "the noise is unknown" in diff(tmp_path, *both, "--fail-above=5", status=3)
    diff(tmp_path, *both, status=0)


def test_a_slowdown_that_drowns_in_noise_cannot_be_judged(tmp_path):
    rings = Rings()
    for grid, ns in enumerate((100_000, 2_000_000), 1):
        rings.warp(GAP * grid, grid=grid).exit(GAP * grid + ns)
    rings.save(tmp_path / "after")
    before = launches(tmp_path / "before", 100_000)
    assert "by less than the noise" in diff(tmp_path, before, "after", "--fail-above=5", status=3)


def test_a_kernel_that_lost_every_record_cannot_be_judged(tmp_path):
    both = launches(tmp_path / "a", 100_000), launches(tmp_path / "b", 10**6, recorded=())
    diff(tmp_path, *both, "--fail-above=5", status=3)


def test_with_some_sms_the_times_are_cuptis(tmp_path):
    some = {"slots": [0], "config": ProbeConfig(sms=((0, 0),))}
    both = [launches(tmp_path / f"{ns}", ns, **some) for ns in (499_000, 409_000)]
    assert re.search(r"launch +500 µs +410 µs +-18\.0%", diff(tmp_path, *both, status=0))
    text = summary(both[0])
    assert "k: 7 launches of 500 µs, 7 of 14 warps" in text
    assert ("runs on" in text, "recorded on 1 of 4 SMs" in text) == (False, True)


def test_launches_that_left_no_warps_still_count(tmp_path):
    path = launches(tmp_path / "r", 511_000, recorded=range(1, 7))
    text = summary(path)
    assert "k: 7 launches of 512 µs, 12 of 14 warps" in text
    assert "rest on 85.7% of its 14 warps" in text
    assert "CUPTI timed 1 launch of traced kernels that left no warps, so they ran without" in text
    found = json.loads(cli_in_process("summary", path, "--json", cwd=tmp_path).stdout)
    assert found["unseen"] == [{"name": "k", "launches": 1, "of_launches": 7, "mean_ns": 512_000}]


def test_a_share_is_never_rounded_up(tmp_path):
    assert "rest on 42.8% of its" in summary(launches(tmp_path / "r", 511_000, recorded=range(3)))


def test_a_kernel_with_no_warps_at_all_is_named(tmp_path):
    assert "7 of 7 of k (512 µs each)" in summary(launches(tmp_path / "r", 511_000, recorded=()))
    kernels = [KernelInfo(name, 10, 20, []) for name in ("k", "overwritten")]
    rings = Rings(modules=[ModuleInfo(1, kernels, SITES)])
    rings.warp(0, kernel=2).exit(100)
    text = summary(
        launches(tmp_path / "s", 50_000, timed=False, marks=40, capacity=32, rings=rings)
    )
    assert "may have lost them all: overwritten" in text
    assert "k: at least 7 launches of at least" in text
    assert "rest on an unknown share of its warps" in text


def test_an_autotuners_trials_are_not_missed(tmp_path):
    rings, name = Rings(), OwnWork.TUNING.value
    rings.names[name] = OwnWork.TUNING.name_id
    rings.act(ActivityKind.HOST_RANGE, name, GAP // 2, GAP * 7 // 2)
    text = summary(launches(tmp_path / "r", 511_000, recorded=range(3, 7), rings=rings))
    assert "k: 4 launches of 511 µs, 8 warps" in text
    assert ("left no warps" in text, "host range" in text) == (False, False)


def test_no_bound_is_claimed_for_the_tracers_share(tmp_path):
    assert "own share" not in summary(launches(tmp_path / "r", 50_000))


@pytest.mark.parametrize("place", [300, 2127, 3000, 20_000])
def test_damage_never_reads_as_nothing_lost(tmp_path, place):
    whole, data = (
        kerntrace.load(DATA / "flood.v1.ktrace"),
        bytearray((DATA / "flood.v1.ktrace").read_bytes()),
    )
    data[place] ^= 0x55
    (tmp_path / "r").write_bytes(data)
    assert re.search("lost (an unknown number|at least [1-9])", summary(tmp_path / "r"))
    assert (whole.lost_is_exact, kerntrace.load(tmp_path / "r").lost_is_exact) == (True, False)


def test_damage_is_not_blamed_on_the_ring(tmp_path):
    rings = random_rings(3, tidy=True)
    sizes = rings.save(tmp_path / "r", [rings.end_ns // 3, rings.end_ns // 2])
    data = bytearray((tmp_path / "r").read_bytes())
    data[sizes[1] - 3] ^= 1
    (tmp_path / "r").write_bytes(data)
    trace = kerntrace.load(tmp_path / "r")
    assert (trace.lost > 0, [note for note in trace.notes if "ring fill" in note]) == (True, [])


def test_advice_on_rings_has_a_size_and_fits_the_kernel(tmp_path):
    def advice(rings, capacity):
        rings.save(tmp_path / "r", capacity=capacity)
        return kerntrace.load(tmp_path / "r").notes[0].partition("drained. ")[2]

    waits = Rings(
        auto=True,
        modules=[
            ModuleInfo(
                1, [KernelInfo("k", 1, 1, [])], Rings(auto=True).modules[0].sites[len(SITES) :]
            )
        ],
    )
    marks = Rings()
    waiting, marking = waits.warp(0), marks.warp(0)
    for step in range(10_000):
        waiting.wait("barrier", 100 * step, 100 * step + 50)
        marking.mark("a", 100 * step)
    # 20,001 records need main rings of 256 KiB: for 16 slots, 4 MiB, and 2 MiB of side rings.
    assert advice(waits, 64) == (
        "A ring size of 6M would have held them; or record less, with --blocks or --kernel, or "
        "--auto=warps"
    )
    assert re.fullmatch("A ring size of 3M .* or fewer markers in inner loops", advice(marks, 64))


def test_a_merges_notes_do_not_depend_on_the_order(tmp_path):
    paths = []
    for name, auto in (("a", Auto.OFF), ("b", Auto.WAITS)):
        rings = Rings()
        rings.act(ActivityKind.KERNEL, f"library_{name}", 0, 100)
        config = ProbeConfig((name, "lib*"), auto=auto)
        paths.append(launches(tmp_path / name, 50_000, rings=rings, config=config))
    notes = [kerntrace.Trace(read_recordings(each)).notes for each in (paths, paths[::-1])]
    assert notes[0] == notes[1]
    assert any("ran untouched" in note and "library_b" in note for note in notes[0])
