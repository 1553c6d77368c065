"""Which build each library launches. The libraries are real, and their driver is a stand-in."""

import gc
import inspect
import itertools
import re
import subprocess
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from examples import triton_gemm
from kerntrace.compiler.ptx import build
from kerntrace.compiler.sass.build import has_probes
from kerntrace.config import Auto
from kerntrace.errors import InstrumentError
from kerntrace.frontends import boundary, gate, inductor
from kerntrace.frontends import cupy as cupy_front_end
from kerntrace.frontends import triton as triton_front_end
from kerntrace.frontends.twins import forced
from kerntrace.protocol import CHOICE_VARIABLE
from kerntrace.recording.format import OwnWork
from kerntrace.recording.sites import Kind
from tests.support import kernels
from tests.support.libraries import triton_kernel, triton_source
from tests.support.stand_in_recorder import StandInRecorder

pytestmark = pytest.mark.front_ends


class StandInDriver:
    """Not a GPU. It loads by numbering, and launches by taking note of which build it was."""

    _handles = itertools.count(1)  # shared, as an earlier test's kernel may be unloaded in this one

    def __init__(self):
        self.utils, self.loaded, self.launched, self.device = self, {}, [], 0

    def load(self, cubin, device):
        handle = next(self._handles)
        self.loaded[handle] = ("traced" if has_probes(cubin) else "plain"), device
        return handle

    def launch(self, function):
        self.launched.append(self.loaded[function])

    def unload_module(self, module):
        if module in self.loaded:
            self.loaded[module] = "unloaded"

    def load_binary(self, name, cubin, shared, device):
        return (handle := self.load(cubin, device)), handle, 32, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launch(arguments[4])

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 << 10}

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device=0):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def restored_afterwards(monkeypatch, owner, *names):
    for name in names:
        if hasattr(owner, name):
            monkeypatch.setattr(owner, name, getattr(owner, name))


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in := StandInDriver())
    restored_afterwards(monkeypatch, triton.compiler.CompiledKernel, "run")
    restored_afterwards(monkeypatch, triton.runtime.Autotuner, "_bench")
    yield stand_in
    gc.collect()  # kernels unload themselves through whichever driver is active


def fill(out, xnumel, XBLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, XBLOCK), 1.0)


POINTER = SimpleNamespace(dtype=tl.float32, data_ptr=lambda: 1 << 20)


@pytest.mark.parametrize(("pattern", "expected"), [("fill", "traced"), ("other", "plain")])
def test_triton_launches_a_build_that_is_still_loaded(driver, pattern, expected):
    triton_front_end.install(StandInRecorder((pattern,)))
    kernel = triton.jit(fill)
    for _ in range(3):
        kernel[(1,)](POINTER, 64, 64)
        gc.collect()
    assert driver.launched == [(expected, 0)] * 3


@pytest.fixture
def every_other_launch(monkeypatch):
    """Gives what the gate was asked."""
    asked = []
    monkeypatch.setattr(gate, "admits", lambda *launch: asked.append(launch[:3]) or len(asked) % 2)
    return asked


def test_triton_launches_its_own_build_where_the_run_wants_no_probes(driver, every_other_launch):
    triton_front_end.install(StandInRecorder())
    kernel = triton.jit(fill)
    for grid in [(2, 3), (np.int64(5),), (1,)]:
        kernel[grid](POINTER, 64, 64)
    with forced(Auto.WAITS):
        kernel[(1,)](POINTER, 64, 64)
    assert [kind for kind, _ in driver.launched] == ["traced", "plain", "traced", "traced"]
    assert every_other_launch == [(1, 6, 0), (1, 5, 0), (1, 1, 0)]


def test_tritons_autotuner_times_untraced_builds_and_that_is_shown(driver):
    def time_once(launch, **_):
        launch()
        return [1.0] * 3

    triton_front_end.install(recorder := StandInRecorder())
    choices = [triton.Config({"XBLOCK": size}) for size in (32, 64)]
    triton.autotune(choices, [], do_bench=time_once)(triton.jit(fill))[(1,)](POINTER, 64)
    assert [kind for kind, _ in driver.launched] == ["plain", "plain", "traced"]
    assert recorder.own_work == [OwnWork.TUNING, OwnWork.TUNING, OwnWork.SET_UP]


@pytest.mark.parametrize("options", [{}, {"enable_fp_fusion": False, "ptx_options": "-O2"}])
def test_ptxas_gets_every_flag_that_triton_gives_it(monkeypatch, tmp_path, options):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda c, **k: commands.append(c) or run(c, **k))
    compiled = triton_kernel(triton.jit(fill), {"out": "fp32"}, options=options, XBLOCK=64)
    (theirs,) = (each for each in commands if "-lineinfo" in each)
    described = triton_source(compiled)
    assert [described.ptxas.path, *described.flags] == [
        word for word in theirs[:-4] if word != "-v"
    ]


def test_tritons_waits_are_on_lines_that_wait():
    pointers, options = dict.fromkeys("abc", "fp16"), triton_gemm.OPTIONS
    compiled = triton_kernel(
        triton_gemm.gemm, pointers, 90, options, marked=False, **triton_gemm.TILES
    )
    lines = inspect.getsource(triton_gemm).splitlines()
    sites = build.build_ptx(triton_source(compiled, "waits")).sites
    found = {
        (site.name, lines[site.line - 1].split()[0]) for site in sites if site.kind is Kind.WAIT
    }
    assert {word for kind, word in found if kind == "wgmma"} == {"total", "for"}
    assert "if" not in {word for _, word in found}


def test_a_triton_that_is_too_old_is_refused_before_anything_is_changed(driver, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    before = triton.compiler.CompiledKernel.run
    with pytest.raises(InstrumentError, match=r"use Triton 3\.6"):
        triton_front_end.install(StandInRecorder())
    assert triton.compiler.CompiledKernel.run is before


@pytest.fixture
def compiled_by_torch(driver, monkeypatch):
    """Gives a function that makes one of torch.compile's kernels, for a device or for any."""
    torch = pytest.importorskip("torch")
    from torch._inductor.runtime import hints
    from torch._inductor.runtime import triton_heuristics as heuristics

    def load(path, name, shared, device):
        with open(path, "rb") as file:
            handle = driver.load(file.read(), device)
        return (handle, handle, 32, 0) if keeps_modules else (handle, 32, 0)

    launcher = SimpleNamespace(
        _load_kernel=load,
        _launch_kernel=lambda function, *_: driver.launch(function),
        _unload_kernel=driver.unload_module,
    )
    stand_ins = {
        "_StaticCudaLauncher": launcher,
        "_FastCudaLauncher": lambda function, *_, **__: lambda *_: driver.launch(function),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch._C, name, stand_in, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", driver.get_current_device)
    monkeypatch.setattr(heuristics.triton_helpers, "set_driver_to_gpu", lambda: None)
    static, tuner = heuristics.StaticallyLaunchedCudaKernel, heuristics.CachingAutotuner
    keeps_modules = "_unload_kernel" in inspect.getsource(inspect.getmodule(static))
    restored_afterwards(monkeypatch, static, "load_kernel", "run")
    restored_afterwards(monkeypatch, tuner, "bench", "_build_fast_launcher")
    inductor.install(StandInRecorder())

    def make(*, for_any_device):
        card = hints.DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
        signature = {"out": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"}
        meta = {"signature": signature, "device": card, "constants": {}, "configs": [{}]}
        choices, kind = [triton.Config({"XBLOCK": 64})], hints.HeuristicType.POINTWISE
        kernel = tuner(
            triton.jit(fill),
            meta,
            choices,
            None,
            [],
            False,
            kind,
            inductor_meta={"grid_type": "Grid1D"},
        )
        result = kernel._precompile_config(choices[0])
        if for_any_device:
            if not hasattr(result.kernel, "device_agnostic"):
                pytest.skip("this PyTorch builds each kernel for one device")
            result.compile_meta["device"] = None
            monkeypatch.setattr(heuristics, "_resolve_load_device", lambda *_: driver.device)
        kernel.compile_results, kernel.launchers = [result], [result.make_launcher()]
        return lambda: kernel.run(torch.zeros(64), 64, stream=0)

    return make


def test_every_launch_of_torch_compile_is_traced(driver, compiled_by_torch):
    launch = compiled_by_torch(for_any_device=False)
    for _ in range(4):
        launch()
        gc.collect()
    assert driver.launched == [("traced", 0)] * 4


def test_torch_compile_launches_its_own_build_too(driver, compiled_by_torch, every_other_launch):
    launch = compiled_by_torch(for_any_device=False)
    for _ in range(3):
        launch()
    assert [kind for kind, _ in driver.launched] == ["traced", "plain", "traced"]
    assert every_other_launch == [(1, 1, 0)] * 3


def test_a_kernel_for_any_device_has_a_twin_on_each(driver, compiled_by_torch):
    launch = compiled_by_torch(for_any_device=True)
    for driver.device in (0, 1, 0):
        launch()
        gc.collect()
    assert driver.launched == [("traced", 0), ("traced", 1), ("traced", 0)]
    assert "unloaded" not in driver.loaded.values()


@pytest.fixture
def gated_cupy(monkeypatch):
    """Compiles through the real hook. CuPy's two classes, which need a driver, are stand-ins."""
    import cupy
    from cupy.cuda import compiler

    launched, attributes = [], Counter()

    class Function:
        def __init__(self, module, name):
            self.ptr = module.kind

        def __call__(self, grid, block, args, shared_mem=0, stream=None):
            launched.append((self.ptr, grid, shared_mem))

        def linear_launch(self, size, args, shared_mem=0, block_max_size=128, stream=None):
            launched.append((self.ptr, size, shared_mem))

    class Module:
        ptr, kind, mapping = 0, "plain", None

        def load(self, cubin):
            self.ptr, self.kind = 1, "traced"

        def _set_mapping(self, mapping):
            pass

        def get_function(self, name):
            return Function(self, name)

    real = compiler.function.Function.linear_launch.__doc__
    assert re.findall(r"(\w+)(?:=\w+)?,", real)[:6] == list(
        inspect.signature(Function.linear_launch).parameters
    )
    monkeypatch.setenv(CHOICE_VARIABLE, "1")
    monkeypatch.setattr(compiler, "_compile_module_with_cache", lambda *_, **__: Module())
    monkeypatch.setattr(compiler, "function", SimpleNamespace(Module=Module, Function=Function))
    monkeypatch.setattr(compiler, "runtime", SimpleNamespace(getDevice=lambda: 0))
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: SimpleNamespace(ptr=7))
    monkeypatch.setattr(cupy.cuda.driver, "funcGetAttribute", lambda at, of: attributes[of, at])
    monkeypatch.setattr(
        cupy.cuda.driver, "funcSetAttribute", lambda *key: attributes.update({key[:2]: key[2]})
    )
    hook = cupy_front_end.install(StandInRecorder())
    return lambda source: hook(source, (), arch="90"), launched, attributes


def test_cupy_launches_its_own_build_with_the_same_attributes(gated_cupy, every_other_launch):
    load, launched, attributes = gated_cupy
    function, roomy = load(kernels.TICKS).get_function("ticks"), 8
    attributes["traced", roomy], attributes["traced", large_clusters := 14] = 99_000, 1
    function((2, 3), (32,), ())
    function((0,), (32,), (), shared_mem=99_000, stream=SimpleNamespace(ptr=9))
    for _ in range(2):
        function.linear_launch(257, (), 5)
    assert launched == [
        ("traced", (2, 3), 0),
        ("plain", (0,), 99_000),
        ("traced", 257, 5),
        ("plain", 257, 5),
    ]
    assert every_other_launch == [(1, 6, 7), (1, 1, 9), (1, 3, 7), (1, 3, 7)]
    assert (attributes["plain", roomy], attributes["plain", large_clusters]) == (99_000, 1)


def test_a_cupy_module_with_variables_keeps_to_one_build(gated_cupy, every_other_launch):
    load, launched, _ = gated_cupy
    function = load('__device__ int n; extern "C" __global__ void k() { ++n; }').get_function("k")
    for _ in range(2):
        function((1,), (1,), ())
    assert ([kind for kind, *_ in launched], every_other_launch) == (["traced"] * 2, [])


@pytest.mark.parametrize(
    ("before", "body", "has_original"),
    [("", "*n = 1;", True), ("__device__ int m;", "++m;", False), ("", "f(n);", False)],
)
@pytest.mark.parametrize("may_sample", [True, False])
def test_where_there_is_a_boundary_it_gates_cupys_launches(
    gated_cupy, monkeypatch, before, body, has_original, may_sample
):
    adopted = []
    monkeypatch.setattr(gate, "gives_turns", lambda: may_sample)
    monkeypatch.setattr(boundary, "is_present", lambda: True)
    monkeypatch.setattr(boundary, "adopt", lambda *arguments: adopted.append(arguments))
    gated_cupy[0](f'{before} extern "C" __global__ void k(int* n, void (*f)(int*)) {{ {body} }}')
    ((module, symbol, kernel_id, control, original),) = adopted
    assert (module, symbol, kernel_id, bool(original)) == (1, "k", 1, has_original)
    assert control == (StandInRecorder().attach(0)[0] if may_sample else 0)
