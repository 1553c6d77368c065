"""What all of a run's processes share: the recording, the drain, and the warnings so far."""

from __future__ import annotations

import socket
from collections import defaultdict

from kerntrace.common.arrays import Array
from kerntrace.common.messages import print_warning
from kerntrace.config import RunSettings
from kerntrace.device import driver
from kerntrace.device.collector import WATCHFUL_NS, Collector
from kerntrace.device.drain import RESCUE_NS
from kerntrace.device.rings import Rings
from kerntrace.errors import DeviceError
from kerntrace.recording.format import Process
from kerntrace.recording.module_table import ModuleTable
from kerntrace.recording.snippets import MOST_KEPT_BYTES, SnippetKeeper
from kerntrace.recording.writer import RecordingWriter
from kerntrace.sampling.kernel_times import KernelTimes
from kerntrace.sampling.sampler import Sampler
from kerntrace.supervisor import processes
from kerntrace.supervisor.standby import OutsideSwitch


class RunState:
    def __init__(self, writer: RecordingWriter, settings: RunSettings) -> None:
        self.writer, self.settings = writer, settings
        room = min(MOST_KEPT_BYTES, settings.max_size // 16)  # the size cap never lets source go
        self.modules = ModuleTable(SnippetKeeper(room) if settings.keeps_source else None)
        rescue_ns = WATCHFUL_NS if settings.hang_after else RESCUE_NS
        self.collector = Collector(writer, settings.ring_size, rescue_ns, settings.config)
        self.kernel_times = KernelTimes(self.modules)
        sources = self.collector.pulse_of, self.kernel_times.mean_ns
        self.sampler = Sampler(writer, settings, *sources, siftable=self.modules.without_side_rings)
        self.collector.sifted_of = self.sampler.sifted_of
        self.collector.on_crowding = self.sampler.note_crowding
        self.switch = OutsideSwitch(writer) if settings.standby else None
        self.warnings: set[str] = set()
        self.left_out: set[str] = set()  # kernels that the filter did not match
        self.untouched: dict[str, str] = {}  # those that the driver's boundary declined, and why
        self.has_paused = self.has_resumed = self.is_stopping = False
        # Their table and host buffers are never freed, so the next process gets them.
        self.spare_rings: dict[int, list[Rings]] = defaultdict(list)
        self.has_built_files = False  # any that `kerntrace nvcc` compiled, with probes or not
        self.expected_kernels: set[str] = set()  # those with probes among them
        self.has_python = False
        self._notes: set[str] = set()

    def introduce(self, pid: int, rank: int | None) -> Process:
        rank = processes.rank_of(pid) if rank is None else int(rank)
        self.has_python |= processes.is_python(pid)
        self.writer.add_process(process := Process(pid, socket.gethostname(), rank))
        return process

    def add_activity(self, pid: int, rows: Array, dropped: int = 0) -> None:
        if self.switch:
            rows, dropped = self.switch.keep(pid, rows), dropped if self.switch.is_on(pid) else 0
        if len(rows) or dropped:
            self.writer.add_activity(pid, rows, dropped)

    def note(self, text: str) -> None:
        """Put something in the recording, once. The summary will show it."""
        if text not in self._notes:
            self._notes.add(text)
            self.writer.add_note(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.add(text)
            self.note(text)
            print_warning(text)

    def leave_untouched(self, kernel: str, reason: str) -> None:
        if self.untouched.get(kernel) != reason:
            self.untouched[kernel] = reason
            self.writer.add_untouched_kernel(kernel, reason)

    def make_rings(self, uuid: str) -> Rings:
        if self.settings.in_process:
            raise DeviceError("--in-process was given")
        device = driver.find_device(uuid)
        if obstacle := driver.why_no_sharing(device):
            raise DeviceError(obstacle)
        if danger := driver.why_faults_spread(device):
            self.warn(danger)
        try:
            return self.spare_rings[device].pop()
        except IndexError:
            with driver.on_device(device):
                return Rings(device, shareable=True)
