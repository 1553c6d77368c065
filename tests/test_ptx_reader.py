"""The PTX reader and the pass, on PTX written to be awkward."""

import contextlib
import random
import re

import pytest

from kerntrace.compiler.ptx import reader as ptx_module
from kerntrace.compiler.ptx.build import build_ptx, compile_source, standalone_ptx
from kerntrace.compiler.ptx.instrument import instrument
from kerntrace.compiler.ptx.reader import read_ptx
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.ring_layout import MAX_SITES
from tests.support import waiting
from tests.support.compiling import source, without_markers, without_probes

HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"
AWKWARD = (
    HEADER
    + r"""
/* .entry ghost() { ret; }
   // kerntrace mark 1 "in a block comment" @k.cu; */
.global .b8 table[3] = {1, 2, 3};  // a comment with { and ; and é
.file 1 "odd; {name} // .cu"
.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
.func helper();
.func helper() { // kerntrace mark 5 "helper" @k.cu;
    ret; }
.visible .entry one(.param .u32 n) .maxntid 32, 2, 1 .pragma "nounroll";
{
    .reg .pred %p<3>; .reg .b32 ret_value, %r<4>; .reg .b64 %d;
    ld.param.u32 %r1, [n]; setp.eq.u32 %p1, %r1, 0; setp.eq.u32 %p2, %r1, 1;
    // kerntrace begin 7 "outer" @k.cu;
    @%p1 ret;
    @!%p2 /* why; not } */
        exit;
    { .reg .pred inner; { mov.b64 %d, {%r1, %r1}; } setp.eq.u32 inner, %r1, 2; @inner ret; }
again: sub.u32 %r1, %r1, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra again;
    call.uni helper;
    // kerntrace end 8 "outer" @k.cu;
}
.entry two() { ret; }
"""
)


def test_structure():
    module = read_ptx(AWKWARD)
    assert [(f.name, f.is_kernel, f.block_limit) for f in module.functions] == [
        ("helper", False, None),
        ("one", True, 64),
        ("two", True, None),
    ]
    leaving = [s for s in module.functions[1].instructions if s.operation in ("ret", "exit")]
    assert [statement.guard for statement in leaving] == ["%p1", "!%p2", "inner"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100"])
def test_every_way_out_of_a_kernel_is_probed(arch, line_end):
    result = build_ptx(standalone_ptx(AWKWARD.replace("\n", line_end), arch))
    assert [site.name for site in result.sites] == ["helper", "outer", "outer"]
    assert [kernel.name for kernel in result.kernels] == ["one"]
    ptx = result.traced.ptx
    assert re.findall(r"vote.sync.ballot.b32 %kt_r0, (\S+),", ptx) == ["%p1", "!%p2", "inner"]
    assert ptx.count("%gridid") == 5  # the entry, three guarded exits, and the end of the body
    assert ptx.count("@%kt_on ld.global.u32 %kt_cursor") == 1  # after the call


def test_taking_the_probes_out_gives_back_the_input():
    untouched = without_probes(instrument(read_ptx(AWKWARD)).ptx)
    assert without_markers(untouched) == without_markers(AWKWARD)
    assert "in a block comment" in untouched


def test_ptx_without_markers_is_left_alone():
    text = HEADER + ".entry k() { ret; }"
    assert instrument(read_ptx(text)).ptx == text


def marked(count):
    markers = "".join(f'// kerntrace mark {line} "m" @k.cu;\n' for line in range(count))
    return f"{HEADER}.entry k() {{\n{markers}ret; }}"


def test_a_long_run_is_published_in_parts():
    ptx = instrument(read_ptx(marked(40))).ptx
    advances = re.findall(r"@%kt_leader add.u32 %kt_cursor, %kt_cursor, (\d+)", ptx)
    assert advances == ["128", "128", "80"]
    assert ptx.count("%globaltimer") == 2  # adjacent markers share a read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello", "line 1 .* never ends"),
        ("", "not 64-bit PTX"),
        (HEADER.replace("64", "32"), "not 64-bit PTX"),
        (HEADER + ".entry k() {\nret;", "line 4 .* k has no closing brace"),
        (HEADER + ".entry k() {\n// kerntrace mark oops\n}", "cannot read the marker"),
        (HEADER + '.entry k() {\n// kerntrace mark+ 1 "x" @k;\n}', "separated .* from its payload"),
        (instrument(read_ptx(marked(1))).ptx, "already instrumented"),
        (marked(MAX_SITES + 1), "4,081 sites and the limit is 4,080"),
    ],
    ids=range(8),
)
def test_bad_ptx_is_refused(text, message):
    with pytest.raises(InstrumentError, match=message):
        instrument(read_ptx(text))


def test_mangled_ptx_is_read_or_refused_but_never_crashes():
    rng, read = random.Random(0), 0
    for _ in range(1500):
        letters = list(AWKWARD)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(letters))
            letters[at : at + rng.randint(0, 9)] = rng.choice(["", *'{};"@:\\\n', "/*", "//"])
        with contextlib.suppress(InstrumentError):
            read += bool(instrument(read_ptx("".join(letters))).ptx)
    assert 100 < read < 1500


def test_mangled_waits_are_instrumented_or_refused_but_never_crash():
    rng, read = random.Random(1), 0
    ptx = compile_source(source(waiting.EVERY_KIND), traced=False).text
    lines = [line for line in ptx.splitlines() if line.strip() and not line.startswith(".global")]
    for _ in range(60):
        mangled = list(lines)
        for _ in range(rng.randint(1, 30)):
            at, other = rng.randrange(12, len(lines)), rng.choice(lines)
            mangled[at] = rng.choice(["", other, other, re.sub(r"[%$]\w+", "", mangled[at])])
        with contextlib.suppress(InstrumentError):
            read += bool(
                instrument(read_ptx("\n".join(mangled)), config=ProbeConfig(auto=Auto.WAITS)).sites
            )
    assert 5 < read < 60


@pytest.mark.parametrize(
    ("body", "message"), [("{" * 2000, "more than 1,000 deep"), (" " * 5000, "the limit is 4 KiB")]
)
def test_ptx_beyond_the_limits_is_refused(body, message, monkeypatch):
    monkeypatch.setattr(ptx_module, "MAX_PTX_BYTES", 4096)
    with pytest.raises(InstrumentError, match=message):
        read_ptx(f"{HEADER}.entry k() {{{body}}}")


def test_a_loc_inside_inline_assembly_moves_only_the_assemblers_line():
    ptx = """.version 8.0 .target sm_90 .address_size 64 .entry k() {
        .loc 1 30 1
        // begin inline asm
        // a remark, which LLVM counts as a line
        .loc 1 31 1
        wgmma.wait_group.sync.aligned 1;
        // end inline asm
        bar.sync 0;
    }"""
    found = [(each.loc, each.table_loc) for each in read_ptx(ptx).kernels[0].instructions]
    assert found == [((1, 30), (1, 31))] * 2
