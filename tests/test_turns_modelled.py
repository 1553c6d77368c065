"""Probes that take turns, on both routes, in the models of a warp."""

import pytest

from kerntrace import ring_layout
from kerntrace.compiler.ptx.instrument import instrument
from kerntrace.compiler.ptx.reader import read_ptx
from kerntrace.compiler.sass.build import probe_cubin
from kerntrace.config import Auto, ProbeConfig
from tests.support.cubins import built, small
from tests.support.modelled_run import GEOMETRY, Machine, run_modelled
from tests.support.rows import count
from tests.support.sass_model import ModelledCubin
from tests.test_probes_modelled import ptx

pytestmark = pytest.mark.usefixtures("remembered_tools")

CONFIG = ProbeConfig(auto=Auto.WARPS, takes_turns=True)
SOURCES = {
    "few registers": "KERNEL(k) { out[0] = 1; }",
    "many": """KERNEL(k) {
        unsigned held[12];
        for (int i = 0; i < 12; ++i) held[i] = in[I + i * n];
        for (int i = 0; i < 12; ++i) out[I + i * n] = held[i] * held[11 - i];
    }""",
}
WARP_BYTES, ENOUGH = 5 * ring_layout.RECORD_BYTES, 170


@pytest.fixture(params=["ptx", *SOURCES])
def launch(request, tmp_path):
    def run(warps, **options):
        arguments = (warps, 1, 1), (32, 1, 1)
        if request.param == "ptx":
            return run_modelled(tmp_path / "k", ptx("ret;"), *arguments, config=CONFIG, **options)[
                0
            ]
        model = ModelledCubin(probe_cubin(small(SOURCES[request.param]), CONFIG))
        return model.run(tmp_path / "k", "k", *arguments, **options)[0]

    return run


@pytest.mark.parametrize("state", ["second SM's turn", "second SM is kept"])
@pytest.mark.parametrize("drain_every", [0, 7])
def test_only_the_sms_whose_turn_it_is_are_recorded(launch, state, drain_every):
    trace = launch(12, state=state, drain_every=drain_every)
    assert (trace.lost, count(trace.warps, "sm", "status")) == (0, {(1, "complete"): 6})


@pytest.mark.parametrize(
    ("state", "share"), [("marked", 7 / 8), ("marked, each warp a launch", 1 / 2)]
)
def test_a_crowded_ring_stops_the_recording(launch, state, share):
    trace = launch(ENOUGH, state=state, drain_every=0)
    in_each_slot = int(share * GEOMETRY.main_bytes) // WARP_BYTES + 1
    assert trace.lost == 0
    assert count(trace.warps, "status") == {"complete": in_each_slot * GEOMETRY.slots}


def test_without_marks_it_goes_on(launch):
    trace = launch(ENOUGH, drain_every=0)
    assert (trace.lost > 0, trace.kept + trace.lost) == (True, 5 * ENOUGH)


def test_a_stale_mark_stops_nothing(launch, monkeypatch):
    load, reads = Machine.load, set()

    def load_through_a_cache(machine, address, size):
        in_row = (address - machine.rings.table_address) % ring_layout.ROW_BYTES
        if in_row == ring_layout.MARK_AT:
            reads.add(machine.cycles)
            if len(reads) % 2:
                return (1 << 32) - 999
        return load(machine, address, size)

    monkeypatch.setattr(Machine, "load", load_through_a_cache)
    trace = launch(12, state="marked", drain_every=0)
    assert (trace.lost, len(trace.warps), len(reads)) == (0, 12, 2 * 12)


def test_a_wgmma_kernel_takes_turns(tmp_path):
    model = ModelledCubin(probe_cubin(built("triton_attention"), CONFIG))
    shape = (8, 1, 1), (32, 1, 1)
    trace, _, _ = model.run(tmp_path / "k", "attention", *shape, state="second SM's turn")
    assert set(count(trace.warps, "sm", "status")) == {(1, "complete")}


def test_a_kernel_whose_callee_records_takes_none():
    texts = ptx("call helper;", "mark inner\nret;"), ptx("call helper;")
    assert ["ld.volatile" in instrument(read_ptx(each), config=CONFIG).ptx for each in texts] == [
        False,
        True,
    ]
