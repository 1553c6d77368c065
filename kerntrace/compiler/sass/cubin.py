"""The functions of a cubin, with what the file says about each: attributes and relocations."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kerntrace.compiler.sass import attributes
from kerntrace.compiler.sass.attributes import Attribute
from kerntrace.compiler.sass.elf import (
    RELOCATIONS,
    RELOCATIONS_WITH_ADDENDS,
    SYMBOL_TABLE,
    ElfImage,
    damaged,
)
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES

_FUNCTION, _KERNEL, _CODE_FLAG, ATTRIBUTES = 2, 0x10, 0x4, 0x70000000
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")


class Symbol(NamedTuple):
    name_at: int
    kind: int
    other: int
    section: int
    value: int
    size: int


class Relocation(NamedTuple):
    offset: int
    type: int
    symbol: int
    addend: int


@dataclass(frozen=True)
class CodeSection:
    """A kernel with its own subroutines, or a function that was compiled separately."""

    symbol: str
    symbol_index: int
    section: int
    is_kernel: bool
    code: bytes
    registers: int
    shared_bytes: int
    subroutines: list[int]  # where each starts, in bytes
    attributes: list[Attribute]
    relocations: list[Relocation]
    own_symbols: frozenset[int]  # those that name a place in this section
    has_short_relocations: bool  # with their addends inside the instructions


class NewCode(NamedTuple):
    code: bytes
    attributes: list[Attribute]
    relocations: list[Relocation]


def _rows(layout: struct.Struct, data: bytes) -> Iterator[tuple[Any, ...]]:
    if len(data) % layout.size:
        raise damaged("a table's length")
    return layout.iter_unpack(data)


class CubinFile:
    def __init__(self, image: bytes) -> None:
        self.elf = elf = ElfImage(image)
        if sum(each.file_bytes for each in elf.sections) > 2 * len(image):
            raise damaged("its sections' sizes")
        # Most sections name the code that they are about.
        self._about = {(each.type, each.info): index for index, each in enumerate(elf.sections)}
        tables = [index for index, each in enumerate(elf.sections) if each.type == SYMBOL_TABLE]
        if len(tables) != 1:
            raise damaged("its table of symbols")
        self.table = tables[0]
        self.symbols = [Symbol(*row) for row in _rows(SYMBOL, elf.data(self.table))]
        self.sections = {elf.name(index): index for index in range(len(elf.sections))}
        self._registers = attributes.register_counts(self._attributes(0))
        within: dict[int, list[int]] = defaultdict(list)
        for index, symbol in enumerate(self.symbols):
            within[symbol.section].append(index)
        self.functions = [
            self._function(index, within[index])
            for index, each in enumerate(elf.sections)
            if each.flags & _CODE_FLAG
        ]

    @property
    def has_lines(self) -> bool:
        return ".debug_line" in self.sections

    def with_code(self, changes: Mapping[int, NewCode]) -> bytes:
        """Replace functions' code, given by their sections."""
        replaced, symbols = {}, list(self.symbols)
        for function in self.functions:
            if new := changes.get(function.section):
                replaced[function.section] = new.code
                grown = symbols[function.symbol_index]._replace(size=len(new.code))
                symbols[function.symbol_index] = grown
                if new.attributes:
                    at = self._about[ATTRIBUTES, function.section]
                    replaced[at] = attributes.write(new.attributes)
                if new.relocations:
                    at = self._about[RELOCATIONS_WITH_ADDENDS, function.section]
                    replaced[at] = b"".join(RELOCATION.pack(*each) for each in new.relocations)
        replaced[self.table] = b"".join(SYMBOL.pack(*each) for each in symbols)
        return self.elf.with_sections(replaced)

    def name_of(self, symbol: int) -> str:
        if symbol >= len(self.symbols):
            raise damaged(f"it has no symbol {symbol}")
        return self.elf.string(self.elf.section(self.table).link, self.symbols[symbol].name_at)

    def relocations_of(self, section: int) -> list[Relocation]:
        rows = _rows(RELOCATION, self._data_about(RELOCATIONS_WITH_ADDENDS, section))
        return [Relocation(*row) for row in rows]

    def _data_about(self, kind: int, section: int) -> bytes:
        index = self._about.get((kind, section))
        return b"" if index is None else self.elf.data(index)

    def _attributes(self, section: int) -> list[Attribute]:
        return list(attributes.read(self._data_about(ATTRIBUTES, section)))

    def _function(self, section: int, own: list[int]) -> CodeSection:
        named = [each for each in own if self.symbols[each].kind & 0xF == _FUNCTION]
        first = next((each for each in named if not self.symbols[each].value), None)
        code = self.elf.data(section)
        if first is None or not code or len(code) % INSTRUCTION_BYTES:
            raise damaged(f"its section {section}")
        name = self.name_of(first)
        shared = self.sections.get(f".nv.shared.{name}")
        return CodeSection(
            symbol=name,
            symbol_index=first,
            section=section,
            is_kernel=bool(self.symbols[first].other & _KERNEL),
            code=code,
            registers=self._registers.get(first, 0),
            shared_bytes=self.elf.section(shared).size if shared else 0,
            subroutines=[self.symbols[each].value for each in named if each != first],
            attributes=self._attributes(section),
            relocations=self.relocations_of(section),
            own_symbols=frozenset(own),
            has_short_relocations=bool(self._data_about(RELOCATIONS, section)),
        )
