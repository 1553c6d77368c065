"""Markers and filters on the machine-code route, in a model of a warp; and the choice of route."""

import dataclasses
import functools
import re
import struct
from collections import Counter

import pytest
from cuda.bindings import nvjitlink, nvrtc

import kerntrace
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.compiler import tools
from kerntrace.compiler.module import fill, link_values
from kerntrace.compiler.ptx.build import build_source, compile_source
from kerntrace.compiler.ptx.reader import read_ptx
from kerntrace.compiler.sass.build import probe_cubin
from kerntrace.compiler.sass.closed import label_of
from kerntrace.compiler.sass.cubin import CubinFile
from kerntrace.compiler.sass.flow import ControlFlow
from kerntrace.compiler.sass.from_ptx import build_by_best_route
from kerntrace.compiler.sass.markers import HAS_MARKERS, find_markers, piece_in, read_descriptions
from kerntrace.compiler.sass.marking import with_pmevents
from kerntrace.config import Auto, ProbeConfig, Route
from kerntrace.errors import DeclinedError, MissingToolError
from kerntrace.recording.format import ActivityKind
from kerntrace.recording.merge import read_recordings
from kerntrace.recording.writer import RecordingWriter
from kerntrace.ring_layout import LINK_SIGNATURE
from tests.support import sass_model, synthetic
from tests.support.compiling import machine_code, nvrtc_cubin, source
from tests.support.cubins import by_nvcc, by_nvrtc, listings
from tests.support.kernels import AWKWARD_NAME
from tests.support.rows import count, rows
from tests.support.sass_model import ModelledCubin, SassWarp
from tests.support.warp_model import LANE

pytestmark = pytest.mark.usefixtures("remembered_tools")

DEFINE = "-DKERNTRACE_MARKERS"
MARKED = r"""#include <kerntrace.cuh>
extern "C" __global__ void k(long long wide, double real, int whole, float single) {
    KT_RANGE("all");
    KT_MARK("s64", wide);
    KT_MARK("u64", (unsigned long long)wide);
    KT_MARK("f64", real);
    KT_MARK("s32", whole);
    KT_KEEP(single);
    KT_MARK("f32", single);
    KT_MARK("bool", true);
    KT_MARK("zero", 0);
    KT_MARK("100% %0 \"q\" {a|b} $0 \\ é 日本 */ // \\");
    KT_MARK("first lane", threadIdx.x);
    if (threadIdx.x == 37) KT_MARK("one lane", threadIdx.x);
}
"""
WIDE, REAL, WHOLE, SINGLE = -(2**60) - 7, 7 + 1e-12, -9, 1.75
# Constant memory has the number of SMs, and then the kernel's parameters.
BANK = struct.pack("<268xI256xqdif", 132, WIDE, REAL, WHOLE, SINGLE)
PLAIN = 'extern "C" __global__ void k(int* out) { out[threadIdx.x] *= *out; }\n'
ONE_MARK = "#include <kerntrace.cuh>\n" + PLAIN.replace("{", '{ KT_MARK("a", *out);')
EMPTY = 'extern "C" __global__ void empty() {}\n'


class CountingWarp(SassWarp):
    """The few instructions that bring a payload to its marker give true results, and not hashes."""

    def _run_own(self, at, instruction, lanes):
        meaning = instruction.meaning
        try:
            result = self._compute(meaning, lanes) if meaning.writes else None
        except NotImplementedError:
            result = None
        parts = super()._run_own(at, instruction, lanes)
        if result is not None:
            self._set(meaning.operands[0], LANE * 0 + result, lanes)
        return parts

    def _compute(self, meaning, lanes):
        if (meaning.operation, *meaning.modifiers) == ("ISETP", "GE", "U32", "AND"):
            return self._read(meaning.operands[2]) >= self._read(meaning.operands[3])
        return super()._compute(meaning, lanes)

    def _fixed(self, name):
        found = re.fullmatch(r"c\[0x0\]\[(0x28|0x\w{3})\]", name)
        return (
            struct.unpack_from("<I", BANK, int(found[1], 16))[0] if found else super()._fixed(name)
        )


def ptx_with_pmevents(text):
    """As a front end's markers get there, from comments."""
    described = dataclasses.replace(source(text), file_name="k.cu")
    ptx = with_pmevents(read_ptx(compile_source(described, traced=True).text))
    return tools.find_ptxas(tools.nvrtc_version()).assemble(ptx, "sm_90a", ()).image


def optimised_at_link_time(text):
    """By nvJitLink, as not every nvcc comes with the library that `-dlto` needs."""
    options = "-arch=sm_90", "-dlto", "-rdc=true", DEFINE, f"-I{kerntrace.get_include()}"
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"k.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, len(options), list(map(str.encode, options))) == (0,)
    nvrtc.nvrtcGetLTOIR(program, code := bytearray(nvrtc.nvrtcGetLTOIRSize(program)[1]))
    linker = nvjitlink.create(3, ["-arch=sm_90", "-lto", "-optimize-unused-variables"])
    nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, bytes(code), len(code), "k")
    nvjitlink.complete(linker)
    nvjitlink.get_linked_cubin(linker, image := bytearray(nvjitlink.get_linked_cubin_size(linker)))
    return bytes(image)


BUILDS = {
    "nvrtc": lambda text: by_nvrtc(text, DEFINE),
    "nvcc -rdc": lambda text: by_nvcc(text, DEFINE, "-arch=sm_90", "-rdc=true", "-dlink", "-cubin"),
    "lto": optimised_at_link_time,
    "comments": ptx_with_pmevents,
}


@functools.cache
def marked(name):
    return BUILDS[name](MARKED)


# Markers


@pytest.mark.parametrize("name", BUILDS)
def test_markers_record_their_names_lines_lanes_and_payloads(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sass_model, "SassWarp", CountingWarp)
    result = probe_cubin(marked(name), ProbeConfig())
    assert result.declined == {}
    trace, _, _ = ModelledCubin(result).run(tmp_path / "k.ktrace", "k", (1, 1, 1), (40, 1, 1))
    common = [
        ("s64", 4, "s64", WIDE),
        ("u64", 5, "u64", WIDE),
        ("f64", 6, "f64", REAL),
        ("s32", 7, "s32", WHOLE),
        ("f32", 9, "f32", SINGLE),
        ("bool", 10, "bool", 1),
        ("zero", 11, "s32", 0),
        (AWKWARD_NAME, 12, None, None),
    ]
    marks = trace.marks.sort_by("warp")
    found = rows(marks, "name", "line", "payload_type", "lanes", "payload_int", "payload")
    assert [(*row[:3], row[5] if row[4] is None else row[4], row[3]) for row in found] == [
        *((*each, 32) for each in common),
        ("first lane", 13, "u32", 0, 32),
        *((*each, 8) for each in common),
        ("first lane", 13, "u32", 32, 8),
        ("one lane", 14, "u32", 37, 1),
    ]
    assert rows(trace.ranges.sort_by("warp"), "name", "file", "line", "status", "lanes") == [
        ("all", "k.cu", 3, "complete", lanes) for lanes in (32, 8)
    ]
    assert (trace.lost, trace.notes) == (0, [])


@pytest.mark.parametrize("name", BUILDS)
def test_a_payload_whose_bits_the_compiler_knows_is_still_recorded(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sass_model, "SassWarp", CountingWarp)
    known = {"1.5f": 1.5, "1 << 20": 1 << 20, "-1": -1, "0x1ffff": 0x1FFFF, "40000": 40_000}
    known |= {"-2.5": -2.5, "1ll << 40": 1 << 40, "threadIdx.x | 1 << 30": 1 << 30}
    marks = "".join(f'KT_MARK("{each}", {each});\n' for each in known)
    text = f'#include <kerntrace.cuh>\nextern "C" __global__ void k(int*) {{ {marks} }}'
    result = probe_cubin(BUILDS[name](text), ProbeConfig())
    assert result.declined == {}
    trace, _, _ = ModelledCubin(result).run(tmp_path / "k.ktrace", "k", (1, 1, 1), (32, 1, 1))
    assert dict(rows(trace.marks, "name", "payload")) == known


@pytest.mark.parametrize("name", ["nvrtc", "nvcc -rdc", "lto"])
def test_the_variable_that_the_boundary_looks_for_is_kept(name):
    text = (PACKAGE_DIR / "client" / "boundary" / "making.c").read_text()
    cubin = CubinFile(marked(name))
    names = map(cubin.name_of, range(len(cubin.symbols)))
    assert re.search(r'#define HAS_MARKERS "(\w+)"', text)[1] == HAS_MARKERS
    assert HAS_MARKERS in names


@pytest.mark.parametrize(("arch", "options"), [("sm_80", ()), ("sm_90", ("-DKERNTRACE_DISABLE",))])
def test_the_define_does_nothing_for_another_card_or_when_disabled(arch, options):
    image = nvrtc_cubin(source(ONE_MARK, arch, (DEFINE, *options)))
    assert machine_code(image) == machine_code(nvrtc_cubin(source(PLAIN, arch)))
    assert b"kerntrace" not in image


def test_ptx_without_markers_stays_as_it_is():
    ptx = compile_source(source(PLAIN), traced=True).text
    assert with_pmevents(read_ptx(ptx)) == ptx


def markers_after(change):
    """`change` gets the code's texts, and where the pieces and stores are, from line 4's on."""
    ((function, code),) = listings(image := marked("nvrtc"))
    start = [at for at, each in enumerate(code) if piece_in(each)][2]
    texts = [each.text for each in code]
    change(texts, [at for at in range(start, len(code)) if re.search("PMTRIG|STS", texts[at])])
    code = [each._replace(text=text) for each, text in zip(code, texts, strict=True)]
    found = find_markers(ControlFlow(code, function), read_descriptions(CubinFile(image)))
    return [each.site.name for each in found]


@pytest.mark.parametrize(
    ("piece", "old", "new"),
    [
        (3, ".*", "NOP"),
        (3, "^", "@P5 "),
        (3, "0x.*", "0x4000"),
        (2, ".*", "NOP"),
        (2, "7410", "7418"),
        (1, ".*", "@P5 EXIT"),
    ],
    ids=["no end", "other lanes", "another's end", "half a payload", "two types", "an exit"],
)
def test_a_marker_that_is_not_whole_declines_its_kernel(piece, old, new):
    def change(texts, places):
        texts[places[piece]] = re.sub(old, new, texts[places[piece]], count=1)

    with pytest.raises(DeclinedError, match=r"the compiler has split up its marker at k\.cu:4"):
        markers_after(change)


def test_a_programs_own_pmevent_is_not_a_marker():
    def change(texts, places):
        texts[places[0]] = "PMTRIG 0x1"

    assert markers_after(change)[:3] == ["all", "u64", "f64"]


def test_two_markers_with_one_digest_are_not_mistaken_for_each_other():
    text = '#include <kerntrace.cuh>\n__global__ void k() { KT_MARK("n9317"); KT_MARK("n20939"); }'
    with pytest.raises(DeclinedError, match=r"marker at k\.cu:2 is mistaken for another; rename"):
        read_descriptions(CubinFile(by_nvrtc(text, DEFINE)))


# --blocks and --sms

FILTERED = f"""{PLAIN}
extern "C" __global__ void speaks(int* out) {{ printf("%d", out[threadIdx.x]); }}
"""
FILTER = ProbeConfig(blocks=((1, 1), (4, 9)), sms=((1, 1),), auto=Auto.WARPS)
GRID = 3, 2, 2


@pytest.fixture
def ran(monkeypatch):
    """Of each warp of a probed kernel: its block, index and SM, and the body that it ends in."""
    warps = {}

    class WatchedWarp(SassWarp):
        def _run_own(self, at, instruction, lanes):
            if self._first is not self._code:
                x, y, z = (self._special[f"%ctaid.{axis}"] for axis in "xyz")
                who = (
                    x + 3 * y + 6 * z,
                    int(self._special["%tid.x"][0]) // 32,
                    self._special["%smid"],
                )
                warps[who] = "first" if at < len(self._first) else "second"
            return super()._run_own(at, instruction, lanes)

    monkeypatch.setattr(sass_model, "SassWarp", WatchedWarp)
    return warps


@functools.cache
def filtered():
    return ModelledCubin(probe_cubin(by_nvrtc(FILTERED), FILTER))


@pytest.mark.parametrize("name", ["k", "speaks"])
def test_only_the_warps_that_fit_record_and_the_others_go_back_if_they_may(name, ran, tmp_path):
    trace, paths, _ = filtered().run(tmp_path / "k.ktrace", name, GRID, (64, 1, 1), drain_every=61)
    in_blocks = {each for each in ran if each[0] in (1, *range(4, 10))}
    chosen = {each for each in in_blocks if each[2] == 1}
    assert len(paths) == len(ran) == 24 > len(in_blocks) > len(chosen) > 0
    found = rows(trace.warps, "block_x", "block_y", "block_z", "warp", "sm")
    assert Counter((x + 3 * y + 6 * z, *rest) for x, y, z, *rest in found) == Counter(chosen)
    assert (trace.lost, set(count(trace.warps, "status"))) == (0, {"complete"})
    # Where a kernel calls the driver, the warps of a block must all be in one body.
    in_second = {each for each, body in ran.items() if body == "second"}
    assert in_second == (in_blocks if name == "speaks" else chosen)


def test_every_warp_goes_back_while_recording_is_off(ran, tmp_path):
    trace, _, stores = filtered().run(tmp_path / "k.ktrace", "k", GRID, (32, 1, 1), state="off")
    assert (Counter(ran.values()), stores, trace.kept) == ({"first": 12}, 0, 0)


# The choice of route


def build(text, arch="sm_90a", auto=Auto.WARPS, route=Route.ANY, **config):
    described = source(text, arch)
    config = ProbeConfig(auto=auto, route=route, **config)
    return build_source(dataclasses.replace(described, config=config), build_by_best_route)


def route_of(module):
    assert module.kernels
    assert bool(module.blanks) != (LINK_SIGNATURE in module.traced.cubin)
    return Route.MACHINE_CODE if module.blanks else Route.PTX


@pytest.mark.parametrize(
    ("text", "options", "route"),
    [
        (PLAIN, {}, Route.MACHINE_CODE),
        (PLAIN, {"arch": "sm_90"}, Route.MACHINE_CODE),
        (PLAIN, {"arch": "sm_80"}, Route.PTX),
        (PLAIN, {"route": Route.PTX}, Route.PTX),
        (ONE_MARK, {}, Route.PTX),
        (ONE_MARK, {"auto": Auto.OFF}, Route.PTX),
        (PLAIN + EMPTY, {}, Route.PTX),
    ],
    ids=["auto", "sm_90", "sm_80", "forced", "auto and markers", "markers", "one is declined"],
)
def test_machine_code_is_probed_where_that_leaves_nothing_out(text, options, route):
    module = build(text, **options)
    assert (route_of(module), module.declined) == (route, {})
    assert len(module.kernels) == text.count("__global__")


def test_that_route_adds_no_register_and_changes_nothing_until_it_is_linked():
    module = build(PLAIN)
    (own,), (both,) = machine_code(module.untraced.cubin), machine_code(module.traced.cubin)
    assert both.startswith(own)
    assert module.kernels[0].traced == module.kernels[0].untraced
    (linked,) = machine_code(fill(module.traced.cubin, module.blanks, link_values(1 << 40, 64, 1)))
    assert (linked[:16] == own[:16], linked[16 : len(own)]) == (False, own[16:])


def test_when_forced_it_takes_markers_and_numbers_all_kernels_sites_in_one_table():
    second = ONE_MARK.replace(" k(", " other(").replace('"a"', '"b"')
    text = ONE_MARK + second + ONE_MARK.replace(" k(", " unchosen(") + EMPTY
    module = build(text, auto=Auto.OFF, route=Route.MACHINE_CODE, kernels=("k", "other", "empty"))
    assert (route_of(module), module.declined) == (Route.MACHINE_CODE, {})
    order = [{"k": "a", "other": "b"}[each.name] for each in module.kernels]
    assert ([each.name for each in module.sites], sorted(order)) == (["", *order], ["a", "b"])
    assert module.left_out == ["unchosen"]
    assert b"\1kerntrace" not in module.untraced.cubin


def test_when_forced_it_leaves_out_only_the_kernel_that_it_declines():
    module = build(PLAIN + EMPTY, route=Route.MACHINE_CODE)
    assert (route_of(module), [each.name for each in module.kernels]) == (Route.MACHINE_CODE, ["k"])
    assert module.declined == {"empty": "it has too few registers for the probe at its start"}


def test_when_forced_for_another_card_it_says_what_would_work():
    message = "only sm_90 machine code can be probed. Without --route, the PTX route would take it"
    with pytest.raises(DeclinedError, match=message):
        build(PLAIN, "sm_80", route=Route.MACHINE_CODE)


def test_without_nvdisasm_the_ptx_route_takes_over_unless_forbidden(monkeypatch):
    def missing(*_):
        raise MissingToolError("nvdisasm was not found")

    monkeypatch.setattr(tools, "disassemble_sm90", missing)
    assert route_of(build(PLAIN)) is Route.PTX
    with pytest.raises(DeclinedError, match=r"nvdisasm was not found\. Without --route"):
        build(PLAIN, route=Route.MACHINE_CODE)


# The notes on untouched kernels


def recording(path, untouched, timed, monkeypatch):
    """`timed` has each kernel's time on its stream."""
    rings, close = synthetic.Rings(), RecordingWriter.close
    for at, (name, ns) in enumerate(timed.items(), 1):
        rings.act(ActivityKind.KERNEL, name, at * 10**6, at * 10**6 + ns, amount=at)

    def add_and_close(writer, status):
        for name, reason in untouched:
            writer.add_untouched_kernel(name, reason)
        close(writer, status)

    with monkeypatch.context() as patch:
        patch.setattr(RecordingWriter, "close", add_and_close)
        rings.save(path, config=ProbeConfig(auto=Auto.WAITS))
    return path


def test_untouched_kernels_are_grouped_by_reason_with_the_most_gpu_time_first(
    tmp_path, monkeypatch
):
    untouched = [(f"odd{at}", "it is odd") for at in range(10)]
    untouched += [("gemm", label_of("cuBLAS")), ("late", "it is odd"), ("late", "it is late")]
    timed = {"odd7": 1000, "unknown": 2000, "odd9": 3000, "gemm": 4000}
    assert kerntrace.load(
        recording(tmp_path / "k.ktrace", untouched, timed, monkeypatch)
    ).notes == [
        "1 kernel of cuBLAS could only be timed, as NVIDIA's licence forbids more: gemm",
        "10 kernels ran untouched, as it is odd: odd9, odd7, odd0, odd1, odd2, odd3, odd4, odd5 "
        "and 2 more",
        "1 kernel came only as machine code, or could not be traced, and ran untouched: unknown",
        "1 kernel ran untouched, as it is late: late",
    ]


def test_their_reasons_outlast_a_merge(tmp_path, monkeypatch):
    paths = [
        recording(tmp_path / f"{name}.ktrace", [(name, f"it is {name}")], {name: 9}, monkeypatch)
        for name in ("odd", "late")
    ]
    notes = kerntrace.Trace(read_recordings(paths)).notes
    assert sorted(each for each in notes if "untouched" in each) == [
        f"1 kernel ran untouched, as it is {name}: {name}" for name in ("late", "odd")
    ]
