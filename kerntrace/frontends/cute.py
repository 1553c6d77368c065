"""Puts markers into CuTe DSL kernels, through the DSL's public hook on each finished trace.

The DSL takes its cache key after that hook, so builds with and without markers never mix.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from kerntrace.compiler.ptx.markers import check_name
from kerntrace.errors import InstrumentError
from kerntrace.frontends.iket import Annotation, read_annotations, text_of, with_payload
from kerntrace.frontends.linking import Recorder
from kerntrace.frontends.mlir import MarkerWriter, why_no_markers
from kerntrace.recording.sites import Kind, PayloadType, Site

_UNTRACED = "CuTe DSL kernels run without their markers"
_UNKNOWN = "kerntrace does not understand this version of CuTe DSL; use nvidia-cutlass-dsl 4.9"
_PLACEHOLDER = "builtin.unrealized_conversion_cast"  # takes any operands, and does nothing
_NOT_THE_USERS = ("kerntrace.", "cutlass.")
_is_installed = False


def install(recorder: Recorder) -> None:
    global _is_installed
    if "kerntrace.cute" in sys.modules and not recorder.is_recording:
        # The first capture begins, and the kernels may have been compiled already.
        raise InstrumentError(f"{_UNTRACED}: markers need `kerntrace run`, and not a capture")
    dsls = sys.modules.get("cutlass.cutlass_dsl")
    if not hasattr(getattr(dsls, "CuTeDSL", None), "register_trace_finalize_hook"):
        raise InstrumentError(f"{_UNTRACED}: {_UNKNOWN}")
    hook = functools.partial(_on_trace, recorder)
    for name in ("CuTeDSL", "CuteExperimentalDSL"):
        if singleton := getattr(dsls, name, None):
            singleton().register_trace_finalize_hook(hook)
    _is_installed = True


def callers_place() -> tuple[str, int]:
    """The user's line. The DSL may put frames of its own between that and a marker."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def emit(kind: Kind, name: str, payload: Any, place: tuple[str, int]) -> None:
    """Leave an empty operation for the hook, which alone knows what the kernel is compiled for."""
    import cutlass
    from cutlass._mlir import ir

    check_name(name)
    held_as = str(payload.type) if isinstance(payload, ir.Value) else ""
    is_integer = isinstance(payload, int | cutlass.Integer) or re.fullmatch(r"i\d+", held_as)
    is_number = isinstance(payload, float | cutlass.Numeric) or re.fullmatch(r"b?f\d+", held_as)
    if kind.has_key and not is_integer:
        raise InstrumentError("a key is one integer")
    if not (is_integer or is_number) and (payload is not None or kind is Kind.COUNTER):
        raise InstrumentError("a payload is one number; take an element, or reduce a tensor first")
    if isinstance(payload, int) and not -(2**63) <= payload < 2**63:
        raise InstrumentError("a constant payload must fit 64 bits, with its sign")
    if not _is_installed or ir.Context.current is None:
        return
    notes, operands = {"kerntrace.kind": kind.value, "event_name": name}, []
    if payload is not None:
        if isinstance(payload, int) and not -(2**31) <= payload < 2**31:
            payload = cutlass.Int64(payload)
        payload = cutlass.as_numeric(payload)
        operands.append(payload.ir_value())
        notes["payload_signedness"] = "signed" if getattr(payload, "signed", True) else "unsigned"
    attributes = {key: ir.StringAttr.get(text) for key, text in notes.items()}
    ir.Operation.create(_PLACEHOLDER, [], operands, attributes, loc=ir.Location.file(*place, 0))


def _on_trace(recorder: Recorder, dsl: Any, module: Any, _: str) -> None:
    placeholders = []
    try:
        placeholders = [each for each in _operations_in(module.operation) if _is_ours(each)]
        warnings = list(_add_markers(dsl, module)) if recorder.is_recording else []
    except Exception as error:  # the DSL would fail the program with it
        reason = error if isinstance(error, InstrumentError) else f"{_UNKNOWN} ({error!r})"
        warnings = [f"{_UNTRACED}: {reason}"]
    for each in placeholders:
        each.erase()
    for text in dict.fromkeys(warnings):
        recorder.warn(text)


def _add_markers(dsl: Any, module: Any) -> Iterator[str]:
    """Yield the warnings."""
    for function in _functions_in(module.operation):
        operations = _operations_in(function)
        ours = [
            with_payload(each, Kind(text_of(each, "kerntrace.kind")), text_of(each, "event_name"))
            for each in filter(_is_ours, operations)
        ]
        if not ours and not any(each.name.startswith("iket.") for each in operations):
            continue
        if obstacle := why_no_markers(dsl.get_arch_enum().name):
            raise InstrumentError(obstacle)
        if "enable-iket=true" in dsl.compile_options.to_str():
            raise InstrumentError("IKET is recording; leave out its compiler option")
        if function.parent.name != "gpu.module":
            yield "markers in CuTe DSL's host code are left out; use kerntrace.range there"
            continue
        annotations, omissions = read_annotations(function)
        yield from (f"in {text_of(function, 'sym_name')}, {each}" for each in omissions)
        for each in [*ours, *annotations]:
            yield from _add_marker(each, function.parent)


def _add_marker(marker: Annotation, module: Any) -> Iterator[str]:
    from cutlass._mlir import ir
    from cutlass._mlir.dialects import llvm

    place = location = marker.operation.location
    while place.is_a_name():
        place = place.child_loc
    file, line = (place.filename, place.start_line) if place.is_a_file() else ("", 0)
    label = f'the marker "{marker.name}"' + (f" ({file}:{line})" if file else "")
    if not file:
        yield "iket annotations have no source lines; set CUTE_DSL_LINEINFO=1 for those"
    try:
        check_name(marker.name)
    except InstrumentError as error:
        yield f"{label} is left out: {error}"
        return
    with ir.InsertionPoint(marker.operation), location:
        payload_type, payload = _widened(marker)
        site = Site(marker.kind, marker.name, file, line, payload_type)
        MarkerWriter(ir, llvm, module).write(site, *payload)
    if marker.payload is not None and not payload:
        yield f"{label} has no payload, as kerntrace cannot record a {marker.payload.type}"
    elif payload and _may_come_from_a_product(marker.payload):
        yield (
            f"results may differ in their last bits: if the payload of {label} comes from a "
            "product, that is no longer fused into an addition. Record integers or constants"
        )


def _widened(marker: Annotation) -> tuple[PayloadType | None, list[Any]]:
    """The payload as one of the types that can be recorded, if it has one."""
    from cutlass._mlir import ir
    from cutlass._mlir.dialects import arith

    value = marker.payload
    name = "" if value is None else str(value.type)
    if name == "index":
        return PayloadType.S64, [arith.index_cast(ir.IntegerType.get_signless(64), value)]
    if name in ("f32", "f64"):
        return PayloadType(name), [value]
    if name in ("f16", "bf16"):
        return PayloadType.F32, [arith.extf(ir.F32Type.get(), value)]
    if name not in ("i1", "i8", "i16", "i32", "i64"):
        return None, []
    is_signed = marker.is_signed and name != "i1"
    if name not in ("i32", "i64"):
        value = (arith.extsi if is_signed else arith.extui)(ir.IntegerType.get_signless(32), value)
    held_as = f"{'s' if is_signed else 'u'}{value.type.width}"
    return PayloadType("bool" if name == "i1" else held_as), [value]


def _may_come_from_a_product(payload: Any) -> bool:
    """A loaded float counts too, as the compiler forwards what was stored."""
    waiting, seen = [payload], set()
    while waiting:
        value = waiting.pop()
        operation = getattr(value.owner, "operation", None)
        if value in seen or (operation is not None and operation.name == "arith.constant"):
            continue
        if re.fullmatch(r"(vector<.*x)?b?f\d+>?", str(value.type)):
            return True
        seen.add(value)
        waiting += [] if operation is None else operation.operands
    return False


def _is_ours(operation: Any) -> bool:
    return "kerntrace.kind" in operation.attributes


def _functions_in(module: Any) -> Iterator[Any]:
    for each in module.regions[0].blocks[0].operations:
        is_module = each.operation.name == "gpu.module"
        yield from list(_functions_in(each)) if is_module else [each.operation]


def _operations_in(root: Any) -> list[Any]:
    from cutlass._mlir import ir

    found: list[Any] = []

    def note(operation: Any) -> Any:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    root.walk(note)
    return found
