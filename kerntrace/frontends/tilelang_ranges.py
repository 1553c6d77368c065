"""Keeps each range round its work when TileLang splits a kernel into a producer and a consumer.

That pass moves a loop's copies to the producer, and leaves the loop's markers to the consumer. It
also moves work from before the loop into a branch. A statement is known afterwards by its span,
which is an object of its own for each time that a line of Python ran.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilelang import tvm

from kerntrace.frontends.tilelang_markers import (
    TirMarker,
    as_list,
    nodes_in,
    operator_of,
    paired,
    rewritten,
    span_of,
    work_in,
)
from kerntrace.recording.sites import Kind

_TAG = "kerntrace.span"


class TirRange(NamedTuple):
    """A range that begins and ends in one block of statements."""

    begin: Any
    end: Any
    work: list[Any]


def ranges_in(function: Any) -> Iterator[TirRange]:
    """Of two that nest, the inner one comes first."""
    for block in nodes_in(function.body, tvm.tirx.SeqStmt):
        statements = list(block.seq)
        for begin, end in paired(map(TirMarker.read, statements)):
            yield TirRange(statements[begin], statements[end], work_in(*statements[begin:end]))


def specialised(function: Any, specialise: Callable[[Any], Any]) -> Any:
    """Apply the pass to a `PrimFunc`, and repair what it does to the spans and the ranges."""
    function = rewritten(function, _bindings_first, "For")
    split = _keeping_spans(function, specialise)
    for written in ranges_in(function):
        kept = next((each for each in ranges_in(split) if _has([each.begin], written.begin)), None)
        if not kept:
            split = _end_in_every_warp(split, written)
        elif _means_the_same_anywhere(written.begin, function):
            split = _follow_work(split, written, kept)
    return split


def _bindings_first(loop: Any) -> Any:
    """The producer gets a step's `index = ...` only if nothing stands before that."""

    def is_binding(statement: Any) -> bool:
        return isinstance(statement, tvm.tirx.Bind)

    def change(block: Any) -> Any:
        head = list(itertools.takewhile(lambda x: is_binding(x) or TirMarker.read(x), block.seq))
        return tvm.tirx.SeqStmt(
            [*sorted(head, key=is_binding, reverse=True), *block.seq[len(head) :]]
        )

    if "num_stages" not in loop.annotations:
        return None
    return tvm.tirx.stmt_functor.ir_transform(loop, None, change, ["tirx.SeqStmt"])


def _keeping_spans(function: Any, specialise: Callable[[Any], Any]) -> Any:
    """The pass makes a new statement of each copy, and keeps only its call's annotations."""
    spans = []

    def tag(statement: Any) -> Any:
        if not operator_of(statement).startswith("tl.tileop."):
            return None
        spans.append(span_of(statement))
        tags = {**statement.value.annotations, _TAG: tvm.tirx.const(len(spans) - 1)}
        return _annotated(statement.value, tags, spans[-1])

    def untag(statement: Any) -> Any:
        tags = dict(statement.value.annotations) if operator_of(statement) else {}
        number = tags.pop(_TAG, None)
        return None if number is None else _annotated(statement.value, tags, spans[int(number)])

    return rewritten(specialise(rewritten(function, tag, "Evaluate")), untag, "Evaluate")


def _annotated(call: Any, annotations: dict[str, Any], span: Any) -> Any:
    return tvm.tirx.Evaluate(tvm.tirx.Call(call.dtype, call.op, call.args, annotations), span)


def _means_the_same_anywhere(marker: Any, function: Any) -> bool:
    """Whether its payload depends only on loops, blocks and the kernel's arguments."""
    bound = {each.var for each in nodes_in(function.body, tvm.tirx.Bind)}
    for each in nodes_in(function.body, tvm.tirx.AttrStmt):
        if getattr(each.node, "thread_tag", "").startswith("threadIdx"):
            bound.add(each.node.var)
    reads_memory = bool(nodes_in(marker, tvm.tirx.BufferLoad))
    return not reads_memory and bound.isdisjoint(nodes_in(marker, tvm.tirx.Var))


def _end_in_every_warp(function: Any, written: TirRange) -> Any:
    """A range round the loop begins in all warps, but all after the loop goes to the consumer."""

    def change(branch: Any) -> Any:
        first, second = as_list(branch.then_case), as_list(branch.else_case)
        if len(first) == 1 and not second and _has(first, written.end):
            return written.end
        if _has(second, written.end) and not _has(second, written.begin):
            both = tvm.tirx.SeqStmt([*first, written.end]), branch.else_case
            return tvm.tirx.IfThenElse(branch.condition, *both, span_of(branch))
        return None

    return rewritten(function, change, "IfThenElse")


def _follow_work(function: Any, written: TirRange, kept: TirRange) -> Any:
    """Repeat the range wherever some of its work has gone, and drop it where none is left."""
    moved = (_spans(written.work) - _spans(kept.work)) & _spans(work_in(function.body)) - {None}
    if not moved:
        return function

    def has_moved(statement: Any) -> bool:
        spans = _spans(work_in(statement))
        return bool(spans) and spans <= moved

    def surround(block: Any) -> Any:
        statements = list(block.seq)
        found = [at for at, each in enumerate(statements) if has_moved(each)]
        if not found or has_moved(block) or _has(statements, written.begin):
            return None
        first, stop = found[0], found[-1] + 1
        while first and (_is_wait(statements[first - 1]) or _is(Kind.BEGIN, statements[first - 1])):
            first -= 1
        while stop < len(statements) and _is(Kind.END, statements[stop]):
            stop += 1
        statements[first:stop] = [written.begin, *statements[first:stop], written.end]
        return tvm.tirx.SeqStmt(statements)

    def drop(statement: Any) -> Any:
        return tvm.tirx.Evaluate(0) if _has([kept.begin, kept.end], statement) else None

    if not kept.work:
        function = rewritten(function, drop, "Evaluate")
    return rewritten(function, surround, "SeqStmt")


def _is_wait(statement: Any) -> bool:
    """The producer's wait for a free stage counts for the copy, as the consumer's does for its."""
    return operator_of(statement) == "tl.mbarrier_wait_parity"


def _is(kind: Kind, statement: Any) -> bool:
    marker = TirMarker.read(statement)
    return marker is not None and marker.kind is kind


def _spans(statements: Sequence[Any]) -> set[Any]:
    return {span_of(each) for each in statements}


def _has(statements: Sequence[Any], wanted: Any) -> bool:
    return span_of(wanted) in _spans(statements)
