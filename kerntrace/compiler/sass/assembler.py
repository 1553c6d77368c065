"""Assembles the few instructions that probes are made of, and gives them stalls and scoreboards.

No public tool assembles sm_90 code. Each encoding here was read off ptxas's output, but for
SYNCS.LD, which ptxas never emits. Every probed kernel is disassembled again and compared with the
text that it was made from.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kerntrace.compiler.sass import encoding
from kerntrace.compiler.sass.encoding import MAX_STALL, NO_SCOREBOARD, BitField
from kerntrace.compiler.sass.latency import (
    CYCLES_TO_RAISE,
    LONGEST_IN_PROBES,
    cycles_between,
    cycles_to_settle,
    needs_scoreboard,
    read_late,
)
from kerntrace.compiler.sass.operands import Meaning, understand

_FIELDS = {
    **{f"R{name}": BitField(at, 8) for name, at in zip("dabc", (16, 24, 32, 64), strict=True)},
    **{f"UR{name}": BitField(at, 6) for name, at in zip("dabc", (16, 24, 32, 64), strict=True)},
    "Pd": BitField(81, 3),
    "Pa": BitField(87, 4),
    "Pb": BitField(77, 4),
    "SR": BitField(72, 8),
    "value": encoding.IMMEDIATE,
    "table": BitField(72, 8),
    "shift": BitField(75, 5),
    "offset": BitField(40, 24),
    "constant": BitField(38, 16),
}
_FORMS = {
    "B2R.RESULT RZ, {Pd}": 0x00004000_00000000_00FF031C,
    "BAR.RED.OR.DEFER_BLOCKING 0x0, {Pa}": 0x00014800_00000000_00000B1D,
    "BPT.TRAP 0x1": 0x00300000_00000004_0000095C,
    "BRA": 0x03800000_00000000_00000947,
    "BRA {Pa}": 0x00000947,
    "CS2R {Rd}, {SR}": 0x00010000_00000000_00000805,
    "CS2R.32 {Rd}, {SR}": 0x00000805,
    "EXIT": 0x03800000_00000000_0000094D,
    "IADD3 {Rd}, {Ra}, {URb}, {Rc}": 0x0FFFE000_00000000_00000C10,
    "IADD3 {Rd}, {Ra}, -{URb}, {Rc}": 0x0FFFE000_80000000_00000C10,
    "IADD3 {Rd}, {Ra}, {value}, {Rc}": 0x07FFE000_00000000_00000810,
    "IMAD.SHL.U32 {Rd}, {Ra}, {value}, {Rc}": 0x078E0000_00000000_00000824,
    "IMAD {Rd}, {Ra}, {Rb}, {Rc}": 0x078E0200_00000000_00000224,
    "IMAD {Rd}, {Ra}, {URb}, {Rc}": 0x0F8E0200_00000000_00000C24,
    "IMAD {Rd}, {Ra}, {value}, {Rc}": 0x078E0200_00000000_00000824,
    "IMAD.WIDE.U32 {Rd}, {Ra}, {URb}, {Rc}": 0x0F8E0000_00000000_00000C25,
    "ISETP.EQ.AND {Pd}, PT, {Ra}, {URb}, {Pa}": 0x08702270_00000000_00000C0C,
    "ISETP.LE.U32.OR {Pd}, PT, {Ra}, {value}, {Pa}": 0x00703470_00000000_0000080C,
    "ISETP.LT.U32.AND {Pd}, PT, {Ra}, {Rb}, {Pa}": 0x00701070_00000000_0000020C,
    "ISETP.NE.AND {Pd}, PT, {Ra}, {Rb}, {Pa}": 0x00705270_00000000_0000020C,
    "LDG.E {Rd}, [RZ.U32+{URb}{offset}]": 0x081E0900_00000000_FF000981,
    "LDG.E.STRONG.SYS {Rd}, [RZ.U32+{URb}{offset}]": 0x081F4900_00000000_FF000981,
    "LDG.E.64 {Rd}, [RZ.U32+{URb}{offset}]": 0x081E0B00_00000000_FF000981,
    "LOP3.LUT {Rd}, {Ra}, {URb}, {Rc}, {table}, !PT": 0x0F8E0000_00000000_00000C12,
    "LOP3.LUT {Rd}, {Ra}, {value}, {Rc}, {table}, !PT": 0x078E0000_00000000_00000812,
    "MOV {Rd}, {Rb}": 0x00000F00_00000000_00000202,
    "MOV {Rd}, {URb}": 0x08000F00_00000000_00000C02,
    "MOV {Rd}, {value}": 0x00000F00_00000000_00000802,
    "NOP": 0x00000918,
    "PLOP3.LUT {Pd}, PT, {Pa}, {Pb}, PT, 0x80, 0x0": 0x00701070_00000000_0000081C,
    "R2UR {URd}, {Ra}": 0x000E0000_00000000_000002CA,
    "S2R {Rd}, {SR}": 0x00000919,
    "SHF.R.U32.HI {Rd}, {Ra}, {value}, {Rc}": 0x00011600_00000000_00000819,
    "SHF.R.U64 {Rd}, {Ra}, {value}, {Rc}": 0x00001200_00000000_00000819,
    "STG.E [RZ.U32+{URc}{offset}], {Rb}": 0x08100900_00000000_FF000986,
    "STG.E.64 [RZ.U32+{URc}{offset}], {Rb}": 0x08100B00_00000000_FF000986,
    "STG.E.128 [RZ.U32+{URc}{offset}], {Rb}": 0x08100D00_00000000_FF000986,
    "STG.E.64 [{Ra}.U32+{URc}], {Rb}": 0x08100B00_00000000_00000986,
    "SYNCS.LD.64 {Rd}, [{Ra}+URZ]": 0x0800023F_00000000_000005B1,
    "UBMSK {URd}, {URa}, {URb}": 0x08000000_00000000_0000029B,
    "UIADD3 {URd}, {URa}, {URb}, {URc}": 0x0FFFE000_00000000_00000290,
    "UIADD3 {URd}, {URa}, {value}, {URc}": 0x0FFFE000_00000000_00000890,
    "UIMAD {URd}, {URa}, {URb}, {URc}": 0x0F8E0200_00000000_000002A4,
    "UIMAD {URd}, {URa}, {value}, {URc}": 0x0F8E0200_00000000_000008A4,
    "UIMAD.WIDE.U32 {URd}, {URa}, {URb}, {URc}": 0x0F8E0000_00000000_000002A5,
    "UIMAD.WIDE.U32 {URd}, {URa}, {value}, {URc}": 0x0F8E0000_00000000_000008A5,
    "ULDC {URd}, c[0x0][{constant}]": 0x00000800_00000000_00000AB9,
    "ULEA {URd}, {URa}, {value}, {shift}": 0x0F8E003F_00000000_00000891,
    "ULOP3.LUT {URd}, {URa}, {URb}, {URc}, {table}, !UPT": 0x0F8E0000_00000000_00000292,
    "ULOP3.LUT {URd}, {URa}, {value}, {URc}, {table}, !UPT": 0x0F8E0000_00000000_00000892,
    "UMOV {URd}, {value}": 0x00000882,
    "UPOPC {URd}, {URb}": 0x08000000_00000000_000002BF,
    "USHF.R.U32.HI {URd}, {URa}, {value}, {URc}": 0x08011600_00000000_00000899,
    "VIMNMX {Rd}, {Ra}, {value}, !PT": 0x07FE0100_00000000_00000848,
    "VIMNMX.U32 {Rd}, {Ra}, {value}, PT": 0x03FE0000_00000000_00000848,
    "VOTEU.ANY {URd}, UPT, {Pa}": 0x000E0100_00000000_00000886,
}
_SPECIAL = {"LANEID": 0, "VIRTCFG": 2, "VIRTID": 3, "VIRTUALSMID": 0x43, "CLOCKLO": 0x50}
_SPECIAL |= {"GLOBALTIMERLO": 0x52, "GLOBALTIMERHI": 0x53}
_SPECIAL |= {f"TID.{axis}": 0x21 + at for at, axis in enumerate("XYZ")}
_SPECIAL |= {f"CTAID.{axis}": 0x25 + at for at, axis in enumerate("XYZ")}
_NAMED = {"RZ": 255, "URZ": 63, "PT": 7, "": 0} | {f"SR_{key}": at for key, at in _SPECIAL.items()}
_SPELLINGS = {"R": r"R(?:\d+|Z)", "U": r"UR(?:\d+|Z)", "P": r"!?P[\dT]", "S": r"SR_[\w.]+"}
_NUMBER, _NEGATED = r"-?0x[0-9a-f]+", 8
_SLOW_KINDS = "STG", "S2R", "LDG", "B2R", "SYNCS"


class Added(NamedTuple):
    """An instruction that the kernel did not have."""

    word: int
    text: str
    blank: str = ""  # what linking puts in its immediate operand


class _Slow(NamedTuple):
    meaning: Meaning
    bit: int  # of its scoreboard
    raised_at: int

    def holds_up(self, later: Meaning) -> bool:
        reading, arriving = read_late(self.meaning), self.meaning.writes
        return bool(later.writes & (reading | arriving) or later.reads & arriving)


def _pattern(form: str) -> re.Pattern[str]:
    def operand(found: re.Match[str]) -> str:
        name = found[1]
        other = rf"(?:\+{_NUMBER})?" if name == "offset" else _NUMBER
        return f"(?P<{name}>{_SPELLINGS.get(name[0], other)})"

    return re.compile(r"(?:@(?P<guard>!?P\d) )?" + re.sub(r"\\{(\w+)\\}", operand, re.escape(form)))


_PATTERNS = [(_pattern(form), word) for form, word in _FORMS.items()]


def _value(operand: str) -> int:
    if operand.startswith("!"):
        return _value(operand[1:]) | _NEGATED
    return _NAMED[operand] if operand in _NAMED else int(operand.lstrip("URP+"), 0)


@functools.lru_cache(maxsize=1 << 14)
def encode(text: str) -> int:
    """With no stall, and no scoreboard."""
    for pattern, word in _PATTERNS:
        if found := pattern.fullmatch(text):
            operands = found.groupdict()
            word = encoding.GUARD.put(word, _value(operands.pop("guard") or "PT"))
            for name, operand in operands.items():
                word = _FIELDS[name].put(word, _value(operand))
            return encoding.RESULT.put(encoding.SOURCES.put(word, NO_SCOREBOARD), NO_SCOREBOARD)
    raise ValueError(f"the assembler lacks the form of `{text}`")


def stalling(word: int, cycles: int) -> int:
    return encoding.KEEP_ISSUING.put(encoding.STALL.put(word, cycles), cycles <= 2)


def control(text: str) -> Added:
    """A branch, an exit or a trap, with the stall that ptxas gives those."""
    return Added(encoding.KEEP_ISSUING.put(encoding.STALL.put(encode(text), 5), 1), text)


def idle(cycles: int, waits: int = 0) -> list[Added]:
    """Wait for some scoreboards, and then let so many cycles pass."""
    stalls = [min(cycles - done, MAX_STALL) for done in range(0, cycles, MAX_STALL)]
    word = encoding.WAITS.put(encode("NOP"), waits)
    return [Added(stalling(word, stall), "NOP") for stall in stalls or ([1] if waits else [])]


def assemble(
    lines: Iterable[str], scoreboards: Sequence[int], *, leaves_a_store: bool = False
) -> list[Added]:
    """Schedule a straight run, in order. When it ends, at most a store is still under way.

    Each kind of slow instruction has its own scoreboard, if there are enough. `NOP <n>` waits for
    the kernel's scoreboards n.
    """
    code: list[Added] = []
    issued: list[tuple[int, Meaning]] = []
    under_way: list[_Slow] = []
    now = 0

    def delay_until(cycles: Iterable[int]) -> None:
        nonlocal now
        if (cycle := max(cycles, default=0)) > now:
            stall = encoding.STALL.of(code[-1].word) + cycle - now
            code[-1], now = code[-1]._replace(word=stalling(code[-1].word, stall)), cycle

    for line in lines:
        text, _, blank = line.rstrip(">").partition(" <")
        word, meaning = stalling(encode(text), 1), understand(text)
        waits, blank = (int(blank), "") if text == "NOP" else (0, blank)
        issued = [each for each in issued if now - each[0] < LONGEST_IN_PROBES]
        delay_until(at + cycles_between(each, meaning) for at, each in issued)
        waits |= sum({each.bit for each in under_way if each.holds_up(meaning)})
        delay_until(each.raised_at for each in under_way if each.bit & waits)
        under_way = [each for each in under_way if not each.bit & waits]
        word, is_fixed = encoding.WAITS.put(word, waits), not needs_scoreboard(meaning)
        issued.append((now, meaning if is_fixed else meaning._replace(writes=0)))
        if not is_fixed:
            board = scoreboards[_SLOW_KINDS.index(meaning.operation) % len(scoreboards)]
            word = (encoding.RESULT if meaning.writes else encoding.SOURCES).put(word, board)
            under_way.append(_Slow(meaning, 1 << board, now + CYCLES_TO_RAISE))
        code.append(Added(word, text, blank))
        now += 1
    delay_until(at + cycles_to_settle(each) for at, each in issued)
    delay_until(each.raised_at for each in under_way)
    return code + ([] if leaves_a_store else idle(0, sum({each.bit for each in under_way})))
