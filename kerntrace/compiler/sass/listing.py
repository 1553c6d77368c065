"""Turns machine code into instructions, with nvdisasm."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from kerntrace.compiler import tools
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES, to_words
from kerntrace.compiler.sass.operands import Meaning, understand
from kerntrace.compiler.sass.standby import standby
from kerntrace.errors import DeclinedError

_LINE = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", re.MULTILINE)
_AIMED = re.compile(
    r"((?:@\S+ )?(BRA|BRX|BSSY|CALL\.REL|RET\.REL|LEPC|WARPSYNC\.COLLECTIVE)\b.*?),? (-?0x\w+)"
)


class Instruction(NamedTuple):
    word: int
    text: str  # without its target, and without the marks of reuse
    target: int | None  # the index of the instruction that it names, or that it counts from

    @property
    def meaning(self) -> Meaning:
        return understand(self.text)


def read_code(functions: Sequence[bytes]) -> list[list[Instruction] | DeclinedError]:
    """One run of nvdisasm serves them all, as starting it takes longer than a small kernel does."""
    code = b"".join(functions)
    texts: list[str] = []
    for read in (standby.read, tools.disassemble_sm90):
        if len(texts) * INSTRUCTION_BYTES != len(code):
            texts = _LINE.findall(read(code))
    if len(texts) * INSTRUCTION_BYTES != len(code):
        if len(functions) == 1:
            return [DeclinedError("nvdisasm cannot read its machine code")]
        half = len(functions) // 2
        return read_code(functions[:half]) + read_code(functions[half:])
    listings: list[list[Instruction] | DeclinedError] = []
    first = 0
    for words in map(to_words, functions):
        listings.append(
            [_instruction(word, texts[first + at], at, first) for at, word in enumerate(words)]
        )
        first += len(words)
    return listings


def _instruction(word: int, text: str, index: int, first: int) -> Instruction:
    text = text.replace(".reuse", "")
    if not (aimed := _AIMED.fullmatch(text)):
        return Instruction(word, text, None)
    target, odd = divmod(int(aimed[3], 16), INSTRUCTION_BYTES)
    target += index + 1 if aimed[2] == "BRX" else -first
    return Instruction(word, aimed[1], -1 if odd else target)
