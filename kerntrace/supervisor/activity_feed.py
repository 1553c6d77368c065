"""The supervisor's end of client/helper/activity.c."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket

import numpy as np

from kerntrace.common.arrays import Array, distinct
from kerntrace.common.files import short_path
from kerntrace.common.symbols import demangle
from kerntrace.device import cupti
from kerntrace.protocol import FEED_HEADER, Feed
from kerntrace.recording.format import (
    ACTIVITY,
    AUTOGRAD_THREAD,
    ActivityKind,
    Name,
    Process,
    thread_name_id,
)
from kerntrace.supervisor import processes
from kerntrace.supervisor.run_state import RunState


def without_cupti(reason: str) -> str:
    return (
        f"kerntrace stays away from CUPTI, as {reason}. Without it, the trace has traced launches "
        "but no other kernels, copies or launch calls, and no NVTX ranges or operators"
    )


def read_feed(link: socket.socket, process: Process, run: RunState) -> None:
    """Record one process's activity, until it ends."""
    pid, writer, note = process.pid, run.writer, run.note
    link.sendall(os.fsencode(cupti.find_library()) + b"\0", socket.MSG_NOSIGNAL)
    known_threads: set[int] = set()
    with contextlib.suppress(OSError), link.makefile("rb") as feed:
        while len(head := feed.read(FEED_HEADER.size)) == FEED_HEADER.size:
            kind, size, number = FEED_HEADER.unpack(head)
            if len(body := feed.read(size)) < size:
                break
            if kind == Feed.ROWS:
                run.add_activity(pid, rows := np.frombuffer(body, ACTIVITY))
                if names := _autograd_threads(pid, rows, known_threads):
                    writer.add_names(names)
                if run.sampler.is_sampling:
                    run.kernel_times.add(rows)
            elif kind == Feed.NAME:
                text = run.kernel_times.names[number] = demangle(body.decode(errors="replace"))
                writer.add_names([Name(number, text)])
            elif kind == Feed.LABEL:
                text, file, line = body.decode(errors="replace").split("\0")
                file = short_path(file) if os.path.isabs(file) else file
                writer.add_names([Name(number, text, file, int(line))])
            elif kind == Feed.DROPPED:
                run.add_activity(pid, np.zeros(0, ACTIVITY), dropped=number)
            elif kind == Feed.NOTE:
                note(without_cupti(body.decode(errors="replace")))
            elif kind == Feed.SYNC:
                link.sendall(b"\0", socket.MSG_NOSIGNAL)
            elif kind == Feed.DONE:
                return
    writer.add_process(dataclasses.replace(process, has_lost_activity=True))
    note(f"process {pid} ended abruptly, so its last stream and host slices may be missing")


def _autograd_threads(pid: int, rows: Array, known: set[int]) -> list[Name]:
    """Name the new ones. Their launches belong to the ranges of the thread that waits for them."""
    new = set(distinct(rows["track"][rows["kind"] >= ActivityKind.CALL]).tolist()) - known
    known |= new
    names = (Name(thread_name_id(pid, each), processes.thread_name(pid, each)) for each in new)
    return [name for name in names if name.text.startswith(AUTOGRAD_THREAD)]
