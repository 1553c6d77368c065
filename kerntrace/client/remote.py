"""A traced process's side of `kerntrace run`: it maps the rings that the supervisor owns."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isal import isal_zlib

from kerntrace import protocol
from kerntrace.client import state
from kerntrace.common.arrays import Array
from kerntrace.common.messages import print_warning
from kerntrace.common.ranks import read_rank
from kerntrace.device import driver, memory
from kerntrace.device.memory import Mapping
from kerntrace.errors import DeviceError
from kerntrace.recording.format import Name, OwnWork
from kerntrace.recording.launch_log import LaunchLog

if TYPE_CHECKING:
    from kerntrace.client.relay import Relay


class RemoteRecorder:
    is_recording = takes_built_modules = True

    def __init__(self, address: str) -> None:
        self._address = address
        self.config = protocol.inherited_config()
        self._link: socket.socket | None = None
        self._relay: Relay | None = None
        self._lifelines: list[int] = []
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def attach(self, device: int) -> tuple[int, int]:
        with self._attaching:  # not the link's lock, which a relay's drain needs meanwhile
            if device not in self._controls:
                self._controls[device] = self._attach(device)
            return self._controls[device]

    def _attach(self, device: int) -> tuple[int, int]:
        reply, descriptors = self._ask(
            "attach", uuid=driver.device_uuid(device), device=device, paused=state.is_paused
        )
        try:
            if "cannot_share" in reply:
                raise DeviceError(reply["cannot_share"])
            return _map_rings(device, descriptors, reply["sizes"]), reply["slots"]
        except DeviceError as obstacle:
            from kerntrace.client.relay import Relay

            self._relay = self._relay or Relay(self._ask)
            control = self._relay.attach(device, on=not state.is_paused)
            self.warn(
                f"the script drains its own rings, as {obstacle}. That takes some of its CPU time, "
                "and if it faults or is killed, up to its last half second is lost uncounted"
            )
            return control
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def at_exit(self) -> None:
        with contextlib.suppress(DeviceError):
            if self._relay:
                self._relay.finish()
            if self._controls:
                self._ask("faults", faults=list(driver.fault_states().items()))

    def add_module(self, table: dict[str, Any]) -> int:
        return int(self._ask("add_module", **table)[0]["first_id"])

    def leave_out(self, kernels: list[str]) -> None:
        self._ask("leave_out", kernels=kernels)

    def add_activity(self, rows: Array, names: list[Name], dropped: int) -> None:
        self._ask(
            "add_activity",
            # Encoding holds the script's GIL, and deflating does not.
            rows=base64.b64encode(isal_zlib.compress(rows.tobytes(), 1)).decode(),
            names=list(map(dataclasses.astuple, names)),
            dropped=dropped,
        )

    def set_paused(self, paused: bool) -> None:
        if self._relay:
            self._relay.switch(on=not paused)
        with contextlib.suppress(DeviceError):  # with no supervisor, there is nothing to pause
            self._ask("set_paused", paused=paused)

    def show_own_work(self, work: OwnWork, began_ns: int) -> None:
        with contextlib.suppress(DeviceError):
            self._ask(work.name.lower(), thread=threading.get_native_id(), start_ns=began_ns)

    def warn(self, text: str) -> None:
        # Not warnings.warn: the script's own filters could hide that, or make it an error.
        try:
            self._ask("warn", text=text)
        except DeviceError:
            print_warning(text)

    def flush(self, *, is_idle: bool) -> tuple[Path, int]:
        if self._relay:
            self._relay.drain(is_idle=is_idle)
        reply, _ = self._ask("flush", is_idle=is_idle)
        return Path(reply["path"]), reply["size"]

    def launch_log(self) -> LaunchLog:
        return LaunchLog.from_fields(self._ask("launch_log")[0])

    @contextlib.contextmanager
    def recording(
        self, ring_size: int | None, budget: float | None = None, *, drained: bool = True
    ) -> Iterator[None]:
        """The run is recording already. Without a budget, it leaves no launch out meanwhile."""
        if budget is not None:
            yield
            return
        self._ask("capture", begins=True)
        try:
            yield
        finally:
            with contextlib.suppress(DeviceError):
                self._ask("capture", begins=False)

    def _start_afresh(self) -> None:
        if self._link:
            self._link.close()
        for descriptor in self._lifelines:
            os.close(descriptor)
        self._lifelines.clear()
        self._relay = None
        self._link, self._lock, self._attaching = None, threading.RLock(), threading.RLock()
        self._controls: dict[int, tuple[int, int]] = {}

    def _ask(
        self, do: str, descriptors: Sequence[int] = (), **fields: Any
    ) -> tuple[dict[str, Any], list[int]]:
        with self._lock:
            try:
                if self._link is None:
                    self._link = socket.socket(socket.AF_UNIX)
                    self._rank = read_rank(os.environ)
                    self._link.settimeout(None)
                    self._link.connect(self._address)
                    # Python closes the socket as it shuts down, which may then wait for a kernel.
                    self._lifelines.append(os.dup(self._link.fileno()))
                protocol.send(
                    self._link,
                    {"do": do, "pid": os.getpid(), "rank": self._rank, **fields},
                    descriptors,
                )
                reply, received = protocol.receive(self._link)
            except OSError as error:
                raise DeviceError("`kerntrace run` is no longer running") from error
        if "error" in reply:
            raise DeviceError(reply["error"])
        return reply, received


def _map_rings(device: int, descriptors: list[int], sizes: list[int]) -> int:
    with driver.on_device(device):
        control = address = memory.reserve(sum(sizes))
        for descriptor, size in zip(descriptors, sizes, strict=True):
            Mapping.adopt(device, descriptor, address, size)
            address += size
    return control
