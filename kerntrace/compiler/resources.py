"""What a kernel uses, by ptxas's report, and what that lets it do."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kerntrace.ring_layout import LANES

MAX_BLOCK_THREADS = 1024
# An SM has four partitions, each with 512 registers a lane, handed out in eights.
_PARTITIONS = 4
_PARTITION_REGISTERS = 512
_REGISTER_UNIT = 8
# Per SM, by compute capability: resident warps, resident blocks, KiB of shared memory.
_SM_LIMITS = {
    70: (64, 32, 96),
    75: (32, 16, 64),
    80: (64, 32, 164),
    86: (48, 16, 100),
    87: (48, 16, 164),
    89: (48, 24, 100),
    90: (64, 32, 228),
    110: (48, 24, 228),
    120: (48, 24, 100),
    121: (48, 24, 100),
}


@dataclass(frozen=True)
class Resources:
    registers: int
    spill_bytes: int  # stores and loads together
    shared_bytes: int  # static only
    notes: tuple[str, ...]  # ptxas's C75xx performance notes, such as serialised wgmma

    @property
    def warps_by_registers(self) -> int:
        """How many warps fit in one SM's registers."""
        allocated = -(-max(self.registers, 1) // _REGISTER_UNIT) * _REGISTER_UNIT
        return _PARTITIONS * (_PARTITION_REGISTERS // allocated)

    def resident_warps(self, arch: str, threads: int | None, dynamic_shared: int = 0) -> int:
        """How many warps an SM holds. Without a block size, only registers are weighed."""
        capability = int(re.sub(r"\D", "", arch))
        max_warps, max_blocks, shared_kib = _SM_LIMITS.get(capability, _SM_LIMITS[90])
        warps = min(self.warps_by_registers, max_warps)
        if threads is None:
            return warps
        block_warps = -(-threads // LANES)
        reserved = 1024 if capability >= 80 else 0
        shared = max(self.shared_bytes + dynamic_shared + reserved, 1)
        return block_warps * min(warps // block_warps, max_blocks, shared_kib * 1024 // shared)


def registers_for(warps: int) -> int:
    """The most registers with which this many warps still fit on an SM."""
    return _PARTITION_REGISTERS // -(-warps // _PARTITIONS) // _REGISTER_UNIT * _REGISTER_UNIT


def read_resources(log: str) -> dict[str, Resources]:
    """Read `ptxas -v`. A kernel's spills include those of the functions listed under it."""
    notes = re.findall(r"\((C75\d\d)\) *(.*)", log)
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    resources = {}
    for name, part in zip(parts[::2], parts[1::2], strict=True):
        registers = re.search(r"Used (\d+) registers", part)
        shared = re.search(r"(\d+) bytes smem", part)
        resources[name] = Resources(
            registers=int(registers[1]) if registers else 0,
            spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", part))),
            shared_bytes=int(shared[1]) if shared else 0,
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

    def new_spills(self) -> str | None:
        if self.traced.spill_bytes <= self.untraced.spill_bytes:
            return None
        return (
            f"tracing makes it spill registers ({self.untraced.spill_bytes} -> "
            f"{self.traced.spill_bytes} bytes of stores and loads)"
        )

    def lost_occupancy(self, threads: int | None = None, dynamic_shared: int = 0) -> str | None:
        threads = threads or self.block_limit
        before = self.untraced.resident_warps(self.arch, threads, dynamic_shared)
        after = self.traced.resident_warps(self.arch, threads, dynamic_shared)
        if after >= before:
            return None
        return f"tracing leaves registers for {after} warps on an SM instead of {before}"

    def new_notes(self) -> list[str]:
        known = {note.partition(":")[0] for note in self.untraced.notes}
        return [
            f"with tracing, ptxas reports {note}"
            for note in self.traced.notes
            if note.partition(":")[0] not in known
        ]

    def side_effects(self, threads: int | None = None, dynamic_shared: int = 0) -> list[str]:
        """All the ways in which the probes slow the kernel beyond their own instructions."""
        effects = [self.new_spills(), self.lost_occupancy(threads, dynamic_shared)]
        return [effect for effect in effects if effect] + self.new_notes()
