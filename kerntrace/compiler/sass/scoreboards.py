"""Gives scoreboards to instructions that ptxas left without, so that probes can wait for them.

One more use of a scoreboard can only make the kernel's own waits on it a little longer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from kerntrace.compiler.sass.encoding import (
    NO_SCOREBOARD,
    RESULT,
    SCOREBOARDS,
    SOURCES,
    STALL,
    WAITS,
)
from kerntrace.compiler.sass.latency import CYCLES_TO_RAISE
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.operands import FIXED_LATENCY, numbers_in, registers
from kerntrace.compiler.sass.usage import RESERVED_REGISTERS, awaited_by

_STORES = ("LDGSTS", "RED", "REDG", "ST", "STG", "STL", "STS", "STSM")


def _lacks_scoreboard(instruction: Instruction) -> bool:
    has_none = RESULT.of(instruction.word) == SOURCES.of(instruction.word) == NO_SCOREBOARD
    return has_none and instruction.meaning.operation not in FIXED_LATENCY


def with_first_load_awaited(code: Sequence[Instruction]) -> Sequence[Instruction]:
    """A kernel with no stack still loads the stack pointer, and never waits for it.

    That load could land on a probe's value at any time. Once awaited, it frees the register.
    """
    if len(code) < 2 or code[0].meaning.operation != "LDC" or not _lacks_scoreboard(code[0]):
        return code
    first, second = code[0].word, code[1].word
    first = STALL.put(RESULT.put(first, 0), max(STALL.of(first), CYCLES_TO_RAISE))
    second = WAITS.put(second, WAITS.of(second) | 1)
    return [code[0]._replace(word=first), code[1]._replace(word=second), *code[2:]]


def with_a_pair_awaitable(code: Sequence[Instruction], register_count: int) -> list[Instruction]:
    """A kernel's last stores may read every register, and ptxas has no reason to say until when.

    This marks the stores that read one pair: the pair that the fewest instructions hold.
    """
    holders = Counter(dict.fromkeys(range(0, register_count - RESERVED_REGISTERS - 1, 2), 0))
    for meaning in (each.meaning for each in code if _lacks_scoreboard(each)):
        pairs = {each & ~1 for each in numbers_in("R", meaning.reads | meaning.writes)}
        holders.update(dict.fromkeys(pairs, 1 if meaning.operation in _STORES else len(code)))
    pair = registers("R", min(holders, key=holders.__getitem__), 2)
    # DEPBAR counts on the order in which a scoreboard's users finish.
    counted = {awaited_by(each, fully=False) & ~awaited_by(each, fully=True) for each in code}
    board = max((at for at in range(SCOREBOARDS) if 1 << at not in counted), default=NO_SCOREBOARD)
    return [
        each._replace(word=SOURCES.put(each.word, board))
        if each.meaning.reads & pair
        and each.meaning.operation in _STORES
        and _lacks_scoreboard(each)
        else each
        for each in code
    ]
