"""What every front end needs from whoever owns the rings."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Protocol

from kerntrace.compiler import probes
from kerntrace.compiler.build import Build, PtxSource
from kerntrace.compiler.cache import cached_build
from kerntrace.compiler.markers import unquote
from kerntrace.compiler.origin import Origin
from kerntrace.filters import Filter
from kerntrace.record import Site
from kerntrace.trace.format import KernelInfo


class Recorder(Protocol):
    """Whoever owns the rings: the supervisor of `kerntrace run`, or this process."""

    only: Filter

    @property
    def is_recording(self) -> bool: ...

    def attach(self, device: int) -> tuple[int, int]:
        """Return the address of the device's control block, and its number of slots."""

    def add_module(self, digest: str, kernels: list[KernelInfo], sites: list[Site]) -> int:
        """Return the first kernel's id."""

    def leave_out(self, kernels: list[str]) -> None:
        """Note kernels that have markers, but that the filter does not match."""

    def warn(self, text: str) -> None:
        """Tell the user, once, and put it in the recording."""


def link_ptx(recorder: Recorder, source: PtxSource, device: int, file: str = "") -> bytes | None:
    """Like `link_build`, but return nothing if no kernel in it records.

    `file` is the kernel's own. A library's cache may have given it a build from a copy elsewhere.
    """
    build = cached_build(source)
    if build.left_out:
        recorder.leave_out(build.left_out)
    if not build.kernels:
        return None
    first = re.search(r'\.file\s+1\s+(".*?")', source.marked)
    renamed = {os.fsdecode(unquote(first[1])): file} if first and file else {}
    return link_build(recorder, build, Origin(renamed=renamed), device)


def link_build(recorder: Recorder, build: Build, origin: Origin, device: int) -> bytes:
    """Announce a build's kernels and sites, and return its cubin, ready to load and record."""
    control_address, slots = recorder.attach(device)
    kernels = [
        KernelInfo(each.name, each.untraced.registers, each.traced.registers, each.side_effects())
        for each in build.kernels
    ]
    sites = origin.sites(build)
    digest = hashlib.sha256(ascii((build.traced.ptx, kernels, sites)).encode()).hexdigest()
    first_id = recorder.add_module(digest, kernels, sites)
    for warning in origin.rounding_warnings(build):
        recorder.warn(f"{', '.join(kernel.name for kernel in kernels)}: {warning}")
    return probes.link(build.traced.cubin, control_address, slots, first_id)
