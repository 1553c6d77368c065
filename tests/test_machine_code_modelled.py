"""Both bodies of real kernels, in a model of a warp. Each run also compares the two."""

import itertools
from collections import Counter

import pytest

from kerntrace.recording.sites import Kind
from tests.support import modelled_run
from tests.support.cubins import BUILDS, built, probed, small, squeezed
from tests.support.modelled_run import GRID_ID
from tests.support.rows import count, rows
from tests.support.sass_model import LOAD_NS, TRIES, ModelledCubin, SassWarp
from tests.support.warp_model import BLOCKED_NS

pytestmark = pytest.mark.usefixtures("remembered_tools")

ONE, WARP = (1, 1, 1), (32, 1, 1)
TIMED = """\
KERNEL(k) {
    const unsigned far = in[I];
    out[I] = far * far;
    __syncthreads();
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0;"
                 "@!p bra AGAIN; }" :: "r"(n) : "memory");
}"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ktrace"


def check_every_kernel(result, path, *, diverges):
    assert result.declined == {}
    model = ModelledCubin(result)
    for name, each in model.kernels.items():
        trace, paths, _ = model.run(path, name, (2, 1, 1), (40, 1, 1), diverges=diverges)
        assert paths, name
        assert (trace.lost, trace.notes) == (0, [])
        assert count(trace.warps, "status") == {"complete": len(paths)}
        # A stall is recorded each time that its instruction is reached, but for in a loop's
        # later trips.
        stalls = {site.offset // 16 for site in each.sites if site.kind is Kind.WAIT and site.load}
        reached = sum(at in stalls for steps in paths for at, _ in steps)
        firsts = sum(len(stalls.intersection(at for at, _ in steps)) for steps in paths)
        recorded = count(trace.waits, "kind")["load"]
        has_loop = any(len({at for at, _ in steps}) < len(steps) for steps in paths)
        assert (firsts if has_loop else reached) <= recorded <= reached, name


@pytest.mark.parametrize("name", BUILDS)
def test_a_kernel_does_the_same_with_its_probes(name, path):
    check_every_kernel(probed(built(name)), path, diverges=name != "nvrtc")


@pytest.mark.parametrize("how", ["uniform", "ordinary"])
def test_so_does_one_with_few_registers_to_spare(how, path, monkeypatch):
    check_every_kernel(squeezed(built("nvrtc"), how, monkeypatch), path, diverges=True)


@pytest.mark.parametrize("how", ["", "uniform", "ordinary"])
def test_waits_have_their_lines_and_lengths(how, path, monkeypatch):
    model = ModelledCubin(squeezed(small(TIMED, "-lineinfo"), how, monkeypatch))
    trace, _, _ = model.run(path, "k", ONE, (50, 1, 1))
    planted = {
        ("load", 3): LOAD_NS,
        ("barrier", 4): BLOCKED_NS,
        ("mbarrier", 5): TRIES * BLOCKED_NS,
    }
    found = rows(trace.waits, "kind", "line", "lanes", "status", "duration_ns")
    assert Counter(row[:4] for row in found) == {
        (*site, lanes, "complete"): 1 for site in planted for lanes in (32, 18)
    }
    for kind, line, *_, ns in found:
        assert ns == pytest.approx(planted[kind, line], abs=160)


def test_a_load_before_a_loop_is_awaited_once_and_not_in_every_trip(path):
    source = """KERNEL(k) {
        float value = __uint_as_float(in[I]);
        #pragma unroll 1
        do asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(value)); while (--n);
        out[I] = __float_as_uint(value);
    }"""
    model = ModelledCubin(probed(small(source)))
    (stall,) = (site.offset // 16 for site in model.kernels["k"].sites if site.load)
    trace, paths, _ = model.run(path, "k", (12, 1, 1), WARP)
    assert sum(at == stall for steps in paths for at, _ in steps) > len(paths) == 12
    assert trace.waits["duration_ns"].to_pylist() == [pytest.approx(LOAD_NS, abs=160)] * 12


@pytest.mark.parametrize("how", ["", "uniform"])
def test_each_warp_says_who_it_is(how, path, monkeypatch):
    model = ModelledCubin(squeezed(small(TIMED), how, monkeypatch))
    trace, _, _ = model.run(path, "k", (2, 3, 2), (5, 4, 4), drain_every=61)
    expected = itertools.product(range(2), range(3), range(2), range(3), [False])
    assert count(trace.warps, "block_x", "block_y", "block_z", "warp", "split") == Counter(expected)
    assert set(rows(trace.waits, "warp", "lanes")) == {(0, 32), (1, 32), (2, 16)}
    assert (trace.lost, set(rows(trace.launches, "kernel", "grid_id"))) == (0, {("k", GRID_ID)})


def test_what_overflows_is_counted_exactly(path):
    model = ModelledCubin(probed(small(TIMED)))
    whole, _, _ = model.run(path, "k", (60, 1, 1), (64, 1, 1), drain_every=61)
    kept = whole.kept
    assert (whole.lost, whole.waits.num_rows) == (0, 360)
    cut, _, _ = model.run(path.with_stem("cut"), "k", (60, 1, 1), (64, 1, 1), drain_every=0)
    assert cut.lost > 0
    assert cut.kept + cut.lost == kept


@pytest.mark.parametrize("how", ["", "uniform"])
def test_a_warp_that_is_switched_off_writes_only_padding(how, path, monkeypatch):
    model = ModelledCubin(squeezed(small(TIMED), how, monkeypatch))
    trace, paths, stores = model.run(path, "k", (2, 1, 1), (64, 1, 1), state="off")
    assert (len(paths), stores, trace.kept, trace.lost) == (4, 0, 0, 0)


@pytest.mark.parametrize("others_record", [False, True])
def test_a_wgmma_kernel_that_is_off_changes_body_only_with_its_whole_block(
    others_record, path, monkeypatch
):
    model, ran = ModelledCubin(probed(built("triton_attention"))), set()
    step = SassWarp._step
    monkeypatch.setattr(SassWarp, "others_record", others_record)
    monkeypatch.setattr(
        SassWarp, "_step", lambda warp, at, lanes: ran.add(at) or step(warp, at, lanes)
    )
    _, paths, stores = model.run(path, "attention", (8, 1, 1), WARP, state="off")
    assert (bool(paths), stores) == (True, 0)
    assert (model.kernels["attention"].copies[1] in ran) == others_record


@pytest.mark.parametrize("last", [0, 2, 3, 4, 31])
def test_whichever_lanes_exit_last_name_their_warp(last, path):
    """With the first four, one store writes all of its last records."""
    source = """KERNEL(k) {
        unsigned held[12];
        for (int i = 0; i < 12; ++i) held[i] = in[I + i * n];
        __syncthreads();
        for (int i = 0; i < 12; ++i) out[I + i * n] = held[i] * held[0];
        __syncthreads();
    }"""
    model = ModelledCubin(probed(small(source), "warps"))
    assert any("@!P" in each.text and "STG" in each.text for each in model._code["k", "second"])
    trace, _, _ = model.run(path, "k", (3, 2, 2), (33 + last, 1, 1), drain_every=61)
    expected = itertools.product(range(3), range(2), range(2), range(2), ["complete"])
    assert count(trace.warps, "block_x", "block_y", "block_z", "warp", "status") == Counter(
        expected
    )
    assert trace.lost == 0


def test_the_timer_may_wrap_between_the_reads_of_its_halves(path, monkeypatch):
    model = ModelledCubin(squeezed(small("KERNEL(k) { out[I] = in[I]; }"), "ordinary", monkeypatch))
    for before_wrap in range(LOAD_NS, LOAD_NS + 400, 4):  # as the wait ends
        monkeypatch.setattr(modelled_run, "TIMER_ORIGIN", (77 << 32) - before_wrap)
        trace, _, _ = model.run(path, "k", ONE, WARP)
        assert trace.waits["duration_ns"].to_pylist() == [pytest.approx(LOAD_NS, abs=160)]
