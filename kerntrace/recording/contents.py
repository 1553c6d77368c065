"""What a recording holds, once its chunks have been read. Its records are still in the file."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from kerntrace.common.arrays import Array, changes, columns, distinct
from kerntrace.config import DEFAULT_CONFIG, ProbeConfig
from kerntrace.recording import format
from kerntrace.recording.format import (
    Anchor,
    Checkpoint,
    Cut,
    Machine,
    ModuleInfo,
    Name,
    Process,
    SourceInfo,
)
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.open_file import OpenFile
from kerntrace.recording.stored import StoredChunk, StoredRecords

STORED_ACTIVITY = np.dtype([*format.ACTIVITY.descr, ("pid", "<i8")])


@dataclass
class Recording:
    files: list[OpenFile]
    activity: Array  # in the order in which it was written
    records: dict[int, list[StoredRecords]] = field(default_factory=dict)  # by source, in order
    index: StoredChunk | None = None
    end: int = 0  # the offset after the last whole chunk, had nothing been let go
    command: list[str] = field(default_factory=list)
    unix_ns: int = 0  # when it began
    config: ProbeConfig = DEFAULT_CONFIG
    cut: Cut = field(default_factory=Cut)
    anchors: list[Anchor] = field(default_factory=list)
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)  # each source's last
    names: dict[int, Name] = field(default_factory=dict)
    sources: dict[int, SourceInfo] = field(default_factory=dict)
    modules: list[ModuleInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    machine: Machine = field(default_factory=Machine)
    processes: dict[int, Process] = field(default_factory=dict)
    expected_kernels: set[str] = field(default_factory=set)  # built with probes, launched or not
    untouched: dict[str, str] = field(default_factory=dict)  # kernels without probes, and why
    launch_logs: list[LaunchLog] = field(default_factory=list)
    exit_status: int | None = None
    lacks_activity: bool = False  # that was let go or dropped
    late_sources: set[int] = field(default_factory=set)  # whose earlier records are not its concern
    # In a merged one: by source, the ids of the kernels that its records name; the clocks' error.
    kernel_ids: dict[int, Array] = field(default_factory=dict)
    merge_error_ns: int = 0

    @property
    def is_intact(self) -> bool:
        """Neither damaged nor cut short, so that every loss has been counted."""
        return all(each.is_complete and not each.damage for each in self.files)

    @property
    def has_all_activity(self) -> bool:
        return self.is_intact and not self.lacks_activity

    @property
    def caveats(self) -> list[str]:
        """What is wrong with its files, as far as they have been read."""
        return [f"{each.label}{text}" for each in self.files for text in each.caveats()]

    @property
    def sampled_from_ns(self) -> int | None:
        return min((log.onset.host_ns for log in self.launch_logs if log.onset), default=None)

    def process(self, pid: int) -> Process:
        return self.processes.get(pid) or Process(pid, self.machine.name, None)

    def name_process(self, pid: int) -> str:
        """Tell a process from the recording's others. The only one needs no name."""
        process = self.process(pid)
        if len(self.pids) < 2 and process.rank is None:
            return ""
        everyone = list(map(self.process, self.pids))
        is_unique = sum(each.rank == process.rank for each in everyone) == 1
        words = [] if process.rank is None else [f"rank {process.rank}"]
        if not words or not is_unique:
            words.append(f"process {process.pid}")
        host = f" on {process.host}" if len({each.host for each in everyone}) > 1 else ""
        # Merged recordings may hold several that are alike in all of this.
        twins = sorted(each for each in self.pids if self.process(each) == process)
        which = f" (#{twins.index(pid) + 1})" if len(twins) > 1 and pid in twins else ""
        return ", ".join(words) + host + which

    @functools.cached_property
    def pids(self) -> set[int]:
        (pids,) = columns(self.activity, "pid")
        pids = distinct(pids[changes(pids)])  # rows come in long runs from one process
        return {*pids.tolist(), *(each.pid for each in self.sources.values())}
