"""Drains any number of rings into one recording, from a thread of its own."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from kerntrace.config import DEFAULT_CONFIG, ProbeConfig
from kerntrace.device import driver
from kerntrace.device.drain import RESCUE_NS, Drain, Pulse, Writer
from kerntrace.device.rings import Rings
from kerntrace.device.sieve import Sifted
from kerntrace.errors import DeviceError
from kerntrace.recording.format import MAX_SOURCES, Anchor, Checkpoint, SourceInfo

WATCHFUL_NS = 250_000_000
_POLL_SECONDS = 0.0004
_STILL_SECONDS = 0.02


class Collector:
    def __init__(
        self,
        writer: Writer,
        ring_size: int | None,
        rescue_ns: int = RESCUE_NS,
        config: ProbeConfig = DEFAULT_CONFIG,
    ) -> None:
        """A stuck warp's last records are taken after one to two times `rescue_ns`."""
        self._writer, self._ring_size, self._rescue_ns = writer, ring_size, rescue_ns
        self._config = config
        self.on_crowding: Callable[[int, bool], None] = lambda pid, has_stopped: None
        self.sifted_of: Callable[[int], Sifted] = lambda pid: Sifted()
        self._drains: dict[Rings, Drain] = {}
        self._sources: dict[Rings, SourceInfo] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kerntrace-drain", daemon=True)

    @property
    def is_pressed(self) -> bool:
        """Whether a drain has lately had trouble keeping up."""
        now = self._writer.now()
        return any(now < drain.pressed_until_ns for drain in list(self._drains.values()))

    def pulse_of(self, pid: int) -> Pulse:
        """Of all a process's rings."""
        drains = list(self._drains.items())
        own = [drain.pulse for rings, drain in drains if self._sources[rings].pid == pid]
        moved_ns, moving_ns, overflows, is_clear, records, room = zip(
            *own or [Pulse()], strict=True
        )
        counts = max(moved_ns), sum(moving_ns), sum(overflows)
        return Pulse(*counts, all(is_clear), sum(records), min(room))

    def open(self, rings: Rings, pid: int, device: int, *, on: bool, drained: bool = True) -> None:
        """Give the rings their memory, and start draining them. `device` is as `pid` numbers it."""
        source_id = self._writer.new_source_id()
        if source_id >= MAX_SOURCES:
            raise DeviceError(f"a recording holds at most {MAX_SOURCES:,} processes and devices")
        with driver.on_device(rings.device):
            rings.open(self._ring_size, self._config, on=on)
        if not drained:
            return
        geometry = rings.geometry
        source = SourceInfo(
            id=source_id,
            pid=pid,
            device=device,
            device_name=driver.device_name(rings.device),
            sms=rings.device_sms,
            slots_per_sm=geometry.slots_per_sm,
            main_bytes=geometry.main_bytes,
            side_bytes=geometry.side_bytes,
            timer_step_ns=rings.calibration.timer_step_ns,
            clock_khz=driver.attribute(rings.device, "CLOCK_RATE"),
            timer_origin_ns=rings.calibration.timer_lead_ns + self._writer.origin_ns,
        )
        self._writer.add_source(source)
        self._sources[rings] = source
        self._add_anchor(rings)
        with self._lock:
            # The drain's thread calls these.
            hooks = functools.partial(self.on_crowding, pid), functools.partial(self.sifted_of, pid)
            self._drains[rings] = Drain(rings, self._writer, source, self._rescue_ns, *hooks)
            if self._thread.ident is None:
                self._thread.start()

    def flush(self) -> int:
        """Drain all that has been published, and return the recording's size."""
        with self._lock:
            self._on_each_drain(Drain.flush)
            return self._writer.flush()

    def snapshot(self) -> int:
        """Like `flush`, but with what stuck warps have yet to publish."""
        for pause in (0, _STILL_SECONDS):
            time.sleep(pause)
            with self._lock:
                self._on_each_drain(Drain.rescue_stuck_warps)
        self.flush()
        with self._lock:
            self._on_each_drain(self._add_checkpoint)
        return self._writer.flush()

    def switch(self, rings: Rings, *, on: bool) -> None:
        with self._lock, driver.on_device(rings.device):
            rings.switch(on=on)

    def set_marks(self, rings: Rings, *, on: bool) -> None:
        """Without them, every warp records, whatever the last turn was."""
        with self._lock:
            if drain := self._drains.get(rings):
                with driver.on_device(rings.device):
                    drain.set_marks(on=on)
                    if not on:
                        drain.set_turn(0)

    def compare_clocks(self, rings: Rings) -> None:
        """Record an anchor. It runs a kernel that would interrupt others, so the GPU is idle."""
        if rings in self._drains:
            with self._lock, contextlib.suppress(DeviceError), driver.on_device(rings.device):
                rings.calibrate()
                self._add_anchor(rings)

    def close(self, rings: Rings, ended_ns: int | None = None, fault: str | None = None) -> None:
        """Switch the rings off, drain the last of them, and free their memory.

        Their process's kernels ran until `ended_ns` at the latest. `fault` is what it said of
        its context, if it said anything.
        """
        self.compare_clocks(rings)
        with self._lock:
            drain = self._drains.pop(rings, None)
        try:
            with driver.on_device(rings.device):
                rings.switch(on=False)
                driver.call("cuCtxSynchronize")
                if drain:
                    drain.finish()
                    if ended_ns is not None:
                        last = Checkpoint.at_exit(drain.source_id, ended_ns, fault)
                        self._add_checkpoint(drain, last)
                rings.close()
        except DeviceError as error:
            if drain:
                self._give_up(rings, error)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join()

    def _add_checkpoint(self, drain: Drain, seen: Checkpoint | None = None) -> None:
        seen = seen or Checkpoint(drain.source_id, self._writer.now())
        if self._config.reads_mbarriers:
            seen = replace(seen, mbarriers=drain.read_mbarriers(), read_ns=self._writer.now())
        self._writer.add_checkpoint(seen)

    def _add_anchor(self, rings: Rings) -> None:
        measured, source = rings.calibration, self._sources[rings]
        timer_ns = measured.host_ns + measured.timer_lead_ns - source.timer_origin_ns
        host_ns = measured.host_ns - self._writer.origin_ns
        self._writer.add_anchor(Anchor(source.id, host_ns, timer_ns, measured.error_ns))

    def _run(self) -> None:
        is_urgent = False
        # Even an urgent drain pauses for an instant, or nobody else would get the lock.
        while not self._stopping.wait(1e-6 if is_urgent else _POLL_SECONDS):
            with self._lock:
                is_urgent = any(self._on_each_drain(Drain.poll))

    def _on_each_drain(self, step: Callable[[Drain], bool | None]) -> list[bool | None]:
        results = []
        for rings, drain in list(self._drains.items()):
            try:
                with driver.on_device(rings.device):
                    results.append(step(drain))
            except Exception as error:
                del self._drains[rings]
                self._give_up(rings, error)
        return results

    def _give_up(self, rings: Rings, error: Exception) -> None:
        self._writer.add_note(
            f"the drain of GPU {rings.device} stopped ({error}): what was still in the rings is "
            "neither shown nor counted as lost"
        )
