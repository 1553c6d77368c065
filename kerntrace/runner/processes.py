"""What /proc says about other processes."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from pathlib import Path

_EXITING_FLAG = 0x4

# As torchrun, Open MPI, MPICH and Slurm set them. The innermost launcher comes first.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Life(Enum):
    RUNNING = auto()
    EXITING = auto()
    GONE = auto()


def _status(pid: int) -> list[bytes]:
    """The fields that follow its name: state, parent, and so on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except OSError:
        return []


def life_of(pid: int) -> Life:
    status = _status(pid)
    if not status or status[0] in (b"Z", b"X"):
        return Life.GONE
    return Life.EXITING if int(status[6]) & _EXITING_FLAG else Life.RUNNING


def _first_number(names: Iterable[str], variables: Mapping[str, str]) -> int | None:
    values = (variables.get(name, "") for name in names)
    return next((int(value) for value in values if re.fullmatch("[0-9]{1,9}", value)), None)


def read_rank(variables: Mapping[str, str]) -> int | None:
    return _first_number(_RANKS, variables)


def count_ranks(variables: Mapping[str, str]) -> int:
    return _first_number(_WORLD_SIZES, variables) or 1


def rank_of(pid: int) -> int | None:
    """By the environment that it started with."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return None
    return read_rank(dict(entry.partition("=")[::2] for entry in entries))


def family_of(pid: int) -> list[int]:
    """A process and all that descend from it."""
    children = defaultdict(list)
    for other in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if status := _status(other):
            children[int(status[1])].append(other)
    family = [pid]
    for member in family:
        family += children.pop(member, [])
    return family
