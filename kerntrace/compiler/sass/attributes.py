"""A cubin's attributes: what the driver is told about each function.

Some list the offsets of certain instructions. NVIDIA does not say which of those the driver or a
debugger acts on, so every such list gets the second body's offsets too.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kerntrace.compiler.sass.elf import damaged
from kerntrace.errors import DeclinedError

_HEAD = struct.Struct("<BBH")
_SIZED, _MAX_BYTES = 4, 0xFFFF
_REGISTER_COUNT, _JUMP_TABLES, _EXITS, _ANNOTATIONS, _SPILL = 0x2F, 0x34, 0x1C, 0x55, 1
# The words in one entry of each list, and which of them is an offset.
_LISTS = {
    _EXITS: (1, 0),
    0x28: (1, 0),  # cooperative groups' instructions
    0x29: (1, None),  # and the register with each one's mask
    0x2E: (2, 0),  # emulated atomics on halves, each with a register
    0x31: (1, 0),  # instructions of the whole warp
    0x39: (4, 0),  # mbarrier instructions
    0x44: (2, 0),  # loads with unused bytes
    0x46: (1, 0),  # calls into the driver
    _ANNOTATIONS: (2, 1),
}
# Parameters, block and cluster sizes, stacks, barriers, registers, versions and the like.
_WITHOUT_OFFSETS = frozenset(bytes.fromhex("05 0a 0f 10 11 12 17 1e 23 2f 36 37 3d 3f 45 66"))


class Attribute(NamedTuple):
    format: int
    id: int
    value: int  # in the formats that have no data
    data: bytes

    @property
    def words(self) -> list[int]:
        return [each for (each,) in struct.iter_unpack("<I", self.data[: len(self.data) & ~3])]

    def with_words(self, words: list[int]) -> Attribute:
        if 4 * len(words) > _MAX_BYTES:
            raise DeclinedError("a list of its instructions would be too long for a cubin")
        return self._replace(data=struct.pack(f"<{len(words)}I", *words))


def read(data: bytes) -> Iterator[Attribute]:
    at = 0
    while at + _HEAD.size <= len(data):
        kind, number, value = _HEAD.unpack_from(data, at)
        start, at = at + _HEAD.size, at + _HEAD.size + (value if kind == _SIZED else 0)
        yield Attribute(kind, number, value, data[start:at])
    if at != len(data):
        raise damaged("its attributes")


def write(attributes: Iterable[Attribute]) -> bytes:
    return b"".join(
        _HEAD.pack(each.format, each.id, len(each.data) or each.value) + each.data
        for each in attributes
    )


def register_counts(attributes: Iterable[Attribute]) -> dict[int, int]:
    """By the index of each function's symbol."""
    counts = (each.words for each in attributes if each.id == _REGISTER_COUNT)
    return {words[0]: words[1] for words in counts if len(words) == 2}


def function_of(attribute: Attribute) -> int | None:
    """The symbol that one of the whole cubin's attributes is about, if it is about one."""
    return attribute.words[0] if len(attribute.data) == 8 else None


def jump_tables(attributes: Iterable[Attribute]) -> dict[int, list[int]]:
    """Where each indirect branch may lead, all in bytes."""
    tables = {}
    for words in (each.words for each in attributes if each.id == _JUMP_TABLES):
        at = 0
        while at + 3 <= len(words):
            end = at + 3 + words[at + 2]
            tables[words[at]], at = words[at + 3 : end], end
    return tables


def with_second_body(
    attributes: Iterable[Attribute],
    moved: Callable[[int], int],
    landing: Callable[[int], int],
    new_exits: list[int],
) -> Iterator[Attribute]:
    """`moved` gives an instruction's copy, and `landing` where a jump to it arrives in the copy."""
    for each in attributes:
        words, added = each.words, []
        if each.format != _SIZED or each.id in _WITHOUT_OFFSETS:
            yield each
            continue
        if each.id == _JUMP_TABLES:
            for branch, targets in jump_tables([each]).items():
                added += [moved(branch), 0, len(targets), *map(landing, targets)]
        elif each.id in _LISTS and (each.id != _ANNOTATIONS or set(words[::2]) == {_SPILL}):
            size, place = _LISTS[each.id]
            added = [moved(word) if at % size == place else word for at, word in enumerate(words)]
        else:
            raise DeclinedError(f"kerntrace does not know its attribute {each.id:#x}")
        yield each.with_words(words + added + (new_exits if each.id == _EXITS else []))
