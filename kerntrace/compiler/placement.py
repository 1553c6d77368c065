"""Decides where in a function each part of a probe goes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from kerntrace.compiler import probes
from kerntrace.compiler.flow import ENTRY, Flow, falls_through
from kerntrace.compiler.markers import Operand
from kerntrace.compiler.ptx import Edit, Function, Part, Statement
from kerntrace.filters import Filter
from kerntrace.record import MAX_RUN_RECORDS, TRAILER_RECORDS, Site, Tag

_ENDS_A_RUN = ("bra", "brx", "call", "ret", "exit", "trap")
_MAY_WAIT = re.compile(r"(bar|barrier|call)\b|(griddepcontrol|wgmma|tcgen05)\.wait")


def _records(site: Site) -> int:
    return 1 + (site.payload.records if site.payload else 0)


def _is_brief(function: Function, markers: Iterable[Site | Operand]) -> bool:
    """Whether it is a kernel with no loop or call, and no more records than one run may hold."""
    labels = set()
    for statement in function.statements:
        if statement.part is Part.LABEL:
            labels.add(statement.text)
        elif statement.operation in ("call", "brx") or statement.text in labels:
            return False
    records = sum(_records(marker) for marker in markers if isinstance(marker, Site))
    return function.is_kernel and 2 + records + TRAILER_RECORDS <= MAX_RUN_RECORDS


class FunctionPass:
    def __init__(
        self,
        function: Function,
        markers: dict[int, Site | Operand],
        kernel: int | None,
        numbers: dict[Site, int],
        only: Filter,
    ) -> None:
        """`kernel` is its index among the kernels that record, and `numbers` are the sites'."""
        self._function, self._markers = function, markers
        self._kernel, self._numbers = kernel, numbers
        self._attach = probes.attach(only)
        self._flow = Flow(function)
        self._index = 0  # of the statement at hand
        self._places: list[tuple[int, int, list[str]]] = []
        self._is_brief = _is_brief(function, markers.values())
        self._run = probes.Run()
        self._run_code: list[str] = []  # of the run's last event, which is where it is published
        self._settled: set[int] = set()
        self._clock_is_fresh = False  # so that an adjacent marker can share the last read

    def run(self, may_record: Callable[[Statement], bool]) -> list[Edit]:
        self._enter()
        reachable, must_reload = True, False
        for index, statement in enumerate(self._function.statements):
            self._index, marker = index, self._markers.get(index)
            if marker is None and statement.part in (Part.COMMENT, Part.DIRECTIVE):
                continue
            # Nothing may come between a call and the loads of its results.
            if must_reload and not statement.opcode.startswith("ld.param"):
                self._place(statement.start).append(probes.sequence("reload"))
                must_reload = False
            if isinstance(marker, Operand):
                self._place(statement.start, statement.end).append(probes.use_operand(marker))
                self._clock_is_fresh &= marker.is_payload
            elif isinstance(marker, Site):
                self._record(self._place(statement.start, statement.end), marker)
            else:
                self._pass_over(statement)
                reachable = falls_through(statement)
                must_reload |= statement.operation == "call" and may_record(statement)
        if reachable and self._kernel is not None:
            self._index = len(self._function.statements)
            code = self._place(self._function.close_brace)
            if must_reload:
                code.append(probes.sequence("reload"))
            self._exit(code, guard="")
        self._end_run()
        return [Edit(start, end, probes.fenced("".join(code))) for start, end, code in self._places]

    def _enter(self) -> None:
        code = self._place(self._function.open_brace + 1)
        code.append(probes.sequence("declare"))
        if self._kernel is None:
            code.append(self._attach)
            return
        code += [probes.sequence("clock"), self._attach]
        code += [probes.sequence("clear_ahead"), self._identify()]
        code += [probes.by_lane_zero("announce"), self._run.event(Tag.START)]
        self._run_code = code

    def _pass_over(self, statement: Statement) -> None:
        operation = statement.operation
        if operation == "exit" or (operation == "ret" and self._kernel is not None):
            self._exit(self._place(statement.start), statement.guard)
        if statement.part is Part.LABEL or operation in _ENDS_A_RUN:
            self._end_run()
        self._clock_is_fresh = False

    def _record(self, code: list[str], site: Site) -> None:
        self._prepare(code, _records(site))
        code.append(self._run.event(self._numbers[site], site.payload))

    def _exit(self, code: list[str], guard: str) -> None:
        if guard:
            self._end_run()
            self._run = probes.Run(guard)
        self._prepare(code, 1 + TRAILER_RECORDS)
        code += [self._run.event(Tag.EXIT), self._identify(), self._run.trailer()]
        self._end_run()

    def _prepare(self, code: list[str], records: int) -> None:
        if self._run.records + records > MAX_RUN_RECORDS:
            self._end_run()
        if not self._clock_is_fresh:
            self._settle(code)
            code.append(probes.sequence("clock"))
        self._clock_is_fresh = True
        self._run_code = code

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
        """The barriers that may come between the last probe and here. A call could end in one."""
        statements = self._function.statements

        def is_probe(index: int) -> bool:
            return isinstance(self._markers.get(index), Site)

        def matters(index: int) -> bool:
            return is_probe(index) or bool(_MAY_WAIT.match(statements[index].opcode))

        return [
            index
            for index in self._flow.nearest_before(self._index, matters)
            if (self._kernel is None if index == ENTRY else not is_probe(index))
        ]

    def _end_run(self) -> None:
        if self._run.records:
            self._run_code.append(self._run.publish(lane_zero_can_wait=self._is_brief))
            self._run = probes.Run()

    def _identify(self) -> str:
        if self._kernel is None:
            return probes.by_lane_zero("recall")
        return probes.sequence("identify", kernel=self._kernel)

    def _place(self, start: int, end: int | None = None) -> list[str]:
        """Start a probe, before the text at `start` or in place of the text up to `end`."""
        code: list[str] = []
        self._places.append((start, start if end is None else end, code))
        return code
