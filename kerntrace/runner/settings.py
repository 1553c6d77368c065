"""What the user has asked of `kerntrace run`. Quick to import."""

from __future__ import annotations

from dataclasses import dataclass

from kerntrace.filters import DEFAULT_MAX_SLICES, EVERYTHING, Filter

DEFAULT_CAP = 1 << 30


@dataclass(frozen=True)
class Settings:
    ring_size: int | None = None
    only: Filter = EVERYTHING
    paused: bool = False
    cupti: bool = True
    in_process: bool = False
    max_size: int = DEFAULT_CAP
    max_slices: int = DEFAULT_MAX_SLICES
    timeout: float | None = None
    hang_after: float | None = None
