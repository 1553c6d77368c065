"""Decides which probes go where in a kernel."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from kerntrace.compiler.sass import loans, probes
from kerntrace.compiler.sass.assembler import Added, idle
from kerntrace.compiler.sass.encoding import STALL, WAITS
from kerntrace.compiler.sass.flow import ControlFlow, conditions_of, is_indirect
from kerntrace.compiler.sass.latency import CYCLES_TO_BLOCK
from kerntrace.compiler.sass.probes import Loan, WarpState
from kerntrace.compiler.sass.usage import RegisterUsage
from kerntrace.compiler.sass.waits import Blocking, Stall, WaitFinder
from kerntrace.ring_layout import FIRST_SITE, MAX_SITES

_RESUME = FIRST_SITE  # a kernel's table starts with its one resume, and its waits follow
_NO_ROOM = "no register or scoreboard is free there"

# The instruction that a probe stands before, and the one that it is reached from, unless from any.
_Way = tuple[int, int | None]


@dataclass
class Placement:
    start: list[Added]
    probes: dict[_Way, list[Added]] = field(default_factory=lambda: defaultdict(list))
    exits: dict[int, tuple[int, str]] = field(default_factory=dict)  # a pair, and the branch to it
    timed: list[Blocking | Stall] = field(default_factory=list)  # in the order of their sites
    left_out: list[tuple[Blocking | Stall, str]] = field(default_factory=list)


def place_probes(
    flow: ControlFlow, usage: RegisterUsage, state: WarpState, *, waits: bool
) -> Placement:
    placement = Placement(probes.start(state))
    if waits:
        _WaitPlacer(flow, usage, state, placement).place()
    for at, instruction in enumerate(flow.code):
        if instruction.meaning.operation == "EXIT" and flow.reachable[at]:
            conditions = conditions_of(instruction.meaning)
            pair, predicate = loans.borrow_at_exit(usage, at, conditions)
            branch = (
                f"@{conditions[0]} BRA P{predicate}"
                if len(conditions) == 1
                else f"@P{predicate} BRA"
            )
            placement.exits[at] = pair, branch
            # Its own waits may be for its conditions.
            placement.probes[at, None] += idle(0, WAITS.of(instruction.word))
            placement.probes[at, None] += probes.leave(state, conditions, predicate)
    for (at, _), code in placement.probes.items():
        code[:0] = idle(usage.unsettled_cycles(at))
    return placement


class _WaitPlacer:
    def __init__(
        self, flow: ControlFlow, usage: RegisterUsage, state: WarpState, placement: Placement
    ) -> None:
        self._flow, self._usage, self._state, self._placement = flow, usage, state, placement
        self._finder = WaitFinder(flow)
        # At one place, a wait ends, then the next instruction stalls, and then its wait begins.
        self._ends: dict[_Way, list[Added]] = {}
        self._stalls: dict[_Way, list[Added]] = {}
        self._beginnings: dict[_Way, list[Added]] = {}

    def place(self) -> None:
        placement = self._placement
        found: list[Blocking | Stall] = [*self._finder.stalls, *self._finder.blocking]
        for wait in sorted(found, key=lambda each: each.at):
            site = _RESUME + 1 + len(placement.timed)
            if site >= FIRST_SITE + MAX_SITES:
                reason = f"a kernel has room for {MAX_SITES:,} sites"
            elif isinstance(wait, Stall):
                reason = self._add_stall(wait, site)
            else:
                reason = self._add_blocking(wait, site)
            if reason:
                placement.left_out.append((wait, reason))
            else:
                placement.timed.append(wait)
        for group in self._ends, self._stalls, self._beginnings:
            for way, code in group.items():
                placement.probes[way] += code

    def _borrow(self, at: int, awaited: int = 0) -> Loan | None:
        loan = loans.borrow(self._usage, at, self._finder.slow_scoreboards(at), awaited)
        # Without uniform registers to spare, publishing takes both of a pair.
        return None if loan and loan.is_single and self._state.is_tight else loan

    def _is_in_collective(self, at: int) -> bool:
        return at in self._finder.collectives and at != self._finder.collectives[at][0]

    def _add_stall(self, stall: Stall, site: int) -> str:
        if self._is_in_collective(stall.at):
            return "it is inside a collective instruction"
        if not (loan := self._borrow(stall.at, stall.scoreboards)):
            return _NO_ROOM
        self._stalls[stall.at, None] = [
            *probes.wait(self._state, loan, site),
            *idle(0, stall.scoreboards),
            *probes.resume(self._state, loan, _RESUME),
        ]
        return ""

    def _add_blocking(self, wait: Blocking, site: int) -> str:
        flow, within = self._flow, wait.within
        after = {each for at in within for each in flow.successors[at]} - within
        ways_in = [way for at in sorted(within) for way in self._ways(at, within, inside=False)]
        ways_out = [way for at in sorted(after) for way in self._ways(at, within, inside=True)]
        if not all(self._can_hold_a_probe(*way) for way in (*ways_in, *ways_out)):
            return "a jump through a register leads into it"
        beginnings, ends = {}, {}
        for at, source in ways_in:
            awaited = WAITS.of(flow.code[at].word)
            if not (loan := self._borrow(at, awaited)):
                return _NO_ROOM
            beginnings[at, source] = idle(0, awaited if wait.guard else 0)
            beginnings[at, source] += probes.wait(self._state, loan, site, wait.guard)
        for at, source in ways_out:
            if not (loan := self._borrow(at)):
                return _NO_ROOM
            since = STALL.of(flow.code[at - 1].word) if at - 1 in within else CYCLES_TO_BLOCK
            ends[at, source] = [
                *idle(CYCLES_TO_BLOCK - since),
                *probes.resume(self._state, loan, _RESUME),
            ]
        self._beginnings |= beginnings
        self._ends |= ends
        return ""

    def _ways(self, at: int, within: frozenset[int], *, inside: bool) -> list[_Way]:
        """The ways to an instruction from inside a wait, or from outside it."""
        sources = self._flow.predecessors[at]
        chosen = {each for each in sources if (each in within) == inside}
        if len(chosen) == len(set(sources)):
            return [(at, None)]
        # A return comes back just as if its call had been stepped over.
        direct = (each for each in chosen if self._flow.code[each].meaning.operation != "RET")
        return [(at, each) for each in sorted(direct)]

    def _can_hold_a_probe(self, at: int, source: int | None) -> bool:
        return (
            source is None or at in self._flow.returns or not is_indirect(self._flow.code[source])
        )
