"""Finds markers in machine code.

A marker is two `pmevent`s, which together hold 29 bits of a digest of its description. With 16,
a few hundred markers would collide. The descriptions are strings among the module's variables.

A payload stands between the two, as the *address* of a store that never happens, with its type in
the offset. The address also decides that store's predicate, so ptxas must compute it in every lane.
It would compute mere data under the predicate.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from kerntrace.compiler.sass.cubin import CubinFile
from kerntrace.compiler.sass.flow import ControlFlow
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.operands import understand
from kerntrace.errors import DeclinedError
from kerntrace.recording.sites import MAX_NAME_BYTES, Kind, PayloadType, Site

Pieces = tuple[int, int]
Descriptions = Mapping[Pieces, tuple[Site, bool]]  # and whether it has a payload

CARRIER, KEEP = 0x6B7400, 0x6B7440
# The variable by which the driver's boundary knows that a module has markers.
HAS_MARKERS = "_ZZN16kerntrace_detail8announceEvE7markers"
# In the name of each description that a front end has put into a program's own build.
FRONT_END_SITE = "kerntrace_front_end_site"
TYPES = tuple(map(PayloadType, ("bool", "s32", "u32", "f32", "s64", "u64", "f64")))
_KINDS = "|".join(kind.value for kind in Kind if kind not in (Kind.WAIT, Kind.RESUME)).encode()
_DESCRIPTION = re.compile(
    rb"\x01kerntrace (%b)(\+?) (\d{1,9})\0([^\0]{1,%d})\0([^\0]{0,4096})\0"
    % (_KINDS, MAX_NAME_BYTES)
)
_ADDRESS = re.compile(rf"\[(U?R\d+)\+({CARRIER >> 8:#x}[01][048c])\]")


class Marker(NamedTuple):
    site: Site
    within: range  # from its first piece to its second
    guard: str
    carriers: tuple[tuple[int, str], ...]  # each word of its payload: where it is, and in what


def _digest(text: bytes) -> int:
    if len(text) == 1:
        return text[0]
    left, right = _digest(text[: len(text) // 2]), _digest(text[len(text) // 2 :])
    return ((left ^ left >> 15) * 0x2C1B3C6D + right + 1) * 0x297A2D39 & 0xFFFFFFFF


def pieces_of(description: bytes) -> Pieces:
    digest = _digest(description)
    return 0x8000 | digest >> 17, 0x4000 | digest >> 3 & 0x3FFF


@functools.lru_cache(maxsize=4)
def read_descriptions(cubin: CubinFile) -> Descriptions:
    section, found = cubin.sections.get(".nv.global.init"), dict[Pieces, tuple[Site, bool]]()
    for each in _DESCRIPTION.finditer(cubin.elf.data(section) if section else b""):
        kind, plus, line, name, file = (part.decode(errors="replace") for part in each.groups())
        described = Site(Kind(kind), name, file, int(line)), bool(plus)
        if found.setdefault(pieces_of(each[0]), described) != described:
            raise DeclinedError(f"the marker at {file}:{line} is mistaken for another; rename it")
    return found


def piece_in(instruction: Instruction) -> int:
    meaning = instruction.meaning
    return int(meaning.operands[0], 16) if meaning.operation == "PMTRIG" else 0


def find_markers(flow: ControlFlow, descriptions: Descriptions) -> Iterator[Marker]:
    """Any other `pmevent` is the program's own."""
    firsts = {first: site for (first, _), (site, _) in descriptions.items()}
    for at, instruction in enumerate(flow.code if firsts else ()):
        if (first := piece_in(instruction)) in firsts and flow.reachable[at]:
            marker = _read(flow, at, descriptions)
            if marker is None:
                place = f"{firsts[first].file}:{firsts[first].line}"
                raise DeclinedError(f"the compiler has split up its marker at {place}")
            yield marker


def _read(flow: ControlFlow, start: int, descriptions: Descriptions) -> Marker | None:
    guard, carriers, types = flow.code[start].meaning.guard, [], set[PayloadType]()
    guards = understand(f"@{guard or 'PT'} NOP").reads
    for at in range(start + 1, len(flow.code)):
        meaning = flow.code[at].meaning
        if flow.predecessors[at] != [at - 1] or flow.successors[at - 1] != [at]:
            return None
        if meaning.operation == "STS" and (found := _ADDRESS.fullmatch(meaning.operands[0])):
            carriers.append((at, found[1]))
            types.update(TYPES[(int(found[2], 16) - CARRIER) // 4 :][:1])
        elif second := piece_in(flow.code[at]):
            described = descriptions.get((piece_in(flow.code[start]), second))
            if not described or meaning.guard != guard or len(types) != described[1]:
                return None
            site = replace(described[0], payload=min(types, default=None))
            is_whole = len(carriers) == (site.payload.records if site.payload else 0)
            return Marker(site, range(start, at + 1), guard, tuple(carriers)) if is_whole else None
        elif meaning.writes & guards:
            return None
    return None
