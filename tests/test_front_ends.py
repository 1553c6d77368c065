"""Markers in Triton and Numba, through their real compilers."""

import inspect
import re
from collections import Counter

import pytest
import triton

from kerntrace.compiler import tools
from kerntrace.compiler.ptx import build, rounding
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.frontends import numba as numba_front_end
from kerntrace.frontends import triton as triton_front_end
from kerntrace.frontends.twins import is_older
from kerntrace.recording.sites import Kind
from tests.support import kernels, marked_numba, marked_triton
from tests.support.commands import cli, python, write
from tests.support.compiling import machine_code
from tests.support.libraries import numba_library, triton_kernel, triton_source
from tests.unedited import numba_sums

pytestmark = pytest.mark.front_ends

PAYLOADS = {"bool": "bool", "long": "s64", "byte": "u32", "half": "f32", "double": "f64"}
HOPPER = (9, 0, "a")


def check_sites(sites, module, integer):
    marks = {site.name: site.payload for site in sites if site.kind is Kind.MARK}
    assert marks == {**PAYLOADS, "constant": integer, kernels.AWKWARD_NAME: None}
    ranges = {(site.kind.value, site.name) for site in sites if site.kind is not Kind.MARK}
    assert ranges == {
        (kind, name) for kind in ("begin", "end") for name in ("all", "step", "helper")
    }
    lines = inspect.getsource(module).splitlines()
    for site in sites:
        assert site.file == module.__file__
        assert site.kind is Kind.END or site.name[:4] in lines[site.line - 1]


def test_triton_markers_have_their_names_payloads_and_lines():
    compiled = triton_kernel(marked_triton.words, {"out": "fp32"}, size=64)
    check_sites(build.build_ptx(triton_source(compiled)).sites, marked_triton, "s32")


def test_triton_markers_compile_to_nothing_whatever_is_cached():
    def compiled(function):
        return triton_kernel(function, {"out": "fp32"}, size=128)

    for _ in range(2):
        plain = compiled(marked_triton.words)
        assert "kerntrace" not in re.sub(r"\.file.*", "", plain.asm["ptx"])
        assert (
            "// kerntrace mark"
            in triton_front_end.compile_with_markers(plain, pytest.fail).asm["ptx"]
        )
    bare = compiled(marked_triton.bare)
    assert machine_code(plain.asm["cubin"]) == machine_code(bare.asm["cubin"])
    assert triton_front_end.compile_with_markers(bare, pytest.fail) is None


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("", 0, "1 to 255 bytes"), (7, 0, "string"), ("x", 8, "one number"), ("x", 0, "one number")],
)
def test_triton_misuse_fails_to_compile_even_untraced(name, size, message):
    with pytest.raises(triton.CompilationError, match=message):
        triton_kernel(marked_triton.misused, {"out": "fp32"}, name=name, size=size)


@pytest.mark.parametrize("lto", [True, False])
def test_numba_markers_have_their_names_payloads_and_lines(monkeypatch, lto):
    library = numba_library(marked_numba.words, "(float32[::1], int64)", monkeypatch, lto=lto)
    result = build.build_ptx(numba_front_end.describe(library, HOPPER, ProbeConfig()))
    check_sites(result.sites, marked_numba, "s64")
    assert [each.name for each in result.kernels] == ["words"]


def test_numba_markers_compile_to_nothing(monkeypatch):
    marked, bare = (
        numba_library(function, "(float32[::1], int64)", monkeypatch, lto=True)
        for function in (marked_numba.words, marked_numba.bare)
    )
    assert machine_code(marked.get_cubin().code) == machine_code(bare.get_cubin().code)
    assert numba_front_end.describe(bare, HOPPER, ProbeConfig()) is None


@pytest.mark.parametrize("fastmath", [False, True])
def test_numbas_waits_have_lines_and_its_arithmetic_stays(monkeypatch, fastmath):
    function, signature = numba_sums.block_sums.py_func, "(float32[::1], float32[::1])"
    own, lined = (
        numba_library(function, signature, monkeypatch, lto=True, fastmath=fastmath, lineinfo=lines)
        for lines in (False, True)
    )
    result = build.build_ptx(numba_front_end.describe(lined, HOPPER, ProbeConfig(auto=Auto.WAITS)))
    (wait,) = (site for site in result.sites if site.kind is Kind.WAIT)
    assert "syncthreads" in inspect.getsource(numba_sums).splitlines()[wait.line - 1]
    theirs, ours = (
        sum(rounding.count_machine_code(tools.disassemble(cubin)).values(), Counter())
        for cubin in (own.get_cubin().code, result.traced.cubin)
    )
    assert theirs == ours
    assert theirs["fma"]


def test_a_numba_kernel_that_cannot_be_traced_says_why(monkeypatch):
    options = {"debug": True, "opt": False}
    library = numba_library(marked_numba.words, "(float32[::1], int64)", monkeypatch, **options)
    with pytest.raises(InstrumentError, match="debug=True"):
        numba_front_end.describe(library, HOPPER, ProbeConfig())


def test_numba_misuse_fails_to_compile(monkeypatch):
    import kerntrace.numba as kt

    def misused(out):
        kt.mark("x", out)

    with pytest.raises(Exception, match="a payload is a bool, an integer or a float"):
        numba_library(misused, "(float32[::1],)", monkeypatch)


def test_a_front_end_is_installed_only_with_its_library(tmp_path):
    write(
        tmp_path / "s.py",
        """
        import sys
        def show():
            print([name for name in ("triton", "numba") if f"kerntrace.frontends.{name}" in sys.modules])
        show(); import triton; show(); from numba import cuda; show()
        """,  # noqa: E501
    )
    done = cli("run", "s.py", cwd=tmp_path)
    assert done.stdout == "[]\n['triton']\n['triton', 'numba']\n"
    assert "understand" not in done.stderr


@pytest.mark.parametrize(
    ("module", "library"),
    [
        ("triton", "Triton"),
        ("numba.cuda.dispatcher", "numba-cuda"),
        ("torch._inductor.runtime.triton_heuristics", "PyTorch"),
    ],
)
def test_an_unknown_version_is_named_and_the_script_runs(tmp_path, module, library):
    parts = module.split(".")
    for depth in range(len(parts)):
        write(tmp_path.joinpath(*parts[: depth + 1], "__init__.py"), "")
    write(
        tmp_path / "s.py",
        f"""
        import sys
        sys.meta_path[:] = [each for each in sys.meta_path if "Numba" not in type(each).__name__]
        import {module}; print("ran")
        """,
    )
    done = cli("run", "s.py", cwd=tmp_path)
    assert done.stdout == "ran\n"
    assert f"does not understand this version of {library}" in done.stderr


def test_markers_do_nothing_in_numbas_simulator(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    code = """from numba import cuda; import numpy, kerntrace.numba as kt
def k(x): kt.begin("a", 1); x[0] = 5; kt.end("a")
x = numpy.zeros(1); cuda.jit(k)[1, 1](x); print(x)"""
    assert python("-c", code, cwd=tmp_path).stdout == "[5.]\n"


@pytest.mark.parametrize(
    ("version", "than", "expected"),
    [
        ("3.5.1", "3.6", True),
        ("3.6.0+git1234", "3.6", False),
        ("3.10.0", "3.6", False),
        ("0.1.9.post17", "0.1.16", True),
        ("0.1.16rc1", "0.1.16", False),
        ("", "0.1.16", True),
    ],
)
def test_versions_are_compared_as_numbers(version, than, expected):
    assert is_older(version, than) == expected
