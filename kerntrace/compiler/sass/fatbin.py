"""Takes the cubins out of a fatbin, and puts others in their places.

A fatbin is a header and then entries, each a header and an image: PTX, or a cubin for one card.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kerntrace.compiler.sass.elf import MAX_IMAGE_BYTES, damaged, too_large
from kerntrace.compiler.sass.encoding import SM
from kerntrace.errors import BinaryError

FATBIN_MAGIC = bytes.fromhex("50ed55ba")

_PTX, _CUBIN, _ONE_CARD = 1, 2, 0x100000
_CODECS = {0x2000: "lz4_raw", 0x8000: "zstd"}
_HEADER = struct.Struct("<4sHHQ")  # magic, version, its own size, the entries' size
# kind, the header's size, the image's padded and packed sizes, the card, flags, the unpacked size
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_SIZES, _SIZES_AT = struct.Struct("<QI"), 8
_WORD, _FLAGS_AT, _UNPACKED_AT = struct.Struct("<Q"), 40, 56


@dataclass(frozen=True)
class FatbinEntry:
    header: bytes
    stored: bytes

    @property
    def is_cubin(self) -> bool:
        return bool(_ENTRY.unpack_from(self.header)[0] == _CUBIN)

    @property
    def sm(self) -> int:
        return int(_ENTRY.unpack_from(self.header)[4])

    @property
    def is_for_one_card(self) -> bool:
        """Such as sm_90a, which the driver prefers."""
        return bool(_ENTRY.unpack_from(self.header)[5] & _ONE_CARD)

    @property
    def label(self) -> str:
        kind = _ENTRY.unpack_from(self.header)[0]
        return {_PTX: "PTX", _CUBIN: f"sm_{self.sm}"}.get(kind, "code that is not compiled yet")

    @property
    def image_bytes(self) -> int:
        return int(_ENTRY.unpack_from(self.header)[6]) if self._codec else len(self.stored)

    @property
    def _codec(self) -> str | None:
        flags = _ENTRY.unpack_from(self.header)[5]
        return next((name for flag, name in _CODECS.items() if flags & flag), None)

    def image(self) -> bytes:
        if not self._codec:
            return self.stored
        if self.image_bytes > MAX_IMAGE_BYTES:
            raise too_large()
        import pyarrow as pa  # which is slow to load, and not needed to list the entries

        packed = self.stored[: _ENTRY.unpack_from(self.header)[3]]
        try:
            return bytes(pa.decompress(packed, self.image_bytes, self._codec, asbytes=True))
        except (OSError, pa.ArrowException):
            raise damaged("a packed image") from None

    def with_image(self, image: bytes) -> FatbinEntry:
        """The same entry with another image, which is not packed."""
        header, stored = bytearray(self.header), image + bytes(-len(image) % 8)
        _SIZES.pack_into(header, _SIZES_AT, len(stored), 0)
        _WORD.pack_into(header, _FLAGS_AT, _ENTRY.unpack_from(header)[5] & ~sum(_CODECS))
        _WORD.pack_into(header, _UNPACKED_AT, 0)
        return FatbinEntry(bytes(header), stored)


def read_fatbin(data: bytes) -> Iterator[FatbinEntry]:
    if len(data) < _HEADER.size:
        raise damaged("its header")
    _, _, at, size = _HEADER.unpack_from(data)
    if (end := at + size) > len(data):
        raise damaged(f"it ends after {len(data):,} bytes")
    if data[end:].strip(b"\0"):
        raise BinaryError("more follows its end; give one fatbin at a time")
    while at < end:
        if at + _ENTRY.size > end:
            raise damaged("an entry's header")
        _, header_bytes, stored_bytes, *_ = _ENTRY.unpack_from(data, at)
        image_at = at + header_bytes
        if header_bytes < _ENTRY.size or image_at + stored_bytes > end:
            raise damaged("an entry's size")
        yield FatbinEntry(data[at:image_at], data[image_at : image_at + stored_bytes])
        at = image_at + stored_bytes


def cubins_for(data: bytes) -> list[FatbinEntry]:
    """Those for sm_90, in the order in which the driver prefers them."""
    entries = (each for each in read_fatbin(data) if each.is_cubin and each.sm == SM)
    return sorted(entries, key=lambda each: not each.is_for_one_card)


def write_fatbin(entries: Iterable[FatbinEntry]) -> bytes:
    body = b"".join(each.header + each.stored for each in entries)
    return _HEADER.pack(FATBIN_MAGIC, 1, _HEADER.size, len(body)) + body
