"""Markers as statements of TileLang's IR: writing them, switching them on, and spelling them.

A marker is always in the IR, behind a condition that is plainly false, and TileLang's first
simplification drops it. So its own builds have no trace of it, and a twin can be made from any
`PrimFunc`, even one that the autotuner has kept on disk.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tilelang
from tilelang import tvm

from kerntrace.common.files import short_path
from kerntrace.compiler.ptx.markers import check_name
from kerntrace.errors import InstrumentError
from kerntrace.frontends.twins import is_older
from kerntrace.recording.sites import Kind

Place = tuple[str, int]

_TESTED = "0.1.16"
_CALLEE, _IKET = "kerntrace_marker", "TL_IKET_EVENT"
_NEEDS = (
    "tilelang.autotuner.tuner:AutoTuner._benchmark_target",
    "tilelang.backend.module:BackendContext.lower",
    "tilelang.cuda.backend:_cuda_compiler_module",
    "tilelang.cuda.transform:ProducerConsumerWarpSpecialized",
    "tilelang.transform:PipelinePlanning",
    "tilelang.engine.lower:lower_with_context",
    "tilelang.ir:stamp_stmt_spans",
    "tilelang.jit:_merge_func_compile_args",
    "tilelang.jit.kernel:JITKernel._compile_and_create_adapter",
    "tilelang.jit.kernel:JITKernel._set_adapter",
    "tilelang.language.eager.builder:Builder.set_fileline",
    "tilelang.language:KernelLaunchFrame.Current",
    "tilelang.language.eager.builder:side_effect",
    "tilelang.language.eager.builder:unwrap_expr",
    "tvm.tirx.stmt_functor:ir_transform",
)


@functools.cache
def is_understood() -> bool:
    """Whether this TileLang has all that the front end uses."""
    try:
        for need in _NEEDS:
            pkgutil.resolve_name(need)
    except (ImportError, AttributeError):
        return False
    return not is_older(tilelang.__version__, _TESTED)


def check_version() -> None:
    if not is_understood():
        raise InstrumentError(
            f"kerntrace does not understand TileLang {tilelang.__version__}, so its kernels get no "
            f"markers and no Python lines, though --auto works; use TileLang {_TESTED}"
        )


class TirMarker(NamedTuple):
    kind: Kind
    name: str
    place: Place
    payload: Any = None

    @classmethod
    def read(cls, statement: Any) -> TirMarker | None:
        if _callee(statement) != _CALLEE:
            return None
        _, kind, name, file, line, *payload = statement.value.args
        return cls(Kind(kind.value), name.value, (file.value, line.value), *payload)

    def statement(self) -> Any:
        return self._calling(_CALLEE, self.kind.value, self.name, *self.place)

    def macro(self) -> Any:
        """The same, as kerntrace.cuh spells it."""
        return self._calling(f"KT_{self.kind.name}", self.name)

    def _calling(self, *arguments: Any) -> Any:
        payload = () if self.payload is None else (self.payload,)
        call = tvm.tirx.call_extern("handle", *arguments, *payload)
        return tvm.tirx.Evaluate(call, tilelang.ir.make_span(*self.place))

    def __str__(self) -> str:
        return f'"{self.name}" ({short_path(self.place[0])}:{self.place[1]})'


def operator_of(statement: Any) -> str:
    """The name of what it calls, if it is only a call."""
    call = statement.value if isinstance(statement, tvm.tirx.Evaluate) else None
    return str(getattr(getattr(call, "op", None), "name", ""))


def _callee(statement: Any) -> str:
    is_extern = operator_of(statement) == "tirx.call_extern"
    return str(statement.value.args[0].value) if is_extern else ""


def is_iket(statement: Any) -> bool:
    return _callee(statement).startswith(_IKET)


def place_being_built() -> Place:
    builder = is_understood() and tilelang.language.eager.builder.Builder.current()
    return (builder.current_file, builder.current_line) if builder else ("", 0)


def emit(kind: Kind, name: Any, payload: Any = None, place: Place | None = None) -> None:
    """Add a marker, switched off, to the kernel that is being built."""
    check_name(name)
    if not is_understood():  # `install` says so, if the kernel is to be traced
        return
    language = tilelang.language
    if language.KernelLaunchFrame.Current() is None:
        raise InstrumentError(f'put the marker "{name}" inside `with T.Kernel(...)`')
    if payload is not None or kind.has_key or kind is Kind.COUNTER:
        payload = _recordable(payload, is_key=kind.has_key)
    marker = TirMarker(kind, name, place or place_being_built(), payload)
    with language.If(False), language.Then():
        language.evaluate(marker.statement().value)


def _recordable(payload: Any, *, is_key: bool) -> Any:
    """Widen a number to one of the types that a record can hold."""
    building = tilelang.language.eager.builder
    payload = building.unwrap_expr(payload)
    if isinstance(payload, int | float):
        payload = tvm.tirx.const(payload)
    dtype = str(payload.dtype) if isinstance(payload, tvm.tirx.PrimExpr) else ""
    found = re.fullmatch(r"bool|(u?int)(\d+)|b?(float)(\d+)(?:_e\dm\d[a-z]*)?", dtype)
    if is_key and not (found and found[1]):
        raise InstrumentError("a key is one integer")
    if not found:
        raise InstrumentError("a payload is one number; pick an element of a buffer, as in x[0]")
    if building.side_effect(payload) > building.CallEffectKind.ReadState.value:
        raise InstrumentError(
            "a payload is computed only when traced, and this one may have a side effect; assign "
            "it to a variable first"
        )
    if dtype == "bool":
        return payload
    return payload.astype(f"{found[1] or found[3]}{max(int(found[2] or found[4]), 32)}")


def paired(markers: Iterable[TirMarker | None]) -> Iterator[tuple[int, int]]:
    """Where each range in a block begins and ends. Of two that nest, the inner one comes first."""
    begun: dict[str, list[int]] = {}
    for at, marker in enumerate(markers):
        if marker and marker.kind is Kind.BEGIN:
            begun.setdefault(marker.name, []).append(at)
        elif marker and marker.kind is Kind.END and begun.get(marker.name):
            yield begun[marker.name].pop(), at


def as_list(block: Any) -> list[Any]:
    if isinstance(block, tvm.tirx.SeqStmt):
        return list(block.seq)
    return [] if block is None else [block]


def span_of(statement: Any) -> Any:
    return tilelang.ir.get_stmt_span(statement)


def nodes_in(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm.tirx.stmt_functor.post_order_visit(root, found.append)
    return [each for each in found if isinstance(each, kind)]


def work_in(*statements: Any) -> list[Any]:
    """The statements within these that do something themselves, apart from markers."""
    kinds = tvm.tirx.Evaluate, tvm.tirx.BufferStore
    leaves = (leaf for each in statements for leaf in nodes_in(each, kinds))
    return [each for each in leaves if not (TirMarker.read(each) or is_iket(each))]


def rewritten(function: Any, change: Callable[[Any], Any], *node_types: str) -> Any:
    """Put what `change` gives, if anything, in place of each statement, from the inside out."""
    types = [f"tirx.{each}" for each in node_types]
    body = tvm.tirx.stmt_functor.ir_transform(function.body, None, change, types)
    return function if body.same_as(function.body) else function.with_body(body, function.span)


def switched_on(function: Any) -> Any:
    """Give a `PrimFunc` its markers, and turn its `iket` calls into more. With none, it stays."""
    unended: list[TirMarker] = []

    def change(statement: Any) -> Any:
        if isinstance(statement, tvm.tirx.IfThenElse):
            is_switch = isinstance(statement.condition, tvm.tirx.IntImm) and not statement.else_case
            marker = TirMarker.read(statement.then_case) if is_switch else None
        else:
            marker = _from_iket(statement, unended) if is_iket(statement) else None
        return marker.statement() if marker else None

    return rewritten(function, change, "IfThenElse", "Evaluate")


def _from_iket(statement: Any, unended: list[TirMarker]) -> TirMarker:
    """An end has no name. As in IKET itself, it belongs to the last range begun above it."""
    _, _, *rest = statement.value.args
    if not rest:
        return unended.pop()._replace(kind=Kind.END, payload=None)
    event = importlib.import_module("tilelang.tools.cuda.iket.metadata").decode_event(
        rest.pop().value
    )
    check_name(event.name)
    kind = Kind.BEGIN if event.kind == "range" else Kind.MARK
    place = tilelang.ir.span_to_location(span_of(statement)) or ("", 0)
    marker = TirMarker(kind, event.name, place, *(each.astype(event.payload_type) for each in rest))
    if kind is Kind.BEGIN:
        unended.append(marker)
    return marker
