"""What /proc says about other processes."""

from __future__ import annotations

import os
from collections import defaultdict
from enum import Enum, auto
from pathlib import Path

from kerntrace.common.ranks import read_rank

_EXITING_FLAG = 0x4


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


def rank_of(pid: int) -> int | None:
    """Find a process's rank in the environment that it started with."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return None
    return read_rank(dict(entry.partition("=")[::2] for entry in entries))


def thread_name(pid: int, thread: int) -> str:
    try:
        return Path(f"/proc/{pid}/task/{thread}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""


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


def is_python(pid: int) -> bool:
    return os.path.basename(os.path.realpath(f"/proc/{pid}/exe")).startswith("python")
