"""Machine code for sm_90, compiled from our own sources by nvcc, NVRTC and Triton."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import kerntrace
from kerntrace.compiler.sass import kernel, loans
from kerntrace.compiler.sass.build import probe_cubin
from kerntrace.compiler.sass.cubin import CubinFile
from kerntrace.compiler.sass.listing import read_code
from kerntrace.compiler.sass.operands import registers
from kerntrace.config import Auto, ProbeConfig
from tests.support import waiting
from tests.support.commands import ROOT
from tests.support.compiling import nvrtc_cubin, source
from tests.support.libraries import triton_kernel

CORPUS = Path(__file__).with_name("corpus.cu").read_text()
HOPPER_GEMM = (ROOT / "examples" / "hopper_gemm.cu").read_text()
_HEAD = CORPUS[CORPUS.index("#define KERNEL") : CORPUS.index("#define SHARED")]


def by_nvcc(text, *flags):
    """By default, a cubin."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(text)
        command = "nvcc", "-I", kerntrace.get_include(), *(flags or ("-arch=sm_90a", "-cubin"))
        subprocess.run([*command, "k.cu", "-o", "out"], cwd=folder, check=True)
        return Path(folder, "out").read_bytes()


def by_nvrtc(text, *options):
    return nvrtc_cubin(source(text, options=options))


def by_triton(module, function, pointers, **constants):
    function = getattr(pytest.importorskip(f"tests.unedited.{module}"), function)
    return triton_kernel(function, pointers, 90, {"num_warps": 8}, **constants).asm["cubin"]


def small(text, *options):
    """`text` may use the corpus's KERNEL and I, and keeps its own line numbers."""
    return by_nvrtc(f"{_HEAD}#line 1\n{text}", *options)


_MATRICES = {"a": "fp16", "b": "fp16", "c": "fp32"}
_HEADS = {"q": "fp16", "k": "fp16", "v": "fp16", "out": "fp32"}
BUILDS = {
    "nvcc": lambda: by_nvcc(CORPUS),
    "nvcc_rdc": lambda: by_nvcc(CORPUS, "-arch=sm_90a", "-rdc=true", "-dlink", "-cubin"),
    "nvrtc": lambda: by_nvrtc(
        CORPUS, "-lineinfo", "--use_fast_math", "-Dassert=", "-maxrregcount=64"
    ),
    "every_kind": lambda: by_nvrtc(waiting.EVERY_KIND, "-lineinfo"),
    "hopper_gemm": lambda: by_nvrtc(HOPPER_GEMM),
    "triton_tma": lambda: by_triton(
        "triton_matmul", "matmul_by_tma", _MATRICES, tile=128, depth=64
    ),
    "triton_attention": lambda: by_triton(
        "triton_attention", "attention", _HEADS, tile=64, width=64
    ),
}


@functools.cache
def built(name):
    return BUILDS[name]()


@functools.cache
def probed(image, auto="waits"):
    return probe_cubin(image, ProbeConfig(auto=Auto(auto)))


def squeezed(image, how, monkeypatch, **config):
    """Probe it as if it left only five uniform registers, or only one ordinary one at each site."""
    choose, borrow = loans.choose_state, loans.borrow

    def borrow_one(*arguments):
        loan = borrow(*arguments)
        return loan._replace(is_single=True) if loan and not loan.saved else loan

    if how == "uniform":
        monkeypatch.setattr(kernel, "choose_state", lambda _: choose(registers("UR", 0, 58)))
    elif how == "ordinary":
        monkeypatch.setattr(loans, "borrow", borrow_one)
    return probe_cubin(image, ProbeConfig(auto=Auto.WAITS, **config))


def listings(image):
    """Each function, with its instructions."""
    functions = CubinFile(image).functions
    return list(zip(functions, read_code([each.code for each in functions]), strict=True))
