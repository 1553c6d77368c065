"""The hook, between CuPy's real callers and its real compiler. Only loading is a stand-in."""

import ctypes
import inspect
import sys
from types import SimpleNamespace

import pytest
from cupy._core import core
from cupy.cuda import compiler, get_nvcc_path

from kerntrace.compiler.sass.build import has_probes
from kerntrace.frontends import cupy as front_end
from tests.support.compiling import machine_code
from tests.support.stand_in_recorder import StandInRecorder

pytestmark = pytest.mark.front_ends

# One header each from CuPy, its copy of CCCL, the toolkit and kerntrace.
MARKED = """
#include <cupy/complex.cuh>
#include <cuda/std/cstdint>
#include <cuda_fp16.h>
#include <kerntrace.cuh>
extern "C" __global__ void halve(complex<float>* z, __half* h, cuda::std::int32_t n) {
    KT_RANGE("halve");
    h[n] = __float2half(z[n].real() / 2);
}
"""
SMALL = '#include <kerntrace.cuh>\nextern "C" __global__ void k() { KT_MARK("here"); }'


class Module(compiler.function.Module):
    def load(self, cubin):
        self.cubin = cubin


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(compiler, "function", SimpleNamespace(Module=Module))
    runtime = SimpleNamespace(getDevice=lambda: 3, driverGetVersion=lambda: 13000, is_hip=False)
    monkeypatch.setattr(compiler, "runtime", runtime)
    monkeypatch.setattr(compiler, "_get_arch", lambda: "90")
    for_each_device = compiler._get_arch_for_options_for_nvrtc  # whose memo asks the driver
    monkeypatch.setattr(compiler, for_each_device.__name__, for_each_device.__wrapped__)
    entry = compiler._compile_module_with_cache  # which an earlier capture may have hooked
    monkeypatch.setattr(compiler, "_compile_module_with_cache", getattr(entry, "_original", entry))
    return StandInRecorder()


@pytest.fixture
def warnings(recorder):
    recorder.warn = (said := []).append
    return said


def cubin_of(source, *options, **keywords):
    """As RawKernel and RawModule compile."""
    return core.compile_with_cache(source, options, prepend_cupy_headers=False, **keywords).cubin


@pytest.mark.usefixtures("recorder")
def test_cupy_has_no_argument_that_the_hook_does_not_know():
    parameters = list(inspect.signature(compiler._compile_module_with_cache).parameters)
    assert set(parameters[2:]) <= front_end._KEYWORDS
    assert hasattr(sys.modules["cupy._core.raw"], "_get_raw_module")
    assert hasattr(Module, "_set_mapping")


@pytest.mark.parametrize("backend", ["nvrtc", "nvcc"])
def test_a_traced_module_finds_every_header_that_cupy_offers(recorder, backend):
    if backend == "nvcc" and not get_nvcc_path():
        pytest.skip("CuPy has found no nvcc")
    front_end.install(recorder)
    assert bytes(ctypes.c_uint64(recorder.attach(3)[0])) in cubin_of(MARKED, backend=backend)


def test_cupys_own_kernels_get_probes_under_auto(recorder):
    front_end.install(recorder)
    source = 'extern "C" __global__ void fill(CArray<float, 1, true> a) { a[threadIdx.x] = 1; }'
    assert has_probes(core.compile_with_cache(source, (), prepend_cupy_headers=True).cubin)


def test_the_untraced_module_is_the_one_that_cupy_makes_without_markers(recorder):
    plain = cubin_of(MARKED.replace("#include <kerntrace.cuh>", "").replace("KT_RANGE", "//"))
    front_end.install(recorder)
    untraced = cubin_of(MARKED, front_end.UNTRACED)
    assert not has_probes(untraced)
    assert machine_code(untraced) == machine_code(plain)


def test_cupys_cache_does_not_outlive_an_edit_to_a_header(recorder, tmp_path):
    front_end.install(recorder)
    source = '#include "value.h"\nextern "C" __global__ void k(int* out) { *out = VALUE; }'
    options = f"-I{tmp_path}", front_end.UNTRACED
    for value in (0x11223344, 0x55667788):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        assert value.to_bytes(4, "little") in cubin_of(source, *options)
    # kerntrace.Kernel has added this already, for the sake of CuPy's memo.
    again = front_end.headers_option(source, options)
    assert value.to_bytes(4, "little") in cubin_of(source, *options, again)


def test_a_mistake_in_the_source_is_cupys_own_error(recorder):
    front_end.install(recorder)
    with pytest.raises(compiler.CompileException, match="no_such_name"):
        cubin_of(SMALL.replace("{", "{ no_such_name;"))


@pytest.mark.parametrize("is_marked", [False, True])
def test_code_for_a_library_to_link_is_passed_on(recorder, warnings, is_marked):
    """CuPy makes its FFT callbacks so. They are bytes, not a module."""
    front_end.install(recorder)
    source = SMALL if is_marked else "__device__ float twice(float x) { return 2 * x; }"
    assert isinstance(compiler._compile_module_with_cache(source, (), to_ltoir=True), bytes)
    assert warnings == ["k runs untraced: LTO cannot be traced; turn it off"] * is_marked


def test_a_cupy_with_other_arguments_runs_the_kernel_untraced(recorder, warnings):
    known = compiler._compile_module_with_cache

    def later(source, options=(), *, something_new):
        return known(source, options)

    compiler._compile_module_with_cache = later
    assert not has_probes(front_end.install(recorder)(SMALL, (), something_new=1).cubin)
    (warning,) = warnings
    assert "k runs untraced: kerntrace does not understand this version of CuPy" in warning


@pytest.mark.parametrize(
    ("changed", "error"), [({}, "AttributeError"), ({"getDevice": lambda new: 0}, "TypeError")]
)
def test_so_does_one_whose_helper_has_changed(recorder, warnings, changed, error):
    front_end.install(recorder)
    del compiler.runtime.getDevice
    vars(compiler.runtime).update(changed)
    assert not has_probes(cubin_of(SMALL))
    (warning,) = warnings
    assert warning.startswith(f"k runs untraced: {error}")
