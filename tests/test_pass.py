"""The header and the PTX pass, through the real compilers."""

import dataclasses
import re
import shutil
import subprocess
from collections import Counter

import pytest

import kerntrace
from examples import reduction, saxpy, steps, tiled_gemm
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.compiler import tools
from kerntrace.compiler.module import link
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.ptx import build, rounding
from kerntrace.config import ProbeConfig
from kerntrace.errors import CompileError, InstrumentError
from tests.support import kernels
from tests.support.commands import ROOT
from tests.support.compiling import (
    built,
    instructions,
    machine_code,
    nvrtc_cubin,
    source,
    without_markers,
    without_probes,
)

pytestmark = pytest.mark.usefixtures("remembered_tools")

ARCHS = ["sm_80", "sm_90a", "sm_100"]
SOURCES = {
    "divergent": (kernels.DIVERGENT, ()),
    "payloads": (kernels.PAYLOADS, ()),
    "calls": (kernels.CALLS, ()),
    "vocabulary": (kernels.VOCABULARY, ()),
    "relay": (kernels.RELAY, ()),
    "steps": (steps.SOURCE, ()),
    "tiled_gemm": (tiled_gemm.SOURCE, ()),
    "reduction": (reduction.SOURCE, tuple(reduction.KERNELS.values())),
    "saxpy": (saxpy.SOURCE, ()),
    "attention": ((PACKAGE_DIR / "demo" / "attention.cu").read_text(), ()),
}
HOPPER_GEMM = (ROOT / "examples" / "hopper_gemm.cu").read_text()


def kernel(body):
    return f'#include <kerntrace.cuh>\nextern "C" __global__ void k(float* p, int n) {{\n{body}\n}}'


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", SOURCES)
def test_probes_assemble_and_leave_all_else_untouched(name, arch):
    text, names = SOURCES[name]
    described = source(text, arch, names=names)
    result = build.build_source(described)
    marked = build.compile_source(described, traced=True).text
    assert result.kernels
    assert without_probes(result.traced.ptx) == without_markers(marked)
    assert (result.rounding_changes, result.rounding_unchecked) == ([], "")
    assert all(k.traced.shared_bytes == k.untraced.shared_bytes for k in result.kernels)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", ["tiled_gemm", "reduction", "saxpy"])
def test_probes_add_no_call_atomic_fence_or_shared_memory(name, arch):
    text, names = SOURCES[name]
    result = built(text, arch, names=names)
    # For sm_80, ptxas gives the kernel's own shuffles a helper to call if they find the warp split.
    wanted = r"\b(CALL(?![^;]*__cuda_sm70)|ATOM\w*|REDG?|MEMBAR|LDS|STS|BAR|STG)\b"
    before, after = (
        Counter(re.findall(wanted, ";".join(code)))
        for code in map(instructions, (result.untraced.cubin, result.traced.cubin))
    )
    assert set(after - before) == {"STG"}
    added = re.findall(r"// kerntrace \{(.*?)// kerntrace \}", result.traced.ptx, re.DOTALL)
    assert not re.search(r"\b(bra|call|atom|red|fence|membar)\b|\.shared", "".join(added))


@pytest.mark.parametrize("name", ["divergent", "tiled_gemm", "reduction", "attention"])
def test_with_tracing_off_the_markers_leave_no_machine_code(name):
    text, names = SOURCES[name]
    bare = re.sub(r'KT_[A-Z]+\(("[^"]*")?[^()]*\)|#include <kerntrace.cuh>', "", text)
    assert "KT_" not in bare
    with_markers, without = (nvrtc_cubin(source(each, names=names)) for each in (text, bare))
    assert machine_code(with_markers) == machine_code(without)


@pytest.mark.parametrize(
    ("text", "arch", "options"),
    [
        (HOPPER_GEMM, "sm_90", ["-arch=sm_90a"]),
        (SOURCES["attention"][0], "sm_80", ["--maxrregcount=128", "--use_fast_math"]),
        (kernels.fusion(kernels.FUSIONS["barrier"]), "sm_90", ["--fmad=false"]),
        (kernels.DIVERGENT, "sm_100", ["--ptxas-options=-O1"]),
    ],
    ids=["sm_90a", "maxrregcount", "fmad", "ptxas-options"],
)
def test_our_route_gives_nvrtcs_own_machine_code(text, arch, options):
    described = source(text, arch, options)
    _, ours = build.build_untraced(described)
    assert machine_code(ours.image) == machine_code(nvrtc_cubin(described))


def test_wgmma_is_neither_serialised_nor_spilled():
    (report,) = built(HOPPER_GEMM).kernels
    assert (report.traced.notes, report.traced.spill_bytes, report.side_effects()) == ((), 0, [])


def test_a_debug_build_is_traced_too():
    assert [site.name for site in built(kernels.DIVERGENT, options=["-G"]).sites].count("trip") == 2


def test_sites_have_kind_name_payload_and_line():
    text = kernel('KT_RANGE("a", n);\nKT_BEGIN("b"); KT_END("b");\nKT_MARK("c", 1.0);')
    assert [(s.kind.value, s.name, s.payload, s.line) for s in built(text).sites] == [
        ("begin", "a", "s32", 3),
        ("begin", "b", None, 4),
        ("end", "b", None, 4),
        ("mark", "c", "f64", 5),
        ("end", "a", None, 3),
    ]


@pytest.mark.parametrize(
    ("literal", "name"),
    [
        (r'"100% %0 \"q\" {a|b} $0 \\ é 日本 */ // \\"', kernels.AWKWARD_NAME),
        ('" edges @x; "', " edges @x; "),
        (r'"\u00e9\303\251\x41" "b"', "ééAb"),
        (r'R"x(raw " \ )" )x"', 'raw " \\ )" '),
        ("NAME", "from a macro"),
        ('"' + "é" * 127 + 'x"', "é" * 127 + "x"),
    ],
)
def test_names(literal, name):
    text = '#define NAME "from a macro"\n' + kernel(f"KT_RANGE({literal}, n);")
    assert [site.name for site in built(text).sites] == [name, name]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('KT_MARK("' + "x" * 256 + '");', "1 to 255 bytes"),
        ('KT_MARK("");', "1 to 255 bytes"),
        ('const char* name = "x"; KT_MARK(name);', "error"),
        ('KT_MARK("x", p);', "cast the value"),
        ("KT_KEEP(make_float2(1, 2));", "cast the value"),
        ('KT_MARK("x", 1, 2);', "at most one payload"),
    ],
)
def test_misuse_fails_to_compile_on_the_users_line(body, message):
    with pytest.raises(CompileError, match=rf"<source>\(3\).*{message}"):
        built(kernel(body))


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (r'KT_MARK("two\nlines");', [], "printable name"),
        (r'KT_MARK("\xff");', [], "not UTF-8"),
        ('KT_MARK("x");', ["-rdc=true"], "cannot link device code; remove -rdc=true"),
        ('KT_RANGE("a"); KT_RANGE("b");', [], "compiles only with its markers off"),
    ],
)
def test_what_cannot_be_traced_says_why(body, options, message):
    with pytest.raises(InstrumentError, match=message):
        built(kernel(body), options=options)


def test_a_payload_that_the_compiler_hoists_keeps_its_type():
    body = 'if (n > 5) { KT_MARK("a", n); KT_MARK("b", 1.0); *p = 1; } else { KT_MARK("c", n); }'
    assert {s.name: s.payload for s in built(kernel(body)).sites} == {
        "a": "s32",
        "b": "f64",
        "c": "s32",
    }


def test_only_kernels_that_can_reach_a_marker_are_instrumented():
    result = built(kernels.CALLS)
    assert sorted(report.name for report in result.kernels) == ["calls", "unmarked_caller"]
    assert "%kt_" not in result.traced.ptx.split(".entry bystander")[1].split("\n}")[0]


def test_keep_holds_a_load_before_the_next_clock_read():
    body = 'KT_BEGIN("x"); float v = __ldg(p + n); KT_KEEP(v); KT_END("x"); if (n > 9) p[1] = v;'
    code = instructions(built(kernel(body)).traced.cubin)
    (load,) = (i for i, each in enumerate(code) if "LDG.E.CONSTANT" in each)
    register = re.search(r"R\d+", code[load])[0]
    until_the_clock = " ".join(code[load + 1 :]).split("GLOBALTIMER")[0]
    assert re.search(rf", {register}\b", until_the_clock)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("wait", ["__syncthreads();", "if (n) __syncthreads(); else *p = 1;"])
def test_no_clock_is_read_before_a_barrier_has_taken_hold(wait, arch):
    code = ";".join(instructions(built(kernel(f'KT_RANGE("x"); {wait}'), arch).traced.cubin))
    assert "STG" in code.split("BAR.SYNC")[1].split("GLOBALTIMER")[0]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("loop", ["for (; n > 0; --n) { BODY }", "do { BODY } while (--n);"])
@pytest.mark.parametrize("in_loop", ["", "__syncthreads();"])
def test_a_loop_pays_on_every_trip_only_for_its_own_barriers(loop, in_loop, arch):
    loop = loop.replace("BODY", f'KT_MARK("x"); x = x * x + 1; {in_loop}')
    text = kernel(f"float x = *p; __syncthreads();\n#pragma unroll 1\n{loop} *p = x;")
    listing = tools.disassemble(built(text, arch).traced.cubin)
    between = listing.split("BAR.SYNC")[1].split("GLOBALTIMER")[0]
    before_the_loop, each_trip = re.split(r"\.L_x_\d+:", between)
    assert (before_the_loop.count("STG"), each_trip.count("STG")) == ((0, 1) if in_loop else (1, 0))


@pytest.mark.parametrize("case", kernels.FUSIONS)
def test_fused_multiply_adds_stay_fused(case):
    result = built(kernels.fusion(kernels.FUSIONS[case]))
    before, after = (
        sum(rounding.count_machine_code(tools.disassemble(each.cubin)).values(), Counter())
        for each in (result.untraced, result.traced)
    )
    assert result.rounding_changes == []
    assert case == "library" or (before["fma"], before["add"]) == (after["fma"], after["add"])
    assert bool(before["fma"]) == bool(after["fma"]) == (case != "unfused")


def test_a_fusion_that_cannot_be_kept_names_its_line_and_marker():
    body = 'float m = a * b;\nfloat q = c * p[5];\nKT_MARK("culprit", m);\nr = m + q;'
    swapped = body.replace('"culprit", m', '"culprit", q')
    # Of two products, the compiler fuses the one that has no other use.
    warnings = [
        w
        for each in (body, swapped)
        for w in Origin().rounding_warnings(built(kernels.fusion(each)))
    ]
    assert len(warnings) == 1
    assert re.search(r'last bits.*<source>:[45] .*"culprit" \(<source>:6\)', warnings[0])


def test_without_a_disassembler_the_rounding_is_not_vouched_for(monkeypatch):
    monkeypatch.setenv("KERNTRACE_NVDISASM", shutil.which("false"))
    (warning,) = Origin().rounding_warnings(built(kernels.fusion(kernels.FUSIONS["barrier"])))
    assert "could not check" in warning


def test_a_kernel_at_its_register_ceiling_is_held_to_it():
    (report,) = built(kernels.register_hog(54)).kernels
    assert 56 < report.untraced.registers <= report.traced.registers <= 64
    assert "spill" in report.side_effects()[0]


def test_launch_bounds_lift_the_ceiling():
    (report,) = built(kernels.register_hog(54, "__launch_bounds__(256)")).kernels
    assert (report.traced.registers > 64, report.traced.spill_bytes) == (True, 0)


def test_linking_patches_only_the_link():
    cubin = built(saxpy.SOURCE).traced.cubin
    linked = link(cubin, 0x7F1122334400, 8448, 77)
    start = linked.index((0x7F1122334400).to_bytes(8, "little"))
    assert linked[start + 8 : start + 16] == (8448 | 77 << 32).to_bytes(8, "little")
    assert linked[:start] + bytes(16) + linked[start + 16 :] == cubin


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_takes_the_header_on_and_off(tmp_path):
    shared = '__host__ __device__ int both(int x) { KT_RANGE("both", x); return x; }\n'
    (tmp_path / "k.cu").write_text(kernels.PAYLOADS + shared)
    command = ["nvcc", "-I", kerntrace.get_include(), "-arch=sm_80", "-Werror=all-warnings", "k.cu"]
    subprocess.run([*command, "-c", "-Xcompiler=-Wall,-Werror"], cwd=tmp_path, check=True)
    subprocess.run([*command, "-ptx", "-DKERNTRACE_ENABLED"], cwd=tmp_path, check=True)
    sites = build.build_ptx(build.standalone_ptx((tmp_path / "k.ptx").read_text(), "sm_80")).sites
    assert kernels.AWKWARD_NAME in [site.name for site in sites]


@pytest.mark.parametrize("arch", ARCHS)
def test_block_and_sm_filters_assemble_and_add_no_branch(arch):
    described, config = (
        source(saxpy.SOURCE, arch),
        ProbeConfig((), ((1, 2), (9, 2**32 - 1)), ((0, 0),)),
    )
    builds = map(build.build_source, (described, dataclasses.replace(described, config=config)))
    every, some = (instructions(each.traced.cubin) for each in builds)
    assert some != every
    assert sum("BRA" in each for each in some) == sum("BRA" in each for each in every)


@pytest.mark.parametrize(
    ("text", "pattern", "traced", "left_out"),
    [
        (
            kernels.SHAPES,
            "clustered",
            ["shapes::clustered<2>"],
            ["advance", "numbered", "together"],
        ),
        (
            kernels.SHAPES,
            "nothing",
            [],
            ["advance", "numbered", "shapes::clustered<2>", "together"],
        ),
        (kernels.CALLS, "calls", ["calls", "unmarked_caller"], []),  # they share a function
    ],
    ids=["one", "none", "shared"],
)
def test_kernels_that_a_filter_leaves_out_get_no_probes(text, pattern, traced, left_out):
    described = source(text, names=["shapes::clustered<2>"] if text is kernels.SHAPES else [])
    result = build.build_source(dataclasses.replace(described, config=ProbeConfig((pattern,))))
    assert sorted(each.name for each in result.kernels) == traced
    assert sorted(result.left_out) == left_out
    assert result.traced.ptx.count("st.global.v4.u32 [%kt_publish+") == len(traced)


def test_a_key_must_be_an_integer():
    with pytest.raises(CompileError, match="a key is an integer"):
        built(kernel('KT_FLOW_OUT("x", *p);'))


def test_ptx_from_a_newer_linker_is_assembled_if_it_uses_nothing_new():
    ptxas, ptx = tools.find_ptxas(), ".version 8.0\n.target sm_90\n.entry k() { ret; }"
    assert ptxas.within_version(ptx) == ptx
    newer = ptx.replace("8.0", "99.9")
    with pytest.raises(CompileError, match=r"99\.9"):
        ptxas.assemble(newer, "sm_90", [])
    assert ptxas.assemble(ptxas.within_version(newer), "sm_90", []).image
