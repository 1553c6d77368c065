"""Not a GPU: a made-up program, drain and disk, on a made-up clock, around the real sampler.

The gate's table is real. Its C is modelled here a step at a time, so that a day takes seconds.
"""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kerntrace.config import LaunchChoice, RunSettings
from kerntrace.device.drain import Pulse
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.sampling.gate import TICKET_SHIFT
from kerntrace.sampling.policy import stride_of
from kerntrace.sampling.sampler import Sampler

US, MS, SECOND, MIB = 10**3, 10**6, 10**9, 1 << 20
_POLL_NS, _FLUSH_NS = 400 * US, 50 * MS


class Launch(NamedTuple):
    kernel: int
    ns: int
    bytes: int = MIB
    size: int = 8
    overflows: bool = False
    is_sparse: bool = False  # it records only as it starts and ends


class Probed(NamedTuple):
    pid: int
    launch: Launch
    place: int  # in its step
    start_ns: int
    written_ns: int
    turn: int


@dataclass
class Disk:
    """Stands in for the recording's writer."""

    bytes_per_second: float = 500e6
    ns: int = 0
    origin_ns: int = 0
    record_bytes: int = 0
    is_behind: bool = False
    is_idle: bool = True
    logs: list = field(default_factory=list)

    def now(self):
        return self.ns

    def add_launch_log(self, log):
        self.logs.append(log)


class Program:
    """Queues a whole step at once, and the next when the GPU has done that."""

    def __init__(self, gate, step):
        self.gate, self.next_step_ns, self.rows = gate, 0, {}
        self.pulse = Pulse()
        self.change_to(step)

    def change_to(self, step):
        self.step, self.places = step, {}
        self.starts = np.cumsum([0, *(each.ns for each in step)]).tolist()
        for place, each in enumerate(step):
            row = self.rows.setdefault((each.kernel, each.size), len(self.rows))
            self.gate.table[["kernel", "size"]][row] = each.kernel, each.size
            self.places.setdefault(row, []).append(place)
        self.gate.head["used"] = len(self.rows)
        self.counts = np.array([len(self.places.get(row, ())) for row in self.rows.values()])

    def advance(self, now):
        """If a launch took the ticket, give its place in its step, and its start."""
        steps, taken = max((now - self.next_step_ns) // self.starts[-1] + 1, 0), None
        table = self.gate.table[: len(self.rows)]
        row, due = divmod(int(self.gate.head["ticket"][0]), 1 << TICKET_SHIFT)
        before = int(table["passed_over"][row - 1])
        table["passed_over"] += steps * self.counts
        if row and max(due, before) < table["passed_over"][row - 1]:
            row, due = row - 1, max(due, before)
            later, which = divmod(due - before, len(self.places[row]))
            queued_ns, place = self.next_step_ns + later * self.starts[-1], self.places[row][which]
            self.gate.head["ticket"] = 0
            table["picked_ns"][row], table["picked_after"][row] = queued_ns, due
            self.turn = table["picked_turn"][row] = int(self.gate.head["turn_of_ticket"][0])
            for name, change in {"picks": 1, "probed": 1, "passed_over": -1}.items():
                table[name][row] += change
            taken = place, queued_ns + self.starts[place]
        self.next_step_ns += steps * self.starts[-1]
        return taken


class SimulatedRun:
    def __init__(self, step, *, ranks=1, budget=2.0, seed=0, disk=None, siftable=(), **settings):
        self.disk, self.probed, self._under_way = disk or Disk(), [], []
        self.sampler = Sampler(
            self.disk,
            RunSettings(launches=LaunchChoice(budget_percent=budget), **settings),
            lambda pid: self.programs[pid].pulse,
            self._mean_ns,
            random.Random(seed),
            siftable=siftable,
        )
        self.programs = [Program(self.sampler.open_gate(pid), step) for pid in range(ranks)]

    def run_until(self, end_ns, idle_tick_ns=50 * MS):
        """While there is no ticket and no pick, it may take longer strides."""
        while self.disk.ns < end_ns:
            has_ticket = any(each.gate.head["ticket"][0] for each in self.programs)
            self.disk.ns += 25 * MS if has_ticket or self._under_way else idle_tick_ns
            for pid, program in enumerate(self.programs):
                if taken := program.advance(self.disk.ns):
                    self._start(pid, program.step[taken[0]], *taken)
            self._drain()
            self.sampler.step()
        return self

    @property
    def log(self):
        self.sampler.log_counts()
        return LaunchLog.join(self.disk.logs)

    def _start(self, pid, launch, place, start_ns):
        turn = self.programs[pid].turn
        launch = launch._replace(bytes=launch.bytes // stride_of(turn))
        writing_ns = round(launch.bytes / self.disk.bytes_per_second * SECOND)
        written_ns = start_ns + launch.ns + _FLUSH_NS + writing_ns
        self.probed.append(probed := Probed(pid, launch, place, start_ns, written_ns, turn))
        self._under_way.append((probed, self.programs[pid].pulse))

    def _drain(self):
        now, disk = self.disk.ns, self.disk
        disk.is_idle = True
        for entry in list(self._under_way):
            (pid, launch, _, start_ns, written_ns, _), before = entry
            if now >= start_ns:
                ran_ns = min(now - start_ns, launch.ns)
                moving_ns = before.moving_ns + (0 if launch.is_sparse else ran_ns) + _POLL_NS
                overflows = before.overflows + launch.overflows
                moved_ns, records = start_ns + ran_ns + _POLL_NS, before.records + launch.bytes // 2
                pulse = Pulse(moved_ns, moving_ns, overflows, records=records, room=before.room)
                self.programs[pid].pulse = pulse
            if now >= written_ns:
                disk.record_bytes += launch.bytes
                self._under_way.remove(entry)
            elif now >= start_ns + launch.ns + _FLUSH_NS:
                disk.is_idle = False

    def _mean_ns(self, rows):
        program = self.programs[0]
        known = {(each.kernel, each.size): each.ns for each in program.step}
        return np.array([known.get(each, 1) for each in rows[["kernel", "size"]].tolist()])


def training_step(layers=16):
    """40 kernels in each layer, from 400 µs down to 3, and an optimiser's two at the end."""
    layer = [
        Launch(kernel, round(400 * US / kernel**1.3), 4 * MIB // kernel) for kernel in range(1, 41)
    ]
    return layer * layers + [Launch(41, 2 * MS, 8 * MIB), Launch(42, 5 * US, 4096)]
