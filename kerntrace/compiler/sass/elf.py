"""Reads a cubin's ELF container, and writes it again with some sections grown.

pyelftools cannot write, and takes seconds over the thousands of sections of a library's cubin.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Container, Mapping
from typing import NamedTuple

from kerntrace.errors import BinaryError

ELF_MAGIC = b"\x7fELF"
MAX_IMAGE_BYTES = 1 << 30

SYMBOL_TABLE, RELOCATIONS_WITH_ADDENDS, RELOCATIONS = 2, 4, 9
_NO_BITS, _EXECUTABLE, _CUDA = 8, 2, 190
_WITHOUT_BYTES = _NO_BITS, 0x70000007, 0x7000000A  # until linking, variables have the last two
_MAX_ALIGNMENT = 1 << 12
_WRITTEN, _LOADED, _INFO_IS_LINK, _SEGMENT_WRITTEN = 0x1, 0x2, 0x40, 0x2
_HEADER = struct.Struct("<4sBBBBB7xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")


class _FileHeader(NamedTuple):
    magic: bytes
    width: int
    byte_order: int
    identity_version: int
    abi: int
    abi_version: int
    type: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    header_bytes: int
    segment_bytes: int
    segments: int
    section_bytes: int
    sections: int
    names_section: int


class ElfSection(NamedTuple):
    name_at: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_bytes: int

    @property
    def file_bytes(self) -> int:
        return 0 if self.type in _WITHOUT_BYTES else self.size

    @property
    def is_about_a_section(self) -> bool:
        """If so, `info` is that section's number."""
        is_relocations = self.type in (RELOCATIONS, RELOCATIONS_WITH_ADDENDS)
        return is_relocations or bool(self.flags & _INFO_IS_LINK)


def damaged(what: str) -> BinaryError:
    return BinaryError(f"it is damaged or cut short ({what}); build or copy it again")


def too_large() -> BinaryError:
    return BinaryError(
        f"it holds over {MAX_IMAGE_BYTES >> 30} GiB; take the cubin that you need out of it with "
        "`cuobjdump -xelf`, or build fewer kernels into it"
    )


class ElfImage:
    def __init__(self, image: bytes) -> None:
        if not image.startswith(ELF_MAGIC):
            raise BinaryError("it is neither a cubin nor a fatbin; make one with `nvcc -cubin`")
        self.image = image
        self._header = header = _FileHeader(*_HEADER.unpack(self._bytes(0, _HEADER.size)))
        if (header.width, header.byte_order, header.machine) != (2, 1, _CUDA):
            raise BinaryError("it is not code for a GPU; make a cubin with `nvcc -cubin`")
        if header.section_bytes != _SECTION.size or header.names_section >= header.sections:
            raise damaged("its table of sections")
        table = self._bytes(header.sections_at, header.sections * _SECTION.size)
        self.sections = [ElfSection(*fields) for fields in _SECTION.iter_unpack(table)]
        self._segments = self._bytes(header.segments_at, header.segments * _SEGMENT.size)

    @property
    def sm(self) -> int:
        """The architecture, such as 90."""
        return self._header.flags >> (8 if self._header.abi_version >= 8 else 0) & 0xFF

    @property
    def is_linked(self) -> bool:
        return self._header.type == _EXECUTABLE

    def section(self, index: int) -> ElfSection:
        if index >= len(self.sections):
            raise damaged(f"it has no section {index}")
        return self.sections[index]

    def data(self, index: int) -> bytes:
        section = self.section(index)
        return self._bytes(section.offset, section.file_bytes) if section.file_bytes else b""

    def name(self, index: int) -> str:
        return self.string(self._header.names_section, self.section(index).name_at)

    def string(self, table: int, at: int) -> str:
        section = self.section(table)
        start = min(section.offset + at, len(self.image))
        end = self.image.find(b"\0", start, min(section.offset + section.size, len(self.image)))
        if end < 0:
            raise damaged("a name")
        return self.image[start:end].decode(errors="replace")

    def with_sections(self, replaced: Mapping[int, bytes]) -> bytes:
        """Give sections new contents. Every part of the file keeps its order and alignment."""
        header = self._header
        sections_part, segments_part = len(self.sections), len(self.sections) + 1
        parts = [
            (each.offset, each.file_bytes, index, each.alignment)
            for index, each in enumerate(self.sections)
            if index
        ]
        parts.append((header.sections_at, len(self.sections) * _SECTION.size, sections_part, 8))
        if self._segments:
            parts.append((header.segments_at, len(self._segments), segments_part, 8))

        out, old_end = bytearray(_HEADER.size), _HEADER.size
        starts: dict[int, int] = {}
        new_start: dict[int, int] = {}
        new_end: dict[int, int] = {}
        for offset, size, index, alignment in sorted(parts):
            if alignment > _MAX_ALIGNMENT or (size and offset < old_end):
                raise damaged("its sections overlap")
            if offset > old_end:  # ptxas leaves bytes between sections
                out += self._bytes(old_end, offset - old_end)
                old_end = offset
            out += bytes((offset - len(out)) % max(alignment, 1))
            starts[index] = len(out)
            new_start.setdefault(offset, len(out))
            if size:
                out += replaced[index] if index in replaced else self._bytes(offset, size)
                old_end = offset + size
            new_end[offset + size] = len(out)

        for index, each in enumerate(self.sections):
            size = len(replaced[index]) if index in replaced else each.size
            moved = each._replace(offset=starts.get(index, 0), size=size)
            _SECTION.pack_into(out, starts[sections_part] + index * _SECTION.size, *moved)
        for index, fields in enumerate(_SEGMENT.iter_unpack(self._segments)):
            kind, flags, offset, virtual, physical, size, in_memory, alignment = fields
            if offset not in new_start or offset + size not in new_end or in_memory < size:
                raise damaged("a segment does not match its sections")
            start = new_start[offset]
            grown = new_end[offset + size] - start if size else 0
            if in_memory > 1 << 48 or grown < 0:
                raise damaged("a segment's size")
            fields = kind, flags, start, virtual, physical, grown, in_memory - size + grown
            at = starts[segments_part] + index * _SEGMENT.size
            _SEGMENT.pack_into(out, at, *fields, alignment)
        header = header._replace(
            sections_at=starts[sections_part], segments_at=starts.get(segments_part, 0)
        )
        _HEADER.pack_into(out, 0, *header)
        return bytes(out)

    def without(self, dropped: Container[int], replaced: Mapping[int, bytes]) -> bytes:
        """Lay the file out afresh, with fewer sections. The caller renumbers those of symbols."""
        header = self._header
        kept = [index for index in range(len(self.sections)) if index not in dropped]
        numbers = {old: new for new, old in enumerate(kept)}
        names = [self.name(index).encode() + b"\0" for index in kept]
        contents = {**replaced, header.names_section: b"".join(names)}
        names_at = dict(zip(kept, itertools.accumulate(map(len, names), initial=0), strict=False))
        out, moved = bytearray(_HEADER.size), {0: self.sections[0]}
        for index in sorted(kept[1:], key=lambda each: self.sections[each].offset):
            each = self.sections[index]
            if each.alignment > _MAX_ALIGNMENT:
                raise damaged("a section's alignment")
            out += bytes(-len(out) % max(each.alignment, 1))
            data = contents[index] if index in contents else self.data(index)
            moved[index] = each._replace(
                name_at=names_at[index],
                offset=len(out),
                size=each.size if each.type in _WITHOUT_BYTES else len(data),
                link=numbers.get(each.link, 0),
                info=numbers.get(each.info, 0) if each.is_about_a_section else each.info,
            )
            out += data
        out += bytes(-len(out) % 8)
        sections_at = len(out)
        out += b"".join(_SECTION.pack(*moved[index]) for index in kept)
        segments = self._segments_over(moved, table_at=len(out))
        header = header._replace(
            sections_at=sections_at,
            sections=len(kept),
            names_section=numbers.get(header.names_section, 0),
            segments_at=len(out),
            segments=len(segments),
        )
        _HEADER.pack_into(out, 0, *header)
        return bytes(out) + b"".join(segments)

    def _segments_over(self, moved: Mapping[int, ElfSection], table_at: int) -> list[bytes]:
        """Each segment spans what is left of its sections, or else the segments' own table."""
        spans: list[tuple[int, int, int, tuple[int, int, int] | None]] = []
        for kind, flags, offset, _, _, size, _, alignment in _SEGMENT.iter_unpack(self._segments):
            members = [
                new
                for old, new in ((self.sections[index], new) for index, new in moved.items())
                if old.flags & _LOADED
                and bool(old.flags & _WRITTEN) == bool(flags & _SEGMENT_WRITTEN)
                and offset <= old.offset <= offset + size - old.file_bytes
            ]
            if offset == self._header.segments_at:
                spans.append((kind, flags, alignment, None))
            elif members:
                start = min(each.offset for each in members)
                size = max(each.offset + each.file_bytes for each in members) - start
                zeroed = sum(each.size - each.file_bytes for each in members)
                spans.append((kind, flags, alignment, (start, size, min(size + zeroed, 1 << 48))))
        table = table_at, len(spans) * _SEGMENT.size, len(spans) * _SEGMENT.size
        return [
            _SEGMENT.pack(kind, flags, start, 0, 0, size, in_memory, alignment)
            for kind, flags, alignment, span in spans
            for start, size, in_memory in [span or table]
        ]

    def _bytes(self, at: int, size: int) -> bytes:
        if at + size > len(self.image):
            raise damaged(f"it ends after {len(self.image):,} bytes")
        return self.image[at : at + size]
