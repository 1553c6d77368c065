"""What a kernel is doing with its registers and scoreboards, before each of its instructions.

A probe may overwrite a register only if it is neither *live*, holding a value that may yet be read,
nor *held*, by an instruction that was issued but may not have read or written it yet.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable

from kerntrace.compiler.sass.encoding import (
    NO_SCOREBOARD,
    RESULT,
    SCOREBOARDS,
    SOURCES,
    STALL,
    WAITS,
)
from kerntrace.compiler.sass.flow import ControlFlow, is_outside_call, spread
from kerntrace.compiler.sass.latency import CYCLES_TO_RAISE, LONGEST_MATRIX, busy_cycles
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.operands import FIXED_LATENCY, REGISTER_BITS, registers

RESERVED_REGISTERS = 2  # the hardware keeps the last two of a kernel's count

# One integer holds a set of registers for each reason why they are held. The first six are the
# scoreboards. ptxas gives none to an instruction that it knows to finish before a later one, so
# that one's sources count as held until they are overwritten, and its results until they are used.
_SOURCES, _RESULTS, _ABSENT = range(SCOREBOARDS, SCOREBOARDS + 3)
_EVERY = (1 << REGISTER_BITS) - 1
_ANY_INSTRUCTION = sum(1 << reason * REGISTER_BITS for reason in range(_ABSENT))


def awaited_by(instruction: Instruction, *, fully: bool) -> int:
    """The scoreboards that it waits for. DEPBAR can also wait until one is down to a count."""
    awaited, meaning = WAITS.of(instruction.word), instruction.meaning
    if meaning.operation == "DEPBAR":
        counted = re.search(r"SB(\d), (\w+)", instruction.text)
        if counted and (counted[2] == "0x0" or not fully):
            awaited |= 1 << int(counted[1])
        for number in re.findall(r"\d", instruction.text.partition("{")[2]):
            awaited |= 1 << int(number)
    return awaited & (1 << SCOREBOARDS) - 1


@functools.cache
def _released_by(scoreboards: int) -> int:
    return sum(_EVERY << at * REGISTER_BITS for at in range(SCOREBOARDS) if scoreboards >> at & 1)


def _beyond(count: int) -> int:
    return registers("R", max(count - RESERVED_REGISTERS, 0)) << _ABSENT * REGISTER_BITS


def live_registers(flow: ControlFlow, outside_reads: int) -> list[int]:
    """`outside_reads` is all that a function outside the kernel's own code may read."""
    meanings = [each.meaning for each in flow.code]

    def before(at: int, after: int) -> int:
        meaning = meanings[at]
        extra = outside_reads if is_outside_call(meaning) else 0
        return after & ~meaning.overwrites | meaning.reads | extra

    seeds = dict.fromkeys(range(len(meanings)), 0)
    after = spread(seeds, flow.predecessors, before, backwards=True)
    return [before(at, each) for at, each in enumerate(after)]


class RegisterUsage:
    def __init__(self, flow: ControlFlow, register_count: int, outside_reads: int) -> None:
        self.code = flow.code
        self._meanings = [each.meaning for each in flow.code]

        def forwards(first: int, across: Callable[[int, int], int]) -> list[int]:
            return spread({0: first}, flow.successors, across)

        # A write under a predicate ends no value's life, so by liveness alone, many registers
        # would seem to be live from the kernel's start.
        written = forwards(0, self._written_after)
        live = live_registers(flow, outside_reads)
        self.live = [each & written[at] for at, each in enumerate(live)]
        self._held = forwards(_beyond(register_count), self._held_after)
        self._predecessors = flow.predecessors
        self._busy: dict[int, dict[int, int]] = {}

    def held(self, at: int, awaited: int = 0) -> int:
        """Those that are still held after a wait for some scoreboards, or that the warp lacks."""
        reasons, held = self._held[at] & ~_released_by(awaited), 0
        while reasons:
            reasons, held = reasons >> REGISTER_BITS, held | reasons & _EVERY
        return held

    def unsettled_cycles(self, at: int, among: int = _EVERY, waits: int = 0) -> int:
        """How long until earlier instructions of fixed latency are done with these registers."""
        busy = self._busy_before(at)
        cycles = max((left for left, used in busy.items() if used & among), default=0)
        since = min((STALL.of(self.code[each].word) for each in self._predecessors[at]), default=1)
        return max(cycles, CYCLES_TO_RAISE - since if waits else 0)

    def unsettled(self, at: int) -> int:
        return functools.reduce(operator.or_, self._busy_before(at).values(), 0)

    def _busy_before(self, at: int) -> dict[int, int]:
        """The registers that are busy for each number of cycles more."""
        if at not in self._busy:
            busy = self._busy[at] = defaultdict(int)
            soonest, waiting = {at: 0}, [(at, 0)]
            while waiting:
                place, later = waiting.pop()
                for each in self._predecessors[place]:
                    since = later + max(STALL.of(self.code[each].word), 1)
                    if since < (soonest.get(each, LONGEST_MATRIX) or LONGEST_MATRIX):
                        soonest[each] = since
                        waiting.append((each, since))
                        for cycles, used in busy_cycles(self._meanings[each]):
                            if cycles > since:
                                busy[cycles - since] |= used
        return self._busy[at]

    def _written_after(self, at: int, written: int) -> int:
        meaning = self._meanings[at]
        return _EVERY if is_outside_call(meaning) else written | meaning.writes

    def _held_after(self, at: int, held: int) -> int:
        instruction, meaning = self.code[at], self._meanings[at]
        held &= ~_released_by(awaited_by(instruction, fully=True))
        if not meaning.guard:
            held &= ~(meaning.overwrites * _ANY_INSTRUCTION)
            held &= ~(meaning.reads << _RESULTS * REGISTER_BITS)
        result, sources = RESULT.of(instruction.word), SOURCES.of(instruction.word)
        if meaning.operation not in FIXED_LATENCY or (result, sources) != (NO_SCOREBOARD,) * 2:
            sources = sources if sources < SCOREBOARDS else min(result, _SOURCES)
            held |= meaning.sources << sources * REGISTER_BITS
            held |= meaning.writes << (result if result < SCOREBOARDS else _RESULTS) * REGISTER_BITS
        if meaning.operation == "USETMAXREG" and "DEALLOC" in meaning.modifiers:
            held |= _beyond(int(meaning.operands[-1], 16))
        return held
