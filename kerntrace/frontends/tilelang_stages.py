"""Keeps markers out of the planning of TileLang's software pipelines.

The planner gives each statement of a loop a stage and a place in the order, and one more
statement can change them all. So a loop is planned without its markers, which are fitted in after.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilelang import tvm

from kerntrace.frontends.tilelang_markers import (
    TirMarker,
    as_list,
    nodes_in,
    paired,
    rewritten,
    span_of,
)

_STAGE, _ORDER = "software_pipeline_stage", "software_pipeline_order"
_GROUP = "software_pipeline_async_producer_groups"  # of copies that are committed together
_UNSCHEDULED = "software_pipeline_replayable_scalar_binds"  # flags all of a loop's statements
# The plan's other lists, and what a marker has in each.
_NO_COPY = {
    "software_pipeline_tma_copies": 0,
    "software_pipeline_async_producers": 0,
    _GROUP: -1,
}


def planned(function: Any, plan: Callable[[Any], Any]) -> Any:
    """Apply the planning pass to a `PrimFunc`."""
    bare = rewritten(function, _without_markers, "For")
    if bare is function:
        return plan(function)
    plans = {each.loop_var: each.annotations for each in nodes_in(plan(bare).body, tvm.tirx.For)}

    def change(loop: Any) -> Any:
        annotations = dict(plans.get(loop.loop_var, loop.annotations))
        if _STAGE in annotations:
            annotations |= _with_markers(as_list(loop.body), annotations)
        return _loop(loop, loop.body, annotations)

    return rewritten(function, change, "For")


def _marker(statement: Any) -> TirMarker | None:
    """By now, each statement under a loop's `if` has an `if` of its own."""
    while isinstance(statement, tvm.tirx.IfThenElse) and statement.else_case is None:
        statement = statement.then_case
    return TirMarker.read(statement)


def _without_markers(loop: Any) -> Any:
    work = [each for each in as_list(loop.body) if not _marker(each)]
    is_pipeline = "num_stages" in loop.annotations or "tl_pipeline_order" in loop.annotations
    if not is_pipeline or len(work) in (0, len(as_list(loop.body))):
        return None
    return _loop(loop, tvm.tirx.stmt_seq(*work), loop.annotations)


def _loop(loop: Any, body: Any, annotations: Any) -> Any:
    head = loop.loop_var, loop.min, loop.extent, loop.kind
    return tvm.tirx.For(*head, body, loop.thread_binding, annotations, loop.step, span_of(loop))


def _with_markers(statements: list[Any], plan: dict[str, Any]) -> dict[str, list[Any]]:
    """The plan's lists, with an entry for each marker."""
    markers = list(map(_marker, statements))
    work = [at for at, marker in enumerate(markers) if not marker]
    unscheduled = {
        at for at, flag in zip(work, plan.get(_UNSCHEDULED, ()), strict=False) if int(flag)
    }
    work = [at for at in work if at not in unscheduled]
    lists = {
        key: dict(zip(work, map(int, plan[key]), strict=True))
        for key in (_STAGE, _ORDER, *_NO_COPY)
        if key in plan
    }
    places = _places(markers, lists[_STAGE], lists[_ORDER], lists.get(_GROUP, {}))
    lists[_STAGE] = {at: stage for at, (stage, _) in places.items()}
    in_order = sorted(places, key=lambda at: (places[at][1], at))
    lists[_ORDER] = {at: rank for rank, at in enumerate(in_order)}
    result = {
        key: [values.get(at, _NO_COPY.get(key)) for at in sorted(places)]
        for key, values in lists.items()
    }
    if unscheduled:
        result[_UNSCHEDULED] = [int(at in unscheduled) for at in range(len(statements))]
    return {key: list(map(tvm.tirx.const, values)) for key, values in result.items()}


def _places(
    markers: list[TirMarker | None],
    stages: dict[int, int],
    orders: dict[int, int],
    groups: dict[int, int],
) -> dict[int, tuple[int, float]]:
    """A stage and an order for each statement. A marker's order is just beside some work's.

    A range goes round what it has in its latest stage. Other markers stay with the arithmetic.
    """
    places: dict[int, tuple[int, float]] = {at: (stages[at], orders[at]) for at in stages}
    last = max(stages.values())
    for at in (at for at, marker in enumerate(markers) if marker):
        later = (orders[each] for each in stages if each > at and stages[each] == last)
        places[at] = last, next(later, len(orders)) - 0.25
    for begin, end in paired(markers):
        inside = [at for at in stages if begin < at < end]
        stage = max((stages[at] for at in inside), default=last)
        taken = [orders[at] for at in inside if stages[at] == stage]
        own = {groups.get(at, -1) for at in inside} - {-1}
        is_whole = not any(group in own and at not in inside for at, group in groups.items())
        # A range round copies must neither split their group, nor take in arithmetic between them.
        if taken and (stage == last or (is_whole and max(taken) - min(taken) < len(taken))):
            places[begin], places[end] = (stage, min(taken) - 0.25), (stage, max(taken) + 0.25)
    return places
