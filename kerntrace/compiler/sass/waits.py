"""Finds the places in machine code at which a warp waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kerntrace.compiler.reach import reach
from kerntrace.compiler.sass.encoding import RESULT, SCOREBOARDS, SOURCES, WAITS
from kerntrace.compiler.sass.flow import ControlFlow, spread
from kerntrace.compiler.sass.markers import CARRIER
from kerntrace.compiler.sass.operands import TEXTURES, WARPGROUP_MMA, Meaning, operations
from kerntrace.compiler.sass.usage import awaited_by
from kerntrace.compiler.sides import Access

LOAD, MBARRIER = "load", "mbarrier"

_LOADS = TEXTURES | {"ATOM", "ATOMG", "LD", "LDG", "LDGMC", "LDL"}
_COMMITS = {"LDGDEPBAR": "async copy", "UTMACMDFLUSH": "bulk copy"}
_BLOCKING = {"ACQBULK": "earlier grid", "UCGABAR_WAIT": "cluster barrier"}
_SHARED_READS = WARPGROUP_MMA | operations("LDS LDSM UBLKRED UTMAREDG UTMASTG")
_SHARED_WRITES = operations("LDGSTS STAS STS STSM UTMALDG")
# All that a spin loop may do between its tries, besides looking at a flag.
_IDLE = operations(
    """BRA BREAK BSSY BSYNC CCTL CS2R ERRBAR FENCE IADD3 IMAD ISETP LDC LEA LOP3 MEMBAR MOV
    NANOSLEEP NOP P2R PLOP3 PRMT R2P R2UR S2R S2UR SEL SGXT SHF UIADD3 UIMAD UISETP ULDC ULEA ULOP3
    UMOV UPLOP3 UPRMT USEL USHF VIADD VIMNMX VOTE VOTEU WARPSYNC YIELD"""
)


class Blocking(NamedTuple):
    """Instructions in which a warp waits, from whenever it enters them until it leaves."""

    kind: str
    at: int  # the one that names the site
    within: frozenset[int]
    guard: str = ""  # the lanes that wait, if not all that come


class Stall(NamedTuple):
    """An instruction that is not issued until something slow has lowered a scoreboard."""

    kind: str
    at: int
    scoreboards: int
    cause: int


def is_idle(meaning: Meaning) -> bool:
    is_flag = meaning.operation in ("LD", "LDG") and "STRONG" in meaning.modifiers
    is_collective = "COLLECTIVE" in meaning.modifiers
    return is_flag or (meaning.operation in _IDLE and not is_collective)


def slow_kind(meaning: Meaning) -> str | None:
    """What a warp is said to wait for, when it waits for this instruction's scoreboard."""
    if meaning.operation in _LOADS and meaning.writes:
        return LOAD
    return MBARRIER if is_try(meaning) else _COMMITS.get(meaning.operation)


def blocking_kind(meaning: Meaning) -> str | None:
    if meaning.operation == "BAR" and {"SYNC", "RED"} & set(meaning.modifiers):
        number = meaning.operands[0]
        if not number.startswith("0x"):
            return "named barrier"
        return f"named barrier {int(number, 16)}" if int(number, 16) else "barrier"
    if meaning.operation == "NANOSLEEP" and "SYNCS" in meaning.modifiers:
        return MBARRIER  # a try with a time limit
    if meaning.operation == "WARPGROUP" and "DEPBAR" in meaning.modifiers:
        return "wgmma"
    return _BLOCKING.get(meaning.operation)


def shared_access(meaning: Meaning) -> Access | None:
    operation = meaning.operation
    if operation == "UBLKCP":
        return Access.WRITES if meaning.modifiers[0] == "S" else Access.READS
    if operation in _SHARED_WRITES and f"{CARRIER >> 8:#x}" not in meaning.operands[0]:
        return Access.WRITES
    if operation in _SHARED_READS:
        return Access.READS
    return Access.AWAITS if is_try(meaning) else None


def is_try(meaning: Meaning) -> bool:
    return meaning.operation == "SYNCS" and "PHASECHK" in meaning.modifiers


class WaitFinder:
    def __init__(self, flow: ControlFlow) -> None:
        self._flow, self._code = flow, flow.code
        self._meanings = [each.meaning for each in flow.code]
        self._slow = [at for at, each in enumerate(self._meanings) if slow_kind(each)]
        self._bits = {at: 1 << number for number, at in enumerate(self._slow)}
        self._raising = [0] * SCOREBOARDS
        for at, bit in self._bits.items():
            word, is_commit = self._code[at].word, self._meanings[at].operation in _COMMITS
            for scoreboard in (RESULT.of(word), SOURCES.of(word))[: 2 if is_commit else 1]:
                if scoreboard < SCOREBOARDS:
                    self._raising[scoreboard] |= bit
        self._under_way = spread({0: 0}, flow.successors, self._under_way_after)
        self.collectives = dict(self._collectives())
        loops = list(self._spin_loops())
        self._looping = set[int]().union(*(each.within for each in loops))
        self.blocking = [*self._straight(), *loops]
        self.stalls = list(self._stalls())

    def slow_scoreboards(self, at: int) -> int:
        """Those that something slow may have raised, before this instruction."""
        return sum(
            1 << each for each, bits in enumerate(self._raising) if self._under_way[at] & bits
        )

    def comes_from(self, source: int, stall: Stall) -> bool:
        """Whether what it waits for may be under way after this instruction."""
        slow = self._under_way_after(source, self._under_way[source])
        return bool(slow & self._raised(stall.scoreboards))

    def _under_way_after(self, at: int, slow: int) -> int:
        return slow & ~self._raised(awaited_by(self._code[at], fully=True)) | self._bits.get(at, 0)

    def _raised(self, scoreboards: int) -> int:
        raised = 0
        for each in range(SCOREBOARDS if scoreboards else 0):
            raised |= self._raising[each] if scoreboards >> each & 1 else 0
        return raised

    def _causes(self, at: int, scoreboards: int) -> list[int]:
        bits, causes = self._under_way[at] & self._raised(scoreboards), []
        while bits:
            causes.append(self._slow[bits.bit_length() - 1])
            bits ^= self._bits[causes[-1]]
        return causes

    def _collectives(self) -> Iterator[tuple[int, range]]:
        """No probe goes inside one of these, where lanes from several places act as one."""
        for at, each in enumerate(self._code):
            if "COLLECTIVE" in each.meaning.modifiers and each.target:
                yield from ((inner, range(at, each.target)) for inner in range(at, each.target))

    def _straight(self) -> Iterator[Blocking]:
        for at, meaning in enumerate(self._meanings):
            kind, last = blocking_kind(meaning), at
            if meaning.operation == "DEPBAR":
                causes = self._causes(at, awaited_by(self._code[at], fully=False))
                kind = slow_kind(self._meanings[causes[0]]) if causes else None
            elif kind and "RED" in meaning.modifiers:
                last = self._result_of_barrier(at)
            if not kind or not self._flow.reachable[at] or at in self._looping:
                continue
            if at in self.collectives:
                yield Blocking(kind, at, frozenset(self.collectives[at]))
            else:
                yield Blocking(kind, at, frozenset(range(at, last + 1)), meaning.guard)

    def _result_of_barrier(self, at: int) -> int:
        for later in range(at + 1, len(self._code)):
            if self._flow.predecessors[later] != [later - 1] or blocking_kind(
                self._meanings[later]
            ):
                break
            if self._meanings[later].operation == "B2R":
                return later
        return at

    def _spin_loops(self) -> Iterator[Blocking]:
        """Each loop that does nothing but try an mbarrier, with the first try that ptxas peels."""
        flow, same_barrier = self._flow, defaultdict[str, set[int]](set)
        tries = [at for at in self._slow if is_try(self._meanings[at]) and flow.reachable[at]]
        for at in tries:
            same_barrier[self._meanings[at].operands[1]].add(at)
        idle = {at for at, each in enumerate(self._meanings) if is_idle(each)} if tries else set()
        loads = {at for at in self._slow if self._meanings[at].operation in ("LD", "LDG", "LDL")}
        exits = {at for at, each in enumerate(self._meanings) if each.operation == "EXIT"}
        # A loop may exit at a deadline, or load a flag. Either may instead be the work of an outer
        # loop, so they count only where there is no inner one.
        for also in ([], [exits], [exits, loads]):
            for at in tries:
                again = same_barrier[self._meanings[at].operands[1]]
                if at in again and (loop := self._cycle_through(at, idle, again, *also)):
                    first, way_in = self._first_try(loop, idle - loop, again - loop)
                    for each in (idle, again, exits, loads):
                        each -= loop | way_in | {first}
                    # ptxas moves the loop out of line, and gives it whatever line came last.
                    yield Blocking(
                        MBARRIER, at if first is None else first, frozenset(loop | way_in)
                    )

    def _cycle_through(self, at: int, *allowed: set[int]) -> set[int]:
        ahead = reach(
            [at],
            self._flow.successors.__getitem__,
            lambda step: any(step in each for each in allowed),
        )
        return (
            reach([at], self._flow.predecessors.__getitem__, ahead.__contains__)
            if at in ahead
            else set()
        )

    def _first_try(
        self, loop: set[int], idle: set[int], tries: set[int]
    ) -> tuple[int | None, set[int]]:
        """An earlier try, and the way from where its answer is awaited to the loop."""
        before = reach(loop, self._flow.predecessors.__getitem__, idle.__contains__)
        asked = {at: tries & {*self._causes(at, WAITS.of(self._code[at].word))} for at in before}
        answers = [at for at in before if asked[at]]
        way_in = reach(answers, self._flow.successors.__getitem__, before.__contains__).union(
            answers
        )
        return min(set[int]().union(*asked.values()), default=None), way_in

    def _stalls(self) -> Iterator[Stall]:
        inner = set[int]().union(*(each.within - {min(each.within)} for each in self.blocking))
        for at, instruction in enumerate(self._code):
            scoreboards = WAITS.of(instruction.word)
            causes = [each for each in self._causes(at, scoreboards) if self._can_stall(each)]
            if causes and at not in self._looping and at not in inner:
                # Of several, the one whose result it uses, or else the latest.
                reads = self._meanings[at].reads
                cause = max(
                    causes,
                    key=lambda each: (bool(self._meanings[each].writes & reads), each < at, each),
                )
                yield Stall(slow_kind(self._meanings[cause]) or "", at, scoreboards, cause)

    def _can_stall(self, at: int) -> bool:
        meaning = self._meanings[at]
        return not is_try(meaning) or "TRYWAIT" in meaning.modifiers
