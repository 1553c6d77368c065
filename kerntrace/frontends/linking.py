"""What every front end needs from whoever owns the rings."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, Protocol

from kerntrace.common.text import decode
from kerntrace.compiler.cache import cached_build
from kerntrace.compiler.module import InstrumentedModule, fill, link, link_values
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.ptx.build import PtxSource
from kerntrace.compiler.ptx.markers import unquote
from kerntrace.compiler.table import describe_module
from kerntrace.config import ProbeConfig
from kerntrace.frontends import boundary
from kerntrace.recording.format import OwnWork


class Recorder(Protocol):
    """Whoever owns the rings: the supervisor of `kerntrace run`, or this process."""

    config: ProbeConfig
    takes_built_modules: bool  # whether what `kerntrace nvcc` has built can reach its rings

    @property
    def is_recording(self) -> bool: ...

    def attach(self, device: int) -> tuple[int, int]:
        """Return the address of the device's control block, and its number of slots."""

    def add_module(self, table: dict[str, Any]) -> int:
        """Take what `describe_module` gives, and return the first kernel's id."""

    def leave_out(self, kernels: list[str]) -> None:
        """Note kernels that have markers, but that the filter does not match."""

    def show_own_work(self, work: OwnWork, began_ns: int) -> None:
        """Put a range that ends now on the calling thread's track."""

    def warn(self, text: str) -> None:
        """Tell the user, once, and put it in the recording."""


class Linked(NamedTuple):
    cubin: bytes  # ready to load and record
    first_kernel_id: int
    control: int  # the address at which it takes turns, or 0


def report_omissions(recorder: Recorder, build: InstrumentedModule) -> None:
    if build.left_out:
        recorder.leave_out(build.left_out)
    for name, reason in build.declined.items():
        recorder.warn(f"{name} runs untraced: {reason}")


def warn_untraced(recorder: Recorder, name: str, reason: object) -> None:
    if boundary.probes_all():
        recorder.warn(f"{name} is left to the driver's boundary, without any markers: {reason}")
    else:
        recorder.warn(f"{name} runs untraced: {reason}")


def link_ptx(recorder: Recorder, source: PtxSource, device: int, file: str = "") -> Linked | None:
    """Like `link_build`, but return nothing if no kernel in it records.

    `file` is the kernel's own. A library's cache may have given it a build from a copy elsewhere.
    """
    build = cached_build(source)
    report_omissions(recorder, build)
    if not build.kernels:
        return None
    first = re.search(r'\.file\s+1\s+(".*?")', source.marked)
    renamed = {decode(unquote(first[1])): file} if first and file else {}
    return link_build(recorder, build, Origin(renamed=renamed), device)


def link_build(
    recorder: Recorder, build: InstrumentedModule, origin: Origin, device: int
) -> Linked:
    """Announce a build's kernels and sites, and tie it to the rings."""
    control_address, slots = recorder.attach(device)
    table = describe_module(build, origin)
    first_id = recorder.add_module(table)
    for warning in table["warnings"]:
        recorder.warn(warning)
    if build.is_machine_code:
        values = link_values(control_address, slots, first_id)
        cubin = fill(build.traced.cubin, build.blanks, values)
    else:
        cubin = link(build.traced.cubin, control_address, slots, first_id)
    return Linked(cubin, first_id, control_address if build.takes_turns else 0)
