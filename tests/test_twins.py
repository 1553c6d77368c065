"""One kernel taken out of its cubin and probed, and the process and the cache that supply it."""

import dataclasses
import io
import os
import random
import struct
from collections import Counter

import pytest
from elftools.elf.elffile import ELFFile

from kerntrace.compiler import cache, tools
from kerntrace.compiler.module import CONTROL, FIRST_KERNEL, SLOTS, ZERO, fill, link_values
from kerntrace.compiler.sass import attributes
from kerntrace.compiler.sass.build import probe_cubin
from kerntrace.compiler.sass.cubin import RELOCATION, SYMBOL, CubinFile, NewCode
from kerntrace.compiler.sass.elf import RELOCATIONS
from kerntrace.compiler.sass.fatbin import read_fatbin, write_fatbin
from kerntrace.compiler.sass.isolation import constants_of, isolate
from kerntrace.compiler.sass.twin import make_twin
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import BinaryError, DeclinedError, InstrumentError, KerntraceError
from kerntrace.supervisor.twins import TwinMaker, file_of
from tests.support.compiling import nvrtc_cubin, source
from tests.support.cubins import by_nvcc, by_nvrtc
from tests.support.damaging import damage

pytestmark = pytest.mark.usefixtures("remembered_tools")

AUTO = ProbeConfig(auto=Auto.WARPS)
# `simple` and `constants` have the code of other files' kernels, so nvdisasm's answers are shared.
SOURCE = """\
#define KERNEL extern "C" __global__ void
extern "C" __device__ int printf(const char*, ...);
__device__ int table[64], bias = 100;
__device__ int* last = table + 63;
__constant__ int first[4] = {1, 2, 3, 4}, other[4];
extern "C" __device__ __noinline__ int inner(int at) { return table[at % 64]; }
extern "C" __device__ __noinline__ int outer(int at) { return inner(at) * inner(at + 1); }
KERNEL variables(int* out) { out[threadIdx.x] = table[*out] + bias + *last; }
KERNEL simple(int* out) { out[threadIdx.x] *= *out; }
KERNEL constants(int* out) { out[threadIdx.x] *= first[*out & 3]; }
KERNEL calls(int* out) { out[threadIdx.x] = outer(*out); }
KERNEL speaks(int* out) { printf("%d", *out); }
KERNEL address(const int** out, int at) { out[threadIdx.x] = first + at; }
KERNEL pointer(int (**out)(int)) { out[threadIdx.x] = inner; }
"""
ADDRESSES = {"table": 0x7F01_FFFF_FF00, "bias": 0x7F02_0000_1000, "last": 0x7F03_0000_2000}


@pytest.fixture(scope="module")
def whole():
    return by_nvrtc(SOURCE, "-lineinfo")


@pytest.fixture(scope="module")
def plain():
    """Without a line table, as damage to one is for nvdisasm to find."""
    return by_nvrtc(SOURCE)


@pytest.fixture(scope="module")
def separate():
    return by_nvcc(SOURCE, "-arch=sm_90", "-rdc=true", "-dlink", "-cubin")


@pytest.fixture(scope="module")
def fatbin():
    cards = "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]"
    return by_nvcc(SOURCE, "-fatbin", "-Xfatbin=-compress-all", cards)


def function_in(cubin, symbol):
    (function,) = (each for each in cubin.functions if each.symbol == symbol)
    return function


def isolated(image, symbol):
    """With no probes, which spares nvdisasm."""
    function = function_in(cubin := CubinFile(image), symbol)
    return isolate(
        cubin, function, NewCode(function.code, function.attributes, function.relocations)
    )


def symbols_in(image):
    """By another reader than kerntrace's: each name, and its section's."""
    elf = ELFFile(io.BytesIO(image))
    return {
        each.name: elf.get_section(at).name if isinstance(at := each["st_shndx"], int) else None
        for each in elf.get_section_by_name(".symtab").iter_symbols()
        if each.name and each["st_info"]["type"] != "STT_SECTION"
    }


def with_rows(image, section, layout, change):
    elf = (cubin := CubinFile(image)).elf
    rows = layout.iter_unpack(elf.data(at := cubin.sections[section]))
    return elf.with_sections({at: b"".join(layout.pack(*change(*row)) for row in rows)})


# What a twin holds


def test_a_twin_is_one_kernel_as_it_would_be_probed_in_its_own_cubin(whole):
    twin = make_twin(whole, "simple", AUTO)
    assert ([each.symbol for each in twin.kernels], twin.declined) == (["simple"], {})
    values = link_values(0x7F12 << 32, 64, 9)
    assert {each.name for each in twin.blanks} > {CONTROL, SLOTS, FIRST_KERNEL, ZERO}
    image = fill(twin.traced.cubin, (b for b in twin.blanks if b.name in {*values, ZERO}), values)
    together = probe_cubin(whole, dataclasses.replace(AUTO, kernels=("simple",)))
    expected = function_in(CubinFile(together.linked(0x7F12 << 32, 64, {"simple": 9})), "simple")
    (function,) = CubinFile(image).functions
    for field in "symbol", "code", "attributes", "registers":
        assert getattr(function, field) == getattr(expected, field)
    assert tools.disassemble(image).count("\t.section\t.text.") == 1


@pytest.mark.parametrize("build", ["whole", "separate"])
@pytest.mark.parametrize("name", ["variables", "constants", "calls", "speaks"])
def test_it_is_a_sound_elf_file_that_names_nothing_that_has_gone(build, name, request):
    original = request.getfixturevalue(build)
    image = isolated(original, name).image
    kept = {name, *(("inner", "outer") if (build, name) == ("separate", "calls") else ())}
    elf, cubin = ELFFile(io.BytesIO(image)), CubinFile(image)
    assert {each.symbol for each in cubin.functions} == kept
    assert not [each for each in cubin.sections if "debug" in each or ".nv.global" in each]
    symbols = symbols_in(image)
    assert symbols.items() <= symbols_in(original).items()
    assert {"first", *kept} <= symbols.keys()
    assert not symbols.keys() & {*ADDRESSES, "address"}

    named = [each.symbol for at in range(elf.num_sections()) for each in cubin.relocations_of(at)]
    listed = attributes.read(cubin.elf.data(cubin.sections[".nv.info"]))
    named += filter(None, map(attributes.function_of, listed))
    graph = struct.iter_unpack("<Ii", cubin.elf.data(cubin.sections[".nv.callgraph"]))
    named += [caller for caller, _ in graph if caller]
    assert all(map(cubin.name_of, named))
    loaded = [each for each in elf.iter_sections() if each["sh_flags"] & 2 and each["sh_size"]]
    for section in loaded:
        assert section["sh_offset"] % section["sh_addralign"] == 0
        start, end = section["sh_offset"], section["sh_offset"] + section["sh_size"]
        spans = ((each["p_offset"], each["p_memsz"]) for each in elf.iter_segments("PT_LOAD"))
        assert any(at <= start and end <= at + size for at, size in spans), section.name


def test_nvdisasm_reads_a_twin_with_the_separate_functions_that_it_calls(separate):
    listing = tools.disassemble(isolated(separate, "calls").image)
    assert listing.count("\t.section\t.text.") == 3
    assert "`(inner)" in listing


def test_variables_become_blanks_where_the_driver_would_have_put_their_addresses(whole):
    original, (image, _, blanks) = CubinFile(whole), isolated(whole, "variables")
    cubin = CubinFile(fill(image, blanks, ADDRESSES | {"$str": 0}))
    bank, found = cubin.elf.data(cubin.sections[".nv.constant4"]), {}
    for each in original.relocations_of(original.sections[".nv.constant4"]):
        found[original.name_of(each.symbol)] = struct.unpack_from("<Q", bank, each.offset)[0]
    assert found == ADDRESSES | {"$str": 0, "vprintf": 0}
    left = cubin.relocations_of(cubin.sections[".nv.constant4"])
    assert [cubin.name_of(each.symbol) for each in left] == ["vprintf"]


def test_separate_compilation_has_them_in_the_instructions_of_both_bodies(separate):
    further = lambda at, kind, symbol, _: (at, kind, symbol, 0x100)  # noqa: E731
    original = CubinFile(with_rows(separate, ".rela.text.variables", RELOCATION, further))
    twin, before = (
        make_twin(original.elf.image, "variables", AUTO),
        function_in(original, "variables"),
    )
    (function,) = CubinFile(
        fill(twin.traced.cubin, twin.blanks, ADDRESSES | link_values(0, 0, 0))
    ).functions
    assert (function.relocations, len(before.relocations)) == ([], 6)
    for each in before.relocations:
        # The addend carries into the table's high half.
        halves = struct.pack("<Q", ADDRESSES[original.name_of(each.symbol)] + 0x100)
        expected = before.code[each.offset :][:4] + (
            halves[4:] if each.type == 0x39 else halves[:4]
        )
        assert function.code[each.offset :][:8] == expected
        assert expected in function.code[len(before.code) :]


def test_strings_that_share_a_name_cannot_be_looked_up_and_so_come_along(separate):
    image, _, blanks = isolated(separate.replace(b"\0bias\0", b"\0$str\0"), "speaks")
    assert (blanks, symbols_in(image)["$str"]) == ([], ".nv.global.init")
    assert b"%d\0" in image


def test_only_a_kernel_that_reads_constants_has_them_copied(whole):
    assert make_twin(whole, "constants", AUTO).constants == ("first", 32)
    assert make_twin(whole, "simple", AUTO).constants == ("", 0)


def test_a_fatbin_gives_the_twin_of_its_sm_90_cubin_or_rather_of_its_sm_90a(fatbin):
    entries = list(read_fatbin(fatbin))
    (entry,) = (each for each in entries if each.label == "sm_90")
    twin = make_twin(fatbin, "simple", AUTO)
    assert twin.kernels
    assert twin == make_twin(entry.image(), "simple", AUTO)
    header = bytearray(entry.header)
    header[42] |= 0x10  # for one card only
    special = dataclasses.replace(entry, header=bytes(header))
    special = special.with_image(entry.image().replace(b"\0bias\0", b"\0BIAS\0"))
    twin = make_twin(write_fatbin([*entries, special]), "simple", AUTO)
    assert "BIAS" in {each.name for each in twin.blanks}


def test_nothing_is_said_of_a_kernel_that_needs_no_probes_or_has_them(whole):
    probed = make_twin(whole, "simple", AUTO).traced.cubin
    for twin in make_twin(whole, "simple", ProbeConfig()), make_twin(probed, "simple", AUTO):
        assert (twin.kernels, twin.declined) == ([], {})


# Declining


@pytest.mark.parametrize(
    ("make", "symbol", "reason"),
    [
        (lambda image: image, "absent", "its machine code is not in the module"),
        (lambda image: image, "address", "takes the address of a __constant__"),
        (lambda image: image[:-200], "simple", "damaged or cut short"),
        (lambda _: b"", "simple", "neither a cubin nor a fatbin"),
        (lambda _: nvrtc_cubin(source(SOURCE, "sm_80")), "simple", "for sm_80, and only sm_90"),
        (lambda _: by_nvrtc(SOURCE, "-rdc=true"), "simple", "not linked yet"),
        (
            lambda image: image.replace(b"\0last\0", b"\0bias\0"),
            "simple",
            "two variables named bias",
        ),
        (
            lambda image: image.replace(b"\0other\0", b"\0first\0"),
            "constants",
            "two variables named first",
        ),
    ],
)
def test_a_kernel_is_declined_with_its_reason(whole, make, symbol, reason):
    twin = make_twin(make(whole), symbol, AUTO)
    assert (twin.kernels, twin.traced.cubin, list(twin.declined)) == ([], b"", [symbol])
    assert reason in twin.declined[symbol]


def test_a_function_is_not_taken_for_a_kernel(separate):
    assert "not in the module" in make_twin(separate, "inner", AUTO).declined["inner"]


def test_a_kernel_that_takes_a_separate_functions_address_is_declined(separate):
    with pytest.raises(DeclinedError, match="takes a function's address"):
        isolated(separate, "pointer")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda at, _, *rest: (at, 0x77, *rest), "does not know its relocation 0x77"),
        (lambda at, *rest: (at + 4096, *rest), "lies outside its section"),
    ],
)
def test_so_is_one_whose_relocations_are_not_understood(whole, change, reason):
    with pytest.raises(DeclinedError, match=reason):
        isolated(with_rows(whole, ".rela.nv.constant4", RELOCATION, change), "variables")


def test_or_are_of_an_old_kind(whole):
    image, (table_at,) = bytearray(whole), struct.unpack_from("<Q", whole, 0x28)
    section = CubinFile(whole).sections[".rela.nv.constant4"]
    struct.pack_into("<I", image, table_at + 64 * section + 4, RELOCATIONS)
    with pytest.raises(DeclinedError, match="of an old kind; build it with a newer nvcc"):
        isolated(bytes(image), "variables")


def test_constants_are_never_copied_past_their_section(whole):
    bank = CubinFile(whole).sections[".nv.constant3"]
    grow = lambda *row: (*row[:5], row[5] + (row[3] == bank))  # noqa: E731
    with pytest.raises(BinaryError, match="damaged"):
        constants_of(CubinFile(with_rows(whole, ".symtab", SYMBOL, grow)))


def test_a_cubin_with_a_closed_librarys_name_in_it_is_not_read(whole, monkeypatch):
    """The kernels are ours, and only one's name is like theirs."""
    for tool in "disassemble", "disassemble_sm90":
        monkeypatch.setattr(tools, tool, pytest.fail)
    twin = make_twin(whole.replace(b"speaks", b"nvjet_"), "variables", AUTO)
    assert twin.declined == {"variables": "closed: cuBLAS"}


@pytest.mark.parametrize(
    ("build", "symbol"),
    [("plain", "constants"), ("separate", "variables"), ("fatbin", "simple")],
)
def test_any_damage_gives_a_twin_or_a_reason(build, symbol, request, monkeypatch):
    image, answers, ask = request.getfixturevalue(build), {}, tools.disassemble_sm90
    monkeypatch.setattr(tools, "disassemble_sm90", lambda code: answers.setdefault(code, ask(code)))
    assert make_twin(image, symbol, AUTO).kernels
    # nvdisasm is too slow to ask again, so damaged instructions count as unreadable.
    monkeypatch.setattr(tools, "disassemble_sm90", lambda code: answers.get(code, ""))
    chance, outcomes = random.Random(15), Counter()
    for _ in range(60):
        twin = make_twin(damage(image, chance), symbol, AUTO)
        outcomes[bool(twin.kernels), bool(twin.declined.get(symbol))] += 1
        if twin.kernels:
            os.close(file_of(twin, 64, 1))
    assert outcomes.keys() == {(True, False), (False, True)}


@pytest.mark.parametrize(("build", "symbol"), [("whole", "constants"), ("separate", "calls")])
def test_and_taking_a_kernel_out_either_works_or_says_why_not(build, symbol, request):
    image, chance, refused = request.getfixturevalue(build), random.Random(15), 0
    for _ in range(400):
        try:
            cubin = CubinFile(damage(image, chance))
            assert constants_of(cubin)[1] <= len(image)
            for each in (each for each in cubin.functions if each.symbol == symbol):
                twin = isolate(cubin, each, NewCode(each.code, each.attributes, each.relocations))
                assert all(blank.offset + 4 <= len(twin.image) for blank in twin.blanks)
        except KerntraceError:
            refused += 1
    assert 40 < refused < 360


# The worker and the cache


@pytest.fixture
def make(monkeypatch, tmp_path):
    """Asks a TwinMaker, which it keeps as `make.maker`."""
    monkeypatch.setenv("KERNTRACE_CACHE_DIR", str(tmp_path / "cache"))

    def make(image, symbol):
        (tmp_path / "image").write_bytes(image)
        with open(tmp_path / "image", "rb") as file:
            return make.maker.make(file.fileno(), symbol)

    make.maker = TwinMaker(AUTO)
    yield make
    make.maker.close()


def test_a_twin_is_made_once_but_a_failure_of_nvdisasm_is_not_remembered(
    whole, make, monkeypatch, tmp_path
):
    # The worker keeps its environment, so the tool changes under one name.
    real, tool = tools._candidates("nvdisasm")[0], tmp_path / "nvdisasm"
    with monkeypatch.context() as patch:
        patch.setenv("KERNTRACE_NVDISASM", str(tool))
        assert f"cannot run {tool}" in make(whole, "constants").declined["constants"]
    tool.symlink_to("/bin/false")
    assert "nvdisasm cannot read" in make(whole, "constants").declined["constants"]
    tool.unlink()
    tool.symlink_to(real)
    assert (twin := make(whole, "constants")) == make_twin(whole, "constants", AUTO)
    assert "not in the module" in (declined := make(whole, "absent")).declined["absent"]
    make.maker.close()

    monkeypatch.setattr(TwinMaker, "_ask_worker", lambda *_: "asked")
    assert (make(whole, "constants"), make(whole, "absent")) == (twin, declined)
    assert make(whole, "variables") == make(whole + b"\0", "constants") == "asked"
    for change in {"auto": Auto.WAITS}, {"blocks": ((0, 0),)}, {"sms": ((0, 0),)}:
        make.maker = TwinMaker(dataclasses.replace(AUTO, **change))
        assert make(whole, "constants") == "asked"
    make.maker = TwinMaker(AUTO)
    monkeypatch.setattr(cache, "own_digest", lambda: "another kerntrace")
    assert make(whole, "constants") == "asked"


def test_a_worker_that_dies_costs_one_kernel_and_the_next_one_trims_the_cache(
    whole, make, monkeypatch, tmp_path
):
    monkeypatch.setenv("KERNTRACE_CACHE_SIZE", "1")
    make(whole, "one")
    make.maker._worker.kill()
    with pytest.raises(InstrumentError, match="the process that probes kernels ended"):
        make(whole, "two")
    assert "not in the module" in make(whole, "two").declined["two"]
    assert len(list(tmp_path.rglob("*.build"))) == 2
    make.maker.close()
    assert not list(tmp_path.rglob("*.build"))


def test_a_worker_that_hangs_is_ended_and_costs_one_kernel(whole, make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kerntrace.supervisor.twins._WORKER", "import time; time.sleep(50)")
        patch.setattr("kerntrace.supervisor.twins._PATIENCE_SECONDS", 0.1)
        with pytest.raises(InstrumentError, match=r"took over 0\.1 s"):
            make(whole, "one")
    assert "not in the module" in make(whole, "two").declined["two"]


def test_no_worker_is_started_for_ptx_or_for_a_closed_librarys_name(fatbin, make, monkeypatch):
    monkeypatch.setattr(TwinMaker, "_ask_worker", pytest.fail)
    others = write_fatbin(each for each in read_fatbin(fatbin) if each.label != "sm_90")
    for image in others, b".version 8.0\0", b"\xef\xbb\xbf.version 8.0", b"":
        assert make(image, "variables") is None
    assert make(fatbin, "cudnn_like").declined == {"cudnn_like": "closed: cuDNN"}
    with pytest.raises(BinaryError, match="damaged or cut short"):
        make(fatbin[:-8], "variables")
