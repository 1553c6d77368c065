"""Gives each Triton kernel a traced twin at its launch. No probe enters Triton's own cache."""

from __future__ import annotations

import functools
import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from kerntrace import __version__
from kerntrace.compiler import tools
from kerntrace.compiler.ptx.build import PtxSource
from kerntrace.compiler.ptx.markers import check_name, constraint_for, write_marker
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.frontends import boundary, proton
from kerntrace.frontends.linking import Recorder, link_ptx
from kerntrace.frontends.twins import (
    Twins,
    is_left_out,
    is_older,
    keep_untraced,
    plain_copy,
    put_behind_the_gate,
    require,
    unknown_version,
    unloaded_copy,
)
from kerntrace.recording.sites import Kind

_OLDEST, _TESTED = "3.6", "3.6 to 3.9"
_NOT_ABOUT_THE_CODE = ("-v", "-o", "-suppress-debug-info")
_FUNCTION = 4  # among a launcher's arguments, after the grid and the stream; the metadata is next
# The markers seen so far, while a kernel is compiled with them. Otherwise they compile to nothing.
_emitted: ContextVar[list[str] | None] = ContextVar("kerntrace_emitted", default=None)
_PROTON_EVENT = "event"  # among those, for one of Proton's asynchronous events


def install(recorder: Recorder) -> None:
    triton = sys.modules["triton"]
    compiled, tuner = (
        getattr(sys.modules.get(f"triton.{module}"), name, None)
        for module, name in (("compiler", "CompiledKernel"), ("runtime", "Autotuner"))
    )
    run = getattr(compiled, "run", None)
    needs = (compiled, "_init_handles"), (run, "fget"), (tuner, "_bench"), (triton, "knobs")
    require("Triton", _TESTED, *needs)
    _check_version()
    untraced: Any = run

    def launcher(kernel: Any) -> _Launcher:
        if "_kerntrace" not in vars(kernel):
            kernel._kerntrace = _Launcher(recorder, kernel, untraced.fget(kernel))
        found: _Launcher = kernel._kerntrace
        return found

    setattr(compiled, "run", property(launcher))  # noqa: B010
    keep_untraced(recorder, tuner, "_bench")


def _check_version() -> None:
    if is_older(sys.modules["triton"].__version__, _OLDEST):
        raise unknown_version("Triton", _TESTED)


class _Launcher:
    """The kernel keeps its own register count and so on, by which torch.compile tunes it."""

    def __init__(self, recorder: Recorder, kernel: Any, untraced: Any) -> None:
        self._untraced, self._recorder, self._kernel = untraced, recorder, kernel
        self._twins = Twins(recorder, kernel.name, self._make_twin)

    def __call__(self, *arguments: Any) -> Any:
        twin = self._twins.current()
        if twin is not None and arguments[_FUNCTION : _FUNCTION + 1] != (self._kernel.function,):
            self._recorder.warn("kerntrace does not understand how this Triton launches kernels")
            twin = None
        if twin is None:
            return self._untraced(*arguments)
        if is_left_out(twin, arguments):
            return boundary.call_hands_off(self._untraced, *arguments)
        head, tail = arguments[:_FUNCTION], arguments[_FUNCTION + 2 :]
        return twin._run(*head, twin.function, twin.packed_metadata, *tail)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._untraced, name)

    def _make_twin(self, config: ProbeConfig) -> Any:
        kernel = self._kernel
        if obstacle := proton.obstacle():
            self._recorder.warn(f"Proton's scopes are not traced: {obstacle}")
        marked = compile_with_markers(kernel, self._recorder.warn)
        if not marked and config.auto is Auto.OFF:
            return None
        twin = unloaded_copy(marked or kernel, _run=None)
        if "ptx" not in kernel.asm:
            raise InstrumentError("Triton kept no PTX for it; unset TRITON_STORE_BINARY_ONLY")
        source = describe(kernel.asm["ptx"], twin.asm["ptx"], kernel.metadata._asdict(), config)
        device = sys.modules["triton"].runtime.driver.active.get_current_device()
        if not (linked := link_ptx(self._recorder, source, device, _file_of(kernel))):
            return None
        twin.kernel = linked.cubin
        twin._init_handles()
        put_behind_the_gate(twin, linked, None if marked else kernel.function)
        return twin


def describe(
    plain: str, marked: str, metadata: Mapping[str, Any], config: ProbeConfig
) -> PtxSource:
    """Give the PTX for a kernel's twin, with the assembler and options that Triton uses."""
    _check_version()
    backend = importlib.import_module("triton.backends.nvidia.compiler")
    capability = int(metadata["arch"].removeprefix("sm"))
    program, *flags = _assembler_command(backend, capability, metadata)
    return PtxSource(
        plain,
        marked,
        backend.sm_arch_from_capability(capability),
        _assembler_of(plain, backend, program),
        tuple(flags),
        cooperative=bool(metadata.get("launch_cooperative_grid")),
        config=config,
        dynamic_shared=metadata["shared"],
    )


class _WouldRunError(Exception):
    pass


def _assembler_command(backend: Any, capability: int, metadata: Mapping[str, Any]) -> list[str]:
    """ptxas and its flags. They change with each Triton, so its own code is asked for them.

    A copy of the function that assembles is run with a `subprocess` that only reports its command.
    """

    def report(command: list[str], **_: Any) -> None:
        raise _WouldRunError(*command)

    make_cubin = backend.CUDABackend.make_cubin
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        in_folder = functools.partial(tempfile.NamedTemporaryFile, dir=folder)
        stand_ins = {
            "subprocess": SimpleNamespace(**{**vars(subprocess), "run": report}),
            "tempfile": SimpleNamespace(**{**vars(tempfile), "NamedTemporaryFile": in_folder}),
        }
        dry_run = FunctionType(make_cubin.__code__, {**make_cubin.__globals__, **stand_ins})
        owner = backend.CUDABackend(backend.GPUTarget("cuda", capability, 32))
        try:
            dry_run(owner, "", {}, SimpleNamespace(**metadata), capability)
        except _WouldRunError as command:
            words = (word for word in command.args if word not in _NOT_ABOUT_THE_CODE)
            return [word for word in words if not word.startswith(("--gpu-name=", folder))]
    raise unknown_version("Triton", _TESTED)


def _assembler_of(ptx: str, backend: Any, program: str) -> tools.Ptxas:
    """torch.compile swaps in PyTorch's own, though not when it loads a kernel from its cache."""
    paths = [Path(program), Path(backend.__file__).parent / "bin" / "ptxas"]
    if torch := sys.modules.get("torch"):
        paths.append(Path(torch.__path__[0], "bin", "ptxas"))
    found = [each for path in paths if os.path.isfile(path) and (each := tools.ptxas_at(str(path)))]
    if not found:
        raise InstrumentError(f"Triton's assembler, {paths[0]}, does not say its version")
    for ptxas in found:
        major, minor = divmod(backend.ptx_get_version("{}.{}".format(*ptxas.version)), 10)
        if f"\n.version {major}.{minor}\n" in ptx:
            return ptxas
    return found[0]


class _NoMarkersError(Exception):
    pass


class _HasEventsError(Exception):
    pass


def compile_with_markers(kernel: Any, warn: Callable[[str], None]) -> Any:
    """Compile it again, under a key of its own. Stop early, with nothing, if it has no markers."""
    takes_scopes = proton.LANGUAGE in sys.modules and not proton.obstacle()
    if not (takes_scopes or "kerntrace.triton" in sys.modules) or not _file_of(kernel):
        return None
    if takes_scopes:
        proton.follow_scopes(_emit_scope, _note_event)
    key = f"{__version__} {_file_of(kernel)} {takes_scopes}"
    try:
        return _compile_again(kernel, key, allows_events=False)
    except _HasEventsError:  # nothing is cached under that key, so a warm cache warns too
        warn(f"{kernel.name}: Proton's asynchronous events are not traced, unlike its scopes")
        return _compile_again(kernel, f"{key} with events", allows_events=True)


def _compile_again(kernel: Any, key: str, *, allows_events: bool) -> Any:
    compiler, source = sys.modules["triton.compiler.compiler"], plain_copy(kernel.src)
    emitted: list[str] = []

    def make_ir(*arguments: Any) -> Any:
        module = kernel.src.make_ir(*arguments)
        if _PROTON_EVENT in emitted and not allows_events:
            raise _HasEventsError
        if not set(emitted) - {_PROTON_EVENT}:
            raise _NoMarkersError
        return module

    source.make_ir = make_ir
    options = {name: _frozen(value) for name, value in kernel.metadata._asdict().items()}
    # With warp specialisation, the metadata counts the workers' warps too.
    if asked := re.search(r'"ttg.num-warps" = (\d+)', kernel.asm.get("ttgir", "")):
        options["num_warps"] = int(asked[1])
    variables = {**compiler.get_cache_invalidating_env_vars(), "KERNTRACE_MARKERS": key}
    token = _emitted.set(emitted)
    try:
        return compiler.compile(source, kernel.metadata.target, options, _env_vars=variables)
    except _NoMarkersError:
        return None
    finally:
        _emitted.reset(token)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _file_of(kernel: Any) -> str:
    """Find a kernel's source file. One from IR, or from a torch.compile worker, has none."""
    function = getattr(getattr(kernel.src, "fn", None), "fn", None)
    return str(function.__code__.co_filename) if function else ""


def declare_builtins(*markers: Any) -> None:
    for marker in markers:
        marker.__triton_builtin__ = True


def emit(kind: Kind, name: Any, payload: Any, semantic: Any) -> None:
    """Add a marker to the kernel that is being compiled, if it is to have them."""
    if semantic is None:  # Triton's interpreter
        return
    core = sys.modules["triton.language.core"]
    name, payload = map(core._unwrap_if_constexpr, (name, payload))
    check_name(name)
    is_scalar = isinstance(payload, core.tensor) and not payload.type.is_block()
    if not (isinstance(payload, int | float | None) or (is_scalar and not payload.type.is_ptr())):
        raise InstrumentError("a payload is one number; reduce a tensor first, as with tl.sum")
    emitted = _emitted.get()
    if emitted is None:
        return
    operands, type_name = [], ""
    if payload is not None:
        payload = semantic.to_tensor(payload)
        type_name, held_as = _payload_type(core, payload.dtype)
        operands = [semantic.cast(payload, held_as)]
    emitted.append(write_marker(kind, name, "", 0, type_name and f"{type_name} $1"))
    constraints = "=r" + f",{constraint_for(type_name)}" * len(operands)
    core.inline_asm_elementwise(
        emitted[-1], constraints, operands, core.int32, False, 1, _semantic=semantic
    )


def _emit_scope(kind: Kind, name: Any, semantic: Any) -> None:
    """Only in a traced build, so that a name that kerntrace rejects cannot fail Triton's own."""
    if _emitted.get() is not None:
        emit(kind, name, None, semantic)


def _note_event() -> None:
    if (emitted := _emitted.get()) is not None:
        emitted.append(_PROTON_EVENT)


def _payload_type(core: Any, dtype: Any) -> tuple[str, Any]:
    bits = max(dtype.primitive_bitwidth, 32)
    if dtype.is_bool():
        return "bool", core.uint32
    if dtype.is_floating():
        return f"f{bits}", getattr(core, f"float{bits}")
    if dtype.is_int_signed():
        return f"s{bits}", getattr(core, f"int{bits}")
    return f"u{bits}", getattr(core, f"uint{bits}")
