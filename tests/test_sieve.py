"""A sifted recording reads as one in which the warps that were taken out never ran."""

import random

import pytest

import kerntrace
from kerntrace.device.sieve import Sieve, Sifted
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.writer import RecordingWriter
from kerntrace.ring_layout import Geometry
from tests.support.rows import count
from tests.support.synthetic import SITES, Rings

GEOMETRY = Geometry(sms=4, slots_per_sm=Rings.slots_per_sm, main_bytes=1024, side_bytes=256)
PICKED, OTHER = 1, 2
FIRST_AND_THIRD_SM = Sifted(PICKED, 0b0101)


def new_rings():
    return Rings(modules=[ModuleInfo(1, [KernelInfo(name, 1, 1, []) for name in "ko"], SITES)])


def random_warps(seed, *, leaves_out):
    """Two kernels' warps take turns in each slot. The last may still be running."""
    rng, rings = random.Random(seed), new_rings()
    for slot in range(GEOMETRY.slots):
        now = 0
        for number in range(last := rng.randint(1, 6)):
            kernel = rng.choice([PICKED, OTHER])
            is_out = leaves_out and kernel == PICKED and slot // GEOMETRY.slots_per_sm in (0, 2)
            identity = {"slot": slot, "block": (slot, number, 0), "grid": kernel, "kernel": kernel}
            warp = (new_rings() if is_out else rings).warp(now, **identity)
            for _ in range(rng.randrange(8)):
                warp.mark(rng.choice(["a", "s64"]), now := now + 320, bits=rng.getrandbits(64))
            if number + 1 < last or rng.random() < 0.7:
                warp.exit(now := now + 320)
            now += 320
    rings.end_ns = 20_000
    return rings


@pytest.fixture
def sifted(tmp_path):
    def save(rings, choice_at=lambda _: FIRST_AND_THIRD_SM, **options):
        sieve, add = Sieve(GEOMETRY), RecordingWriter.add_records

        def add_what_stays(writer, source, since_ns, pieces, records):
            pieces, records = sieve.sift(pieces, records, choice_at(since_ns))
            if len(pieces):
                add(writer, source, since_ns, pieces, records)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RecordingWriter, "add_records", add_what_stays)
            rings.save(tmp_path / "sifted", **options)
        return kerntrace.load(tmp_path / "sifted")

    return save


@pytest.mark.parametrize("seed", range(20))
def test_wherever_the_drain_cuts_in(sifted, seed, tmp_path):
    drains = sorted(random.Random(seed).sample(range(15_000), seed))
    random_warps(seed, leaves_out=True).save(tmp_path / "expected", drains)
    expected = kerntrace.load(tmp_path / "expected")
    trace = sifted(random_warps(seed, leaves_out=False), drains=drains)
    assert (trace.lost, trace.kept, trace.notes) == (0, expected.kept, expected.notes)
    assert trace.warps.to_pylist() == expected.warps.to_pylist()
    assert trace.marks.to_pylist() == expected.marks.to_pylist()


@pytest.mark.parametrize("is_sifted_at_first", [True, False])
def test_a_warp_is_whole_or_gone_though_the_choice_changes(sifted, is_sifted_at_first):
    rings = new_rings()
    rings.warp(0, grid=1).mark("a", 320).mark("a", 960).exit(1280)
    rings.warp(1600, grid=2).mark("b", 1920).exit(2240)
    choices = {True: FIRST_AND_THIRD_SM, False: Sifted()}
    trace = sifted(rings, lambda ns: choices[(ns < 700) == is_sifted_at_first], drains=[640])
    assert (trace.lost, count(trace.warps, "status")) == (0, {"complete": 1})
    assert count(trace.marks, "name") == ({"b": 1} if is_sifted_at_first else {"a": 2})


def test_a_loss_is_counted_even_on_an_sm_that_is_left_out(sifted):
    rings = new_rings()
    for number in range(10):
        rings.warp(1000 * number, block=(number, 0, 0)).exit(1000 * number + 500)
    trace = sifted(rings, capacity=14)
    assert (trace.lost, trace.kept) == (50 - 14, 4)
