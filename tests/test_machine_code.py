"""Probes in real machine code from nvcc, NVRTC and Triton. Nothing here runs it."""

import io
import itertools
import json
import re

import pytest
from elftools.elf.elffile import ELFFile

from kerntrace.compiler import tools
from kerntrace.compiler.sass import build, encoding
from kerntrace.compiler.sass.assembler import assemble
from kerntrace.compiler.sass.closed import closed_library
from kerntrace.compiler.sass.cubin import CubinFile, NewCode
from kerntrace.compiler.sass.flow import ControlFlow
from kerntrace.compiler.sass.latency import cycles_between
from kerntrace.compiler.sass.operands import understand
from kerntrace.compiler.sass.waits import WaitFinder
from kerntrace.config import Auto, ProbeConfig
from kerntrace.decode.places import label_of
from kerntrace.errors import BinaryError, DeclinedError, InstrumentError
from kerntrace.recording.sites import Kind
from tests.support import waiting
from tests.support.commands import DATA
from tests.support.cubins import BUILDS, built, by_nvcc, listings, probed, small
from tests.support.life_ranges import life_ranges

pytestmark = pytest.mark.usefixtures("remembered_tools")

CONTROL = 0x7F12_3450_0000
PAIR = "KERNEL(one) { out[I] = in[I] + n; }\nKERNEL(other) { out[I] = in[I] * n; }"


def kernel_of(result, symbol):
    return next(each for each in result.kernels if each.report.symbol == symbol)


def waits_of(kernel):
    return [each for each in kernel.sites if each.kind is Kind.WAIT]


def code_of(image):
    return {each.symbol: each.code for each in CubinFile(image).functions}


def check_only_a_second_body_was_added(result):
    before, after = (ELFFile(io.BytesIO(each)) for each in (result.original, result.image))
    symbols = [each.report.symbol for each in result.kernels]
    kinds = ".text.", ".nv.info.", ".rela.text."
    grown = {".symtab", *map("".join, itertools.product(kinds, symbols))}
    for old, new in zip(before.iter_sections(), after.iter_sections(), strict=True):
        placed = {"sh_offset": 0, "sh_size": 0}
        assert {**old.header, **placed} == {**new.header, **placed}
        assert new["sh_offset"] % max(new["sh_addralign"], 1) == 0
        if old.name not in grown:
            assert new.data() == old.data(), old.name
        elif ".text." in old.name:
            assert new.data().startswith(old.data())
    for old, new in zip(before.iter_segments(), after.iter_segments(), strict=True):
        inside = [
            [each.name for each in file.iter_sections() if segment.section_in_segment(each)]
            for file, segment in ((before, old), (after, new))
        ]
        assert inside[0] == inside[1]


@pytest.mark.parametrize("name", BUILDS)
def test_every_kernel_gains_a_second_body_and_loses_nothing(name):
    result = probed(built(name))
    kernels = [each.symbol for each in CubinFile(result.original).functions if each.is_kernel]
    assert ([each.report.symbol for each in result.kernels], result.declined) == (kernels, {})
    check_only_a_second_body_was_added(result)
    listing = tools.disassemble(result.linked(CONTROL, 8448, dict.fromkeys(kernels, 5)), ())
    assert listing.count("SR_VIRTUALSMID") == len(kernels)


@pytest.mark.parametrize("name", [each for each in BUILDS if "triton" not in each])
def test_nvdisasm_knows_of_no_register_that_we_miss(name):
    """It cannot say this of the older ELF that Triton's ptxas writes."""
    marks = life_ranges(built(name))
    for function, code in listings(built(name)):
        assert len(code) - len(marks[function.symbol]) <= 16  # it leaves out the padding
        for instruction, theirs in zip(code, marks[function.symbol], strict=False):
            ours = instruction.meaning
            if ours.operation != "CALL":  # for which it gives the whole calling convention
                missed = theirs.reads & ~ours.reads | theirs.writes & ~(ours.reads | ours.writes)
                assert not missed | ours.overwrites & ~theirs.writes, instruction.text


def test_probes_leave_the_distances_that_were_measured():
    """`python -m benchmarks.hazards` made the file, on an H200."""
    measured = json.loads((DATA / "hazards.json").read_text())
    short = [
        (first, second, cycles)
        for first, second, cycles in measured
        if max(cycles_between(understand(first), understand(second)), 1) < cycles
    ]
    assert short == []
    result = probed(built("nvcc"))
    used = {
        each.meaning.operation
        for function, code in listings(result.image)
        for kernel in [kernel_of(result, function.symbol)]
        for at, each in enumerate(code)
        if at >= kernel.first and at not in set(kernel.copies) | {kernel.back}
    }
    tried = {understand(text).operation for row in measured for text in row[:2]}
    assert used - tried <= {"B2R", "BAR", "BPT", "BRA", "EXIT", "LDG", "NOP", "PLOP3", "S2R"}


def test_a_probes_vote_at_a_barrier_is_no_hastier_than_ptxass():
    ((_, code),) = listings(small("KERNEL(k) { if (__syncthreads_or(in[I] > 3)) out[I] = 1; }"))
    at = next(at for at, each in enumerate(code) if each.meaning.operation == "BAR")
    theirs = code[at : at + 2]
    ours = assemble([each.text for each in theirs], [0])
    for field in (encoding.STALL, encoding.RESULT, encoding.SOURCES):
        assert [field.of(each.word) for each in ours[:2]] == [
            field.of(each.word) for each in theirs
        ]


def test_each_wait_has_its_kind_and_the_users_own_line():
    (kernel,) = probed(built("every_kind")).kernels
    lines = waiting.named_lines(waiting.EVERY_KIND)
    found = {(each.name, lines.get(each.line)) for each in waits_of(kernel) if each.name != "load"}
    assert found == {(kind, name) for name, kind in waiting.KINDS.items()}
    assert kernel.left_out == []


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("hopper_gemm", {"barrier", "mbarrier", "wgmma"}),
        ("triton_tma", {"barrier", "mbarrier", "wgmma"}),
        ("triton_attention", {"barrier", "async copy", "wgmma"}),
    ],
)
def test_pipelined_kernels_have_their_waits(name, kinds):
    (kernel,) = probed(built(name)).kernels
    assert {each.name for each in waits_of(kernel)} >= kinds
    assert kernel.left_out == []


DEADLINE = """\
KERNEL(k) {
    _Pragma("unroll 1") for (int step = 0; step < n; ++step) {
        asm volatile("{ .reg .pred p; .reg .b32 t; AGAIN: mov.u32 t, %%clock;"
                     "setp.gt.u32 p, t, %1; @p exit;"
                     "mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }"
                     :: "r"(8 * step), "r"(n) : "memory");
        if (in[step]) out[I] = step;
    }
}"""


def test_a_spin_loop_may_exit_at_a_deadline():
    """Each try would otherwise add records, and a hang would never fall silent."""
    ((_, code),) = listings(image := small(DEADLINE, "-lineinfo"))
    finder = WaitFinder(ControlFlow(code, CubinFile(image).functions[0]))
    (loop,) = finder.blocking
    inside = {code[at].meaning.operation for at in loop.within}
    assert inside & {"SYNCS", "EXIT", "LDG"} == {"SYNCS", "EXIT"}
    assert [each.kind for each in finder.stalls] == ["load"]


STALL = """\
__device__ float scaled(float value) {
    return value * value + 1;
}
KERNEL(k) {
    const float far = __uint_as_float(in[I]);
    out[I + 512] = n;
    out[I] = scaled(far);
}"""


def test_a_stall_names_the_use_its_callers_and_the_load():
    (site,) = waits_of(probed(small(STALL, "-lineinfo")).kernels[0])
    assert (site.line, [line for _, line in site.callers], site.load.line) == (2, [7], 5)
    assert label_of(site) == "load wait (k.cu:2 from k.cu:7, issued at k.cu:5)"


def test_without_a_line_table_a_stall_names_offsets():
    (site,) = waits_of(probed(small(STALL)).kernels[0])
    ((_, code),) = listings(small(STALL))
    load, use = (code[each.offset // 16].meaning for each in (site.load, site))
    assert (load.operation, bool(load.writes & use.reads)) == ("LDG", True)
    assert re.fullmatch(r"load wait \(offset 0x\w+, issued at offset 0x\w+\)", label_of(site))


def test_stores_that_hold_every_pair_at_the_exit_are_given_a_scoreboard():
    result = probed(built("nvcc"))
    code = {function.symbol: code for function, code in listings(result.image)}["tiny"]
    changed = [
        first.meaning.operation
        for first, place in zip(code, kernel_of(result, "tiny").copies, strict=False)
        if encoding.SOURCES.of(first.word) != encoding.SOURCES.of(code[place].word)
    ]
    assert changed in (["STS"], ["STG"])


def test_lifetimes_alone_need_no_site():
    result = probed(small(STALL), "warps")
    assert [(each.sites, each.left_out) for each in result.kernels] == [([], [])]


def test_a_wait_that_has_no_room_for_a_probe_is_listed():
    kernel = kernel_of(probed(built("nvcc")), "crowded")
    assert kernel.report.untraced.registers == 255
    assert {reason for _, reason in kernel.left_out} == {"no register or scoreboard is free there"}
    assert len(waits_of(kernel)) > len(kernel.left_out)


def test_a_kernel_that_calls_separate_functions_says_that_their_waits_are_left_out():
    result = probed(built("nvcc_rdc"))
    assert "separately compiled functions" in kernel_of(result, "calls").report.gaps[0]
    assert not kernel_of(result, "copy").report.gaps
    assert not kernel_of(probed(built("nvcc")), "calls").report.gaps


def test_linking_switches_only_the_kernels_that_are_named():
    result = probed(small(PAIR))
    linked = result.linked(CONTROL, 8448, {"one": 41})
    assert code_of(linked)["other"] == code_of(result.image)["other"]
    code = {function.symbol: code for function, code in listings(linked)}["one"]
    assert (code[0].text, code[0].target) == ("BRA", kernel_of(result, "one").first)
    filled = {
        (blank, code[at].meaning.operands[1]) for at, blank in result.kernels[0].blanks.items()
    }
    assert filled == {
        ("control_low", "0x34500000"),
        ("control_high", "0x7f12"),
        ("slots", hex(8448)),
        ("kernel", hex(41)),
    }
    with pytest.raises(InstrumentError, match="crosses a multiple of 4 GiB"):
        result.linked((1 << 32) - 4096, 8448, {"one": 41})


def test_a_kernel_that_is_not_chosen_stays_as_it_is():
    result = build.probe_cubin(small(PAIR), ProbeConfig(auto=Auto.WAITS, kernels=("one",)))
    assert ([each.report.symbol for each in result.kernels], result.declined) == (["one"], {})
    assert code_of(result.image)["other"] == code_of(result.original)["other"]


def with_change(image, symbol, change):
    cubin = CubinFile(image)
    (function,) = (each for each in cubin.functions if each.symbol == symbol)
    new = NewCode(function.code, function.attributes, function.relocations)
    return cubin.with_code({function.section: change(new)})


def with_word(at, word):
    return lambda new: new._replace(
        code=new.code[: 16 * at] + encoding.to_code([word]) + new.code[16 * at + 16 :]
    )


def with_attribute(new):
    return new._replace(attributes=[*new.attributes, new.attributes[0]._replace(id=0x7E)])


_JUMP = 0x000FEA00_03800000_00000000_00007947


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_word(3, (1 << 128) - 1), "nvdisasm cannot read its machine code"),
        (with_word(3, _JUMP ^ 0x47 ^ 0x5B), "does not know the instruction KILL"),
        (with_word(3, encoding.with_distance(_JUMP, "BRA", 1 << 20)), "jumps out of its own code"),
        (with_word(3, encoding.with_distance(_JUMP, "BRA", 32)), "how all of its code is reached"),
        (with_attribute, "does not know its attribute 0x7e"),
    ],
)
def test_a_kernel_that_is_not_understood_is_left_untouched(change, reason):
    result = probed(with_change(small(PAIR), "one", change))
    assert reason in result.declined.pop("one")
    assert ([each.report.symbol for each in result.kernels], result.declined) == (["other"], {})
    assert code_of(result.image)["one"] == code_of(result.original)["one"]


def test_a_kernel_past_the_limit_is_not_read(monkeypatch):
    monkeypatch.setattr(tools, "disassemble_sm90", pytest.fail)
    grow = lambda new: new._replace(code=bytes(build.MAX_KERNEL_BYTES + 16))  # noqa: E731
    result = probed(with_change(small("KERNEL(k) { *out = n; }"), "k", grow))
    assert result.declined == {"k": "its code is over 4 MiB"}


def test_an_empty_kernel_is_declined():
    assert "too few registers" in probed(small("KERNEL(k) {}")).declined["k"]


@pytest.mark.parametrize("text", ["FROB R0, R1", "IADD3.64 R0, R2, R4, RZ", "HMMA.444.F32 R0, R4"])
def test_an_instruction_of_unknown_reach_is_not_guessed_at(text):
    with pytest.raises(DeclinedError, match="does not know"):
        understand(text)


# NVIDIA's closed libraries. These kernels are ours, and only their names are like theirs.


def test_a_cubin_with_a_closed_librarys_name_is_not_read(monkeypatch):
    image = small(PAIR.replace("other", "nvjet_tst_64x8"))
    for tool in "disassemble", "disassemble_sm90":
        monkeypatch.setattr(tools, tool, pytest.fail)
    with pytest.raises(BinaryError, match=r"nvjet_tst_64x8, it is part of cuBLAS.*rename it"):
        probed(image)


@pytest.mark.parametrize(
    ("symbol", "library"),
    [
        ("sm90_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize128x128x64", "cuBLAS"),
        ("ampere_sgemm_128x64_nn", "cuBLAS"),
        ("_ZN8cublasLt19splitKreduce_kernelILi32EEEvv", "cuBLAS"),
        ("_ZN7cutlass7Kernel2I42cutlass_80_tensorop_s1688gemm_64x64_16x6_nnEEvv", "cuBLAS"),
        ("_ZN5cudnn3ops20convertTensor_kernelIffEEvv", "cuDNN"),
        ("_Z11regular_fftILj64EEvv", "cuFFT"),
        ("_Z4mine17cublasOperation_tPf", None),
        ("faster_than_cublas", None),
        ("_ZN7cutlass13device_kernelIN5flash7enableEEEvv", None),
        ("_ZN2at6native29vectorized_elementwise_kernelILi4EEEvv", None),
    ],
)
def test_closed_libraries_are_known_by_name(symbol, library):
    assert closed_library(["plain", symbol]) == (library and (library, symbol))


def test_the_device_runtime_is_not_read_where_it_is_linked_in(monkeypatch):
    text = """extern "C" __global__ void child(int* p) { p[1] = p[2] * p[threadIdx.x]; }
        extern "C" __global__ void parent(int* p) { child<<<1, *p>>>(p); }"""
    image = by_nvcc(text, "-arch=sm_90", "-rdc=true", "-dlink", "-cubin", "-lineinfo")
    theirs = [code for name, code in code_of(image).items() if name not in ("child", "parent")]
    assert theirs

    def guarded(tool):
        def call(data, *options):
            assert not any(code in data for code in theirs)
            return tool(data, *options)

        return call

    for tool in "disassemble", "disassemble_sm90":
        monkeypatch.setattr(tools, tool, guarded(getattr(tools, tool)))
    result = probed(image)
    assert [each.report.symbol for each in result.kernels] == ["child"]
    assert "NVIDIA's device runtime" in result.declined["parent"]
    assert all(code in result.image for code in theirs)
