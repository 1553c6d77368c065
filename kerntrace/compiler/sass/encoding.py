"""The fields that sm_90 instructions share. An instruction is 128 bits, held here as one integer.

The hardware does not check whether an operand is ready. Each instruction says so itself:

    stall    cycles until the warp's next instruction, which covers results of fixed latency
    result   a scoreboard, of six, that is raised until a result of variable latency has arrived
    sources  a scoreboard that is raised until such an instruction has read its registers
    waits    the scoreboards that must be down before this instruction is issued
    reuse    operands to keep in a cache for the very next instruction
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

SM = 90
INSTRUCTION_BYTES = 16
SCOREBOARDS = 6
NO_SCOREBOARD = 7
ALL_SCOREBOARDS = (1 << SCOREBOARDS) - 1
MAX_STALL = 15


@dataclass(frozen=True)
class BitField:
    at: int
    bits: int

    def of(self, word: int) -> int:
        return word >> self.at & (1 << self.bits) - 1

    def put(self, word: int, value: int) -> int:
        mask = (1 << self.bits) - 1
        return word & ~(mask << self.at) | (value & mask) << self.at


GUARD = BitField(12, 4)
IMMEDIATE = BitField(32, 32)
DEFER_BLOCKING = BitField(80, 1)  # of BAR
STALL = BitField(105, 4)
KEEP_ISSUING = BitField(109, 1)  # a hint to the scheduler, which a long stall must not have
RESULT = BitField(110, 3)
SOURCES = BitField(113, 3)
WAITS = BitField(116, 6)
REUSE = BitField(122, 4)

_JUMP_LOW, _JUMP_HIGH = BitField(16, 8), BitField(34, 48)
_MEETING, _ADDRESS = BitField(34, 30), BitField(24, 58)


def with_distance(word: int, operation: str, distance: int) -> int:
    """Aim an instruction at the place `distance` bytes after the instruction that follows it."""
    if operation == "LEPC":
        return _ADDRESS.put(word, distance)
    if operation == "BSSY":
        return _MEETING.put(word, distance >> 2)
    return _JUMP_HIGH.put(_JUMP_LOW.put(word, distance >> 2), distance >> 10)


def to_words(code: bytes) -> list[int]:
    starts = range(0, len(code), INSTRUCTION_BYTES)
    return [int.from_bytes(code[at : at + INSTRUCTION_BYTES], "little") for at in starts]


def to_code(words: Iterable[int]) -> bytes:
    return b"".join(word.to_bytes(INSTRUCTION_BYTES, "little") for word in words)


def is_understood_arch(arch: str) -> bool:
    return arch.rstrip("a") == f"sm_{SM}"
