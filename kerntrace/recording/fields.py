"""Turns a recording's JSON chunks into checked values, so that damage cannot crash the decoder.

A field of the wrong type or out of range raises ValueError or the like, and its chunk is skipped.
"""

from __future__ import annotations

import json
from typing import Any

from kerntrace.recording import format
from kerntrace.recording.format import Checkpoint, KernelInfo, Machine, ModuleInfo, SourceInfo
from kerntrace.recording.mbarriers import MbarrierReading
from kerntrace.recording.sites import Site
from kerntrace.recording.snippets import SourceFile
from kerntrace.ring_layout import MAX_KERNEL_ID, MAX_SITES

LATEST_NS = 1 << 60
_SOURCE_BOUNDS = {
    "id": (0, format.MAX_SOURCES),
    "pid": (0, 1 << 31),
    "device": (0, 1 << 16),
    "main_bytes": (0, 1 << 32),
    "side_bytes": (0, 1 << 32),
    "sms": (1, format.MAX_SMS),
    "slots_per_sm": (1, 1 << 8),
    "timer_step_ns": (1, 1 << 30),
    "clock_khz": (1, 1 << 30),
    "timer_origin_ns": (-(1 << 62), 1 << 62),
}


def read_bounded(value: Any, low: int, high: int) -> int:
    if not low <= int(value) < high:
        raise ValueError(value)
    return int(value)


def read_counts(text: bytes, low: int) -> dict[str, int]:
    return {
        name: read_bounded(value, low, LATEST_NS) for name, value in dict(json.loads(text)).items()
    }


def read_machine(fields: dict[str, Any]) -> Machine:
    error = fields["wall_error_ns"]
    error = None if error is None else read_bounded(error, 0, LATEST_NS)
    origin_ns = read_bounded(fields["origin_ns"], 0, LATEST_NS)
    return Machine(str(fields["name"]), str(fields["boot"]), origin_ns, error)


def read_source(fields: dict[str, Any]) -> SourceInfo:
    numbers = {name: read_bounded(fields[name], *bounds) for name, bounds in _SOURCE_BOUNDS.items()}
    return SourceInfo(device_name=str(fields["device_name"]), **numbers)


def read_checkpoint(fields: dict[str, Any]) -> Checkpoint:
    return Checkpoint(
        int(fields["source"]),
        read_bounded(fields["host_ns"], 0, LATEST_NS),
        str(fields["fault"]),
        bool(fields.get("may_have_faulted")),
        tuple(MbarrierReading(*map(int, each)) for each in fields.get("mbarriers", ())),
        read_bounded(fields.get("read_ns", 0), 0, LATEST_NS),
    )


def read_module(fields: dict[str, Any]) -> ModuleInfo:
    kernels = [
        KernelInfo(
            str(kernel["name"]),
            int(kernel["untraced_registers"]),
            int(kernel["traced_registers"]),
            list(map(str, kernel["side_effects"])),
        )
        for kernel in fields["kernels"]
    ]
    sites = [Site.from_fields(site) for site in fields["sites"]]
    first = int(fields["first_kernel_id"])
    if not 0 < first <= MAX_KERNEL_ID + 1 - len(kernels) or len(sites) > MAX_SITES:
        raise ValueError("impossible module")
    if any(not 0 <= site.line < 1 << 31 for site in sites):
        raise ValueError("impossible line")
    files, code = (
        list(map(SourceFile.from_fields, fields.get(key, ()))) for key in ("files", "code")
    )
    return ModuleInfo(first, kernels, sites, files, code)
