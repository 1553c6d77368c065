"""Rings that the traced process owns and drains itself, for `kerntrace.capture`."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerntrace.client import state
from kerntrace.common.arrays import Array
from kerntrace.config import DEFAULT_CONFIG, Route
from kerntrace.device import driver
from kerntrace.device.collector import Collector
from kerntrace.device.rings import Rings
from kerntrace.errors import DeviceError, KerntraceError, KerntraceWarning
from kerntrace.protocol import ROUTE_VARIABLE
from kerntrace.recording.format import Name, OwnWork
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.module_table import ModuleTable
from kerntrace.recording.writer import RecordingWriter

if TYPE_CHECKING:
    from kerntrace.client.own_sampler import OwnSampler


class _Session:
    """The rings and the recording of the outermost capture."""

    def __init__(self, ring_size: int | None, drained: bool) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="kerntrace-")
        # The file is only passing, and the processor is the script's.
        self.writer = RecordingWriter(
            Path(self.folder.name, "capture.ktrace"), sys.argv, packs=False
        )
        self.collector = Collector(self.writer, ring_size)
        self.drained = drained
        self.open_rings: list[Rings] = []
        self.users = self.users_of_every_launch = 0
        self.sampler: OwnSampler | None = None

    def open(self, rings: Rings) -> None:
        if rings not in self.open_rings:
            self.collector.open(
                rings, os.getpid(), rings.device, on=not state.is_paused, drained=self.drained
            )
            self.open_rings.append(rings)

    def set_gate(self, *, is_paused: bool) -> None:
        if self.sampler:
            self.sampler.stand_open(is_open=is_paused or self.users_of_every_launch > 0)

    def close(self) -> None:
        if self.sampler:
            self.sampler.close()
        self.collector.stop()
        for rings in self.open_rings:
            self.collector.close(rings)
        self.writer.close()
        self.folder.cleanup()


class LocalRecorder:
    """Modules outlive captures, so their ids and each device's control block are kept here."""

    takes_built_modules = False

    def __init__(self) -> None:
        self.config = DEFAULT_CONFIG.by(Route.parse(os.environ.get(ROUTE_VARIABLE, "")))
        self._modules = ModuleTable()
        self._rings: dict[int, Rings] = {}
        self._session: _Session | None = None
        self._lock = threading.RLock()

    @property
    def is_recording(self) -> bool:
        return self._session is not None

    def attach(self, device: int) -> tuple[int, int]:
        with self._lock:
            if device not in self._rings:
                with driver.on_device(device):
                    self._rings[device] = Rings(device, shareable=False)
            rings = self._rings[device]
            if self._session:
                try:
                    self._session.open(rings)
                except DeviceError as error:  # the module can still record in a later capture
                    self.warn(f"nothing on GPU {device} is recorded: {error}")
            return rings.control_address, rings.geometry.slots

    def add_module(self, table: dict[str, Any]) -> int:
        with self._lock:
            writer = self._session.writer if self._session else None
            return self._modules.add(table, writer)

    def leave_out(self, kernels: list[str]) -> None:
        """A capture has no filter."""

    def show_own_work(self, work: OwnWork, began_ns: int) -> None:
        """A capture shows only the host ranges that the script asks for."""

    def add_activity(self, rows: Array, names: list[Name], dropped: int) -> None:
        with self._lock:
            if self._session:
                self._session.writer.add_names(names)
                self._session.writer.add_activity(os.getpid(), rows, dropped)

    def set_paused(self, paused: bool) -> None:
        with self._lock:
            if session := self._session:
                session.set_gate(is_paused=paused)
                for rings in session.open_rings:
                    session.collector.switch(rings, on=not paused)

    def warn(self, text: str) -> None:
        if session := self._session:
            session.writer.add_note(text)
        warnings.warn(text, KerntraceWarning, stacklevel=4)

    def flush(self, *, is_idle: bool) -> tuple[Path, int]:
        assert self._session
        for rings in self._session.open_rings if is_idle else ():
            self._session.collector.compare_clocks(rings)
        writer, size = self._session.writer, self._session.collector.flush()
        if writer.failure:
            raise KerntraceError(
                f"cannot write the capture to {writer.path}: {writer.failure.strerror}; "
                "set TMPDIR to a folder with more room"
            )
        return writer.path, size

    def launch_log(self) -> LaunchLog:
        assert self._session
        return self._session.sampler.log() if self._session.sampler else LaunchLog()

    @contextlib.contextmanager
    def recording(
        self, ring_size: int | None, budget: float | None = None, *, drained: bool = True
    ) -> Iterator[None]:
        """Keep the rings on. Within another such block, this only joins that one."""
        with self._lock:
            if self._session is None:
                self._session = _Session(ring_size, drained)
                self._session.writer.start()
                for module in self._modules.modules():
                    self._session.writer.add_module(module)
            session, state.is_recording = self._session, True
            session.users += 1
            session.users_of_every_launch += budget is None
        try:
            with self._lock:
                if budget is not None and session.users == 1:
                    from kerntrace.client.own_sampler import OwnSampler

                    session.sampler = OwnSampler(session.writer, session.collector, budget)
                session.set_gate(is_paused=state.is_paused)
                for rings in self._rings.values():
                    session.open(rings)
            yield
        finally:
            with self._lock:
                session.users -= 1
                session.users_of_every_launch -= budget is None
                session.set_gate(is_paused=state.is_paused)
                if not session.users:
                    self._session = None
                    state.is_recording = state.is_paused = False
                    session.close()
