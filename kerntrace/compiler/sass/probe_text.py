"""Fills in the sequences of instrument/probes.sass with what a probe has borrowed."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from kerntrace import ring_layout
from kerntrace.common.spans import Spans
from kerntrace.compiler.sass.assembler import Added, assemble, idle
from kerntrace.compiler.sass.encoding import SCOREBOARDS
from kerntrace.compiler.sass.operands import understand
from kerntrace.compiler.sequences import read_sequences
from kerntrace.ring_layout import CONTROL_BYTES, IDENTITY_BYTES, LANES, RECORD_BYTES

_PADDING = CONTROL_BYTES + IDENTITY_BYTES + 4 * LANES
_CONSTANTS = {
    "CYCLE_MASK": (1 << ring_layout.CYCLE_BITS) - 1,
    "FIRST_CURSOR": CONTROL_BYTES + IDENTITY_BYTES,
    "FIRST_GRID": CONTROL_BYTES + ring_layout.GRID_AT,
    "FIRST_MARK": CONTROL_BYTES + ring_layout.MARK_AT,
    "FIRST_PADDING": _PADDING,
    "IDENTITY_BYTES": IDENTITY_BYTES,
    "LANES_SHIFT": ring_layout.LANES_SHIFT,
    "LAP_FACTOR": ring_layout.LAP_FACTOR,
    "LAST_TURN_SM": ring_layout.TURN_SMS - 1,
    "READING_MASK": (1 << ring_layout.READING_SITE_SHIFT) - 1,
    "RECORD_BYTES": RECORD_BYTES,
    "ROW_BYTES": ring_layout.ROW_BYTES,
    "SPARE_CURSOR": _PADDING + RECORD_BYTES,
    "STOPPED": ring_layout.STOPPED,
    "TICK_SHIFT": ring_layout.TICK_SHIFT,
    "TICKS_PER_WRAP": 1 << 32 - ring_layout.TICK_SHIFT,
    "TURN_AT": ring_layout.TURN_AT,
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
    REPEAT = auto()  # a marker that directly follows another, and shares its time
    PAYLOAD = auto()
    READING = auto()  # of an mbarrier, which is no record


class Emission(NamedTuple):
    """One record."""

    act: Act
    loan: Loan
    site: int
    among: str = ""  # the predicate of the lanes that it is for, if not all that come
    is_whole: bool = False  # all 32 lanes are known to be there
    operand: str = ""  # a payload's register, or the instruction that tries an mbarrier
    before: int = 0  # the kernel's scoreboards that it waits for first
    after: int = 0  # and those that it waits for in the end
    continues: bool = False  # a word of its payload, or a repeat, is yet to come
    publishes: bool = False


class ProbeText:
    """The text of a probe, as it is put together."""

    def __init__(self, state: WarpState, loan: Loan | None = None) -> None:
        """Without a loan, it has every scoreboard to itself."""
        self._scoreboards = [loan.scoreboard] if loan else range(SCOREBOARDS)
        self._loan = loan = loan or Loan(pair=0, scoreboard=0)
        self._suffix, self._last_site = "_tight" if state.is_tight else "", 0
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

    def step(self, step: Emission) -> None:
        guard, is_single = step.among and f"@{step.among}", self._loan.is_single
        # Each part is made as early as it can be, so that the uniform unit works beside the others.
        is_counted = step.act in (Act.WAIT, Act.STALL, Act.MARKER) and not step.is_whole
        first, then = (["vote"], ["aim", "count_lanes"]) if is_counted else (["no_lanes"], ["aim"])
        rest = -1 << ring_layout.LANES_SHIFT if is_counted else LANES - 1 << ring_layout.LANES_SHIFT
        rest = {Act.RESUME: 0, Act.PAYLOAD: 1}.get(step.act, rest)
        tag = ["tag"] if step.among else ["tag", "advance"]
        if self._suffix:  # aiming then takes the scratch register
            first, then = ["aim", *first], then[1:]
        fields = fields_of(step.site, rest)
        if step.act is Act.REPEAT:
            parts = ["aim", "advance", "repeat", "store"]
            fields = fields_of(step.site - self._last_site, RECORD_BYTES * ring_layout.LAP_FACTOR)
        elif is_single:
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
            fields=fields,
            among=step.among or "PT",
            guard=guard,
            operand=moved.get(step.operand, step.operand),
        )
        if step.publishes and self._loan.third is not None and not self._suffix:
            self.add("publish", low=f"R{self._loan.third}")
        elif step.publishes:
            self.add("publish")
        self._await(step.after)
        self._last_site = step.site

    def read_mbarrier(self, step: Emission) -> None:
        _, address, phase = understand(step.operand).operands
        names = {"base": "RZ", "uniform": "URZ", "offset": "0x0", "third": f"R{self._loan.third}"}
        for term in address.strip("[]").split("+"):
            names[{"R": "base", "U": "uniform"}.get(term[0], "offset")] = term
        fields = hex(ring_layout.READING + (step.site << ring_layout.READING_SITE_SHIFT))
        self._await(step.before)
        self.add("find_mbarrier", "read_mbarrier", into=self._names["low"], **names)
        self.add("find_mbarrier", "aim", into=self._names["high"], **names)
        self.add("no_lanes", "tag", "name_reading", "store", fields=fields, phase=phase)
        fields = fields_of(0, RECORD_BYTES * ring_layout.LAP_FACTOR)
        self.add(
            "other_half", "repeat", "advance", "aim", "retreat", "store", fields=fields, **names
        )

    def _await(self, scoreboards: int) -> None:
        self._lines += [f"NOP <{scoreboards}>"] if scoreboards else []

    def choose(self, spans: Spans, number: str) -> None:
        self.add("choose_none")
        for first, last in spans:
            self.add(
                "choose_span", number=number, less=hex(-first), length=hex(_signed(last - first))
            )

    def identify(self, first: int, scratch: int) -> None:
        x, yz, grid, warp = (f"R{first + each}" for each in range(4))
        self.add("number_warp", low=warp, high=grid, scratch=f"R{scratch}")
        self.add("number_block", low=yz, high=x)
        self.add("identify", x=x, yz=yz, grid=grid, warp=warp)

    def ask_early(self) -> None:
        """A special register comes through the queue that the kernel's own stores fill."""
        lines = self._lines
        for at in (at for at, line in enumerate(lines) if line.startswith("S2R")):
            place, taken = at, understand(lines[at]).writes
            while place and not _named_in(lines[place - 1]) & taken:
                place -= 1
            lines.insert(place, lines.pop(at))

    def assembled(self, *, leaves_a_store: bool = False) -> list[Added]:
        saves = [f"MOV R{spare}, R{live}" for live, spare in self._loan.saved]
        restores = [f"MOV R{live}, R{spare}" for live, spare in self._loan.saved]
        lines, self._lines = [*saves, *self._lines, *restores], []
        code = assemble(lines, self._scoreboards, leaves_a_store=leaves_a_store)
        return idle(0, self._loan.waits) + code


def _named_in(line: str) -> int:
    meaning = understand(line.partition(" <")[0])
    return meaning.reads | meaning.writes


def _signed(word: int) -> int:
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


def fields_of(site: int, rest: int = -1 << ring_layout.LANES_SHIFT) -> str:
    return hex(_signed((site << ring_layout.SITE_SHIFT) + rest))
