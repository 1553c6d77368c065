"""What can be known of a function's straight-line code, which lets probes there cost less."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from kerntrace.compiler.ptx.flow import Flow
from kerntrace.compiler.ptx.reader import Function, Statement, StatementKind
from kerntrace.compiler.ptx.waits import is_integer_work
from kerntrace.recording.sites import Kind, Site

ENDS_A_RUN = ("bra", "brx", "call", "ret", "exit", "trap")
MOST_QUICK_STEPS = 16  # which together take less than a step of the timer
_NEEDS_EVERY_LANE = re.compile(r"(mma|wmma\.mma|wgmma\.mma_async|ldmatrix|stmatrix)\b")
_REGISTER = re.compile(r"%[\w$]+")


class Stretches:
    def __init__(self, function: Function, flow: Flow) -> None:
        self._statements, self._labels = function.statements, flow.jumps_to
        # Those that loads and the like write, and for which a later instruction may stall.
        self._slow_registers = {
            register
            for statement in function.instructions
            if not is_integer_work(statement) and not statement.opcode.startswith("ld.param")
            for register in _REGISTER.findall(re.split(r"\[|,(?![^{]*\})", statement.text)[0])
        }

    def is_quick(self, statement: Statement) -> bool:
        inputs = _REGISTER.findall(statement.text)
        return is_integer_work(statement) and self._slow_registers.isdisjoint(inputs)

    def with_whole_warps(self, in_waits: Collection[int]) -> set[int]:
        """The statements in a straight line with an instruction that all 32 lanes must execute."""
        whole: set[int] = set()
        first, is_whole = 0, False
        for index, statement in enumerate(self._statements):
            is_whole |= bool(_NEEDS_EVERY_LANE.match(statement.opcode)) and not statement.guard
            is_break = index in self._labels or statement.operation in ENDS_A_RUN
            if is_break and index not in in_waits:
                whole.update(range(first, index) if is_whole else ())
                first, is_whole = index + 1, False
        return whole

    def ends_after_wgmma(self, markers: Mapping[int, object]) -> Iterator[tuple[int, int]]:
        """Find range ends right after a wgmma wait, which are cheaper to record a little later.

        Gives the later statement and the marker. ptxas would run the integer work between them
        during the wgmma, but moves nothing across a clock read.
        """
        follows_wgmma = False
        for index, statement in enumerate(self._statements):
            marker = markers.get(index)
            is_end = isinstance(marker, Site) and marker.kind is Kind.END
            if follows_wgmma and is_end and (later := self._past_quick_steps(index, markers)):
                yield later, index
            if marker or statement.part is StatementKind.INSTRUCTION or index in self._labels:
                follows_wgmma = statement.opcode.startswith("wgmma.wait")

    def _past_quick_steps(self, start: int, markers: Collection[int]) -> int | None:
        steps = 0
        for index in range(start + 1, len(self._statements)):
            is_instruction = self._statements[index].part is StatementKind.INSTRUCTION
            steps += is_instruction
            is_slow = is_instruction and not self.is_quick(self._statements[index])
            if is_slow or index in markers or index in self._labels or steps > MOST_QUICK_STEPS:
                return index
        return None
