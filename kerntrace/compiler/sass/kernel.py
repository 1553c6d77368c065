"""Gives one kernel its second body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kerntrace.compiler.sass import attributes, probes
from kerntrace.compiler.sass.body import lay_out
from kerntrace.compiler.sass.checks import BodyChecker
from kerntrace.compiler.sass.cubin import CodeSection, NewCode, Relocation
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES
from kerntrace.compiler.sass.flow import ControlFlow, is_outside_call
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.loans import choose_state, free_at_exits
from kerntrace.compiler.sass.markers import Descriptions, find_markers
from kerntrace.compiler.sass.operands import WARPGROUP_MMA, registers
from kerntrace.compiler.sass.placement import place_probes
from kerntrace.compiler.sass.planning import Planner
from kerntrace.compiler.sass.scoreboards import with_a_pair_awaitable, with_first_load_awaited
from kerntrace.compiler.sass.usage import RESERVED_REGISTERS, RegisterUsage
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import DeclinedError

# The halves of an address, and a call's target. The loader writes these into an instruction.
_ABSOLUTE_RELOCATIONS = (0x38, 0x39, 0x4B)
# The warps of a group must all be at the very same instruction.
_OF_FOUR_WARPS = WARPGROUP_MMA | {"USETMAXREG", "WARPGROUP"}


class Callees(NamedTuple):
    """What is known of all the code outside a kernel that it may call."""

    reads: int
    uniforms: int
    problem: str = ""  # why a kernel that calls it cannot be probed
    has_waits: bool = False
    banks: frozenset[str] = frozenset()
    has_markers: bool = False


class KernelPatch:
    def __init__(
        self,
        function: CodeSection,
        code: Sequence[Instruction],
        callees: Callees,
        config: ProbeConfig,
        descriptions: Descriptions | None = None,
        earlier_sites: int = 0,
    ) -> None:
        """`earlier_sites` counts those of other kernels that share its table."""
        self.function, self.callees = function, callees
        self.flow = flow = ControlFlow(with_first_load_awaited(code), function)
        self.calls_outside = any(is_outside_call(each.meaning) for each in code)
        self._refuse_what_is_unsafe(callees)
        self._named = callees.uniforms if self.calls_outside else 0
        for each in code:
            self._named |= (each.meaning.reads | each.meaning.writes) & registers("UR")
        self._named |= registers("UP")
        state = choose_state(self._named)
        self.usage = RegisterUsage(flow, function.registers, callees.reads)
        exits = (at for at, each in enumerate(code) if each.meaning.operation == "EXIT")
        if not all(free_at_exits(self.usage, [at]).pairs for at in exits):
            awaitable = with_a_pair_awaitable(flow.code, function.registers)
            self.flow = flow = ControlFlow(awaitable, function)
            self.usage = RegisterUsage(flow, function.registers, callees.reads)
        self.markers = markers = list(find_markers(flow, descriptions or {}))
        planner = Planner(flow, self.usage, state, earlier_sites)
        self.plan = planner.plan(
            markers, waits=config.auto is Auto.WAITS, readings=config.reads_mbarriers
        )
        self.placement = place_probes(flow, self.usage, state, self.plan, self._entry(config))
        self.body = lay_out(flow, self.placement, state, code[0])

    def _entry(self, config: ProbeConfig) -> probes.Prologue:
        flow, operations = self.flow, {each.meaning.operation for each in self.flow.code}
        is_plain = flow.successors[0] == [1] and flow.code[0].target is None
        loops = any(
            each <= at
            for at, onward in enumerate(flow.successors)
            if flow.reachable[at]
            for each in onward
        )
        return probes.Prologue(
            ProbeConfig(blocks=config.blocks, sms=config.sms, takes_turns=config.takes_turns),
            can_go_back=is_plain and not flow.predecessors[0],
            keeps_together=self.calls_outside or bool(operations & _OF_FOUR_WARPS),
            has_barrier="BAR" in operations,
            is_brief=not (loops or self.calls_outside),
            has_room=self.function.registers >= probes.AMPLE_ENTRY_REGISTERS + RESERVED_REGISTERS,
        )

    def checked(self, read_back: Sequence[Instruction]) -> NewCode:
        """Takes nvdisasm's reading of the second body."""
        BodyChecker(self.flow, self.usage, self.body, read_back).check(self._named)
        listed = attributes.with_second_body(
            self.function.attributes,
            lambda offset: self._moved(offset, self.body.copies),
            lambda offset: self._moved(offset, self.body.landings),
            [each * INSTRUCTION_BYTES for each in self.body.exits],
        )
        relocations = [*self.function.relocations, *self._copied_relocations()]
        return NewCode(self.function.code + self.body.code, list(listed), relocations)

    def _moved(self, offset: int, places: list[int]) -> int:
        index, odd = divmod(offset, INSTRUCTION_BYTES)
        if odd or not 0 <= index < len(places):
            raise DeclinedError("the cubin names an instruction that it does not have")
        return places[index] * INSTRUCTION_BYTES

    def _copied_relocations(self) -> Iterator[Relocation]:
        for each in self.function.relocations:
            is_own = each.symbol in self.function.own_symbols
            if each.type not in _ABSOLUTE_RELOCATIONS or not each.offset:
                raise DeclinedError(f"kerntrace does not know its relocation {each.type:#x}")
            moved = each._replace(offset=self._moved(each.offset, self.body.copies))
            if is_own and (each.addend or each.symbol != self.function.symbol_index):
                moved = moved._replace(addend=self._moved(each.addend, self.body.steps))
                self._expect_return(
                    each.addend // INSTRUCTION_BYTES, each.symbol == self.function.symbol_index
                )
            yield moved

    def _expect_return(self, at: int, is_from_start: bool = True) -> None:
        if not (is_from_start and at and is_outside_call(self.flow.code[at - 1].meaning)):
            raise DeclinedError("it takes the address of its own code, other than to return there")

    def _refuse_what_is_unsafe(self, callees: Callees) -> None:
        flow, function = self.flow, self.function
        if function.registers < probes.ENTRY_REGISTERS + RESERVED_REGISTERS:
            raise DeclinedError("it has too few registers for the probe at its start")
        if function.has_short_relocations:
            raise DeclinedError("its relocations are of an old kind; build it with a newer nvcc")
        if self.calls_outside and callees.problem:
            raise DeclinedError(callees.problem)
        starts, is_called = {each // INSTRUCTION_BYTES for each in function.subroutines}, True
        for at, each in enumerate(flow.code):
            operation = each.meaning.operation
            # A kernel that makes an object has copies of its virtual functions, though unused.
            is_called = bool(flow.reachable[at]) if at in starts else is_called
            if is_called and not flow.reachable[at] and operation not in ("BPT", "BRA", "NOP"):
                raise DeclinedError("kerntrace cannot tell how all of its code is reached")
            if operation == "LEPC":
                self._expect_return(each.target or 0)
            if operation == "RET" and each.target is None:
                raise DeclinedError(f"kerntrace cannot follow `{each.text}`")
