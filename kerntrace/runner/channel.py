"""Messages between a traced process and the supervisor: lines of JSON, with file descriptors."""

from __future__ import annotations

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

_MAX_DESCRIPTORS = 4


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
