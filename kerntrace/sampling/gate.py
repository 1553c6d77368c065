"""The sampler's side of client/helper/gate.c: a table that counts one process's launches.

A row is a stratum. A ticket names one, and how many of its launches are to have been passed over
before one is probed. The process takes the ticket at that launch.
"""

from __future__ import annotations

import mmap
import os

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.config import LaunchChoice
from kerntrace.device.sieve import Sifted
from kerntrace.ring_layout import NO_SMS, TURN_SMS

GATE_ROWS, TICKET_SHIFT = (1 << 16) - 1, 48
SIFTED = 1 << TURN_SMS  # in a turn that the drain applies, while every SM runs the probes
GATE_ROW = np.dtype(
    [
        ("kernel", "u4"),  # 0 until the row is ready
        ("size", "u4"),
        *((name, "i8") for name in ("probed", "excluded", "passed_over", "picks")),
        ("picked_ns", "i8"),  # this and the rest are of the last pick
        ("picked_after", "i8"),
        ("picked_turn", "i8"),
    ]
)
GATE_HEAD = np.dtype(
    [
        *((name, "u8") for name in ("skip", "count", "ticket")),
        ("lasting_turn", "u8"),  # names the last turn if it need not be given again, or is 0
        ("sifted", "u8"),  # the last pick's kernel, above its turn, if that has SIFTED
        ("used", "u4"),
        ("stands_open", "u4"),  # so that it admits every launch, and counts none
        ("is_sampling", "u4"),
        ("takes_new", "u4"),  # a kernel's first launch needs no ticket
        ("wants_standby", "u4"),  # where the next differs, the process has yet to follow
        ("is_on_standby", "u4"),
        ("turn_of_ticket", "u4"),  # these two hold only for a launch of many blocks, in no graph
        ("turn_of_new", "u4"),
    ]
)
GATE_BYTES = GATE_HEAD.itemsize + GATE_ROWS * GATE_ROW.itemsize


class Gate:
    def __init__(self, pid: int, choice: LaunchChoice) -> None:
        self.pid = pid
        self._file = open(os.memfd_create("kerntrace-gate"), "r+b")  # noqa: SIM115
        self._file.truncate(GATE_BYTES)
        memory = mmap.mmap(self._file.fileno(), GATE_BYTES)
        self.head = np.frombuffer(memory, GATE_HEAD, 1)
        self.table = np.frombuffer(memory, GATE_ROW, GATE_ROWS, GATE_HEAD.itemsize)
        self.head["skip"], self.head["takes_new"] = choice.skip, True
        self.head["count"] = choice.count or (1 << 64) - 1

    def share(self) -> int:
        return os.dup(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def read(self) -> Array:
        """Copy the rows that are ready."""
        rows = self.table[: int(self.head["used"][0])]
        is_ready = np.logical_and.accumulate(rows["kernel"] > 0)
        return rows[: np.count_nonzero(is_ready)].copy()

    @property
    def sifted(self) -> Sifted:
        word = int(self.head["sifted"][0])
        return Sifted(word >> 32, word & NO_SMS)

    def issue(self, row: int, passed_over: int, turn: int) -> None:
        self.head["turn_of_ticket"] = turn
        self.head["ticket"] = (row + 1) << TICKET_SHIFT | passed_over

    def withdraw(self) -> None:
        self.head["ticket"] = 0
