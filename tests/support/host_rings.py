"""Not a GPU: host memory that is laid out like the rings, for the real drain to copy from."""

from types import SimpleNamespace

import numpy as np

from kerntrace.ring_layout import CONTROL_BYTES, ROW_BYTES

BASE = 0x7F12 << 32  # high enough that an address has two words
MAIN_AT = 1 << 16


class HostRings:
    """`memory` starts at BASE. `during_copy` runs before each copy from a ring."""

    def __init__(self, geometry, staging_records=4096):
        self.geometry, self.copier, self.during_copy = geometry, self, lambda: None
        self.control_address, self.table_address = BASE, BASE + CONTROL_BYTES
        self.table_bytes, self.main_address = geometry.slots * ROW_BYTES, BASE + MAIN_AT
        self.memory = np.zeros(1 << 20, np.uint8)
        # As if --sms left half out.
        self.table_copy = self._buffer(1 << 18, CONTROL_BYTES + 2 * self.table_bytes)
        self.marks = self._buffer(3 << 17, 8 * geometry.slots)
        self.staging = self._buffer(1 << 19, 2 * 8 * staging_records)

    def _buffer(self, offset, size):
        return SimpleNamespace(address=BASE + offset, bytes=self.at(BASE + offset, size))

    def at(self, address, size):
        return self.memory[address - BASE :][:size]

    def read(self, host, device, size):
        self.at(host, size)[:] = self.at(device, size)

    def read_rows(self, host, device, width, height, pitch):
        assert host + width * height <= self.staging.address + len(self.staging.bytes)
        if device >= self.main_address:
            self.during_copy()
        for row in range(height):
            self.read(host + row * width, device + row * pitch, width)

    def write_words(self, device, host, count, pitch):
        for row in range(count):
            self.read(device + row * pitch, host + 4 * row, 4)

    def write(self, device, data):
        self.at(device, len(data))[:] = np.frombuffer(data, np.uint8)

    def wait(self):
        pass
