"""Control flow within one PTX function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from kerntrace.compiler.ptx import Function, Part, Statement

ENTRY = -1


def falls_through(statement: Statement) -> bool:
    return bool(statement.guard) or statement.operation not in ("bra", "brx", "ret", "exit", "trap")


class Flow:
    def __init__(self, function: Function) -> None:
        self._statements = function.statements
        jumps: dict[str | None, list[int]] = defaultdict(list)  # None: to any label
        for index, statement in enumerate(function.statements):
            if statement.operation in ("bra", "brx"):
                jumps[statement.text if statement.operation == "bra" else None].append(index)
        self._jumps_to = {  # by the label's index
            index: jumps[statement.text] + jumps[None]
            for index, statement in enumerate(function.statements)
            if statement.part is Part.LABEL
        }

    def nearest_before(self, start: int, is_wanted: Callable[[int], bool]) -> Iterator[int]:
        """On each path to a statement, the last one that is wanted, or ENTRY if there is none."""
        waiting, seen = [start - 1], set()
        while waiting:
            index = waiting.pop()
            if index in seen:
                continue
            seen.add(index)
            if index == ENTRY or is_wanted(index):
                yield index
                continue
            waiting += [jump - 1 for jump in self._jumps_to.get(index, ())]
            if falls_through(self._statements[index]):
                waiting.append(index - 1)

    def ways_into_loop(self, inside: int, outside: Collection[int]) -> list[int]:
        """Take the widest loop that holds one statement and none of some others.

        Every way into it runs through a place just before one of the statements returned.
        """
        for head, jumps in self._jumps_to.items():
            body = range(head, max(jumps, default=head) + 1)
            if inside in body and not any(index in body for index in outside):
                arriving = {jump for label in body for jump in self._jumps_to.get(label, ())}
                return [head, *sorted(jump for jump in arriving if jump not in body)]
        return []
