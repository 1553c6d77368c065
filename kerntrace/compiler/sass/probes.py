"""Puts probes together from the sequences in instrument/probes.sass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from kerntrace import ring_layout
from kerntrace.common.spans import Spans
from kerntrace.compiler.sass.assembler import Added, assemble, control, idle
from kerntrace.compiler.sass.encoding import ALL_SCOREBOARDS, to_code
from kerntrace.compiler.sequences import read_sequences
from kerntrace.config import DEFAULT_CONFIG, ProbeConfig
from kerntrace.ring_layout import CONTROL_BYTES, IDENTITY_BYTES, LANES, RECORD_BYTES, Tag

ENTRY_REGISTERS = 4
TO_FIRST_BODY = "first body"  # in place of a blank, on a branch that the layout aims

_PADDING = CONTROL_BYTES + IDENTITY_BYTES + 4 * LANES
_CONSTANTS = {
    "CYCLE_MASK": (1 << ring_layout.CYCLE_BITS) - 1,
    "FIRST_CURSOR": CONTROL_BYTES + IDENTITY_BYTES,
    "FIRST_PADDING": _PADDING,
    "IDENTITY_BYTES": IDENTITY_BYTES,
    "LANES_SHIFT": ring_layout.LANES_SHIFT,
    "LAP_FACTOR": ring_layout.LAP_FACTOR,
    "RECORD_BYTES": RECORD_BYTES,
    "ROW_BYTES": ring_layout.ROW_BYTES,
    "SPARE_CURSOR": _PADDING + RECORD_BYTES,
    "TICK_SHIFT": ring_layout.TICK_SHIFT,
    "TICKS_PER_WRAP": 1 << 32 - ring_layout.TICK_SHIFT,
    "WARPS": 1 << ring_layout.WARP_BITS,
}


class WarpState(NamedTuple):
    """The numbers of the uniform registers that probes keep. `ring` and `row` each start a pair."""

    ring: int
    cursor: int
    work: int
    packed: int
    row: int
    mask: int
    is_tight: bool  # if so, the last two are the kernel's, and serve only until it starts


class Loan(NamedTuple):
    """What a probe borrows from the kernel at one place."""

    pair: int
    scoreboard: int
    saved: tuple[tuple[int, int], ...] = ()  # each live register of the pair, and where it waits
    waits: int = 0  # the scoreboards that must be down first
    is_single: bool = False  # so that `pair` is one register, which need not be even
    third: int | None = None  # with which publishing need not wait for the record's store


class Act(Enum):
    WAIT = auto()  # which reads the timer last, as near to the wait as can be
    STALL = auto()  # which reads it first, as its load is already under way
    RESUME = auto()
    MARKER = auto()
    PAYLOAD = auto()


class Step(NamedTuple):
    """One record."""

    act: Act
    loan: Loan
    site: int
    among: str = ""  # the predicate of the lanes that it is for, if not all that come
    is_whole: bool = False  # all 32 lanes are known to be there
    operand: str = ""  # a payload's register
    before: int = 0  # the kernel's scoreboards that it waits for first
    after: int = 0  # and those that it waits for in the end
    continues: bool = False  # a word of its payload is yet to come
    publishes: bool = False


class Entry(NamedTuple):
    config: ProbeConfig = DEFAULT_CONFIG
    can_go_back: bool = False  # to the first body
    keeps_together: bool = True  # a block's warps must all be in one body
    is_brief: bool = False


class _ProbeText:
    """The text of a probe, as it is put together."""

    def __init__(self, state: WarpState, loan: Loan) -> None:
        self._loan, self._suffix = loan, "_tight" if state.is_tight else ""
        self._lines: list[str] = []
        self._names = {name: f"UR{getattr(state, name)}" for name in state._fields[:-1]}
        self._names |= {name: hex(value) for name, value in _CONSTANTS.items()}
        self._names |= {"ring_high": f"UR{state.ring + 1}", "guard": "", "among": "PT"}
        self._names |= {"low": f"R{loan.pair}", "high": f"R{loan.pair + (not loan.is_single)}"}

    def add(self, *sequences: str, **parameters: str) -> None:
        known = read_sequences("probes.sass")
        for name in sequences:
            text = known.get(name + self._suffix, known[name]).substitute(self._names, **parameters)
            self._lines += map(str.strip, text.splitlines())

    def step(self, step: Step) -> None:
        guard, is_single = step.among and f"@{step.among}", self._loan.is_single
        # Each part is made as early as it can be, so that the uniform unit works beside the others.
        is_counted = step.act in (Act.WAIT, Act.STALL, Act.MARKER) and not step.is_whole
        first, then = (["vote"], ["aim", "count_lanes"]) if is_counted else (["no_lanes"], ["aim"])
        rest = -1 << ring_layout.LANES_SHIFT if is_counted else LANES - 1 << ring_layout.LANES_SHIFT
        rest = {Act.RESUME: 0, Act.PAYLOAD: 1}.get(step.act, rest)
        tag = ["tag"] if step.among else ["tag", "advance"]
        if self._suffix:  # aiming then takes the scratch register
            first, then = ["aim", *first], then[1:]
        if is_single:
            low = ["take_payload", "store_low"] if step.operand else ["time_alone", "store_low"]
            high = ["cycles", "add_cycles"] if step.act is Act.MARKER else ["no_cycles"]
            parts = ["aim", *low, *first, *then[1:], *tag, *high, "store_high"]
        elif step.act is Act.PAYLOAD:
            parts = ["aim", "take_payload", "no_lanes", *tag, "no_cycles", "store"]
        elif step.act is Act.WAIT:
            parts = [*first, *then, "timer", *tag, "ticks", "no_cycles", "store"]
        elif step.act is Act.MARKER:
            parts = ["timer", *first, *then, "ticks", "cycles", *tag, "add_cycles", "store"]
        else:
            parts = ["timer", *first, *then, "tag", "ticks", *tag[1:], "no_cycles", "store"]
        parts += ["advance_if_any"] if step.among else []
        moved = {f"R{live}": f"R{spare}" for live, spare in self._loan.saved}
        if step.operand.startswith("UR"):
            parts[parts.index("take_payload")] = "take_uniform_payload"
        self._await(step.before)
        self.add(
            *parts,
            fields=_fields(step.site, rest),
            among=step.among or "PT",
            guard=guard,
            operand=moved.get(step.operand, step.operand),
        )
        if step.publishes and self._loan.third is not None and not self._suffix:
            self.add("publish", low=f"R{self._loan.third}")
        elif step.publishes:
            self.add("publish")
        self._await(step.after)

    def _await(self, scoreboards: int) -> None:
        self._lines += [f"NOP <{scoreboards}>"] if scoreboards else []

    def choose(self, spans: Spans, number: str) -> None:
        self.add("choose_none")
        for first, last in spans:
            self.add(
                "choose_span", number=number, less=hex(-first), length=hex(_signed(last - first))
            )

    def data(self, tag: Tag, *sequences: str) -> None:
        self.add(
            *sequences,
            "aim",
            "no_lanes",
            "tag",
            "advance",
            "add_extra",
            "store",
            fields=_fields(tag, 1),
        )

    def assembled(self, *, leaves_a_store: bool = False) -> list[Added]:
        saves = [f"MOV R{spare}, R{live}" for live, spare in self._loan.saved]
        restores = [f"MOV R{live}, R{spare}" for live, spare in self._loan.saved]
        lines, self._lines = [*saves, *self._lines, *restores], []
        code = assemble(lines, self._loan.scoreboard, leaves_a_store=leaves_a_store)
        return idle(0, self._loan.waits) + code


def _signed(word: int) -> int:
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


def _fields(site: int, rest: int = -1 << ring_layout.LANES_SHIFT) -> str:
    return hex((site << ring_layout.SITE_SHIFT) + rest)


@functools.lru_cache(maxsize=1 << 6)
def start(state: WarpState, entry: Entry) -> list[Added]:
    script = _ProbeText(state._replace(is_tight=False), Loan(pair=0, scoreboard=0))
    config, code = entry.config, list[Added]()
    may_part = entry.can_go_back and not entry.keeps_together

    def go_back_unless(predicate: str) -> None:
        code.extend(
            [*script.assembled(), control(f"@!{predicate} BRA")._replace(blank=TO_FIRST_BODY)]
        )

    script.add("locate")
    is_chosen = "PT"
    if config.sms:
        script.choose(config.sms, "R2")
        is_chosen = "P1"
        if may_part:
            go_back_unless("P1")
    script.add("find_slot", chosen=is_chosen)
    if config.blocks:
        script.add("linear_block")
        script.choose(config.blocks, "R0")
        if entry.can_go_back:
            go_back_unless("P1")
        script.add("both", spare="P0", first="P0", second="P1")
    script.add("read_table")
    if may_part:
        go_back_unless("P0")
    script.add("attach" if may_part else "attach_or_spare", "pack", "clear_ahead")
    script.add("number_warp", low="R3", high="R2")
    script.add("number_block", low="R1", high="R0")
    script.add(
        "announce", "aim", "vote", "count_lanes", "tag", "advance", fields=_fields(Tag.START)
    )
    script.add("timer", "ticks", "cycles", "add_cycles", "store")
    if not entry.is_brief:
        script.add("publish", low="R2")
    return code + script.assembled()


def signature() -> bytes:
    """How every second body begins, whichever registers it uses."""
    return to_code(each.word for each in start(WarpState(0, 2, 3, 4, 6, 8, False), Entry())[:3])


def record(state: WarpState, steps: Sequence[Step], *, leaves_a_store: bool) -> list[Added]:
    """The steps all have one loan. If a store is left under way, its scoreboard must be awaited."""
    script = _ProbeText(state, steps[0].loan)
    for step in steps:
        script.step(step)
    return script.assembled(leaves_a_store=leaves_a_store)


def leave(state: WarpState, conditions: list[str], spare: int) -> list[Added]:
    """Sets the spare predicate if the warp has no lanes but those that now exit.

    Under one condition, only those lanes' predicate changes, so it need not be dead.
    """
    script, predicate = _ProbeText(state, Loan(pair=0, scoreboard=0)), f"P{spare}"
    if len(conditions) == 1:
        script.add("leave", spare=predicate, among=conditions[0], guard=f"@{conditions[0]}")
    elif conditions:
        script.add("both", spare=predicate, first=conditions[0], second=conditions[1])
        script.add("leave", spare=predicate, among=predicate)
    else:
        script.add("leave", spare=predicate)
    return script.assembled()


@functools.lru_cache(maxsize=1 << 10)
def finish(state: WarpState, pair: int) -> list[Added]:
    script = _ProbeText(state, Loan(pair, scoreboard=0))
    script.add("number_warp", "aim", "count_all_lanes", fields=_fields(Tag.EXIT))
    script.add("timer", "tag", "advance", "ticks", "cycles", "add_cycles", "store")
    script.data(Tag.BLOCK_X, "block_x")
    script.data(Tag.BLOCK_YZ, "number_block", "kernel_id")
    script.data(Tag.GRID, "grid")
    script.add("publish")
    return [
        *idle(1, waits=ALL_SCOREBOARDS),
        *script.assembled(leaves_a_store=True),
        control("EXIT"),
    ]
