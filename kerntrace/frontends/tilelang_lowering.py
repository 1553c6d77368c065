"""Has TileLang generate a kernel's CUDA with the user's lines, and with any markers it has."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import tilelang
from tilelang import tvm

from kerntrace.common.files import INSTRUMENT_DIR
from kerntrace.compiler.cache import own_digest
from kerntrace.frontends.tilelang_markers import (
    TirMarker,
    is_iket,
    nodes_in,
    rewritten,
    span_of,
    work_in,
)
from kerntrace.frontends.tilelang_ranges import ranges_in, specialised
from kerntrace.frontends.tilelang_stages import planned
from kerntrace.frontends.twins import plain_copy

# With 1, a statement that has no directive of its own is given some later line of the file.
_EVERY_LINE = {"tl.emit_line_directives": 2}
_is_ours: ContextVar[bool] = ContextVar("kerntrace_lowering", default=False)


@functools.cache
def hook_passes() -> None:
    """No hook changes any code that TileLang generates for the program itself."""
    builder = tilelang.language.eager.builder.Builder
    set_line, library = builder.set_fileline, os.path.join(os.path.dirname(tilelang.__file__), "")

    def set_users_line(self: Any, file: str, line: int, name: str) -> None:
        """What TileLang's own macros write is to have the line that called them."""
        place = (self.current_file, self.current_line) if file.startswith(library) else (file, line)
        set_line(self, *place, name)

    builder.set_fileline = set_users_line
    _surround(
        tilelang.cuda.transform,
        "ProducerConsumerWarpSpecialized",
        lambda *arguments: _with_every_line(specialised(*arguments)),
    )
    _surround(tilelang.transform, "PipelinePlanning", planned)


def _surround(owner: Any, name: str, step: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    """In kerntrace's own builds, `step` gets each function, and a way to apply the pass to it."""
    make_pass = getattr(owner, name)

    def apply(function: Any) -> Any:
        (result,) = make_pass()(tvm.IRModule.from_expr(function)).functions.values()
        return result

    ours = _as_pass(lambda function: step(function, apply))
    setattr(owner, name, lambda: ours if _is_ours.get() else make_pass())


def _as_pass(change: Any) -> Any:
    return tvm.tirx.transform.prim_func_pass(lambda each, *_: change(each), 0, name="kerntrace")


class TileLowering:
    """Stands in for a `JITKernel`'s backend context, to add steps to its passes."""

    def __init__(self, kernel: Any, function: Any) -> None:
        hook_passes()
        self._context, self._function = kernel.backend_context, function
        self.kernel = plain_copy(kernel)
        self.kernel.backend_context = self
        # The autotuner forgets a configuration's own options when it loads its winner from disk.
        tuned = (kernel.config or {}).get("pass_configs") or {}
        normalize = tilelang.transform.pass_config.normalize_pass_configs
        self.kernel.pass_configs = normalize({**kernel.pass_configs, **tuned, **_EVERY_LINE})
        self.emptied: set[str] = set()  # ranges that the passes have left with no work
        self.dynamic_shared: list[int] = []  # of each kernel that it launches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def cuda(self) -> str:
        from tilelang.engine.lower import lower_with_context

        options = tvm.transform.PassContext(opt_level=3, config=self.kernel.pass_configs)
        with options, self.target:
            return str(lower_with_context(self._function, self).kernel_source)

    def adapter(self) -> Any:
        """Build it for launching. This is below TileLang's cache of kernels, which never has it."""
        with self.target:
            return self.kernel._compile_and_create_adapter(self._function, self.kernel.out_idx)

    def lower(self, module: Any) -> Any:
        token = _is_ours.set(True)
        try:
            return _as_pass(self._finish)(self._context.lower(module))
        finally:
            _is_ours.reset(token)

    def _finish(self, function: Any) -> Any:
        from tilelang.engine.lower import is_device_call

        written = ranges_in(self._function)
        had_work = {str(TirMarker.read(each.begin)) for each in written if each.work}
        lowered = ranges_in(function)
        self.emptied |= had_work & {str(TirMarker.read(x.begin)) for x in lowered if not x.work}
        if is_device_call(function):
            size = function.attrs.get("dyn_shared_memory_buf", 0)
            self.dynamic_shared.append(int(getattr(size, "value", 0)))
        spelled = rewritten(_with_every_line(function), _spell, "Evaluate")
        if not any(map(TirMarker.read, nodes_in(function.body, tvm.tirx.Evaluate))):
            return spelled
        # TileLang caches binaries by their source, which the digest ties to the header's text.
        header = f'#define KERNTRACE_MARKERS\n#include "{INSTRUMENT_DIR}/kerntrace.cuh"'
        text = tvm.tirx.StringImm(f"{header} // {own_digest()}")
        body = tvm.tirx.AttrStmt(0, "pragma_import_c", text, spelled.body)
        return spelled.with_body(body, function.span)


def _spell(statement: Any) -> Any:
    if marker := TirMarker.read(statement):
        return marker.macro()
    return tvm.tirx.Evaluate(0) if is_iket(statement) else None


def _with_every_line(function: Any) -> Any:
    """A wait that a pass has added is for the statement after it, so it takes that one's line."""
    for block in nodes_in(function.body, tvm.tirx.SeqStmt):
        spans = [_span_for(each, function) for each in block.seq]
        for at, statement in enumerate(block.seq):
            nearest = (span for span in (*spans[at:], *reversed(spans[:at])) if span is not None)
            tilelang.ir.stamp_stmt_spans(statement, next(nearest, None))
    return function


def _span_for(statement: Any, function: Any) -> Any:
    """That of its first work. The split into roles, or a loop with none, has the kernel's own."""
    if getattr(statement, "attr_key", "") == "kWarpSpecializationScope":
        return function.span
    work = work_in(statement)
    spans = [each for each in map(span_of, [*work, statement] if work else []) if each is not None]
    if not spans and work and isinstance(statement, tvm.tirx.For):
        return function.span
    return next(iter(spans), None)
