"""`--auto` in the pass, on real PTX from NVRTC, nvcc and Triton."""

import dataclasses
import re
import shutil
import subprocess

import pytest

import kerntrace
from examples import triton_gemm
from kerntrace.compiler import tools
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.ptx import build
from kerntrace.compiler.ptx.instrument import instrument
from kerntrace.compiler.ptx.reader import read_ptx
from kerntrace.config import Auto, ProbeConfig
from kerntrace.recording.sites import Kind
from tests.support import kernels, waiting
from tests.support.commands import cli, write
from tests.support.compiling import (
    instructions,
    machine_code,
    source,
    without_markers,
    without_probes,
)
from tests.support.libraries import triton_kernel, triton_source
from tests.test_pass import HOPPER_GEMM, SOURCES, kernel
from tests.unedited import triton_attention, triton_matmul

pytestmark = pytest.mark.usefixtures("remembered_tools")

CUDA = {
    **SOURCES,
    "every_kind": (waiting.EVERY_KIND, ()),
    "imbalance": (waiting.IMBALANCE, ()),
    "hopper_gemm": (HOPPER_GEMM, ()),
}
MATRICES = {"a": "fp16", "b": "fp16", "c": "fp32"}
HEADS = {"q": "fp16", "k": "fp16", "v": "fp16", "out": "fp32"}
TRITON = {
    "matmul": (triton_matmul.matmul, MATRICES, {"tile": 128, "depth": 64}),
    "tma": (triton_matmul.matmul_by_tma, MATRICES, {"tile": 128, "depth": 64}),
    "attention": (triton_attention.attention, HEADS, {"tile": 64, "width": 64}),
}


def with_auto(text, mode="waits", **keywords):
    return build.build_source(
        dataclasses.replace(source(text, **keywords), config=ProbeConfig(auto=Auto(mode)))
    )


def waits_of(result):
    return [(site.name, site.line) for site in result.sites if site.kind is Kind.WAIT]


def check_only_probes_were_added(result, marked):
    assert without_probes(result.traced.ptx) == without_markers(marked)
    assert len(result.kernels) == len(re.findall(r"^\S* ?\.entry", marked, re.MULTILINE))
    assert (result.rounding_changes, result.rounding_unchecked) == ([], "")
    assert not any(each.new_notes() for each in result.kernels)
    added = "".join(
        re.findall(r"// kerntrace \{(.*?)// kerntrace \}", result.traced.ptx, re.DOTALL)
    )
    assert not re.search(r"\b(bra|call|atom|red|fence|membar)\b|\.shared", added)


@pytest.mark.parametrize("mode", ["waits", "warps"])
@pytest.mark.parametrize("name", CUDA)
def test_nvrtcs_ptx_comes_back_without_its_probes(name, mode):
    text, names = CUDA[name]
    result = with_auto(text, mode, names=names)
    marked = build.compile_source(source(text, names=names), traced=True).text
    check_only_probes_were_added(result, marked)
    assert bool(waits_of(result)) == (mode == "waits" and bool(re.search(r"\bbar\w*\.", marked)))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("name", "arch", "flag"),
    [
        ("every_kind", "sm_90a", "-lineinfo"),
        ("every_kind", "sm_100", "-O3"),
        ("hopper_gemm", "sm_90a", "-DKERNTRACE_ENABLED"),
        ("attention", "sm_80", "-lineinfo"),
        ("calls", "sm_80", "-DKERNTRACE_ENABLED"),
    ],
)
def test_nvccs_ptx_comes_back_without_its_probes(name, arch, flag, tmp_path):
    write(tmp_path / "k.cu", CUDA[name][0])
    command = ["nvcc", "-I", kerntrace.get_include(), f"-arch={arch}", flag, "-ptx", "k.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    ptx = (tmp_path / "k.ptx").read_text()
    result = build.build_ptx(build.standalone_ptx(ptx, arch, ProbeConfig(auto=Auto.WAITS)))
    check_only_probes_were_added(result, ptx)


@pytest.mark.front_ends
@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("name", TRITON)
def test_tritons_ptx_comes_back_without_its_probes(name, capability):
    function, pointers, constants = TRITON[name]
    compiled = triton_kernel(function, pointers, capability, {"num_warps": 8}, **constants)
    result = build.build_ptx(triton_source(compiled, "waits"))
    check_only_probes_were_added(result, compiled.asm["ptx"])
    if capability < 100:  # Blackwell's ptxas differs from run to run
        assert machine_code(result.untraced.cubin) == machine_code(compiled.asm["cubin"])
    assert {site.file for site in result.sites} == {function.fn.__code__.co_filename, ""}
    kinds = {kind for kind, _ in waits_of(result)}
    assert ("wgmma" in kinds) == (capability == 90)
    assert ("mbarrier" in kinds) == (capability == 100 or (capability, name) == (90, "tma"))


def test_each_wait_has_its_kind_and_the_users_own_line():
    result = with_auto(waiting.EVERY_KIND)
    lines = waiting.named_lines(waiting.EVERY_KIND)
    assert sorted(waits_of(result)) == sorted(
        (waiting.KINDS[name], at) for at, name in lines.items()
    )
    assert {site.file for site in result.sites} == {build.UNNAMED_SOURCE, ""}


def test_a_helper_that_does_more_than_wait_keeps_its_own_line():
    helper = "__device__ void swap(float* p) {\n*p = 1;\n__syncthreads();\n}\n"
    result = with_auto(helper + kernel("swap(p);\nswap(p + n);"))
    assert waits_of(result) == [("barrier", 3)] * 2
    first, second = (site.callers for site in result.sites if site.kind is Kind.WAIT)
    assert second == ((build.UNNAMED_SOURCE, first[0][1] + 1),)


@pytest.mark.parametrize("loop", ["assembly", "loop", "exits", "library"])
def test_no_wait_begins_inside_a_spin_loop(loop):
    others = [name for name, kind in waiting.KINDS.items() if kind == "mbarrier" and name != loop]
    text = re.sub(rf"(?m)^.*// @({'|'.join(others)})$", ";", waiting.EVERY_KIND)
    marked = read_ptx(build.compile_source(source(text), traced=True).text)
    result = instrument(marked, config=ProbeConfig(auto=Auto.WAITS))
    number = 16 + [site.name for site in result.sites].index("mbarrier")
    fields = re.findall(r"%kt_tag, %kt_cursor, \w+, (\d+)|%kt_r0, 8192, (\d+)", result.ptx)
    assert sum((int(a or b) + 8192) >> 18 == number for a, b in fields) == 1


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100"])
def test_a_wait_that_can_hang_is_recorded_before_it_starts(arch):
    code = ";".join(instructions(with_auto(waiting.EVERY_KIND, arch=arch).traced.cubin))
    before_each = re.split(r"BAR\.SYNC|BAR\.RED|UCGABAR_WAIT|ACQBULK", code)[:-1]
    assert len(before_each) >= 6
    assert all("STG.E.64" in each.rpartition("GLOBALTIMER")[2] for each in before_each)


def step_of_tritons_gemm(auto):
    constants = {**triton_gemm.TILES, "marked": not auto}
    pointers = dict.fromkeys("abc", "fp16")
    compiled = triton_kernel(triton_gemm.gemm, pointers, 90, triton_gemm.OPTIONS, **constants)
    listing = tools.disassemble(build.build_ptx(triton_source(compiled, auto)).traced.cubin)
    (step,) = (each for each in re.split(r"\.L_x_\d+:", listing) if "HGMMA" in each)
    return step.partition("BRA")[0]


def test_a_range_in_tritons_gemm_needs_no_guard_and_ends_after_its_wait():
    found = re.findall(
        r"GLOBALTIMER|STG\.E\S*|BAR\.SYNC|WARPGROUP\.DEPBAR|LDGSTS", step_of_tritons_gemm("")
    )
    assert " ".join(found) == (
        "GLOBALTIMER STG.E.64 BAR.SYNC WARPGROUP.DEPBAR GLOBALTIMER STG.E.64 STG.E BAR.SYNC"
        + " LDGSTS" * 12
    )


def test_a_step_of_tritons_gemm_takes_six_records_and_no_vote():
    step = step_of_tritons_gemm("waits")
    assert (step.count("STG.E.64"), step.count("GLOBALTIMER")) == (6, 6)
    assert not re.search("VOTE|CLOCK|LTMASK", step)


def test_markers_can_be_compiled_out_of_a_traced_build():
    result = with_auto(HOPPER_GEMM, options=["-DKERNTRACE_DISABLE"])
    assert {site.kind for site in result.sites} == {Kind.WAIT, Kind.RESUME}
    assert result.kernels[0].side_effects() == []


def test_a_barrier_between_a_multiply_and_its_add_keeps_them_fused():
    body = re.sub(r"KT_\w+\([^)]*\);", "", kernels.FUSIONS["barrier"])
    result = with_auto(kernels.fusion(body))
    before, after = (
        ";".join(instructions(each.cubin)) for each in (result.untraced, result.traced)
    )
    assert waits_of(result)
    assert (before.count("FFMA"), before.count("FADD")) == (
        after.count("FFMA"),
        after.count("FADD"),
    )


def test_a_librarys_barrier_is_not_credited_to_a_like_line_of_the_users(tmp_path):
    own = "__global__ void mine(int* p) {\n*p = 1;\n__syncthreads();\n*p = 2;\n}"
    script = write(tmp_path / "script.py", f"\nimport cupy\nsource = '''\n{own}'''")
    theirs = "__global__ void theirs(int* q) {\n++*q;\n__syncthreads();\n--*q;\n}"
    assert Origin(own, [script]).place(build.UNNAMED_SOURCE, 3) == (str(script), 5)
    assert Origin(theirs, [script]).place(build.UNNAMED_SOURCE, 3) == ("<source>", 3)


@pytest.mark.parametrize(
    ("arguments", "sites"),
    [(["--auto", "k.cu"], 3), (["k.cu", "--auto"], 3), (["--auto=warps", "k.cu"], 0)],
)
def test_compile_command(tmp_path, arguments, sites):
    write(tmp_path / "k.cu", waiting.IMBALANCE)
    output = cli("compile", *arguments, cwd=tmp_path).stdout
    assert len(re.findall(r"barrier +wait +k\.cu:\d+", output)) == sites
    assert re.search(r"imbalance +\d+ -> \d+", output)


def test_a_scripts_own_auto_is_left_alone(tmp_path):
    write(tmp_path / "s.py", "import sys; print(sys.argv[1:])")
    done = cli("run", "--kernel", "k", "--auto", "s.py", "--auto", cwd=tmp_path)
    assert done.stdout == "['--auto']\n"


@pytest.mark.parametrize(
    ("arch", "assembly", "kind"),
    [
        (
            "sm_90a",
            "{.reg .pred p, q; mbarrier.try_wait.parity.phase_type::primary.acquire.cta.shared::cta"
            ".b64 p|q, [%0], 0; selp.b32 %0, 1, %0, p; selp.b32 %0, 2, %0, q;}",
            "mbarrier",
        ),
        ("sm_100", "fabric.wait.sync_restrict::reads; // %0", "fabric"),
    ],
    ids=["two predicates", "fabric"],
)
def test_the_waits_of_ptx_9_4(arch, assembly, kind):
    if tools.nvrtc_version() < (13, 4):
        pytest.skip("needs CUDA 13.4")
    text = kernel(f'asm volatile("{assembly}" : "+r"(n));\n*p = n;')
    assert [found for found, _ in waits_of(with_auto(text, arch=arch))] == [kind]
