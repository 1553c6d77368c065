"""One process's rings on one device: their size, their memory, and switching them on and off."""

from __future__ import annotations

import struct

from kerntrace import ring_layout
from kerntrace.common.units import format_size
from kerntrace.config import DEFAULT_CONFIG, ProbeConfig
from kerntrace.device import memory
from kerntrace.device.calibration import Calibrator
from kerntrace.device.driver import call
from kerntrace.device.memory import Copier, Mapping, PinnedBuffer
from kerntrace.errors import DeviceError
from kerntrace.ring_layout import Geometry

DEFAULT_BUDGET = 1 << 30
DEFAULT_SHARE_OF_FREE = 0.05
STAGING_BYTES = 64 << 20
_SMALLEST_MAIN_RING = 1 << 10
_CONTROL = struct.Struct("<qI4xqI4x")


def choose_geometry(sms: int, slots_per_sm: int, budget: int | None, free_bytes: int) -> Geometry:
    """The largest rings that fit the budget."""
    limit = budget or min(DEFAULT_BUDGET, int(free_bytes * DEFAULT_SHARE_OF_FREE))
    size = ring_layout.MAX_RING_BYTES
    while (geometry := Geometry.with_main_ring(sms, slots_per_sm, size)).ring_bytes > limit:
        if size == _SMALLEST_MAIN_RING:
            source = "the ring size" if budget else "5% of the free device memory"
            needed = -(-geometry.ring_bytes >> 20)
            raise DeviceError(
                f"this GPU's rings need at least {needed} MiB, and {source} is "
                f"{format_size(limit)}; set the ring size to {needed}M or more"
            )
        size //= 2
    if geometry.ring_bytes > free_bytes:
        raise DeviceError(
            f"rings of {format_size(geometry.ring_bytes)} do not fit in the free device memory, "
            f"{format_size(free_bytes)}; choose a smaller ring size"
        )
    return geometry


class Rings:
    """Use it with its device's context current.

    Loaded modules hold the control block's address, so that block and the table are never freed.
    The rings follow them in the address space, and exist only between `open` and `close`.
    """

    def __init__(self, device: int, *, shareable: bool) -> None:
        self.device, self._shareable = device, shareable
        self.copier = Copier()
        self._calibrator = Calibrator(self.copier)
        self.calibration = self._calibrator.measure()
        sms, slots_per_sm = self.calibration.sms, self.calibration.slots_per_sm
        self.device_sms = sms
        self.geometry = Geometry.with_main_ring(sms, slots_per_sm, ring_layout.MAX_RING_BYTES)
        self.table_bytes = self.geometry.slots * ring_layout.ROW_BYTES
        head_bytes = memory.round_up(ring_layout.CONTROL_BYTES + self.table_bytes)
        address = memory.reserve(head_bytes + memory.round_up(call("cuDeviceTotalMem", device)))
        self.control_address = address
        self.table_address = address + ring_layout.CONTROL_BYTES
        self.main_address = address + head_bytes
        self.mappings = [Mapping.allocate(device, address, head_bytes, shareable=shareable)]
        self.copier.clear(address, head_bytes)
        self.copier.wait()
        self.table_copy = PinnedBuffer(ring_layout.CONTROL_BYTES + self.table_bytes)
        self.marks = PinnedBuffer(4 * self.geometry.slots)
        self.staging = PinnedBuffer(STAGING_BYTES)

    def calibrate(self) -> None:
        self.calibration = self._calibrator.measure()

    def open(self, budget: int | None, config: ProbeConfig = DEFAULT_CONFIG, *, on: bool) -> None:
        """Make the rings ready to record. No traced kernel may be running."""
        self.calibrate()
        free_bytes, _ = call("cuMemGetInfo")
        sms = config.sms_with_rings(self.device_sms)
        geometry = choose_geometry(sms, self.geometry.slots_per_sm, budget, free_bytes)
        size = memory.round_up(geometry.ring_bytes)
        rings = Mapping.allocate(self.device, self.main_address, size, shareable=self._shareable)
        self.geometry = geometry
        self.mappings.append(rings)
        self.copier.clear(self.table_address, self.table_bytes)
        self.copier.clear(self.main_address, size)
        self.switch(on=on)

    def switch(self, *, on: bool) -> None:
        """Warps that start from now on record, or do not."""
        geometry, main = self.geometry, self.main_address - self.control_address
        control = (
            main,
            geometry.main_bytes * on,
            main + geometry.side_offset,
            geometry.side_bytes * on,
        )
        self.copier.write(self.control_address, _CONTROL.pack(*control))

    def close(self) -> None:
        """Free the rings. They must be off, with no warp left that started while they were on."""
        self.mappings.pop().free()
