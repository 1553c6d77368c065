"""Joins recordings into one, by the wall clock or, on one machine, by its own clock."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.common.units import format_time
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import RecordingError
from kerntrace.recording.contents import Recording
from kerntrace.recording.fields import LATEST_NS
from kerntrace.recording.format import MAX_SOURCES, Cut, ModuleInfo, thread_name_id
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.reader import read_recording
from kerntrace.ring_layout import MAX_KERNEL_ID

_PID_BITS = 22  # Linux's limit; the bits above tell two machines' processes apart


def read_recordings(paths: Sequence[Path]) -> Recording:
    recordings = list(map(read_recording, paths))
    if len(recordings) == 1:
        return recordings[0]
    if len({(each.unix_ns, each.machine.name, *each.command) for each in recordings}) < len(paths):
        raise RecordingError("the same recording is given twice; name each once")
    # The order of the arguments must not matter.
    both = sorted(zip(paths, recordings, strict=True), key=lambda pair: (pair[1].unix_ns, pair[0]))
    paths, recordings = [path for path, _ in both], [recording for _, recording in both]
    starts = _starts(recordings)
    if max(starts) - min(starts) >= LATEST_NS:
        raise RecordingError("the recordings began decades apart; merge only those of one job")
    merged = Recording(
        files=[file for each in recordings for file in each.files],
        activity=recordings[0].activity[:0],
        unix_ns=min(starts),
        config=_common_config([each.config for each in recordings]),
        expected_kernels=set().union(*(each.expected_kernels for each in recordings)),
        untouched={name: why for each in recordings for name, why in each.untouched.items()},
        lacks_activity=any(each.lacks_activity for each in recordings),
    )
    modules: dict[str, ModuleInfo] = {}
    for path, recording, start in zip(paths, recordings, starts, strict=True):
        _add(merged, recording, start - merged.unix_ns, modules)
        label = recording.files[0].label = f"{os.path.basename(path)}: "
        merged.notes += (label + note for note in recording.notes)
    merged.modules = list(modules.values())
    merged.notes.append(_describe_alignment(merged, recordings))
    return merged


def _starts(recordings: list[Recording]) -> list[int]:
    """Place each recording in Unix time. Those from one boot keep their exact distance."""
    leads: dict[str, int] = {}
    for each in recordings:
        leads.setdefault(each.machine.boot, each.unix_ns - each.machine.origin_ns)
    return [
        each.machine.origin_ns + leads[each.machine.boot] if each.machine.boot else each.unix_ns
        for each in recordings
    ]


def _common_config(configs: list[ProbeConfig]) -> ProbeConfig:
    """Combine configurations: blocks or SMs are left out if any did, and kernels add up."""
    narrowest = max(configs, key=lambda each: each.cuts_launches)
    automatic = [each for each in configs if each.auto is not Auto.OFF] or configs
    kernels = {pattern for each in automatic for pattern in each.kernels or ["*"]}
    patterns = () if "*" in kernels else tuple(sorted(kernels))
    return replace(narrowest, kernels=patterns, auto=automatic[0].auto)


def _describe_alignment(merged: Recording, recordings: list[Recording]) -> str:
    machines = {each.machine.boot or id(each): each.machine for each in recordings}.values()
    what = f"{len(recordings):,} recordings are merged"
    if len(machines) == 1:
        return f"{what} by their one machine's clock, which adds no error"
    if unsure := [each.name or "a machine" for each in machines if each.wall_error_ns is None]:
        return (
            f"{what} by the wall clock, with an unknown error: the clock of {unsure[0]} was not "
            "known to be synchronised"
        )
    merged.merge_error_ns = sum(sorted(each.wall_error_ns or 0 for each in machines)[-2:])
    return (
        f"{what} by the wall clock. By their time services' own bounds, two machines may be up to "
        f"{format_time(merged.merge_error_ns)} apart"
    )


def _add(merged: Recording, one: Recording, shift: int, modules: dict[str, ModuleInfo]) -> None:
    first_source = max(merged.sources, default=-1) + 1
    if first_source + max(one.sources, default=0) >= MAX_SOURCES:
        raise RecordingError(f"a trace holds at most {MAX_SOURCES:,} processes and devices")
    pids, kernel_ids = _add_processes(merged, one), _add_modules(one, modules)
    for source in one.sources.values():
        number, origin_ns = first_source + source.id, source.timer_origin_ns - shift
        merged.sources[number] = replace(
            source, id=number, pid=pids[source.pid], timer_origin_ns=origin_ns
        )
        merged.kernel_ids[number] = kernel_ids
        if chunks := one.records.get(source.id):
            merged.records[number] = [
                replace(each, since_ns=each.since_ns + shift, drained_ns=each.drained_ns + shift)
                for each in chunks
            ]
        if source.id in one.late_sources:
            merged.late_sources.add(number)
        if seen := one.checkpoints.get(source.id):
            merged.checkpoints[number] = replace(
                seen, source=number, host_ns=seen.host_ns + shift, read_ns=seen.read_ns + shift
            )
    merged.anchors += (
        replace(
            each,
            source=first_source + each.source,
            host_ns=each.host_ns + shift,
            timer_ns=each.timer_ns + shift,
        )
        for each in one.anchors
        if each.source in one.sources
    )
    merged.launch_logs.append(
        LaunchLog.join(one.launch_logs).moved(shift, pids, kernel_ids.tolist())
    )
    activity = one.activity.copy()
    activity["start_ns"] += shift
    activity["end_ns"] += shift
    for old, new in pids.items():
        activity["pid"][one.activity["pid"] == old] = new
    merged.activity = np.concatenate([merged.activity, activity])
    for number, name in one.names.items():
        pid, thread = divmod(number, 1 << 32)
        number = thread_name_id(pids[pid], thread) if pid in pids else number
        merged.names[number] = replace(name, id=number)
    merged.cut = _join_cuts(merged.cut, one.cut, shift)


def _join_cuts(merged: Cut, one: Cut, shift: int) -> Cut:
    def later(merged_ns: int, own_ns: int) -> int:
        return max(merged_ns, own_ns + shift) if own_ns else merged_ns

    return Cut(
        records=merged.records + one.records,
        activities=merged.activities + one.activities,
        until_ns=later(merged.until_ns, one.until_ns),
        activity_until_ns=later(merged.activity_until_ns, one.activity_until_ns),
    )


def _add_processes(merged: Recording, one: Recording) -> dict[int, int]:
    """Return each pid's key in the merged recording."""
    keys = {}
    for pid in sorted(one.pids):
        key = pid
        while key in merged.processes:
            key += 1 << _PID_BITS
        if key >= 1 << 31:
            raise RecordingError("too many of the recordings' processes have the same pid")
        keys[pid] = key
        merged.processes[key] = one.process(pid)
    return keys


def _add_modules(one: Recording, modules: dict[str, ModuleInfo]) -> Array:
    """Return each kernel's id in the merged recording. Ranks that ran one module share it."""
    ids = np.zeros(
        max((each.first_kernel_id + len(each.kernels) for each in one.modules), default=0) + 1,
        np.uint32,
    )
    seen: Counter[str] = Counter()
    for module in one.modules:
        key = ascii((module.kernels, module.sites))
        seen[key] += 1
        key += str(seen[key])  # two builds may have the same names and sites
        if shared := modules.get(key):
            files, code = shared.files or module.files, shared.code or module.code
            modules[key] = replace(shared, files=files, code=code)
        else:
            last = next(reversed(modules.values()), ModuleInfo(1, [], []))
            modules[key] = replace(module, first_kernel_id=last.first_kernel_id + len(last.kernels))
        first, count = modules[key].first_kernel_id, len(module.kernels)
        if first + count > MAX_KERNEL_ID + 1:
            raise RecordingError(f"a trace holds at most {MAX_KERNEL_ID:,} kernels")
        ids[module.first_kernel_id :][:count] = np.arange(first, first + count)
    return ids
