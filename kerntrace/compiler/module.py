"""What a probe route gives the rest of kerntrace: an instrumented module, with its sites."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kerntrace.compiler.resources import KernelReport
from kerntrace.errors import InstrumentError
from kerntrace.recording.sites import Site
from kerntrace.ring_layout import CONTROL_BYTES, LINK, LINK_SIGNATURE, ROW_BYTES

# The name of a source that has no file. No header can be found next to it.
UNNAMED_SOURCE = "/kerntrace/<source>"
# What linking fills in. No variable can have such a name, and every other blank is a variable's.
CONTROL, SLOTS, FIRST_KERNEL, ZERO = "<control>", "<slots>", "<first kernel>", "<zero>"


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str = ""  # where the route went through PTX


class Blank(NamedTuple):
    """Four bytes of a cubin, which are to hold one half of the sum of a value and an addend."""

    offset: int
    name: str
    addend: int = 0
    is_high: bool = False


@dataclass(frozen=True)
class RoundingChange:
    """A source line that may round differently when traced, and the marker nearest to it."""

    file: str
    line: int
    site: int | None  # an index into the site table


@dataclass(frozen=True)
class InstrumentedModule:
    """A module without and with its probes, and what the probes changed."""

    untraced: Binary
    traced: Binary
    sites: list[Site]
    kernels: list[KernelReport]  # those that record, in the order of their ids
    rounding_changes: list[RoundingChange]
    rounding_unchecked: str  # why not, if the builds' arithmetic could not be compared
    variables: dict[str, str]  # each one's space, global or const; each build has its own copy
    log: str = ""
    lowered_names: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # kernels that the filter does not match
    takes_turns: bool = False
    is_machine_code: bool = False
    # The rest is from that route.
    blanks: list[Blank] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # each kernel's name, and the reason
    # In a kernel taken out of its module: its first constant's name, and the bytes from there on.
    constants: tuple[str, int] = ("", 0)

    @classmethod
    def without_probes(cls, declined: dict[str, str]) -> InstrumentedModule:
        return cls(Binary(b""), Binary(b""), [], [], [], "", {}, declined=declined)


def fill(cubin: bytes, blanks: Iterable[Blank], values: Mapping[str, int]) -> bytes:
    image = bytearray(cubin)
    for offset, name, addend, is_high in blanks:
        value = (0 if name == ZERO else values[name]) + addend
        struct.pack_into("<I", image, offset, value >> 32 * is_high & 0xFFFFFFFF)
    return bytes(image)


def link_values(control_address: int, slots: int, first_kernel_id: int) -> dict[str, int]:
    last_row = control_address + CONTROL_BYTES + slots * ROW_BYTES
    if control_address >> 32 != (last_row - 1) >> 32:
        raise InstrumentError("the rings' table crosses a multiple of 4 GiB")
    return {CONTROL: control_address, SLOTS: slots, FIRST_KERNEL: first_kernel_id}


def link(cubin: bytes, control_address: int, slots: int, first_kernel_id: int) -> bytes:
    """Return a copy of an instrumented cubin that records through this control block."""
    unlinked = LINK.pack(0, 0, 0) + LINK_SIGNATURE
    if unlinked not in cubin:
        raise InstrumentError("the assembler dropped the module's link to the rings")
    linked = LINK.pack(control_address, slots, first_kernel_id) + LINK_SIGNATURE
    return cubin.replace(unlinked, linked)
