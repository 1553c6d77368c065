"""What a kernel uses, by ptxas's report, and what that lets it do."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kerntrace.common.units import counted
from kerntrace.compiler.occupancy import resident_blocks
from kerntrace.recording.snippets import Snippet
from kerntrace.ring_layout import LANES

MAX_BLOCK_THREADS = 1024
MAX_REGISTERS = 255


@dataclass(frozen=True)
class Resources:
    registers: int
    spill_bytes: int  # stores and loads together
    shared_bytes: int  # static only
    notes: tuple[str, ...]  # ptxas's C75xx performance notes, such as serialised wgmma
    barriers: int = 1


def read_resources(log: str) -> dict[str, Resources]:
    """Read `ptxas -v`. A kernel's spills include those of the functions listed under it."""
    notes = re.findall(r"\((C75\d\d)\) *(.*)", log)
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    resources = {}
    for name, part in zip(parts[::2], parts[1::2], strict=True):
        registers = re.search(r"Used (\d+) registers", part)
        shared = re.search(r"(\d+) bytes smem", part)
        barriers = re.search(r"used (\d+) barriers", part)
        resources[name] = Resources(
            registers=int(registers[1]) if registers else 0,
            spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", part))),
            shared_bytes=int(shared[1]) if shared else 0,
            barriers=int(barriers[1]) if barriers else 1,
            notes=tuple(
                f"{code}: {text}"
                for code, text in notes
                if f"'{name}'" in text or "function '" not in text
            ),
        )
    return resources


@dataclass(frozen=True)
class KernelReport:
    """One kernel, without and with its probes."""

    symbol: str
    name: str  # as the user wrote it, such as `gemm<float>`
    arch: str
    block_limit: int | None
    untraced: Resources
    traced: Resources
    has_fixed_block: bool = False  # so that every launch has `block_limit` threads
    dynamic_shared: int = 0  # where the front end knows it
    must_stay_resident: bool = False  # as when its blocks may wait for each other
    gaps: tuple[str, ...] = ()  # what it does not record, and why
    code: tuple[Snippet, ...] = ()  # the instructions round sites that have no line

    @property
    def block_sizes(self) -> Sequence[int]:
        """The block sizes that it may be launched with, the largest first."""
        limit = self.block_limit or MAX_BLOCK_THREADS
        return [limit] if self.has_fixed_block else range(limit, 0, -LANES)

    def blocks_on_an_sm(self, registers: int, threads: int) -> int | None:
        used = self.untraced.barriers, self.untraced.shared_bytes, self.dynamic_shared
        return resident_blocks(self.arch, threads, registers, *used)

    def most_registers(self, *, keep_occupancy: bool) -> int:
        """The most with which every launch that works untraced still does.

        Blocks that may wait for each other need as many on an SM as before. Others need just one.
        On a card whose limits are unknown, only the untraced count is safe.
        """
        before, needed = self.untraced.registers, {}
        for threads in self.block_sizes:
            if (blocks := self.blocks_on_an_sm(before, threads)) is None:
                return before
            needed[threads] = (
                blocks if keep_occupancy or self.must_stay_resident else min(blocks, 1)
            )

        def is_too_many(registers: int) -> bool:
            fitting = {threads: self.blocks_on_an_sm(registers, threads) or 0 for threads in needed}
            return any(fitting[threads] < blocks for threads, blocks in needed.items())

        return bisect.bisect(range(MAX_REGISTERS + 1), False, before, key=is_too_many) - 1

    def new_spills(self) -> str | None:
        if self.traced.spill_bytes <= self.untraced.spill_bytes:
            return None
        text = (
            f"tracing makes it spill registers ({self.untraced.spill_bytes} -> "
            f"{self.traced.spill_bytes} bytes of stores and loads)"
        )
        if self.must_stay_resident:
            text += ", to keep as many blocks on an SM, which the program may rely on"
        return text

    def lost_occupancy(self) -> str | None:
        """Say how many fewer warps fit an SM, at the worst block size if its own is unknown."""
        losses = []
        for threads in self.block_sizes:
            before, after = (
                self.blocks_on_an_sm(each.registers, threads)
                for each in (self.untraced, self.traced)
            )
            if before is None or after is None:
                return (
                    f"kerntrace does not know the limits of {self.arch}, so it holds the kernel to "
                    "its untraced registers; upgrade kerntrace"
                )
            if after < before:
                losses.append((after / before, -threads, after, before))
        if not losses:
            return None
        _, negated, after, before = min(losses)
        loss = f"{counted(after, 'block')} of {-negated:,} threads on an SM instead of {before}"
        if self.has_fixed_block:
            return f"tracing leaves registers for {loss}"
        return f"by the launch's shape, tracing may leave registers for as few as {loss}"

    def new_notes(self) -> list[str]:
        known = {note.partition(":")[0] for note in self.untraced.notes}
        return [
            f"with tracing, ptxas reports {note}"
            for note in self.traced.notes
            if note.partition(":")[0] not in known
        ]

    def side_effects(self) -> list[str]:
        """All the ways in which the probes slow the kernel beyond their own instructions."""
        effects = [self.new_spills(), self.lost_occupancy()]
        return [effect for effect in effects if effect] + self.new_notes()
