"""What the report on a hang says of mbarriers: through the model of a warp, and from their bits."""

import math

import numpy as np
import pytest

from kerntrace import ring_layout
from kerntrace.recording.format import Checkpoint, remove_lap_tags
from kerntrace.recording.mbarriers import Due, MbarrierReading
from kerntrace.reports.post_mortem import post_mortem
from tests.support import sass_model
from tests.support.cubins import listings, probed, small, squeezed
from tests.support.reading import survey_of
from tests.support.sass_model import ModelledCubin, SassWarp
from tests.support.synthetic import SITES, Rings
from tests.test_machine_code_modelled import check_every_kernel

pytestmark = pytest.mark.usefixtures("remembered_tools")

SPINS = """\
#define AWAIT(address, parity) asm volatile("{ .reg .pred p; AGAIN:" \\
    "mbarrier.try_wait.parity.shared.b64 p, [%0+24], %1; @!p bra AGAIN; }" \\
    :: "r"(address), "r"(parity) : "memory")
KERNEL(by_lane) { AWAIT(8 * threadIdx.x, threadIdx.y); out[I] = in[I] * in[I + n] + in[I + 9]; }
KERNEL(uniform) { AWAIT(n, 0); out[I] = in[I] * in[I + n] + in[I + 9]; }"""


def bits(phase, arrivals, of_arrivals, due_bytes):
    counts = -arrivals % 2**20 << 43 | -of_arrivals % 2**20 << 1
    return phase << 63 | counts | -due_bytes % 2**21 << 21


@pytest.mark.parametrize("how", ["", "uniform", "ordinary"])
def test_readings_leave_a_kernel_and_its_records_as_they_are(how, tmp_path, monkeypatch):
    result = squeezed(small(SPINS), how, monkeypatch, reads_mbarriers=True)
    check_every_kernel(result, tmp_path / "m.ktrace", diverges=True)
    for _, code in listings(result.image):
        assert any("SYNCS.LD" in each.text for each in code) == (how != "ordinary")


def test_a_run_that_does_not_watch_for_hangs_reads_none():
    for _, code in listings(probed(small(SPINS)).image):
        assert not any("SYNCS.LD" in each.text for each in code)


@pytest.mark.parametrize(("how", "name"), [("", "by_lane"), ("uniform", "uniform")])
def test_the_report_has_each_warps_last_reading(how, name, tmp_path, monkeypatch):
    def mbarrier_at(warp, _):
        """Three of its four arrivals come long after the wait began."""
        return np.uint64(bits(warp.last_try[1] >> 31, 1 if len(warp.steps) > 100 else 4, 4, 4096))

    monkeypatch.setattr(sass_model, "_MAX_STEPS", 200)
    monkeypatch.setattr(SassWarp, "tries", math.inf)
    monkeypatch.setattr(SassWarp, "mbarrier_at", mbarrier_at)
    model = ModelledCubin(squeezed(small(SPINS), how, monkeypatch, reads_mbarriers=True))
    trace, warps = model.hang(tmp_path / "m.ktrace", name, (96, 1, 1))
    assert (trace.lost, trace.kept) == (0, 2 * 3)  # a start and a wait each
    assert [line.partition("; ")[2] for line in post_mortem(trace._survey)][1:] == [
        f"awaits parity {phase >> 31} of the mbarrier at {address & 0x3FFF8:#x}, which lacks 1 of "
        "4 arrivals and 4,096 bytes"
        for address, phase in (each.last_try for each in warps)
    ]


@pytest.mark.parametrize("log2", range(8, ring_layout.MAX_RING_BYTES.bit_length()))
def test_a_reading_and_a_record_are_never_taken_for_each_other(log2):
    def read_as(fields, laps_later):
        written = np.array([fields << 32 | 1], np.uint64)
        return remove_lap_tags(written, np.array([laps_later << log2 - 3]))[0]

    for fields in (ring_layout.READING, ring_layout.READING_END - 1):
        assert all(read_as(fields, laps) >> ring_layout.LAP_SHIFT for laps in (0, -1))
    for fields in (0, ring_layout.READING - 1):
        assert not ring_layout.READING <= read_as(fields, 1) < ring_layout.READING_END


@pytest.mark.parametrize(
    ("word", "due"),
    [
        ((0x100000 - 4) << 11 << 32 | (0x100000 - 4) << 1, Due(4, 4, 0)),  # as ptxas initialises it
        (bits(0, 0, 1, 2**20 - 1), Due(0, 1, 2**20 - 1)),
        (bits(0, 1, 1, -16), Due(1, 1, -16)),
        (bits(1, 1, 1, 0), None),  # the phase is over
        (bits(0, 0, 1, 0), None),
        (bits(0, 5, 4, 0), None),
        (bits(0, 1, 1, 0) | 1 << 42, None),
        (0, None),
    ],
)
def test_only_plausible_bits_are_given_a_meaning(word, due):
    assert MbarrierReading(0, 0, 0, 0, word).due == due


def test_a_reading_counts_only_for_the_wait_that_took_it(tmp_path):
    rings, site = Rings(auto=True), ring_layout.FIRST_SITE + len(SITES) + 1
    for warp in range(5):
        rings.warp(0, slot=warp, warp=warp).wait("mbarrier", 5000 if warp == 3 else 100)
    readings = (
        MbarrierReading(0, site, 0x400, 1, bits(1, 1, 1, -16)),
        MbarrierReading(1, site, 0x408, 0, 0),
        MbarrierReading(2, site - 1, 0x400, 0, bits(0, 1, 1, 0)),
        MbarrierReading(3, site, 0x400, 0, bits(0, 1, 1, 0)),  # before its wait was drained
    )
    rings.checkpoints = [Checkpoint(0, 10**9, mbarriers=readings, read_ns=2000)]
    rings.save(tmp_path / "r", [1000])
    _, *lines = post_mortem(survey_of(tmp_path / "r"))
    assert [(line.partition(":")[0], line.partition("; ")[2]) for line in lines] == [
        (
            "  block 0, warp 0",
            "awaits parity 1 of the mbarrier at 0x400, which lacks 1 of 1 arrival, and has had 16 "
            "bytes more than expected",
        ),
        ("  block 0, warp 1", "awaits parity 0 of the mbarrier at 0x408"),
        ("  block 0, warps 2-4", ""),
    ]
