"""Lays out a kernel's second body, after its first, which stays as it is.

    first body | start | the copy, with probes in line | detours | exit probes | way back | pads

A detour holds the probes of one jump. Jump tables, function pointers and return addresses are data
that the kernel adds to its own start. In the copy it adds them to a later base, where each finds a
landing pad that jumps on.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from kerntrace.compiler.sass import encoding, probes
from kerntrace.compiler.sass.assembler import Added, control
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES
from kerntrace.compiler.sass.flow import ControlFlow, is_indirect
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.placement import Placement
from kerntrace.compiler.sass.probe_text import WarpState

REUSE_REACH = 4  # how many instructions back an operand may have been kept for later
# Instructions are fetched ahead, so ptxas ends a kernel with padding too.
_LINE, _TAIL = 8, 8


@dataclass(frozen=True)
class SecondBody:
    """Places are the indices of instructions, counted from the start of the first body."""

    first: int
    lines: list[Added]
    copies: list[int]  # the place of each of the kernel's own instructions
    landings: list[int]  # and where a jump to it arrives, which may be at its probes
    steps: list[int]  # and where the instruction before it runs on to
    exits: list[int]  # of those that were added
    back: int  # where a warp that does not record leaves for the first body, if one can

    @property
    def code(self) -> bytes:
        return encoding.to_code(each.word for each in self.lines)


class _Layout:
    def __init__(self, first: int) -> None:
        self.first, self.lines = first, list[Added]()
        self.places: dict[Hashable, int] = {}
        self._aims: dict[int, tuple[str, Hashable]] = {}

    @property
    def here(self) -> int:
        return self.first + len(self.lines)

    def mark(self, label: Hashable) -> None:
        self.places[label] = self.here

    def add(self, line: Added, operation: str = "", label: Hashable = None) -> None:
        if label is not None:
            self._aims[len(self.lines)] = operation, label
        self.lines.append(line)

    def jump(self, label: Hashable, text: str = "BRA") -> None:
        self.add(control(text), "BRA", label)

    def aim(self) -> None:
        for at, (operation, label) in self._aims.items():
            distance = (self.places[label] - self.first - at - 1) * INSTRUCTION_BYTES
            word = encoding.with_distance(self.lines[at].word, operation, distance)
            self.lines[at] = self.lines[at]._replace(word=word)


def lay_out(
    flow: ControlFlow, placement: Placement, state: WarpState, entry: Instruction
) -> SecondBody:
    """`entry` is the first body's first instruction, which linking overwrites."""
    layout = _Layout(len(flow.code))
    for line in placement.start:
        goes_back = line.blank == probes.TO_FIRST_BODY
        layout.add(
            line._replace(blank="") if goes_back else line, "BRA", "back" if goes_back else None
        )
    detours = _add_copy(layout, flow, placement)
    for at, source in detours:
        layout.mark(("detour", source))
        layout.lines += placement.probes[at, source]
        layout.jump(("landing", at))
    exits = []
    for loan in sorted({loan for loan, _ in placement.exits.values()}):
        layout.mark(("finish", loan))
        layout.lines += probes.finish(state, loan)
        exits.append(layout.here - 1)
    layout.mark("back")
    if any(each.blank == probes.TO_FIRST_BODY for each in placement.start):
        layout.places["second instruction"] = 1
        layout.add(Added(encoding.REUSE.put(entry.word, 0), entry.text))
        layout.jump("second instruction")
    _add_landing_pads(layout, flow)
    layout.lines += [control("BPT.TRAP 0x1")] * (_TAIL + -layout.here % _LINE)
    layout.aim()
    copies, landings, steps = (
        [layout.places[kind, at] for at in range(len(flow.code))]
        for kind in ("copy", "landing", "step")
    )
    return SecondBody(
        layout.first, layout.lines, copies, landings, steps, exits, layout.places["back"]
    )


def _add_copy(layout: _Layout, flow: ControlFlow, placement: Placement) -> list[tuple[int, int]]:
    probed = {at for at, _ in placement.probes}
    before_probes = {at - back - 1 for at in probed for back in range(REUSE_REACH)}
    detours = []
    for at, instruction in enumerate(flow.code):
        layout.mark(("step", at))
        layout.lines += placement.probes.get((at, at - 1), [])
        layout.mark(("landing", at))
        layout.lines += placement.probes.get((at, None), [])
        if at in placement.exits:
            loan, branch = placement.exits[at]
            layout.jump(("finish", loan), branch)
        layout.mark(("copy", at))
        word, operation, target = (
            instruction.word,
            instruction.meaning.operation,
            instruction.target,
        )
        if at in before_probes:
            word = encoding.REUSE.put(word, 0)
        if (
            at in placement.blocking and operation == "BAR"
        ):  # or the warp would run on into the next probe
            word = encoding.DEFER_BLOCKING.put(word, 0)
        word = encoding.WAITS.put(word, encoding.WAITS.of(word) | placement.waits.get(at, 0))
        label: Hashable = None
        if is_indirect(instruction):
            label = "base"
        elif target is not None and (operation not in ("BRA", "CALL") or target == at + 1):
            label = "step", target
        elif target is not None and (target, at) in placement.probes:
            label = "detour", at
            detours.append((target, at))
        elif target is not None:
            label = "landing", target
        layout.add(Added(word, ""), operation, label)
    return detours


def _add_landing_pads(layout: _Layout, flow: ControlFlow) -> None:
    pads = {at: ("landing", at) for at in flow.indirect_targets()}
    pads |= {at: ("step", at) for at in flow.returns}
    layout.places["base"] = layout.here - min(pads, default=0)
    for at in range(min(pads, default=0), max(pads, default=-1) + 1):
        if at in pads:
            layout.jump(pads[at])
        else:
            layout.add(control("BPT.TRAP 0x1"))
