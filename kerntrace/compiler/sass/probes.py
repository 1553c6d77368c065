"""The probes of a warp's start, of its sites and of its exit."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from kerntrace.compiler.sass.assembler import Added, control, idle
from kerntrace.compiler.sass.encoding import (
    ALL_SCOREBOARDS,
    INSTRUCTION_BYTES,
    to_code,
    with_distance,
)
from kerntrace.compiler.sass.probe_text import Act, Emission, ProbeText, WarpState, fields_of
from kerntrace.config import DEFAULT_CONFIG, ProbeConfig
from kerntrace.ring_layout import Tag

ENTRY_REGISTERS, AMPLE_ENTRY_REGISTERS = 4, 10
AMPLE_EXIT_PAIRS = 5
TO_FIRST_BODY = "first body"  # in place of a blank, on a branch that the layout aims

_TRAILER = {
    Tag.BLOCK_X: ["block_x"],
    Tag.BLOCK_YZ: ["number_block", "kernel_id"],
    Tag.GRID: ["grid"],
}


class ExitLoan(NamedTuple):
    """What the last lanes of a warp may take."""

    pairs: tuple[int, ...]
    predicates: tuple[int, ...]

    @property
    def is_ample(self) -> bool:
        return len(self.pairs) == AMPLE_EXIT_PAIRS and len(self.predicates) == 2


class Prologue(NamedTuple):
    config: ProbeConfig = DEFAULT_CONFIG
    can_go_back: bool = False  # to the first body
    keeps_together: bool = True  # a block's warps must all be in one body
    has_barrier: bool = False  # at which they can agree on one
    is_brief: bool = False
    has_room: bool = False  # for AMPLE_ENTRY_REGISTERS


def _halves(pair: int) -> dict[str, str]:
    return {"low": f"R{pair}", "high": f"R{pair + 1}"}


@functools.lru_cache(maxsize=1 << 6)
def start(state: WarpState, entry: Prologue) -> list[Added]:
    script = ProbeText(state._replace(is_tight=False))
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
    script.add("find_slot", *["keep_sm"] * config.takes_turns, chosen=is_chosen)
    if config.blocks:
        script.add("linear_block")
        script.choose(config.blocks, "R0")
        if entry.can_go_back:
            go_back_unless("P1")
        script.add("both", spare="P0", first="P0", second="P1")
    lane, identity = ("R8", "R4") if entry.has_room else ("R2", "R0")
    if config.takes_turns:
        code += _take_turn(script, has_room=entry.has_room)
    else:
        script.add("find_row", "read_offset", "read_table")
        if entry.has_room:  # while the table is on its way
            script.add("number_lane", lane=lane)
            script.identify(4, scratch=9)
        script.add("is_on")
    if may_part:
        go_back_unless("P0")
    elif entry.can_go_back and entry.has_barrier:
        script.add("ask_block")
        go_back_unless("P1")
    if config.takes_turns:
        script.add("number_lane" if entry.has_room else "read_offset", lane=lane)
    script.add("attach" if may_part else "attach_or_spare", "pack")
    if not entry.has_room:
        script.identify(0, scratch=2)
    script.add("announce", x=identity)
    if not entry.has_room:
        script.add("number_lane", lane=lane)
    script.add(
        "timer", "vote", "count_lanes", "ticks", "cycles", "tag", fields=fields_of(Tag.START)
    )
    script.add("add_cycles", "store_and_clear", "advance", lane=lane)
    if not entry.is_brief:
        script.add("publish", low="R3")
    return code + script.assembled()


def _take_turn(script: ProbeText, *, has_room: bool) -> list[Added]:
    """Without room, it uses the registers that are to hold the rings' offset."""
    names = {"mark": "R8", "turn": "R9"} if has_room else {"mark": "R0", "turn": "R1"}
    script.add("find_row", *["read_offset"] * has_room, "read_table", "read_turn", **names)
    if has_room:
        script.identify(4, scratch=4)
    script.add("is_on", "take_turn", **names)
    usual = script.assembled()
    script.add("stop_if_crowded", **names)
    rare, skip = script.assembled(), control("@P1 BRA")
    word = with_distance(skip.word, "BRA", len(rare) * INSTRUCTION_BYTES)
    return [*usual, skip._replace(word=word), *rare]


def signature() -> bytes:
    """How every second body begins, whichever registers it uses."""
    return to_code(each.word for each in start(WarpState(0, 2, 3, 4, 6, 8, False), Prologue())[:3])


def record(state: WarpState, steps: Sequence[Emission], *, leaves_a_store: bool) -> list[Added]:
    """The steps all have one loan. If a store is left under way, its scoreboard must be awaited."""
    script = ProbeText(state, steps[0].loan)
    for step in steps:
        (script.read_mbarrier if step.act is Act.READING else script.step)(step)
    return script.assembled(leaves_a_store=leaves_a_store)


def leave(state: WarpState, conditions: list[str], spare: int) -> list[Added]:
    """Sets the spare predicate if the warp has no lanes but those that now exit.

    Under one condition, only those lanes' predicate changes, so it need not be dead.
    """
    script, predicate = ProbeText(state), f"P{spare}"
    if len(conditions) == 1:
        script.add("leave", spare=predicate, among=conditions[0], guard=f"@{conditions[0]}")
    elif conditions:
        script.add("both", spare=predicate, first=conditions[0], second=conditions[1])
        script.add("leave", spare=predicate, among=predicate)
    else:
        script.add("leave", spare=predicate)
    return script.assembled()


@functools.lru_cache(maxsize=1 << 10)
def finish(state: WarpState, loan: ExitLoan) -> list[Added]:
    """The more pairs it has, the less it waits for its own stores."""
    script, shares = ProbeText(state), loan.is_ample and not state.is_tight
    own, *others, last = (
        _halves(loan.pairs[at % len(loan.pairs)]) for at in range(AMPLE_EXIT_PAIRS)
    )
    names = {"own_low": own["low"], "own_high": own["high"], "lane": last["low"]}
    if shares:
        is_shared, spare = (f"P{each}" for each in loan.predicates)
        names |= {"is_shared": is_shared, "spare": spare, "guard": f"@!{is_shared}"}
        script.add("share_out", **names)
    script.add(
        "number_warp",
        "aim",
        "count_all_lanes",
        scratch=f"R{loan.pairs[-1] + 1}",
        fields=fields_of(Tag.EXIT),
        **own,
    )
    script.add("timer", "tag", "advance", "ticks", "cycles", "add_cycles", **own)
    if not shares:
        script.add("store", **own)
    for earlier, (tag, sequences) in enumerate(_TRAILER.items()):
        parts = [*sequences, "aim", "no_lanes", "tag", "advance", "add_extra", "store"]
        parts = ["deal", *parts, "take_share"] if shares else parts
        script.add(
            *parts, fields=fields_of(tag, 1), earlier=hex(earlier), **names, **others[earlier]
        )
    if shares:
        script.add("store_shares", **names, **own)
        script.add("publish", low=last["high"])
    else:
        script.add("publish", **last)
    script.ask_early()
    return [
        *idle(1, waits=ALL_SCOREBOARDS),
        *script.assembled(leaves_a_store=True),
        control("EXIT"),
    ]
