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
from enum import IntEnum
from typing import Any

from kerntrace.config import ProbeConfig

SOCKET_VARIABLE = "KERNTRACE_SOCKET"
CONFIG_VARIABLE = "KERNTRACE_FILTER"
PAUSED_VARIABLE = "KERNTRACE_PAUSED"
RANGE_VARIABLE = "KERNTRACE_RANGE"  # a shell pattern: record only inside ranges of such a name
STANDBY_VARIABLE = "KERNTRACE_STANDBY"
CHOICE_VARIABLE = "KERNTRACE_CHOICE"  # set if the user has asked for launches to be left out
TURNS_VARIABLE = "KERNTRACE_TURNS"  # set if the run may sample
HELPER_VARIABLE = "KERNTRACE_HELPER"  # programs that `kerntrace nvcc` has built read this
BOUNDARY_VARIABLE = "KERNTRACE_BOUNDARY"  # the folder that stands before the driver's
PROBES_ALL_VARIABLE = "KERNTRACE_PROBES_ALL"  # and not only the kernels with markers
MARKERS_VARIABLE = "KERNTRACE_MARKERS"  # the user's: compile markers in, for a later run
ROUTE_VARIABLE = "KERNTRACE_ROUTE"  # the user's
OPERATORS_VARIABLE = "KERNTRACE_OPERATORS"
INJECTION_VARIABLE, NVTX_VARIABLE = "CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"
# Names the module whose `start_in_child` the bootstrap calls, if that is not the usual one.
CHILD_VARIABLE = "KERNTRACE_CHILD"
# For `kerntrace overhead`.
RESULTS_VARIABLE, BUDGET_VARIABLE = "KERNTRACE_RESULTS", "KERNTRACE_MAX_PERCENT"

HELPER_LIBRARY = "client/helper/libkerntrace_helper.so"  # within the package
BOUNDARY_LIBRARY = "client/boundary/libkerntrace_boundary.so"
DRIVER_NAME = "libcuda.so.1"

# The C helper gets this in place of JSON: the two mappings' sizes, the slots, and a kernel's id.
GRANT = struct.Struct("<2QII")
NEEDS_COMPILING = 0xFFFFFFFF  # in place of an id
# A twin's file, as client/helper/protocol.h describes it.
TWIN_HEADER, BLANK = struct.Struct("<4I"), struct.Struct("<q3I4x")
# On a second connection, it sends CUPTI's records. Each message has a type, a size and a number.
FEED_HEADER = struct.Struct("<IIQ")

_MAX_DESCRIPTORS = 4


class ProtocolError(Exception):
    """A process has sent what is not one of this version's requests."""


class Feed(IntEnum):
    ROWS = 1
    NAME = 2
    NOTE = 3
    SYNC = 4
    DROPPED = 5
    DONE = 6
    LABEL = 7  # a name, its file and its line, with a zero between each two


def is_helper(path: str) -> bool:
    return os.path.basename(path) == os.path.basename(HELPER_LIBRARY)


def config_as_variable(config: ProbeConfig) -> dict[str, str]:
    return {CONFIG_VARIABLE: json.dumps([config.reads_mbarriers, *config.as_fields()])}


def inherited_config() -> ProbeConfig:
    """Give the configuration of the run that this process is part of, or the default."""
    reads_mbarriers, *fields = json.loads(os.environ.get(CONFIG_VARIABLE, "[false]"))
    return dataclasses.replace(ProbeConfig.from_fields(fields), reads_mbarriers=reads_mbarriers)


def peer_uid(link: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def send(link: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    _send_bytes(link, json.dumps(message).encode() + b"\n", descriptors)


def send_grant(
    link: socket.socket, answer: dict[str, Any], descriptors: Sequence[int] = ()
) -> None:
    numbers = [0] * 4
    if "first_id" in answer:
        numbers = [*answer["sizes"], answer["slots"], answer["first_id"]]
    _send_bytes(link, GRANT.pack(*numbers), descriptors)


def _send_bytes(link: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    sent = socket.send_fds(link, [data], descriptors) if descriptors else 0
    link.sendall(data[sent:], socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Read one message. Each side waits for its answer, so no second one can follow."""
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


def receive_request(link: socket.socket) -> tuple[dict[str, Any], list[int]]:
    try:
        request, descriptors = receive(link)
    except ValueError as error:
        raise ProtocolError from error
    if not isinstance(request, dict) or "do" not in request or type(request.get("pid")) is not int:
        raise ProtocolError
    return request, descriptors
