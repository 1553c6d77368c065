"""Runs probes in the warp model, and their records through the real drain and decoder."""

import dataclasses
import itertools
import math

import kerntrace
from kerntrace import ring_layout
from kerntrace.compiler.ptx.instrument import instrument
from kerntrace.compiler.ptx.reader import read_ptx
from kerntrace.config import DEFAULT_CONFIG
from kerntrace.device.drain import Drain
from kerntrace.device.rings import Rings
from kerntrace.device.sieve import Sifted
from kerntrace.recording.format import Checkpoint, KernelInfo, ModuleInfo, SourceInfo
from kerntrace.recording.writer import RecordingWriter
from tests.support.host_rings import HostRings
from tests.support.warp_model import CYCLES_PER_NS, LANE, TrappedError, Warp

GEOMETRY = ring_layout.Geometry(sms=2, slots_per_sm=3, main_bytes=1024, side_bytes=256)
FIRST_KERNEL_ID, GRID_ID = 77, 5
TIMER_ORIGIN = (1 << 57) - 9600  # so that a record's ticks wrap early in each run
_LINK_AT = 1 << 20


class Machine:
    """Every store must be in the running warp's own row of the table, or in its lane's own ring."""

    def __init__(self, rings, link, after_step):
        self.rings, self._link, self.after_step = rings, link, after_step
        self.cycles = self.slot = self.stores = 0

    @property
    def timer_ns(self):
        return (TIMER_ORIGIN + self.cycles // CYCLES_PER_NS) // 32 * 32

    def load(self, address, size):
        if _LINK_AT <= address <= _LINK_AT + len(self._link) - size:
            return int.from_bytes(self._link[address - _LINK_AT :][:size], "little")
        assert self.rings.control_address <= address < self.rings.main_address, "a wild load"
        return int.from_bytes(self.rings.at(address, size), "little")

    def store(self, address, size, value, lane):
        row = self.rings.table_address + self.slot * ring_layout.ROW_BYTES
        main = self.rings.main_address + self.slot * GEOMETRY.main_bytes
        side = self.rings.main_address + GEOMETRY.side_offset
        side += (self.slot * 32 + lane) * GEOMETRY.side_bytes
        own = [(row + ring_layout.IDENTITY_BYTES + 4 * lane, 4)]
        own += [(side, GEOMETRY.side_bytes)] if lane else [(row, ring_layout.IDENTITY_BYTES)]
        if value == ring_layout.STOPPED:
            own.append((self.rings.control_address + ring_layout.TURN_AT, 4))
        if not lane or not value:  # at a warp's start, other lanes help to clear ahead
            own.append((main, GEOMETRY.main_bytes))
        assert any(start <= address <= start + room - size for start, room in own), "a wild store"
        self.rings.write(address, value.to_bytes(size, "little"))
        self.stores += 1


class Launch:
    """The drain runs after every so many instructions or, given nothing, only at the end."""

    def __init__(self, path, kernels, sites, drain_every, state, machine=Machine):
        self.rings, self._path = (rings := HostRings(GEOMETRY)), path
        Rings.switch(rings, on=state != "off")
        slots = GEOMETRY.slots_per_sm if state == "first SM" else GEOMETRY.slots
        link = ring_layout.LINK.pack(rings.control_address, slots, FIRST_KERNEL_ID)
        sizes = dataclasses.astuple(GEOMETRY)
        source = SourceInfo(0, 1, 0, "a model", *sizes, 32, CYCLES_PER_NS * 10**6, TIMER_ORIGIN)
        self._writer = writer = RecordingWriter(path)
        writer.add_source(source)
        infos = [KernelInfo(name, 1, 1, []) for name in kernels]
        writer.add_module(ModuleInfo(FIRST_KERNEL_ID, infos, sites))
        last_kernel = FIRST_KERNEL_ID + len(kernels) - 1
        sifted = Sifted(last_kernel, 0xFFFD) if state == "second SM is kept" else Sifted()
        self._drain, steps = Drain(rings, writer, source, sifted=lambda: sifted), itertools.count(1)
        self._drain.set_marks(on=state.startswith("marked"))
        self._drain.set_turn(0xFFFD if state == "second SM's turn" else 0)
        self._launches_apart = state == "marked, each warp a launch"

        def after_step():
            if drain_every and not next(steps) % drain_every:
                self._drain.flush()

        self.machine = machine(rings, bytes(len(link)) if state == "unlinked" else link, after_step)

    def warps(self, grid, block):
        """One after another, each one's special registers and its number of threads."""
        threads = math.prod(block)
        places = itertools.product(*map(range, grid[::-1]), range(0, threads, 32))
        for number, (z, y, x, first) in enumerate(places):
            self.machine.slot, thread = (number * 5 + 1) % GEOMETRY.slots, LANE + first
            sm, slot_in_sm = divmod(self.machine.slot, GEOMETRY.slots_per_sm)
            special = {"%smid": sm, "%warpid": slot_in_sm, "%nwarpid": GEOMETRY.slots_per_sm}
            special |= {"%gridid": GRID_ID + number * self._launches_apart}
            special |= {"kerntrace_link": _LINK_AT}
            tid = thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])
            shapes = {"ctaid": (x, y, z), "nctaid": grid, "tid": tid, "ntid": block}
            for name, values in shapes.items():
                special |= {f"%{name}.{axis}": values[at] for at, axis in enumerate("xyz")}
            yield special, threads - first
            self.machine.cycles += 200

    def trace(self, *, reads_mbarriers=False):
        self._drain.finish()
        if reads_mbarriers:
            readings, now = self._drain.read_mbarriers(), self._writer.now()
            self._writer.add_checkpoint(Checkpoint(0, now, mbarriers=readings, read_ns=now))
        self._writer.close()
        return kerntrace.load(self._path)


def run_modelled(path, ptx, grid, block, *, config=DEFAULT_CONFIG, drain_every=23, state="on"):
    """Launch the kernel `k`. Return its trace, and the number of stores."""
    result = instrument(read_ptx(ptx), config=config)
    launch = Launch(path, result.kernels, result.sites, drain_every, state)
    module = read_ptx(result.ptx)
    for special, threads in launch.warps(grid, block):
        try:
            Warp(module, launch.machine, special, threads).run("k")
        except TrappedError:
            break
    return launch.trace(), launch.machine.stores
