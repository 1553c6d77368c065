"""Puts probes together from the sequences in instrument/probes.sass."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kerntrace import ring_layout
from kerntrace.compiler.sass.assembler import Added, assemble, control, idle
from kerntrace.compiler.sass.encoding import ALL_SCOREBOARDS, to_code
from kerntrace.compiler.sequences import read_sequences
from kerntrace.ring_layout import CONTROL_BYTES, IDENTITY_BYTES, LANES, RECORD_BYTES, Tag

ENTRY_REGISTERS = 4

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


class _ProbeText:
    """The text of a probe, as it is put together."""

    def __init__(self, state: WarpState, loan: Loan) -> None:
        self._loan, self._suffix = loan, "_tight" if state.is_tight else ""
        self._lines: list[str] = []
        self._names = {name: f"UR{getattr(state, name)}" for name in state._fields[:-1]}
        self._names |= {name: hex(value) for name, value in _CONSTANTS.items()}
        self._names |= {"ring_high": f"UR{state.ring + 1}", "guard": "", "among": "PT"}
        self._names |= {"low": f"R{loan.pair}", "high": f"R{loan.pair + 1}"}

    def add(self, *sequences: str, **parameters: str) -> None:
        known = read_sequences("probes.sass")
        for name in sequences:
            text = known.get(name + self._suffix, known[name]).substitute(self._names, **parameters)
            self._lines += map(str.strip, text.splitlines())

    def store(self, sequence: str = "store", among: str = "") -> None:
        advance = "advance_if_any" if among else "advance"
        self.add(sequence, advance, guard=among and f"@{among}", among=among)

    def timer_event(self, lanes: str, fields: str, among: str = "", *, is_early: bool) -> None:
        """The timer is read as near as can be to the wait: early after it, and late before it."""
        parameters = {"fields": fields, "among": among or "PT", "guard": among and f"@{among}"}
        if self._loan.is_single:
            self.add("aim", "time_alone", lanes, "tag", **parameters)
        elif is_early:
            self.add("timer", "aim", lanes, "tag", "no_cycles", **parameters)
        else:
            self.add("aim", lanes, "tag", "timer", "no_cycles", **parameters)
        self.store("store_alone" if self._loan.is_single else "store", among)

    def data(self, tag: Tag, *sequences: str) -> None:
        self.add(*sequences, "no_lanes", "tag", "add_extra", "aim", fields=_fields(tag, 1))
        self.store()

    def assembled(self) -> list[Added]:
        saves = [f"MOV R{spare}, R{live}" for live, spare in self._loan.saved]
        restores = [f"MOV R{live}, R{spare}" for live, spare in self._loan.saved]
        code = assemble([*saves, *self._lines, *restores], self._loan.scoreboard)
        return idle(0, self._loan.waits) + code


def _fields(site: int, rest: int = -1 << ring_layout.LANES_SHIFT) -> str:
    return hex((site << ring_layout.SITE_SHIFT) + rest)


def start(state: WarpState) -> list[Added]:
    script = _ProbeText(state._replace(is_tight=False), Loan(pair=0, scoreboard=0))
    script.add("attach", "pack")
    script.add("number_warp", low="R3", high="R2")
    script.add("number_block", low="R1", high="R0")
    script.add("announce", "aim", "count_lanes", "tag", fields=_fields(Tag.START))
    script.add("timer", "add_cycles")
    script.store()
    script.add("publish")
    return script.assembled()


def signature() -> bytes:
    """How every second body begins, whichever registers it uses."""
    return to_code(each.word for each in start(WarpState(0, 2, 3, 4, 6, 8, False))[:3])


def wait(state: WarpState, loan: Loan, site: int, among: str = "") -> list[Added]:
    """It is published with the resume. Until then, a stuck warp's is found by its lap tag."""
    script = _ProbeText(state, loan)
    script.timer_event("count_lanes", _fields(site), among, is_early=False)
    return script.assembled()


@functools.lru_cache(maxsize=1 << 10)
def resume(state: WarpState, loan: Loan, site: int) -> list[Added]:
    script = _ProbeText(state, loan)
    script.timer_event("no_lanes", _fields(site, 0), is_early=True)
    script.add("publish")
    return script.assembled()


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
    script.add("timer", "tag", "add_cycles")
    script.store()
    script.data(Tag.BLOCK_X, "block_x")
    script.data(Tag.BLOCK_YZ, "number_block", "kernel_id")
    script.data(Tag.GRID, "grid")
    script.add("publish")
    return [*idle(1, waits=ALL_SCOREBOARDS), *script.assembled(), control("EXIT")]
