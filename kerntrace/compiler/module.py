"""What a probe route gives the rest of kerntrace: an instrumented module, with its sites."""

from __future__ import annotations

from dataclasses import dataclass, field

from kerntrace.compiler.resources import KernelReport
from kerntrace.errors import InstrumentError
from kerntrace.recording.sites import Site
from kerntrace.ring_layout import LINK, LINK_SIGNATURE

# The name of a source that has no file. No header can be found next to it.
UNNAMED_SOURCE = "/kerntrace/<source>"


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str = ""  # where the route went through PTX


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


def link(cubin: bytes, control_address: int, slots: int, first_kernel_id: int) -> bytes:
    """Return a copy of an instrumented cubin that records through this control block."""
    unlinked = LINK.pack(0, 0, 0) + LINK_SIGNATURE
    if unlinked not in cubin:
        raise InstrumentError("the assembler dropped the module's link to the rings")
    linked = LINK.pack(control_address, slots, first_kernel_id) + LINK_SIGNATURE
    return cubin.replace(unlinked, linked)
