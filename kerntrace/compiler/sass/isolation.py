"""Takes one kernel out of its cubin, as a module of its own that uses the original's variables.

Symbols keep their numbers, as attributes name them in ways that are not all known. Those that are
not needed are blanked.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kerntrace.compiler.module import Blank
from kerntrace.compiler.sass import attributes
from kerntrace.compiler.sass.cubin import (
    ATTRIBUTES,
    RELOCATION,
    SYMBOL,
    CodeSection,
    CubinFile,
    NewCode,
    Relocation,
    Symbol,
)
from kerntrace.compiler.sass.elf import RELOCATIONS, RELOCATIONS_WITH_ADDENDS, ElfImage, damaged
from kerntrace.compiler.sass.markers import FRONT_END_SITE
from kerntrace.errors import DeclinedError

_ZEROED, _INITIALISED, _CONSTANTS = ".nv.global", ".nv.global.init", ".nv.constant3"
_CALLS, _PROTOTYPES = ".nv.callgraph", ".nv.prototype"
_FOR_DEBUGGERS = ".debug_", ".nv_debug_"
_OBJECT, _CALL = 1, 0x4B
# For each kind of relocation: how far on each four bytes go, and whether they are the high half.
_HALVES = {0x2: ((0, False), (4, True)), 0x38: ((4, False),), 0x39: ((4, True),)}
_HALVES[0x4] = _HALVES[0x2]
_NO_SYMBOL = Symbol(0, 0, 1, 0, 0, 0)  # as ptxas writes one
_PAIR = struct.Struct("<Ii")


class Isolated(NamedTuple):
    image: bytes
    section: int  # of the kernel's code
    blanks: list[Blank]  # the addresses of the original's variables


def constants_of(cubin: CubinFile) -> tuple[str, int]:
    """The first `__constant__` variable, and how many bytes reach to the end of the last."""
    variables = _variables(cubin, _CONSTANTS)
    if not variables:
        return "", 0
    symbols = [cubin.symbols[each] for each in variables]
    first = min(variables, key=lambda each: cubin.symbols[each].value)
    if Counter(variables.values())[variables[first]] > 1:
        raise DeclinedError(f"its module has two variables named {variables[first]}")
    end = max(each.value + each.size for each in symbols)
    if end > cubin.elf.section(symbols[0].section).size:
        raise damaged("a constant's size")
    return variables[first], end - cubin.symbols[first].value


def _variables(cubin: CubinFile, *names: str) -> dict[int, str]:
    sections = {cubin.sections.get(name) for name in names}
    return {
        index: cubin.name_of(index)
        for index, each in enumerate(cubin.symbols)
        if each.section in sections and each.kind & 0xF == _OBJECT
    }


def isolate(cubin: CubinFile, kernel: CodeSection, new: NewCode) -> Isolated:
    return _Isolation(cubin, kernel, new).result()


class _Isolation:
    def __init__(self, cubin: CubinFile, kernel: CodeSection, new: NewCode) -> None:
        self._cubin, self._elf, self._kernel, self._new = cubin, cubin.elf, kernel, new
        self._variables = _variables(cubin, _ZEROED, _INITIALISED)
        self._functions = {each.section: each for each in cubin.functions}
        self._spaces = {cubin.sections.get(name, -1) for name in (_ZEROED, _INITIALISED)}
        self._dropped = self._unneeded_sections()
        self._own_strings: set[int] = set()
        self._blanks: list[tuple[int, Blank]] = []  # each counts from the start of its section

    def result(self) -> Isolated:
        cubin, elf = self._cubin, self._elf
        replaced = {self._kernel.section: self._new.code, **dict(self._relocations())}
        self._dropped |= self._spaces - {cubin.symbols[each].section for each in self._own_strings}
        self._dropped |= {
            index
            for index, each in enumerate(elf.sections)
            if each.is_about_a_section and each.info in self._dropped
        }
        gone = {index for index, each in enumerate(cubin.symbols) if each.section in self._dropped}
        gone |= self._variables.keys() - self._own_strings
        replaced |= self._descriptions(gone)
        kept = [index for index in range(len(elf.sections)) if index not in self._dropped]
        numbers = {old: new for new, old in enumerate(kept)}
        replaced |= self._symbol_table(gone, numbers)
        image = elf.without(self._dropped, replaced)
        small = ElfImage(image)
        blanks = [
            blank._replace(offset=small.section(numbers[section]).offset + blank.offset)
            for section, blank in self._blanks
        ]
        return Isolated(image, numbers[self._kernel.section], blanks)

    def _unneeded_sections(self) -> set[int]:
        """A call through a pointer leads into the original, so only named callees come along."""
        needed, waiting = set[int](), [self._kernel.section]
        while waiting:
            needed.add(section := waiting.pop())
            calls = (each for each in self._functions[section].relocations if each.type == _CALL)
            waiting += {self._section_of(each) for each in calls} & self._functions.keys() - needed
        dropped = self._functions.keys() - needed
        dropped |= {
            at for name, at in self._cubin.sections.items() if name.startswith(_FOR_DEBUGGERS)
        }
        for _ in range(2):  # a kernel's constants have relocations in turn
            dropped |= {
                index
                for index, each in enumerate(self._elf.sections)
                if each.is_about_a_section and each.info in dropped
            }
        return dropped

    def _section_of(self, relocation: Relocation) -> int:
        self._cubin.name_of(relocation.symbol)
        return self._cubin.symbols[relocation.symbol].section

    def _relocations(self) -> Iterator[tuple[int, bytes]]:
        # The original's variables are in use, and its constants are copied, with their pointers.
        settled = {*self._spaces, self._cubin.sections.get(_CONSTANTS)}
        names = Counter(self._variables.values())
        for index, table in enumerate(self._elf.sections):
            if table.type not in (RELOCATIONS, RELOCATIONS_WITH_ADDENDS) or index in self._dropped:
                continue
            if table.info in settled:
                self._dropped.add(index)
            elif table.type == RELOCATIONS and table.size:
                raise DeclinedError(
                    "its relocations are of an old kind; build it with a newer nvcc"
                )
            elif table.type == RELOCATIONS_WITH_ADDENDS:
                is_kernels = table.info == self._kernel.section
                rows = (
                    self._new.relocations if is_kernels else self._cubin.relocations_of(table.info)
                )
                kept = (each for each in rows if self._is_left_to_driver(each, table.info, names))
                yield index, b"".join(RELOCATION.pack(*each) for each in kept)

    def _is_left_to_driver(self, relocation: Relocation, section: int, names: Counter[str]) -> bool:
        target, name = self._section_of(relocation), self._variables.get(relocation.symbol)
        if target in self._functions and target != section and relocation.type != _CALL:
            raise DeclinedError("it takes a function's address, which would differ in a copy")
        if target not in self._spaces:
            return True
        if name is None or relocation.type not in _HALVES:
            raise DeclinedError(f"kerntrace does not know its relocation {relocation.type:#x}")
        if FRONT_END_SITE in name:  # no code reads it, and the driver may not know its name
            return False
        if names[name] > 1:
            if not name.startswith(("$", "__unnamed")):
                raise DeclinedError(f"its module has two variables named {name}")
            self._own_strings.add(relocation.symbol)
            return True
        size = (
            len(self._new.code)
            if section == self._kernel.section
            else self._elf.section(section).file_bytes
        )
        if relocation.offset + 8 > size:
            raise DeclinedError("one of its relocations lies outside its section")
        for step, is_high in _HALVES[relocation.type]:
            blank = Blank(relocation.offset + step, name, relocation.addend, is_high)
            self._blanks.append((section, blank))
        return False

    def _descriptions(self, gone: set[int]) -> dict[int, bytes]:
        """What the cubin says about its functions, less what names those that are gone."""
        replaced = {}
        for index, each in enumerate(self._elf.sections):
            if each.type == ATTRIBUTES and each.info == self._kernel.section:
                replaced[index] = attributes.write(self._new.attributes)
            elif each.type == ATTRIBUTES and not each.info:
                listed = attributes.read(self._elf.data(index))
                replaced[index] = attributes.write(
                    one for one in listed if attributes.function_of(one) not in gone
                )
        if index := self._cubin.sections.get(_CALLS, 0):
            part, kept = 0, []
            for first, second in _pairs(self._elf.data(index)):
                part = part if first else second  # in parts -1 and -4, both are symbols
                if not (first in gone or (part in (-1, -4) and second in gone)):
                    kept.append(_PAIR.pack(first, second))
            replaced[index] = b"".join(kept)
        if index := self._cubin.sections.get(_PROTOTYPES, 0):
            pairs = (each for each in _pairs(self._elf.data(index)) if each[0] not in gone)
            replaced[index] = b"".join(_PAIR.pack(*each) for each in pairs)
        return replaced

    def _symbol_table(self, gone: set[int], numbers: dict[int, int]) -> dict[int, bytes]:
        cubin, table = self._cubin, self._elf.section(self._cubin.table)
        # Prototypes are strings in the same table. Otherwise, its megabytes of names can go.
        keeps_names = _PROTOTYPES in cubin.sections
        names, rows = bytearray(self._elf.data(table.link) if keeps_names else b"\0"), []
        for index, each in enumerate(cubin.symbols):
            if index in gone:
                each = _NO_SYMBOL
            elif each.name_at and not keeps_names:
                each = each._replace(name_at=len(names))
                names += cubin.name_of(index).encode() + b"\0"
            size = len(self._new.code) if index == self._kernel.symbol_index else each.size
            section = numbers.get(each.section, each.section)
            rows.append(SYMBOL.pack(*each._replace(section=section, size=size)))
        return {cubin.table: b"".join(rows), table.link: bytes(names)}


def _pairs(data: bytes) -> Iterator[tuple[int, int]]:
    return _PAIR.iter_unpack(data[: len(data) - len(data) % _PAIR.size])
