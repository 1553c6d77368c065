"""All that passes between `kerntrace run` and the processes that it traces.

The supervisor speaks first, through environment variables. A process then connects to its socket,
and sends requests as lines of JSON, some with file descriptors. Each gets one answer.
"""

from __future__ import annotations

import dataclasses
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

from kerntrace.config import ProbeConfig

SOCKET_VARIABLE = "KERNTRACE_SOCKET"
CONFIG_VARIABLE = "KERNTRACE_FILTER"
PAUSED_VARIABLE = "KERNTRACE_PAUSED"
HELPER_VARIABLE = "KERNTRACE_HELPER"  # programs that `kerntrace nvcc` has built read this
INJECTION_VARIABLE = "CUDA_INJECTION64_PATH"
# Names the module whose `start_in_child` the bootstrap calls, if that is not the usual one.
CHILD_VARIABLE = "KERNTRACE_CHILD"
# For `kerntrace overhead`.
RESULTS_VARIABLE, BUDGET_VARIABLE = "KERNTRACE_RESULTS", "KERNTRACE_MAX_PERCENT"

_MAX_DESCRIPTORS = 4


def config_as_variable(config: ProbeConfig) -> dict[str, str]:
    return {CONFIG_VARIABLE: json.dumps(dataclasses.astuple(config))}


def inherited_config() -> ProbeConfig:
    """That of the run that this process is part of, or the default."""
    return ProbeConfig.from_fields(json.loads(os.environ.get(CONFIG_VARIABLE, "[]")))


def peer_uid(link: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def send(link: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    data = json.dumps(message).encode() + b"\n"
    sent = socket.send_fds(link, [data], descriptors) if descriptors else 0
    link.sendall(data[sent:], socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Each side waits for its answer, so there is never more than one message to read."""
    data, descriptors = bytearray(), []
    while not data.endswith(b"\n"):
        more, more_descriptors, _, _ = socket.recv_fds(link, 1 << 16, _MAX_DESCRIPTORS)
        if not more:
            raise ConnectionError("the other side has gone")
        data += more
        descriptors += more_descriptors
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(data), descriptors
