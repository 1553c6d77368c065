"""Which instruction can follow which, and a solver for facts that travel along those edges."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence

from kerntrace.compiler.sass.attributes import jump_tables
from kerntrace.compiler.sass.cubin import CodeSection
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.operands import Meaning
from kerntrace.errors import DeclinedError

_PLAIN_MODIFIERS = {"ABS", "ANY", "CONV", "DIV", "NODEC", "NOINC", "REL", "U"}


def is_indirect(instruction: Instruction) -> bool:
    """Whether it adds a register to its target, which is then the start of the kernel."""
    meaning = instruction.meaning
    is_relative = meaning.operation == "BRX" or "REL" in meaning.modifiers
    return is_relative and any(each.startswith("R") for each in meaning.operands)


def is_outside_call(meaning: Meaning) -> bool:
    return meaning.operation == "CALL" and "ABS" in meaning.modifiers


def conditions_of(meaning: Meaning) -> list[str]:
    """The predicates that must all hold for a jump or an exit to be taken."""
    named = (meaning.guard, *meaning.operands)
    return [each for each in named if each.lstrip("!U").startswith("P") and each != "PT"]


class ControlFlow:
    """A call leads into its subroutine, whose returns lead to just after each of its calls."""

    def __init__(self, code: Sequence[Instruction], function: CodeSection) -> None:
        self.code = code
        self._tables = jump_tables(function.attributes)
        self._subroutines = [self._index(each) for each in function.subroutines]
        self._callees: dict[int, list[int]] = {}
        self._constants = {
            each.meaning.operands[-1] for each in code if each.meaning.operation == "MOV"
        }
        self.runs_on: set[int] = set()  # those after which the next instruction may come
        self.jumps = [self._jumps(at) for at in range(len(code))]
        self.runs_on.discard(len(code) - 1)
        self.successors = self._edges()
        self.returns: dict[int, int] = {}  # from the place after each call, to the call
        self._link_calls()
        self.successors = self._edges()
        self.predecessors: list[list[int]] = [[] for _ in code]
        self.reachable = spread({0: 1}, self.successors, lambda _, state: state)
        for at, successors in enumerate(self.successors):
            for each in successors if self.reachable[at] else ():
                self.predecessors[each].append(at)

    def _index(self, offset: int) -> int:
        index, odd = divmod(offset, INSTRUCTION_BYTES)
        if odd or not 0 <= index < len(self.code):
            raise DeclinedError("it jumps out of its own code")
        return index

    def _edges(self) -> list[list[int]]:
        onwards = ([at + 1] if at in self.runs_on else [] for at in range(len(self.code)))
        return [[*{*jumps, *step}] for jumps, step in zip(self.jumps, onwards, strict=True)]

    def _jumps(self, at: int) -> list[int]:
        """Those within its own subroutine. A call is stepped over, for now."""
        instruction = self.code[at]
        self.runs_on.add(at)
        meaning, target = instruction.meaning, instruction.target
        if target is not None:
            self._index(target * INSTRUCTION_BYTES)
        if meaning.operation not in ("BRA", "BRX", "CALL", "EXIT", "RET"):
            return []
        is_aimed = meaning.operation != "EXIT" and "ABS" not in meaning.modifiers
        if (
            set(meaning.modifiers) - _PLAIN_MODIFIERS
            or is_aimed != (target is not None)
            or (is_indirect(instruction) and target)
        ):
            raise DeclinedError(f"kerntrace cannot follow `{instruction.text}`")
        is_optional = conditions_of(meaning) or (meaning.operation == "BRA" and meaning.modifiers)
        if meaning.operation == "CALL" and self._is_call(at):
            return []
        if not is_optional:
            self.runs_on.remove(at)
        jumps = [] if target is None or meaning.operation == "RET" else [target]
        if meaning.operation == "BRX":
            if at * INSTRUCTION_BYTES not in self._tables:
                raise DeclinedError("the cubin does not say where one of its jump tables leads")
            jumps = list(map(self._index, self._tables[at * INSTRUCTION_BYTES]))
        return jumps

    def _is_call(self, at: int) -> bool:
        """ptxas also uses CALL for a jump that never returns."""
        instruction = self.code[at]
        if instruction.target is None:
            return True
        has_way_back = hex((at + 1) * INSTRUCTION_BYTES) in self._constants
        callees = self._subroutines if is_indirect(instruction) else [instruction.target]
        if has_way_back:
            self._callees[at] = callees
        elif is_indirect(instruction) or instruction.target in self._subroutines:
            raise DeclinedError("kerntrace cannot tell where one of its calls returns to")
        return has_way_back

    def _link_calls(self) -> None:
        returns_of = {}
        for callee in {each for callees in self._callees.values() for each in callees}:
            reached = spread({callee: 1}, self.successors, lambda _, state: state)
            returns_of[callee] = [
                at
                for at, each in enumerate(self.code)
                if reached[at] and each.meaning.operation == "RET"
            ]
        for call, callees in self._callees.items():
            # The step over the call stays, which only ever makes more registers count as in use.
            self.jumps[call] = callees
            self.returns[self._index((call + 1) * INSTRUCTION_BYTES)] = call
            for at in {at for callee in callees for at in returns_of[callee]}:
                self.jumps[at].append(call + 1)

    def indirect_targets(self) -> set[int]:
        """Where a jump through a register may lead, apart from returns."""
        tables = {self._index(each) for targets in self._tables.values() for each in targets}
        pointers = (self._callees[at] for at in self._callees if is_indirect(self.code[at]))
        return tables.union(*pointers)


def spread(
    seeds: Mapping[int, int],
    edges: Sequence[Sequence[int]],
    across: Callable[[int, int], int],
    *,
    backwards: bool = False,
) -> list[int]:
    """For each instruction, the union of the bit sets that can arrive there along the edges.

    `across` turns the set on one side of an instruction into that on its other side.
    """
    sign = -1 if backwards else 1
    states = [seeds.get(at, 0) for at in range(len(edges))]
    waiting = sorted(sign * at for at in seeds)
    queued, visited = set(seeds), set(seeds)
    while waiting:
        at = sign * heapq.heappop(waiting)
        queued.remove(at)
        state = across(at, states[at])
        for each in edges[at]:
            if (merged := states[each] | state) != states[each] or each not in visited:
                states[each] = merged
                visited.add(each)
                if each not in queued:
                    queued.add(each)
                    heapq.heappush(waiting, sign * each)
    return states
