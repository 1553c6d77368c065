"""Checks a second body before it is used, from nvdisasm's reading of its final bytes.

It follows every edge of the kernel through the copy. So it relies on the layout only for where
each instruction went, and on the choice of probes not at all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kerntrace.compiler.sass import encoding
from kerntrace.compiler.sass.body import REUSE_REACH, SecondBody
from kerntrace.compiler.sass.flow import ControlFlow, conditions_of, is_indirect
from kerntrace.compiler.sass.hazards import find_hazard
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.usage import RegisterUsage
from kerntrace.errors import DeclinedError


def _fail(at: int, what: str) -> DeclinedError:
    return DeclinedError(
        f"its probes failed a check at {at * encoding.INSTRUCTION_BYTES:#x}: {what}. That is a "
        "fault in kerntrace; please report it"
    )


def _essence(instruction: Instruction) -> int:
    """Its bits, less those that a copy may change."""
    word, operation = encoding.REUSE.put(instruction.word, 0), instruction.meaning.operation
    word = encoding.WAITS.put(word, 0)
    if instruction.target is not None:
        word = encoding.with_distance(word, operation, 0)
    return encoding.DEFER_BLOCKING.put(word, 0) if operation == "BAR" else word


class BodyChecker:
    def __init__(
        self, flow: ControlFlow, usage: RegisterUsage, body: SecondBody, read: Sequence[Instruction]
    ) -> None:
        """`read` is the second body alone, as nvdisasm reads it."""
        self._flow, self._usage, self._body, self._read = flow, usage, body, read
        self._places = [each - body.first for each in body.copies]
        self._originals = {place: at for at, place in enumerate(self._places)}

    def check(self, kernels_own: int) -> None:
        """`kernels_own` has the uniform registers that the kernel or its callees name."""
        self._check_text()
        self._check_way(-1, 0, 0, kernels_own=0)  # at the start, none of them has a value yet
        for at in range(len(self._flow.code)):
            for successor, place in self._ways_on(at) if self._flow.reachable[at] else ():
                self._check_way(at, successor, place, kernels_own)

    def _check_text(self) -> None:
        if self._places != sorted(self._originals):
            raise _fail(0, "its instructions are out of order")
        for place, (line, found) in enumerate(zip(self._body.lines, self._read, strict=True)):
            if (at := self._originals.get(place)) is None:
                if found.text != line.text:
                    raise _fail(self._body.first + place, f"`{line.text}` reads as `{found.text}`")
            elif (
                _essence(found) != _essence(own := self._flow.code[at])
                or encoding.REUSE.of(found.word & ~own.word)
                or encoding.WAITS.of(own.word & ~found.word)
            ):
                raise _fail(at, f"`{own.text}` has changed")

    def _ways_on(self, at: int) -> Iterator[tuple[int, int]]:
        """Each instruction that this one names or leads to, and where the copy goes for it."""
        own, place = self._flow.code[at], self._places[at]
        aim = self._read[place].target or 0
        if is_indirect(own):
            yield from ((each, aim + each) for each in self._flow.jumps[at])
        elif own.target is not None:
            yield own.target, aim
        if at in self._flow.runs_on:
            yield at + 1, place + 1

    def _check_way(self, source: int, goal: int, place: int, kernels_own: int) -> None:
        if place == self._places[goal]:
            return
        for path, end in self._paths(goal, place, []):
            if end is None and self._flow.code[goal].meaning.operation != "EXIT":
                raise _fail(goal, "a probe ends the warp")
            if end not in (goal, None):
                raise _fail(goal, "a jump to here now leads elsewhere")
            ahead = None if end is None else self._ahead(goal)
            if hazard := find_hazard(path, self._usage, goal, kernels_own, ahead):
                raise _fail(goal, hazard)
            earlier = self._places[max(source + 1 - REUSE_REACH, 0) : source + 1]
            if (
                source + 1 == goal
                and any(each.meaning.operation != "BRA" for each in path)
                and any(encoding.REUSE.of(self._read[each].word) for each in earlier)
            ):
                raise _fail(source, "an operand is kept for reuse across a probe")

    def _ahead(self, at: int) -> Iterator[tuple[Instruction, bool]]:
        """What follows a probe in the copy, and whether each is the kernel's own."""
        for place in range(self._places[at], len(self._read)):
            yield self._read[place], place in self._originals

    def _is_way_back(self, place: int) -> bool:
        """The kernel's first instruction, and then a jump to its second, in the first body."""
        if place != self._body.back - self._body.first or place + 1 >= len(self._read):
            return False
        first, jump = self._read[place : place + 2]
        is_jump = jump.text == "BRA" and jump.target == 1 - self._body.first
        return is_jump and first.text == self._flow.code[0].text

    def _paths(
        self, goal: int, place: int, path: list[Instruction]
    ) -> Iterator[tuple[list[Instruction], int | None]]:
        """The added instructions from here on, and the kernel's own that each way leads to."""
        while place not in self._originals:
            if not 0 <= place < len(self._read) or len(path) > len(self._read):
                raise _fail(goal, "a jump to here now leads nowhere")
            if not goal and self._is_way_back(place):
                yield path, 0
                return
            path.append(found := self._read[place])
            if found.meaning.operation == "BPT":
                raise _fail(goal, "a jump to here now leads to a trap")
            if found.meaning.operation == "EXIT":
                yield path, None
                return
            is_optional = bool(conditions_of(found.meaning))
            if found.target is not None and is_optional:
                yield from self._paths(goal, found.target, path.copy())
            place = place + 1 if found.target is None or is_optional else found.target
        yield path, self._originals[place]
