"""Gives each Numba kernel a traced twin at its launch, made from the same LLVM IR.

A marker is always in that IR, behind a condition that is plainly false. So Numba's own builds,
and its cache, have no trace of it, and the twin needs only that condition turned around.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kerntrace.common.text import decode
from kerntrace.compiler import tools
from kerntrace.compiler.ptx.build import PtxSource, module_variables
from kerntrace.compiler.ptx.markers import check_name, constraint_for, write_marker
from kerntrace.compiler.ptx.reader import read_ptx
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.frontends import gate
from kerntrace.frontends.linking import Recorder, link_ptx
from kerntrace.frontends.twins import Twins, current_mode, forced, is_left_out, plain_copy, require
from kerntrace.recording.sites import Kind

_SWITCH = re.compile(r'(%"kerntrace\.on[.\d]*" = icmp) ne')
_SHARED_WITHOUT_ASKING = 48 << 10


def install(recorder: Recorder) -> None:
    codegen = sys.modules.get("numba.cuda.codegen")
    library: Any = getattr(codegen, "CUDACodeLibrary", None)
    kernel: Any = getattr(sys.modules["numba.cuda.dispatcher"], "_Kernel", None)
    needs = ("get_cufunc", "get_asm_str", "llvm_strs", "_link_all", "_ensure_cc")
    require("numba-cuda", "0.30", (kernel, "launch"), *((library, name) for name in needs))
    get_untraced, compile_kernel, launch = library.get_cufunc, kernel.__init__, kernel.launch
    devices = sys.modules["numba.cuda.cudadrv.devices"]

    def chooser_of(code: Any) -> _NumbaChooser:
        device = devices.get_context().device.id
        choosers: dict[int, _NumbaChooser] = vars(code).setdefault("_kerntrace", {})
        if device not in choosers:
            choosers[device] = _NumbaChooser(recorder, code, device, get_untraced)
        return choosers[device]

    def launch_as_chosen(
        self: Any, args: Any, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0
    ) -> Any:
        runs_untraced = (
            gate.may_leave_out()
            and getattr(self, "shared_memory_carveout", None) is None
            and chooser_of(self._codelibrary).leaves_out(griddim, stream, sharedmem)
        )
        with forced(None) if runs_untraced else contextlib.nullcontext():
            return launch(self, args, griddim, blockdim, stream, sharedmem)

    @functools.wraps(compile_kernel)
    def compile_with_lines(self: Any, *arguments: Any, **options: Any) -> None:
        if current_mode(recorder) is Auto.WAITS and not options.get("debug"):
            options["lineinfo"] = True
        compile_kernel(self, *arguments, **options)

    library.get_cufunc = lambda self: chooser_of(self).current()
    kernel.__init__, kernel.launch = compile_with_lines, launch_as_chosen


class _NumbaChooser:
    def __init__(self, recorder: Recorder, library: Any, device: int, load: Any) -> None:
        self._recorder, self._library, self._device, self._load = recorder, library, device, load
        self._twins = Twins(recorder, library.name, self._make_twin)
        self._settled: Any = None  # each build has its own variables, so with any, one is kept to

    def current(self) -> Any:
        return self._load(self._settled or self._twins.current() or self._library)

    def leaves_out(self, grid: Sequence[int], stream: Any, shared_bytes: int) -> bool:
        """The program's settings and variables are in the twin, so one that needs them is kept."""
        twin = self._twins.current()
        if twin is None or twin.kerntrace_gate is None:
            return False
        if shared_bytes and shared_bytes + self._load(twin).attrs.shared > _SHARED_WITHOUT_ASKING:
            return False
        return is_left_out(twin, (*grid, int(stream.handle) if stream else 0))

    def _make_twin(self, config: ProbeConfig) -> Any:
        library = self._library
        source = describe(library, library._ensure_cc(None), config)
        if source is None:
            return None
        if variables := module_variables(read_ptx(source.plain)):
            source = dataclasses.replace(source, config=config.taking_turns(False))
        has_state = "global" in variables.values()
        if has_state and self._device in library._cufunc_cache:
            raise InstrumentError("it has global variables, and has run untraced already")
        linked = link_ptx(self._recorder, source, self._device)
        if linked is None:
            return None
        twin = _blank_copy(library)
        image = sys.modules["numba.cuda.cudadrv.driver"].ObjectCode.from_cubin(linked.cubin)
        twin._cubin_cache[library._ensure_cc(None)] = image
        self._load(twin)
        twin.kerntrace_gate = None if variables else (linked.first_kernel_id, linked.control)
        self._settled = twin if has_state else None
        return twin


def describe(library: Any, capability: Any, config: ProbeConfig) -> PtxSource | None:
    """Give the PTX for a kernel's twin, or None if it has nothing to trace."""
    marked = _blank_copy(library)
    marked._llvm_strs = [_SWITCH.sub(r"\1 eq", text) for text in library.llvm_strs]
    has_markers = marked._llvm_strs != library.llvm_strs
    if not has_markers and config.auto is Auto.OFF:
        return None
    if "g" in library._nvvm_options or library.needs_cudadevrt:
        raise InstrumentError("neither debug=True nor a grid-wide synchronise can be traced")
    ptxas = tools.find_ptxas(tools.nvrtc_version())
    plain = ptxas.within_version(_to_ptx(library, capability))
    flags = ["-lineinfo"]
    if library._max_registers:
        flags.append(f"--maxrregcount={library._max_registers}")
    return PtxSource(
        plain,
        ptxas.within_version(_to_ptx(marked, capability)) if has_markers else plain,
        arch="",
        ptxas=ptxas,
        flags=tuple(flags),
        config=config,
        names=((library.name, library._entry_name),),
    )


def _blank_copy(library: Any) -> Any:
    blank = plain_copy(library)
    vars(blank).update({name: {} for name in vars(blank) if name.endswith("_cache")})
    return blank


def _to_ptx(library: Any, capability: Any) -> str:
    if not library._lto:
        return str(library.get_asm_str(capability))
    linker = sys.modules["numba.cuda.cudadrv.driver"]._Linker(
        max_registers=library._max_registers, lineinfo=True, cc=capability, lto=True
    )
    library._link_all(linker, capability)
    return decode(linker.get_linked_ptx()).rstrip("\0")


def intrinsic(typer: Callable[..., Any]) -> Any:
    from numba import cuda

    if cuda.config.ENABLE_CUDASIM:
        return lambda *_: None
    return importlib.import_module("numba.cuda.extending").intrinsic(typer)


def type_marker(kind: Kind, name: Any, *given: Any) -> Any:
    """What an intrinsic returns: its signature, and the function that writes its IR."""
    from llvmlite import ir
    from numba.cuda import types

    given = tuple(types.Omitted(None) if each is None else each for each in given)
    payload = given[0] if given else None
    try:
        check_name(getattr(name, "literal_value", None))
        type_name, held_as = _payload_type(types, payload)
    except InstrumentError as error:
        raise sys.modules["numba.cuda.core.errors"].TypingError(str(error)) from None

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        zero = ir.Constant(ir.IntType(32), 0)
        with builder.if_then(builder.icmp_unsigned("!=", zero, zero, name="kerntrace.on")):
            values = [context.cast(builder, arguments[1], payload, held_as)] if type_name else []
            operand = type_name and f"{type_name} $0"
            text = write_marker(kind, name.literal_value, *_place_being_compiled(), operand)
            builder.asm(
                ir.FunctionType(ir.VoidType(), [value.type for value in values]),
                text.replace("\\", "\\5C").replace('"', "\\22").replace("\n", "\\0A"),
                constraint_for(type_name) * len(values),
                values,
                side_effect=True,
            )
        return context.get_dummy_value()

    return types.none(name, *given), generate


def _payload_type(types: Any, payload: Any) -> tuple[str, Any]:
    if payload is None or isinstance(payload, types.NoneType | types.Omitted):
        return "", None
    if isinstance(payload, types.Boolean):
        return "bool", types.uint32
    if not isinstance(payload, types.Integer | types.Float):
        raise InstrumentError(f"a payload is a bool, an integer or a float, and not {payload}")
    bits = max(payload.bitwidth, 32)
    if isinstance(payload, types.Float):
        return f"f{bits}", getattr(types, f"float{bits}")
    letter, name = ("s", "int") if payload.signed else ("u", "uint")
    return f"{letter}{bits}", getattr(types, f"{name}{bits}")


def _place_being_compiled() -> tuple[str, int]:
    """Numba does not tell an intrinsic, but the object that is calling it knows."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        lowering = frame.f_locals.get("self")
        if hasattr(lowering, "func_ir") and (place := getattr(lowering, "loc", None)):
            return str(place.filename), int(place.line)
    return "", 0


def launcher_for(
    kernel: Any, grid: Any, block: Any, args: Sequence[Any], stream: int, shared_mem: int
) -> Callable[[], None]:
    """Numba would synchronise at each launch to take in another library's array."""
    cuda = sys.modules["numba.cuda"]
    if any(hasattr(arg, "__array_interface__") and getattr(arg, "ndim", 0) for arg in args):
        raise TypeError("Numba would copy a NumPy array at each launch; pass a device array")
    own = [cuda.as_cuda_array(arg) if cuda.is_cuda_array(arg) else arg for arg in args]
    return functools.partial(
        kernel[grid, block, stream and cuda.external_stream(stream), shared_mem], *own
    )
