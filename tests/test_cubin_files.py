"""`kerntrace compile --auto` on .cubin and .fatbin files, whole and damaged."""

import os
import random
import struct
import sys

import pytest

from kerntrace.compiler.sass import files
from kerntrace.compiler.sass.cubin import CubinFile, NewCode
from kerntrace.compiler.sass.elf import MAX_IMAGE_BYTES
from kerntrace.compiler.sass.fatbin import FatbinEntry, read_fatbin, write_fatbin
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import BinaryError
from tests.support.commands import cli_in_process
from tests.support.compiling import built, nvrtc_cubin, source
from tests.support.cubins import by_nvcc, by_nvrtc, probed
from tests.support.damaging import damage, read_and_write

pytestmark = pytest.mark.usefixtures("remembered_tools")

SOURCE = """\
__global__ void reverse(int* out, const int* in) {
    __shared__ int tile[128];
    const int value = in[threadIdx.x];
    tile[threadIdx.x] = value;
    __syncthreads();
    out[threadIdx.x] = tile[127 - threadIdx.x];
}
__global__ void nothing() {}
"""
CARDS = "-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"
PACKED = "-Xfatbin=-compress-all"


def fatbin(*flags):
    return by_nvcc(SOURCE, "-fatbin", *CARDS, *flags)


def words(text):
    return [line.split() for line in text.splitlines()]


def test_it_lists_the_sites_and_writes_the_probed_cubin(tmp_path):
    (tmp_path / "my kérnel.CUBIN").write_bytes(image := by_nvrtc(SOURCE, "-lineinfo"))
    done = cli_in_process("compile", "--auto", "my kérnel.CUBIN", "-o", "out.cubin", cwd=tmp_path)
    sites = [[row[0], *row[2:]] for row in words(done.stdout) if row[1:] and "0x" in row[1]]
    assert sites == [["load", "k.cu:4", "k.cu:3"], ["barrier", "k.cu:5"]]
    (kernel,) = probed(image).kernels
    assert ["reverse", str(kernel.report.untraced.registers), "2", "0"] in words(done.stdout)
    assert "nothing is left untouched: it has too few registers" in done.stderr
    assert (tmp_path / "out.cubin").read_bytes() == probed(image).image != image


def test_an_unlinked_cubin_with_large_variables_is_not_called_damaged(tmp_path):
    text = f"{SOURCE} __device__ char roomy[1 << 20];".replace("tile[128]", "tile[8192]")
    (tmp_path / "k.cubin").write_bytes(by_nvrtc(text, "-rdc=true"))
    done = cli_in_process("compile", "--auto", "k.cubin", cwd=tmp_path, status=1)
    assert "it is not linked yet" in done.stderr


def test_without_auto_it_takes_a_cubins_markers(tmp_path):
    text = '#include <kerntrace.cuh>\n__global__ void k(int* out) { KT_RANGE("all"); *out += 1; }'
    (tmp_path / "marked.cubin").write_bytes(by_nvrtc(text, "-DKERNTRACE_MARKERS"))
    (tmp_path / "plain.cubin").write_bytes(by_nvrtc(SOURCE, "-lineinfo"))
    listed = cli_in_process("compile", "marked.cubin", cwd=tmp_path).stdout
    assert [row[0] for row in words(listed) if row[-1:] == ["k.cu:2"]] == ["begin", "end"]
    refusal = cli_in_process("compile", "plain.cubin", cwd=tmp_path, status=1).stderr
    assert "has no markers; add --auto" in refusal


@pytest.mark.parametrize(
    "flags",
    [["--no-compress"], [PACKED, "--compress-mode=speed"], [PACKED, "--compress-mode=size"]],
)
def test_a_fatbin_keeps_all_but_its_sm_90_code(flags, tmp_path):
    (tmp_path / "k.fatbin").write_bytes(data := fatbin(*flags))
    done = cli_in_process("compile", "--auto", "k.fatbin", "-o", "out.fatbin", cwd=tmp_path)
    assert "Kept as it was: sm_80, PTX." in done.stdout
    before, after = (
        list(read_fatbin(each)) for each in (data, (tmp_path / "out.fatbin").read_bytes())
    )
    assert [each.label for each in after] == [each.label for each in before]
    for old, new in zip(before, after, strict=True):
        if old.label == "sm_90":
            assert (len(old.stored) < len(old.image())) == (PACKED in flags)
            assert new.image() == probed(old.image()).image != old.image()
        else:
            assert new == old


def marked():
    return built('#include "kerntrace.cuh"\n__global__ void k() { KT_MARK("a"); }').traced.cubin


def with_bad_lines():
    elf = CubinFile(by_nvrtc(SOURCE, "-lineinfo")).elf
    (table,) = (at for at in range(len(elf.sections)) if elf.name(at) == ".rela.debug_line")
    return elf.with_sections({table: b"\xff" * 24})


REFUSED = {
    "bad lines": (with_bad_lines, "nvdisasm cannot read it. If a newer CUDA"),
    "empty": (lambda: b"", "neither a cubin nor a fatbin"),
    "text": (SOURCE.encode, "neither a cubin nor a fatbin"),
    "program": (lambda: open(sys.executable, "rb").read(4096), "not code for a GPU"),  # noqa: SIM115
    "cut": (lambda: by_nvrtc(SOURCE)[:-200], "damaged or cut short"),
    "ampere": (lambda: nvrtc_cubin(source(SOURCE, "sm_80")), "for sm_80, and only sm_90"),
    "unlinked": (lambda: by_nvrtc(SOURCE, "-rdc=true"), "not linked yet; link it with"),
    "probed": (lambda: probed(by_nvrtc(SOURCE)).image, "has probes already"),
    "marked": (marked, "has probes already"),
    "cut fatbin": (lambda: fatbin()[:-8], "damaged or cut short"),
    "two fatbins": (lambda: fatbin() * 2, "give one fatbin at a time"),
    "only PTX": (lambda: by_nvcc(SOURCE, "-fatbin", "-arch=compute_90"), "it holds PTX, and only"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_probed_is_refused_with_the_remedy(name, tmp_path):
    make, message = REFUSED[name]
    (tmp_path / "k.cubin").write_bytes(make())
    done = cli_in_process("compile", "--auto", "k.cubin", "-o", "out.cubin", cwd=tmp_path, status=1)
    assert "cannot probe k.cubin: " in done.stderr
    assert message in done.stderr
    assert not (tmp_path / "out.cubin").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--auto", "-DA"], "compiled already; leave out"),
        (["--auto", "--arch", "sm_80"], "compiled already; leave out"),
        (["--auto", "-o", "k.ptx"], "ends in .cubin, unlike k.ptx"),
        (["--auto", "-o", "k.cubin"], "also the input"),
    ],
)
def test_options_that_need_source_are_refused(arguments, message, tmp_path):
    (tmp_path / "k.cubin").write_bytes(b"kept")
    assert (
        message in cli_in_process("compile", "k.cubin", *arguments, cwd=tmp_path, status=1).stderr
    )
    assert (tmp_path / "k.cubin").read_bytes() == b"kept"


def test_an_oversized_file_is_refused_before_it_is_read_or_unpacked(tmp_path):
    config, sparse = ProbeConfig(auto=Auto.WAITS), tmp_path / "k.cubin"
    sparse.touch()
    os.truncate(sparse, 1 << 40)
    entry = next(each for each in read_fatbin(fatbin(PACKED)) if each.label == "sm_90")
    half = entry.header[:56] + struct.pack("<Q", MAX_IMAGE_BYTES // 2 + 1) + entry.header[64:]
    (tmp_path / "k.fatbin").write_bytes(write_fatbin([FatbinEntry(half, entry.stored)] * 2))
    for path in sparse, tmp_path / "k.fatbin":
        with pytest.raises(BinaryError, match="over 1 GiB; take the cubin that you need"):
            files.probe_file(path, config)


def test_a_file_that_is_written_back_unchanged_is_the_same():
    for image in by_nvrtc(SOURCE, "-lineinfo"), by_nvcc(SOURCE):
        cubin = CubinFile(image)
        same = {
            each.section: NewCode(each.code, each.attributes, each.relocations)
            for each in cubin.functions
        }
        assert cubin.with_code(same) == image
    assert write_fatbin(read_fatbin(fatbin())) == fatbin()


@pytest.mark.parametrize("make", [lambda: by_nvrtc(SOURCE, "-lineinfo"), lambda: fatbin(PACKED)])
def test_any_damage_is_either_refused_or_read(make):
    data, chance, refused = make(), random.Random(15), 0
    for _ in range(3000):
        try:
            read_and_write(damage(data, chance))
        except BinaryError:
            refused += 1
    assert 300 < refused < 2700
