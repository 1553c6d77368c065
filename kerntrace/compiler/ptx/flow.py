"""Control flow within one PTX function."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from kerntrace.compiler.ptx.reader import Function, Statement, StatementKind

ENTRY = -1


def falls_through(statement: Statement) -> bool:
    return bool(statement.guard) or statement.operation not in ("bra", "brx", "ret", "exit", "trap")


class Flow:
    """Statements go by their index."""

    def __init__(self, function: Function) -> None:
        self._statements = function.statements
        self._labels = {
            (statement.scope, statement.text): index
            for index, statement in enumerate(function.statements)
            if statement.part is StatementKind.LABEL
        }
        self.targets = {
            index: self._read_targets(statement)
            for index, statement in enumerate(function.statements)
            if statement.operation in ("bra", "brx")
        }
        jumps: dict[int, list[int]] = defaultdict(list)
        for jump, labels in self.targets.items():
            for label in labels:
                jumps[label].append(jump)
        self.jumps_to = dict(sorted(jumps.items()))  # without labels that only a debugger uses

    def successors(self, index: int) -> list[int]:
        goes_on = falls_through(self._statements[index]) and index + 1 < len(self._statements)
        targets = list(self.targets.get(index, ()))
        return [*targets, index + 1] if goes_on else targets

    def predecessors(self, index: int) -> list[int]:
        follows = index > 0 and falls_through(self._statements[index - 1])
        jumps = list(self.jumps_to.get(index, ()))
        return [*jumps, index - 1] if follows else jumps

    def nearest_before(self, start: int, is_wanted: Callable[[int], bool]) -> Iterator[int]:
        """Find the last wanted statement on each path to `start`, or ENTRY if a path has none."""
        waiting, seen = [start - 1], set()
        while waiting:
            index = waiting.pop()
            if index in seen:
                continue
            seen.add(index)
            if index == ENTRY or is_wanted(index):
                yield index
                continue
            waiting += [jump - 1 for jump in self.jumps_to.get(index, ())]
            if falls_through(self._statements[index]):
                waiting.append(index - 1)

    def ways_into_loop(self, inside: int, outside: Collection[int]) -> list[int]:
        """Take the widest loop that holds one statement and none of some others.

        Every way into it runs through a place just before one of the statements returned.
        """
        for head, jumps in self.jumps_to.items():
            body = range(head, max(jumps) + 1)
            if inside in body and not any(index in body for index in outside):
                arriving = {jump for label in body for jump in self.jumps_to.get(label, ())}
                return [head, *sorted(jump for jump in arriving if jump not in body)]
        return []

    def outer_loops(self) -> list[range]:
        """Stretches that no backward jump leaves or enters. Every cycle lies within one."""
        loops: list[range] = []
        for head, jumps in self.jumps_to.items():
            if loops and head in loops[-1]:
                loops[-1] = range(loops[-1].start, max(loops[-1].stop, jumps[-1] + 1))
            elif jumps[-1] > head:
                loops.append(range(head, jumps[-1] + 1))
        return loops

    def _read_targets(self, jump: Statement) -> list[int]:
        found = self._find(jump, jump.operands[-1])
        if jump.operation == "bra":
            return found
        for table in (self._statements[at + 1 : at + 2] for at in found):
            if table and table[0].text.startswith(".branchtargets") and "<" not in table[0].text:
                names = dict.fromkeys(re.findall(r"[\w$%]+", table[0].text)[1:])
                return [label for name in names for label in self._find(jump, name)]
        return list(self._labels.values())

    def _find(self, jump: Statement, name: str) -> list[int]:
        """Inline assembly reuses a label's name, each time within braces of its own."""
        for depth in range(len(jump.scope), -1, -1):
            if (label := self._labels.get((jump.scope[:depth], name))) is not None:
                return [label]
        return []
