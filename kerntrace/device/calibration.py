"""Measures what the driver does not report about a device."""

from __future__ import annotations

import ctypes
import time
from dataclasses import dataclass

from kerntrace.common.files import INSTRUMENT_DIR
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.device.driver import call
from kerntrace.device.memory import Copier, PinnedBuffer

_STEP, _LEAST_LEAD, _TIMER, _HOST = 2, 3, 8, 16  # places in the box of calibrate.ptx
_PATIENCE_NS = 20_000_000  # on a busy GPU, the kernel waits for its turn
_GOOD_ERROR_NS, _TRIES = 2500, 4


@dataclass(frozen=True)
class Calibration:
    sms: int
    slots_per_sm: int
    timer_step_ns: int
    host_ns: int  # when it was made
    timer_lead_ns: int  # %globaltimer less the host's clock
    error_ns: int  # the most that this lead can be wrong by


class Calibrator:
    def __init__(self, copier: Copier) -> None:
        module = call("cuModuleLoadData", (INSTRUMENT_DIR / "calibrate.ptx").read_bytes() + b"\0")
        self._kernel = call("cuModuleGetFunction", module, b"calibrate")
        self._copier, self._box = copier, PinnedBuffer(256)

    def measure(self) -> Calibration:
        tries = [self._exchange_clocks()]
        while tries[-1].error_ns > _GOOD_ERROR_NS and len(tries) < _TRIES:
            tries.append(self._exchange_clocks())
        return min(tries, key=lambda each: each.error_ns)

    def _exchange_clocks(self) -> Calibration:
        """A time that has been read is in the past, so each side bounds the lead from one end."""
        box = self._box.bytes.data.cast("B").cast("q")
        box[_STEP] = box[_TIMER] = 0
        box[_HOST] = now = host_clock_ns()
        arguments = (self._box.address,), (ctypes.c_void_p,)
        call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, self._copier.stream, arguments, 0)
        deadline, low = now + _PATIENCE_NS, -(1 << 63)
        read_clock, clock = time.clock_gettime_ns, time.CLOCK_BOOTTIME
        while not box[_STEP] and now < deadline:
            timer = box[_TIMER]
            box[_HOST] = now = read_clock(clock)
            if timer and timer - now > low:
                low = timer - now
        self._copier.wait()
        now = host_clock_ns()
        low, high = max(low, box[_TIMER] - now), box[_LEAST_LEAD] + box[_STEP]
        return Calibration(box[0], box[1], box[_STEP], now, (low + high) // 2, abs(high - low) // 2)
