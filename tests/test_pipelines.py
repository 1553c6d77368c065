"""Which side of a pipeline a wait is on, from real compilers, and what is made of its times."""

import json
import re
from dataclasses import replace

import pytest

from examples import deadlock
from kerntrace.compiler.ptx import build
from kerntrace.config import Auto, ProbeConfig
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import RESUME, Kind, PipelineSide, Site
from kerntrace.ring_layout import FIRST_SITE
from tests.support import cubins, planted
from tests.support.commands import cli_in_process
from tests.support.compiling import source
from tests.support.synthetic import ALL, Rings

US = 1024
BOTH = """
#include <kerntrace.cuh>
extern "C" __global__ void k(float* out, unsigned barrier) {
    __shared__ float tile[64];
    asm volatile("{ .reg .pred p; A: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra A; }"
                 :: "r"(barrier) : "memory");
    BODY
}"""


def sites_of(text, route):
    if route == "ptx":
        return build.build_source(replace(source(text), config=ProbeConfig(auto=Auto.WAITS))).sites
    probed = cubins.probed(cubins.by_nvrtc(text, "-lineinfo", "-DKERNTRACE_MARKERS"))
    return [site for kernel in probed.kernels for site in kernel.sites]


@pytest.fixture(params=["ptx", "machine code"])
def sides_in(request, remembered_tools):
    """Each wait's line, as text, with its side."""
    return lambda text: {
        (text.splitlines()[site.line - 1].strip(), site.side)
        for site in sites_of(text, request.param)
        if site.name == "mbarrier"
    }


@pytest.mark.parametrize("text", [cubins.HOPPER_GEMM, deadlock.SOURCE, planted.SOURCE], ids=len)
def test_the_wait_for_empty_is_the_producers_and_that_for_full_the_consumers(sides_in, text):
    found = {(re.match(r"wait\((\w+)", line)[1], side) for line, side in sides_in(text)}
    assert found == {("empty", PipelineSide.PRODUCER), ("full", PipelineSide.CONSUMER)}


@pytest.mark.parametrize(
    "body",
    [
        "tile[threadIdx.x] = 1; __syncthreads(); *out = tile[3];",
        'KT_MARK("has a store that never happens", barrier); *out = 1;',
    ],
)
def test_a_wait_that_leads_to_both_or_neither_has_no_side(sides_in, body):
    assert [side for _, side in sides_in(BOTH.replace("BODY", body))] == [None]


def test_tritons_one_wait_is_a_consumers(remembered_tools):
    (kernel,) = cubins.probed(cubins.built("triton_tma")).kernels
    assert {site.side for site in kernel.sites if site.name == "mbarrier"} == {
        PipelineSide.CONSUMER
    }


def pipeline(tmp_path, producer_ns, consumer_ns, period=4 * US, hangs=False):
    """Warp 0 produces, and the other three consume, for 20 periods."""
    sides = {36: PipelineSide.PRODUCER, 45: PipelineSide.CONSUMER}
    sites = [Site(Kind.WAIT, "mbarrier", "k.cu", line, side=side) for line, side in sides.items()]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k", 10, 10, [])], [*sites, RESUME])])
    for slot in range(16):
        is_consumer = slot % 4 > 0
        warp = rings.warp(0, slot=slot, block=(slot // 4, 0, 0), warp=slot % 4)
        for at in range(0, 20 * period, period):
            warp.raw(FIRST_SITE + is_consumer, at, ALL, [], False)
            warp.event(Kind.RESUME, "", at + (consumer_ns if is_consumer else producer_ns))
        if hangs:
            warp.raw(FIRST_SITE + is_consumer, 20 * period, ALL, [], False)
        else:
            warp.exit(20 * period)
    rings.save(tmp_path / "r")
    return json.loads(cli_in_process("summary", "r", "--json", cwd=tmp_path).stdout)


@pytest.mark.parametrize(
    ("producer_ns", "reason"),
    [
        (0, "The producer does not keep up: warp 0 waits for room for 0% of its time"),
        (3 * US, "The producer has no stage left to fill"),
    ],
)
def test_a_starved_consumer_is_a_finding_with_the_reason(tmp_path, producer_ns, reason):
    (finding,) = pipeline(tmp_path, producer_ns, 2 * US)["findings"]
    assert (finding["cause"], finding["place"]) == ("a starved pipeline", "k.cu:45")
    assert finding["bound_ns"] == pytest.approx(20 * 2 * US, rel=0.01)
    waits = "warps 1-3 wait for data for 50% of their time, most at k.cu:45"
    assert finding["evidence"].startswith(f"The consumer starves: {waits}. {reason}")


def test_a_producer_that_is_held_back_is_said_but_is_no_finding(tmp_path):
    found = pipeline(tmp_path, 3 * US, 32)
    assert found["findings"] == []
    evidence = "The producer is held back: warp 0 waits for room for 75% of its time"
    assert found["kernels"][0]["pipeline"]["evidence"].startswith(evidence)
    assert evidence in cli_in_process("summary", "r", cwd=tmp_path).stdout


def test_the_probes_own_time_is_not_taken_for_starving(tmp_path):
    found = pipeline(tmp_path, 32, 32, period=96)
    assert (found["kernels"][0]["pipeline"], found["findings"]) == (None, [])


def test_a_hang_with_no_roles_says_who_waits_for_what(tmp_path):
    _, producer, consumers = pipeline(tmp_path, 32, 32, hangs=True)["unfinished"][:3]
    assert "warp 0: in mbarrier wait (k.cu:36) for room," in producer
    assert "warps 1-3: in mbarrier wait (k.cu:45) for data," in consumers
