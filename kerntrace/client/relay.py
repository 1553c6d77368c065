"""Where the supervisor cannot hold a GPU's rings, the process drains them for it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from kerntrace.common.arrays import Array
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.device import driver
from kerntrace.device.collector import WATCHFUL_NS, Collector
from kerntrace.device.rings import Rings
from kerntrace.errors import DeviceError
from kerntrace.protocol import inherited_config
from kerntrace.recording.format import Anchor, Checkpoint, SourceInfo

_EXIT_WAIT_SECONDS = 2


class Relay:
    """Takes the place of the recording's writer, and sends all to the supervisor's."""

    def __init__(self, ask: Callable[..., tuple[dict[str, Any], list[int]]]) -> None:
        self._ask = ask
        settings, _ = ask("describe")
        self.origin_ns: int = settings["origin_ns"]
        # Whatever ends the process takes the rings too, so nothing is left in them for long.
        self._collector = Collector(self, settings["ring_size"], WATCHFUL_NS, inherited_config())
        self._rings: list[Rings] = []

    def attach(self, device: int, *, on: bool) -> tuple[int, int]:
        with driver.on_device(device):
            rings = Rings(device, shareable=False)
        self._collector.open(rings, os.getpid(), device, on=on)
        self._rings.append(rings)
        return rings.control_address, rings.geometry.slots

    def switch(self, *, on: bool) -> None:
        for rings in self._rings:
            self._collector.switch(rings, on=on)

    def drain(self, *, is_idle: bool) -> None:
        for rings in self._rings if is_idle else ():
            self._collector.compare_clocks(rings)
        self._collector.flush()

    def finish(self) -> None:
        """The process is exiting. A kernel that hangs must not hold it up for long."""
        is_idle = driver.becomes_idle(_EXIT_WAIT_SECONDS)
        self._collector.stop()
        self.drain(is_idle=is_idle)
        self._collector.snapshot()

    def now(self) -> int:
        return host_clock_ns() - self.origin_ns

    def new_source_id(self) -> int:
        return int(self._ask("new_source_id")[0]["id"])

    def add_source(self, source: SourceInfo) -> None:
        self._tell("add_source", fields=dataclasses.asdict(source))

    def add_anchor(self, anchor: Anchor) -> None:
        self._tell("add_anchor", fields=dataclasses.asdict(anchor))

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The supervisor sees for itself how long the process lives."""

    def add_note(self, text: str) -> None:
        self._tell("note", text=text)

    def add_records(self, source: int, since_ns: int, pieces: Array, records: Array) -> None:
        with open(os.memfd_create("kerntrace-records"), "wb") as file:
            file.write(pieces.tobytes())
            file.write(records.data)
            file.flush()
            fields = {"source": source, "since_ns": since_ns, "pieces": len(pieces)}
            self._tell("add_records", [file.fileno()], **fields)

    def flush(self) -> int:
        return 0

    def _tell(self, *arguments: Any, **fields: Any) -> None:
        with contextlib.suppress(DeviceError):  # with no supervisor, the script goes on
            self._ask(*arguments, **fields)
