"""Decides which records a kernel writes, and where."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from kerntrace.compiler.sass import loans
from kerntrace.compiler.sass.encoding import STALL, WAITS
from kerntrace.compiler.sass.flow import ControlFlow, is_indirect, spread
from kerntrace.compiler.sass.markers import Marker
from kerntrace.compiler.sass.operands import FIXED_LATENCY, WARPGROUP_MMA
from kerntrace.compiler.sass.probe_text import Act, Emission, Loan, WarpState
from kerntrace.compiler.sass.usage import RegisterUsage
from kerntrace.compiler.sass.waits import Blocking, Stall, WaitFinder, is_try
from kerntrace.errors import DeclinedError
from kerntrace.recording.sites import Site
from kerntrace.ring_layout import FIRST_SITE, MAX_RUN_RECORDS, MAX_SITES, TRAILER_RECORDS, Tag

_RESUME = FIRST_SITE  # a table starts with its one resume
_NO_ROOM = "no register or scoreboard is free there"
_FULL = f"a table has room for {MAX_SITES:,} sites"
_MOST_UNPUBLISHED = MAX_RUN_RECORDS - 1 - TRAILER_RECORDS  # which leaves room for the exit's
_LONGEST_CHAIN = 3  # of records that are published together
_CYCLES_TO_NEXT_WAIT = 16  # within which a wait needs no resume. That is a quarter of a tick

# The instruction that a probe stands before, and the one that it is reached from, unless from any.
Way = tuple[int, int | None]


@dataclass
class Plan:
    steps: dict[Way, list[Emission]] = field(default_factory=lambda: defaultdict(list))
    sites: list[Site | Blocking | Stall] = field(default_factory=list)  # in their numbers' order
    left_out: list[tuple[Blocking | Stall, str]] = field(default_factory=list)

    @property
    def timed(self) -> list[Blocking | Stall]:
        return [each for each in self.sites if not isinstance(each, Site)]


class Planner:
    def __init__(self, flow: ControlFlow, usage: RegisterUsage, state: WarpState, earlier: int):
        """`earlier` counts the sites of other kernels that share its table."""
        self._flow, self._usage, self._state, self._earlier = flow, usage, state, earlier
        self._finder, self._plan = WaitFinder(flow), Plan()
        self._converged = self._find_converged()
        self._marked: set[int] = set()
        # By the instruction after a marker: where its probe is, which the next marker may share.
        self._open_ended: dict[int, tuple[int, list[Emission]]] = {}
        # At one place, a wait ends, then the next instruction stalls, and then its wait begins.
        self._ends, self._stalls, self._beginnings = (dict[Way, list[Emission]]() for _ in range(3))

    def plan(self, markers: Sequence[Marker], *, waits: bool, readings: bool = False) -> Plan:
        plan = self._plan
        for marker in markers:
            self._add_marker(marker)
        found: list[Blocking | Stall] = [*self._finder.stalls, *self._finder.blocking]
        for wait in sorted(found if waits else [], key=lambda each: each.at):
            site = self._number(len(plan.sites))
            if site >= FIRST_SITE + MAX_SITES:
                reason = _FULL
            elif wait.at in self._marked:
                reason = "it is between a marker and its payload"
            elif isinstance(wait, Stall):
                reason = self._add_stall(wait, site)
            else:
                reason = self._add_blocking(wait, site)
            if reason:
                plan.left_out.append((wait, reason))
            else:
                plan.sites.append(wait)
        for group in self._ends, self._stalls, self._beginnings:
            for way, steps in group.items():
                plan.steps[way] += steps
        self._drop_needless_resumes()
        self._choose_publishers()
        for index, each in enumerate(plan.sites if readings else ()):
            if isinstance(each, Blocking):
                self._add_readings(each, self._number(index))
        return plan

    def _number(self, index: int) -> int:
        return _RESUME + 1 + self._earlier + index

    def _find_converged(self) -> set[int]:
        """All 32 lanes are there in a straight line that has a tensor-core instruction."""
        flow, converged, first, has_matrix = self._flow, set[int](), 0, False
        for at, meaning in enumerate(each.meaning for each in flow.code):
            is_matrix = meaning.operation in WARPGROUP_MMA | {"HMMA", "IMMA", "WARPGROUP"}
            has_matrix |= is_matrix and not meaning.guard
            # Lanes may leave, or be joined by others.
            if meaning.operation in loans.TURNS or flow.predecessors[(at + 1) % len(flow.code)] != [
                at
            ]:
                converged.update(range(first, at + 1) if has_matrix else ())
                first, has_matrix = at + 1, False
        return converged

    def _borrow(self, at: int, awaited: int = 0) -> Loan | None:
        loan = loans.borrow(self._usage, at, self._finder.slow_scoreboards(at), awaited)
        # Without uniform registers to spare, publishing takes both of a pair.
        return None if loan and loan.is_single and self._state.is_tight else loan

    def _is_in_collective(self, at: int) -> bool:
        return at in self._finder.collectives and at != self._finder.collectives[at][0]

    def _add_marker(self, marker: Marker) -> None:
        sites, site = self._plan.sites, marker.site
        sites += [] if site in sites else [site]
        if (number := self._number(sites.index(site))) >= FIRST_SITE + MAX_SITES:
            raise DeclinedError(_FULL)
        if not self._add_repeat(marker, number):
            self._add_records(marker, number)

    def _add_repeat(self, marker: Marker, number: int) -> bool:
        """One range's end and the next one's beginning are as a rule the same moment."""
        flow, own = self._flow, marker.within[0]
        at, steps = self._open_ended.get(own, (own, []))
        is_straight = all(
            flow.code[each - 1].meaning.operation == "PMTRIG"
            and not WAITS.of(flow.code[each - 1].word)
            and flow.predecessors[each] == [each - 1]
            for each in range(at + 1, own + 1)
        )
        if marker.guard or marker.carriers or not (is_straight and 0 < len(steps) < _LONGEST_CHAIN):
            return False
        steps[-1:] = (
            steps[-1]._replace(continues=True),
            Emission(Act.REPEAT, steps[-1].loan, number),
        )
        self._open_ended[marker.within.stop] = at, steps
        return True

    def _add_records(self, marker: Marker, number: int) -> None:
        site = marker.site
        first = marker.carriers[0][0] if marker.carriers else marker.within[0]
        records = [(first, Act.MARKER, number, "")]
        tags = Tag.PAYLOAD, Tag.PAYLOAD_HIGH
        records += (
            (at, Act.PAYLOAD, tags[word], name) for word, (at, name) in enumerate(marker.carriers)
        )
        for index, (at, act, tag, operand) in enumerate(records, 1):
            awaited = WAITS.of(self._flow.code[at].word) if operand or marker.guard else 0
            loan = self._borrow(at)
            if not loan or self._is_in_collective(at):
                raise DeclinedError(
                    f"no register is free for its marker at {site.file}:{site.line}"
                )
            is_whole = at in self._converged and not marker.guard
            step = Emission(
                act,
                loan,
                tag,
                marker.guard,
                is_whole,
                operand,
                before=awaited,
                continues=index < len(records),
            )
            self._beginnings.setdefault((at, None), []).append(step)
        self._marked.update(range(first + 1, records[-1][0] + 1))
        if not (marker.guard or marker.carriers or step.loan.is_single):
            self._open_ended[marker.within.stop] = first, self._beginnings[first, None]

    def _add_stall(self, stall: Stall, site: int) -> str:
        if self._is_in_collective(stall.at):
            return "it is inside a collective instruction"
        choices: list[list[Way]] = [self._ways_into_its_loop(stall), [(stall.at, None)]]
        for ways in choices:
            if ways and (loan := self._borrow(at := ways[0][0], stall.scoreboards)):
                is_whole = at in self._converged
                begin = Emission(Act.STALL, loan, site, is_whole=is_whole, after=stall.scoreboards)
                self._stalls |= {way: [begin, Emission(Act.RESUME, loan, _RESUME)] for way in ways}
                return ""
        return _NO_ROOM

    def _ways_into_its_loop(self, stall: Stall) -> list[Way]:
        """If it is at the head of a loop, and only the first trip can have to wait.

        A probe in every trip would slow the loop, and its own time would pass for the load's.
        """
        flow, head, cycles = self._flow, stall.at, 0
        while flow.predecessors[head] == [head - 1]:
            earlier = flow.code[head := head - 1]
            operation, cycles = earlier.meaning.operation, cycles + STALL.of(earlier.word)
            is_plain = operation in FIXED_LATENCY and operation not in (*loans.TURNS, "PMTRIG")
            if not is_plain or WAITS.of(earlier.word) or cycles > _CYCLES_TO_NEXT_WAIT:
                return []
        sources = flow.predecessors[head]
        entries = [each for each in sources if self._finder.comes_from(each, stall)]
        is_in_a_wait = any(not each.within.isdisjoint(sources) for each in self._finder.blocking)
        is_plain = all(
            each == head - 1 or flow.code[each].meaning.operation == "BRA" for each in sources
        )
        if not entries or max(entries) >= head or max(sources) < head or is_in_a_wait:
            return []
        is_free = is_plain and head not in (*flow.returns, *self._finder.collectives, *self._marked)
        return [(head, each) for each in sorted(entries)] if is_free else []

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
            is_whole, before = at in self._converged and not wait.guard, awaited * bool(wait.guard)
            beginnings[at, source] = [
                Emission(Act.WAIT, loan, site, wait.guard, is_whole, before=before)
            ]
        for at, source in ways_out:
            if not (loan := self._borrow(at)):
                return _NO_ROOM
            ends[at, source] = [Emission(Act.RESUME, loan, _RESUME)]
        self._beginnings |= beginnings
        self._ends |= ends
        return ""

    def _add_readings(self, wait: Blocking, site: int) -> None:
        """Just before a retry, where its operands are ready and no try is under way."""
        for at in wait.within:
            retry = self._flow.code[at]
            if is_try(retry.meaning) and not retry.meaning.guard:
                loan = self._borrow(at, awaited := WAITS.of(retry.word))
                if loan := loan and loans.with_third(self._usage, at, loan):
                    step = Emission(Act.READING, loan, site, operand=retry.text, before=awaited)
                    self._plan.steps[at, None].append(step)

    def _ways(self, at: int, within: frozenset[int], *, inside: bool) -> list[Way]:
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

    def _drop_needless_resumes(self) -> None:
        """A wait lasts until the next record, whatever that is."""
        for (at, source), steps in self._plan.steps.items():
            for index in reversed(range(len(steps))):
                later = steps[index + 1 :] or self._steps_soon_after(at, source)
                is_needless = later and not (later[0].among or later[0].before)
                if steps[index].act is Act.RESUME and is_needless:
                    del steps[index]

    def _steps_soon_after(self, at: int, source: int | None) -> list[Emission]:
        steps, cycles = self._plan.steps, 0
        if source is not None and steps.get((at, None)):
            return steps[at, None]
        awaited = sum(each.after for each in steps[at, source] if each.act is Act.STALL)
        while True:
            instruction = self._flow.code[at]
            operation, cycles = instruction.meaning.operation, cycles + STALL.of(instruction.word)
            is_quick = operation in FIXED_LATENCY and not operation.endswith("MMA")
            is_quick |= operation in ("STG", "STS")  # a resume's own store would queue likewise
            if not is_quick or operation in loans.TURNS or cycles > _CYCLES_TO_NEXT_WAIT:
                return []
            if WAITS.of(instruction.word) & ~awaited or at + 1 == len(self._flow.code):
                return []
            at += 1
            if found := steps.get((at, at - 1)) or steps.get((at, None)):
                return found

    def _choose_publishers(self) -> None:
        """As seldom as the drain allows, which finds a stuck warp's last records by their lap tags.

        The most that may be unpublished is in unary, so that a union gives the greatest.
        """
        steps, before = self._plan.steps, defaultdict[int, list[Way]](list)
        for way in sorted(steps, key=lambda each: each[1] is None):
            before[way[0]].append(way)

        def across(at: int, count: int) -> int:
            for way in before.get(at, ()):
                passed = count
                for index, step in enumerate(steps[way]):
                    passed = passed << 1 | 1
                    is_due = passed.bit_length() > _MOST_UNPUBLISHED - _LONGEST_CHAIN
                    is_due &= not step.continues
                    if step.publishes or is_due:
                        steps[way][index], passed = step._replace(publishes=True), 0
                count = passed if way[1] is None else passed | count
            return count

        spread({0: 1}, self._flow.successors, across)
