"""Decides where in a function each part of a probe goes."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from kerntrace.compiler.ptx import probes
from kerntrace.compiler.ptx.flow import ENTRY, Flow, falls_through
from kerntrace.compiler.ptx.markers import Operand
from kerntrace.compiler.ptx.reader import Edit, Function, Statement, StatementKind
from kerntrace.compiler.ptx.stretches import ENDS_A_RUN, MOST_QUICK_STEPS, Stretches
from kerntrace.compiler.ptx.waits import Edge, Waits
from kerntrace.config import ProbeConfig
from kerntrace.recording.sites import RESUME, Site
from kerntrace.ring_layout import MAX_RUN_RECORDS, TRAILER_RECORDS, Tag

_MAY_WAIT = re.compile(r"(bar|barrier|call)\b|(griddepcontrol|tcgen05|fabric)\.wait")
_HOLDS_THE_CLOCK_BACK = re.compile(r"(st\.global|cp\.async\.c[ag]|wgmma\.mma_async)\b")
_TAKES_HOLD_LATE = re.compile(r"(bar|barrier|griddepcontrol|tcgen05|fabric)\b")
_ALWAYS_ENDS = re.compile(r"(cp|wgmma|tcgen05)\b")
# A warp that hangs at one of these must not seem to be still in the wait before. And a call's
# arguments stay next to it.
_NEEDS_WAITS_ENDED = re.compile(r"(setmaxnreg|nanosleep|bar\.warp|tcgen05\.alloc|st\.param)\b")


def _records(site: Site) -> int:
    return 1 + (site.payload.records if site.payload else 0)


@dataclass
class _OpenWait:
    """The next record in its ring ends a wait. So that one must come from the same run."""

    after: list[str]  # the code that directly follows it
    guard: str  # which keeps a clock read from passing it
    unwritten: Site | None  # if its own record is still to come
    steps: int = 0  # the instructions since, or more if they could take long


class FunctionPass:
    def __init__(
        self,
        function: Function,
        markers: dict[int, Site | Operand],
        waits: Waits,
        kernel: int | None,
        numbers: dict[Site, int],
        config: ProbeConfig,
    ) -> None:
        """`kernel` is its index among the kernels that record, and `numbers` are the sites'."""
        self._function, self._markers, self._waits = function, markers, waits
        self._kernel, self._numbers = kernel, numbers
        self._attach = probes.attach(config)
        self._flow = Flow(function)
        self._index = self._position = 0  # of the statement at hand
        self._places: list[tuple[int, int, list[str]]] = []
        self._in_waits = {
            index for first, (_, last) in waits.straight.items() for index in range(first, last + 1)
        }
        self._is_brief = self._find_if_brief()
        self._stretches = Stretches(function, self._flow)
        self._whole = self._stretches.with_whole_warps(self._in_waits)
        self._postponed = {} if self._in_waits else dict(self._stretches.ends_after_wgmma(markers))
        self._run: probes.ProbeRun | None = None
        self._run_code: list[str] = []  # of the run's last event, which is where it is published
        self._removed: list[Edit] = []  # the markers' comments
        self._settled: set[int] = set()
        self._clock_is_fresh = False  # so that an adjacent marker can share the last read
        self._open_wait: _OpenWait | None = None

    def run(self, may_record: Callable[[Statement], bool]) -> list[Edit]:
        self._enter()
        reachable, must_reload = True, False
        for index, statement in enumerate(self._function.statements):
            self._index, self._position, marker = index, statement.start, self._markers.get(index)
            is_silent = marker is None and statement.part is not StatementKind.INSTRUCTION
            is_silent &= index not in self._flow.jumps_to
            # Nothing may come between a call and the loads of its results.
            if must_reload and not is_silent and not statement.opcode.startswith("ld.param"):
                self._place(statement.start).append(probes.sequence("reload"))
                must_reload = False
            self._cross(Edge(index, False), guard="")
            self._cross(Edge(index, True), statement.guard)
            if index in self._postponed:
                self._record(self._postponed[index])
            if index in self._waits.straight:
                self._wait(*self._waits.straight[index])
                reachable = True
            elif isinstance(marker, Operand):
                self._use(marker, statement)
            elif isinstance(marker, Site):
                self._removed.append(Edit(statement.start, statement.end, ""))
                if index not in self._postponed.values():
                    self._record(index)
            elif not is_silent and index not in self._in_waits:
                self._pass_over(statement)
                reachable = falls_through(statement)
                must_reload |= statement.operation == "call" and may_record(statement)
        self._index, self._position = len(self._function.statements), self._function.close_brace
        self._cross(Edge(self._index, False), guard="")
        if reachable and self._kernel is not None:
            if must_reload:
                self._place(self._position).append(probes.sequence("reload"))
            self._exit(guard="")
        self._end_run()
        places = (place for place in self._places if place[2])
        added = [Edit(start, end, probes.fenced("".join(code))) for start, end, code in places]
        return added + self._removed

    def _enter(self) -> None:
        code = self._place(self._function.open_brace + 1)
        attach = self._attach + (probes.sequence("choose_lane_zero") if self._whole else "")
        code.append(probes.sequence("declare"))
        if self._kernel is None:
            code.append(attach)
            return
        code += [probes.read_time(with_cycles=True), attach]
        code += [probes.sequence("clear_ahead"), self._identify()]
        code += [probes.by_lane_zero("announce"), self._current().event(Tag.START)]
        self._run_code = code

    def _record(self, index: int) -> None:
        site = self._markers[index]
        assert isinstance(site, Site)
        code = self._prepare(_records(site))
        code.append(self._current().event(self._numbers[site], site.payload))

    def _use(self, operand: Operand, statement: Statement) -> None:
        if not operand.is_payload:
            self._resume()
            self._clock_is_fresh = False
        self._place(statement.start, statement.end).append(probes.use_operand(operand))

    def _pass_over(self, statement: Statement) -> None:
        operation = statement.operation
        if operation == "exit" or (operation == "ret" and self._kernel is not None):
            self._exit(statement.guard)
        if statement.part is StatementKind.LABEL or operation in ENDS_A_RUN:
            self._end_run()
        elif _NEEDS_WAITS_ENDED.match(statement.opcode):
            self._resume()
        if self._open_wait:
            self._open_wait.steps += (
                1 if self._stretches.is_quick(statement) else 1 + MOST_QUICK_STEPS
            )
        self._clock_is_fresh = False

    def _exit(self, guard: str) -> None:
        self._narrow_to(guard)
        code, run = self._prepare(1 + TRAILER_RECORDS), self._current()
        code += [run.event(Tag.EXIT), self._identify(), run.trailer()]
        self._end_run()

    def _wait(self, site: Site, last: int) -> None:
        statement = self._function.statements[last]
        guard = statement.guard if last == self._index else ""
        self._narrow_to(guard)
        is_certain = bool(_ALWAYS_ENDS.match(statement.opcode))
        self._begin_wait(site, write_now=not is_certain)
        after = self._place(statement.end)
        if statement.operation == "mbarrier":  # its answer comes later, like a load's
            hold = probes.sequence("await_answer", answer=statement.operands[0].partition("|")[0])
        else:
            hold = probes.sequence("settle") if _TAKES_HOLD_LATE.match(statement.opcode) else ""
        self._open_wait = _OpenWait(after, hold, site if is_certain else None)
        if guard:
            self._position = statement.end
            self._end_run()

    def _begin_wait(self, site: Site, *, write_now: bool) -> list[str]:
        """A wait that can hang is written first. Another is written along with the next record."""
        code, run = self._prepare(2, for_wait=True), self._current()
        if write_now:
            code.append(run.timer_event(self._numbers[site], "%kt_tick"))
        else:
            code.append(probes.sequence("keep_tick"))
        self._clock_is_fresh = False
        return code

    def _resume(self) -> None:
        """End a wait with only a read of the timer. Its record is written at a quieter moment."""
        if wait := self._open_wait:
            wait.after += [wait.guard, probes.sequence("timer", tick="%kt_resumed")]
            self._run_code = self._place(self._position)
            self._close_wait()
            self._run_code.append(self._current().timer_event(self._numbers[RESUME], "%kt_resumed"))

    def _close_wait(self) -> None:
        if site := self._open_wait and self._open_wait.unwritten:
            self._run_code.append(self._current().timer_event(self._numbers[site], "%kt_began"))
        self._open_wait = None

    def _cross(self, edge: Edge, guard: str) -> None:
        """Leave or enter a spin loop. The lane that recorded its start records its end."""
        if edge in self._waits.exits:
            self._run = run = probes.ProbeRun(probes.lead_waiting_lane(guard))
            self._run_code = self._place(self._position)
            self._run_code.append(probes.read_time(with_cycles=False))
            self._run_code.append(run.timer_event(self._numbers[RESUME], "%kt_tick"))
            self._end_run()
        if site := self._waits.entries.get(edge):
            self._narrow_to(guard)
            self._begin_wait(site, write_now=True).append(probes.sequence("keep_leader"))
            self._end_run()

    def _prepare(self, records: int, for_wait: bool = False) -> list[str]:
        """Start an event's probe, with room in the run and the time at hand."""
        owed = 1 + bool(self._open_wait.unwritten) if self._open_wait else 0
        if self._run and self._run.records + owed + records > MAX_RUN_RECORDS:
            self._end_run()
        if self._open_wait and self._open_wait.steps > for_wait * MOST_QUICK_STEPS:
            self._resume()
        self._run_code = code = self._place(self._position)
        if self._open_wait:  # which this event ends
            self._open_wait.after.append(self._open_wait.guard)
        if not self._clock_is_fresh:
            self._settle(code)
            code.append(probes.read_time(with_cycles=not for_wait))
        self._close_wait()
        self._clock_is_fresh = True
        return code

    def _settle(self, code: list[str]) -> None:
        """A loop must not pay on every trip for a wait that came before it."""
        if waits := self._waits_before():
            ways_in = self._flow.ways_into_loop(self._index, waits)
            if not ways_in:
                code.append(probes.sequence("settle"))
            for index in set(ways_in) - self._settled:
                self._place(self._function.statements[index].start).append(
                    probes.sequence("settle")
                )
            self._settled.update(ways_in)

    def _waits_before(self) -> list[int]:
        """The barriers that no probe or store has followed yet. A call could end in one."""
        statements = self._function.statements

        def is_probe(index: int) -> bool:
            holds = (
                _HOLDS_THE_CLOCK_BACK.match(statements[index].opcode)
                and not statements[index].guard
            )
            return (
                bool(holds) or isinstance(self._markers.get(index), Site) or index in self._in_waits
            )

        def matters(index: int) -> bool:
            return is_probe(index) or bool(_MAY_WAIT.match(statements[index].opcode))

        return [
            index
            for index in self._flow.nearest_before(self._index, matters)
            if (self._kernel is None if index == ENTRY else not is_probe(index))
        ]

    def _current(self) -> probes.ProbeRun:
        if self._run is None:
            is_whole = self._index in self._whole
            self._run = probes.ProbeRun(
                probes.lead_lane_zero if is_whole else probes.lead_lowest("")
            )
        return self._run

    def _narrow_to(self, guard: str) -> None:
        if guard:
            self._end_run()
            self._run = probes.ProbeRun(probes.lead_lowest(guard))

    def _end_run(self) -> None:
        self._resume()
        if self._run:
            self._run_code.append(self._run.publish(lane_zero_can_wait=self._is_brief))
            self._run = None

    def _identify(self) -> str:
        if self._kernel is None:
            return probes.by_lane_zero("recall")
        return probes.sequence("identify", kernel=self._kernel)

    def _place(self, start: int, end: int | None = None) -> list[str]:
        """Start a probe, before the text at `start` or in place of the text up to `end`."""
        code: list[str] = []
        self._places.append((start, start if end is None else end, code))
        return code

    def _find_if_brief(self) -> bool:
        """Whether it is a kernel with no loop or call, and no more records than a run may hold."""
        loops = any(label < jumps[-1] for label, jumps in self._flow.jumps_to.items())
        calls = any(each.operation in ("call", "brx") for each in self._function.instructions)
        records = sum(_records(each) for each in self._markers.values() if isinstance(each, Site))
        records += 2 + TRAILER_RECORDS + 2 * len(self._waits.sites)
        return self._function.is_kernel and not loops and not calls and records <= MAX_RUN_RECORDS
