"""Reads CuTe DSL's `iket` annotations in a traced function as markers.

kerntrace pairs ranges by name, and an `iket.range_pop` has none. So pushes and pops are paired
here, in the order of the program. What that could get wrong is left out, with the reason.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from kerntrace.recording.sites import Kind

_STACKED = ("iket.range_push", "iket.range_pop")
_BY_TOKEN = ("iket.range_start", "iket.range_end")


class Annotation(NamedTuple):
    operation: Any
    kind: Kind
    name: str
    payload: Any = None  # an MLIR value
    is_signed: bool = True


def read_annotations(function: Any) -> tuple[list[Annotation], list[str]]:
    """Give the markers, and what has been left out."""
    reader = _IketReader()
    is_unpaired = bool(reader.read_regions(function, ())) or reader.is_unpaired
    omissions = [
        f'the iket range "{name}" is left out, as it starts again before it ends; give the ranges '
        "that overlap different names"
        for name in sorted(reader.overlapping)
    ]
    omissions += [
        f'the iket range "{name}" has only the payload of its start, and not that of its end'
        for name in sorted(reader.ended_with_payloads)
    ]
    omissions += [f"kerntrace does not know {name}, and leaves it out" for name in reader.unknown]
    if is_unpaired:
        omissions.append(
            "its iket.range_push ranges are left out, as it is not plain which push each pop ends; "
            "use range_start and range_end"
        )
    kept = [
        each
        for each in reader.found
        if not (is_unpaired and each.operation.name in _STACKED)
        if not (each.name in reader.overlapping and each.operation.name in _BY_TOKEN)
    ]
    return kept, omissions


def text_of(operation: Any, attribute: str) -> str:
    attributes = operation.attributes
    return str(attributes[attribute].value) if attribute in attributes else ""


def with_payload(operation: Any, kind: Kind, name: str) -> Annotation:
    is_signed = text_of(operation, "payload_signedness") != "unsigned"
    return Annotation(operation, kind, name, next(iter(operation.operands), None), is_signed)


class _IketReader:
    def __init__(self) -> None:
        self.found: list[Annotation] = []
        self.is_unpaired = False
        self.overlapping: set[str] = set()
        self.ended_with_payloads: set[str] = set()
        self.unknown: dict[str, None] = {}
        self._started: dict[str, Any] = {}  # each name's newest range_start

    def read_regions(self, operation: Any, pushed: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names that are still pushed afterwards."""
        changed, before, after = set(), self._started, dict[str, Any]()
        for region in operation.regions:
            stack, self._started = pushed, dict(before)  # one branch does not follow the other
            for block in region.blocks:
                for each in block.operations:
                    stack = self._read(each.operation, stack)
            changed |= {stack} - {pushed}
            after |= self._started
        self._started = before | after
        # A push under a condition is taken to have its pop under the same one.
        is_loop = operation.name in ("scf.for", "scf.while")
        self.is_unpaired |= len(changed) > (0 if is_loop else 1)
        return min(changed, default=pushed)

    def _read(self, operation: Any, pushed: tuple[str, ...]) -> tuple[str, ...]:
        dialect, _, what = operation.name.partition(".")
        if dialect != "iket":
            return self.read_regions(operation, pushed) if len(operation.regions) else pushed
        name = text_of(operation, "event_name")
        if what == "range_pop":
            self.is_unpaired |= not pushed
            self.found += [Annotation(operation, Kind.END, each) for each in pushed[-1:]]
            return pushed[:-1]
        if what == "range_push":
            self.found.append(with_payload(operation, Kind.BEGIN, name))
            return (*pushed, name)
        if what == "mark":
            self.found.append(with_payload(operation, Kind.MARK, name))
        elif what == "range_start":
            self.found.append(with_payload(operation, Kind.BEGIN, name))
            self._started[name] = operation
        elif what == "range_end" and name:
            # The DSL has put it under a condition that a sentinel token does not meet.
            self.found.append(Annotation(operation, Kind.END, name))
            if len(operation.operands) > 1:
                self.ended_with_payloads.add(name)
            newest = self._started.get(name)
            if newest is not None and _is_older(operation.operands[0], newest):
                self.overlapping.add(name)
        elif what != "sentinel_token":
            self.unknown[operation.name] = None
        return pushed


def _is_older(token: Any, start: Any) -> bool:
    """Whether a token was there before this range_start, and so cannot be the one that it made."""
    owner = token.owner
    is_argument = not hasattr(owner, "operation")  # of a block, such as a loop's body
    block = owner if is_argument else owner.operation.block
    while start is not None and start.block != block:
        start = start.parent if start.parent.parent is not None else None
    return start is not None and (is_argument or owner.operation.is_before_in_block(start))
