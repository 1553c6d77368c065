"""The supervisor's end of client/helper/activity.c."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from kerntrace.common.symbols import demangle
from kerntrace.device import cupti
from kerntrace.recording.format import ACTIVITY, Name
from kerntrace.recording.writer import RecordingWriter

_HEAD = struct.Struct("<IIQ")  # the message's type, its size, and a number


class _Message(IntEnum):
    ROWS = 1
    NAME = 2
    NOTE = 3
    SYNC = 4
    DROPPED = 5
    DONE = 6


def without_cupti(reason: str) -> str:
    return (
        f"kerntrace stays away from CUPTI, as {reason}. Without it, the trace has traced launches "
        "but no other kernels, copies or launch calls"
    )


def read_feed(
    link: socket.socket, pid: int, writer: RecordingWriter, note: Callable[[str], None]
) -> None:
    """Record one process's activity, until it ends."""
    link.sendall(os.fsencode(cupti.find_library()) + b"\0", socket.MSG_NOSIGNAL)
    with contextlib.suppress(OSError), link.makefile("rb") as feed:
        while len(head := feed.read(_HEAD.size)) == _HEAD.size:
            kind, size, number = _HEAD.unpack(head)
            if len(body := feed.read(size)) < size:
                break
            if kind == _Message.ROWS:
                writer.add_activity(pid, np.frombuffer(body, ACTIVITY))
            elif kind == _Message.NAME:
                writer.add_names([Name(number, demangle(body.decode(errors="replace")))])
            elif kind == _Message.DROPPED:
                writer.add_activity(pid, np.zeros(0, ACTIVITY), dropped=number)
            elif kind == _Message.NOTE:
                note(without_cupti(body.decode(errors="replace")))
            elif kind == _Message.SYNC:
                link.sendall(b"\0", socket.MSG_NOSIGNAL)
            elif kind == _Message.DONE:
                return
    note(f"process {pid} ended abruptly, so its last stream and host slices may be missing")
