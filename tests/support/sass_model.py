"""A model of one warp that runs machine code, to compare a kernel's two bodies.

It is not a GPU, and does not replace the GPU tests. Probes' instructions compute what they should.
The kernel's own compute a hash of all that they read, so any kernel runs, along paths chosen at
random, and any value that a probe disturbs changes all that follows. A slow instruction finishes as
late as its scoreboard allows. Parts of a split warp take turns only where they could meet.
"""

import functools
import math
import re
import zlib
from collections import defaultdict

import numpy as np

from kerntrace import ring_layout
from kerntrace.compiler.sass.attributes import jump_tables
from kerntrace.compiler.sass.cubin import CubinFile
from kerntrace.compiler.sass.encoding import DEFER_BLOCKING, RESULT, SOURCES, STALL
from kerntrace.compiler.sass.latency import read_late
from kerntrace.compiler.sass.listing import read_code
from kerntrace.compiler.sass.operands import FIXED_LATENCY, registers, spelled
from kerntrace.compiler.sass.usage import awaited_by
from tests.support.host_rings import BASE
from tests.support.modelled_run import FIRST_KERNEL_ID, GEOMETRY, Launch, Machine
from tests.support.warp_model import BLOCKED_NS, CYCLES_PER_NS, LANE

LOAD_NS = 1600
TRIES = 3  # of an mbarrier, until one succeeds
_MAX_STEPS = 4000
_WORD, _NONE = np.uint64(0xFFFFFFFF), 7
_BLOCKING = re.compile(r"BAR\.(SYNC|RED)|UCGABAR_WAIT|WARPGROUP\.DEPBAR|ACQBULK")
_SLOW = re.compile(r"\b(LD|LDG|LDL|ATOMG?|LDGDEPBAR|UTMACMDFLUSH)\b")
_CALLEES_OWN = registers("R", 3, 13) | registers("UR", 4, 32)


class SharedRingMachine(Machine):
    """Every lane writes where lane 0 would, or in the row's padding if its warp is switched off.

    A warp that --sms leaves out has no slot of its own, and takes the first row's padding.
    """

    def _is_padding(self, address, size):
        row, offset = divmod(address - self.rings.table_address, ring_layout.ROW_BYTES)
        return row in (0, self.slot) and size <= ring_layout.MARK_AT - offset <= 12

    def store(self, address, size, value, lane):
        if not self._is_padding(address, size):
            super().store(address, size, value, 0)

    def store_by_lanes(self, records):
        kept = [each for each in records if not self._is_padding(each[0], 8)]
        assert len(dict(kept)) == len(kept), "lanes store different values"
        for address, value in kept:
            assert address % 8 == 0, "a misaligned access"
            self.store(address, 8, value, 0)


@functools.cache
def _names(chosen):
    return spelled(chosen).split(", ") if chosen else []


def _mix(one, other):
    mixed = (one ^ other) * np.uint64(0x9E3779B97F4A7C15)
    return mixed ^ mixed >> np.uint64(29)


class SassWarp:
    """`own` gives, for each place in the code that is the kernel's, its index in the first body."""

    others_record = False  # what the rest of its block says at a probe's barrier
    tries = TRIES

    def __init__(self, function, code, own, machine, special, threads, diverges, first=None):
        self._function, self._code, self._own = function, code, own
        self._first = first or code
        self._machine, self._special, self._diverges = machine, special, diverges
        self._values = defaultdict(lambda: LANE * 0 + 0xBADC0DE)
        self._defined = defaultdict(lambda: LANE > 32)  # by the kernel, which reads the rest as 0
        self._under_way = defaultdict(list)  # for each register: scoreboard, lanes, is it a result
        self._ready, self._deferred, self._tries = defaultdict(int), 0, 0
        self._calls, self._probes_predicates = [[] for _ in LANE], set()
        self._stops_at = math.inf  # a barrier stops its warp some cycles after it is issued
        self._being_stored = {}  # by a probe: each register's scoreboard
        self._parts = [(0, threads > LANE)]
        self._seed = zlib.crc32(repr(special).encode())
        self._is_reading = False  # an mbarrier, so that its lanes may store different values
        self.last_try = None  # the address and the phase of its last lane
        self.steps = []  # each of the kernel's instructions, its lanes, and a hash of its inputs

    def mbarrier_at(self, address):
        return _mix(address, np.uint64(len(self.steps)))

    def run(self):
        """Say whether it came to its end."""
        parked = {}
        while (self._parts or parked) and len(self.steps) < _MAX_STEPS:
            if not self._parts:
                at = min(parked, key=self._own.get)
                self._parts = self._step(at, parked.pop(at))
                continue
            at, lanes = self._parts.pop()
            if at in self._own and self._code[at].meaning.operation in ("BSYNC", "WARPSYNC"):
                parked[at] = parked.get(at, False) | lanes
            else:
                self._parts += self._step(at, lanes)
        return not (self._parts or parked)

    def _step(self, at, active):
        instruction, machine = self._code[at], self._machine
        meaning, self._active = instruction.meaning, active
        self._await(awaited_by(instruction, fully=True))
        if machine.cycles >= self._stops_at:
            self._stop_if_due()
        if at in self._own:
            self._probes_predicates.clear()
            self._is_reading = False
        lanes = active & self._holds(meaning.guard or "PT")
        if meaning.operation in ("BRA", "EXIT"):
            for operand in (each for each in meaning.operands if "P" in each):
                lanes = lanes & self._holds(operand)
        if at in self._own:
            parts = self._run_own(at, instruction, lanes)
        elif meaning.operation in ("BRA", "EXIT"):
            assert not lanes.any() or (lanes == active).all(), "a probe splits the warp"
            parts = self._jump(at, instruction.target, lanes)
        else:
            self._run_probe(instruction, lanes)
            parts = [(at + 1, active)]
        machine.cycles += STALL.of(instruction.word)
        machine.after_step()
        return [(place, each) for place, each in parts if each.any()]

    def _jump(self, at, target, lanes):
        return [(at + 1, self._active & ~lanes), *([] if target is None else [(target, lanes)])]

    def _holds(self, predicate):
        name = predicate.lstrip("!")
        value = LANE * 0 + 1 if name.endswith("PT") else self._values[name]
        if not name.endswith("PT") and name not in self._probes_predicates:
            value = value * self._defined[name]
        return (value & np.uint64(1) > 0) == (name == predicate)

    def _await(self, scoreboards):
        for board in (each for each in range(6) if scoreboards >> each & 1):
            self._machine.cycles = max(self._machine.cycles, self._ready[board])
            self._being_stored = {k: v for k, v in self._being_stored.items() if v != board}
            for uses in self._under_way.values():
                uses[:] = [each for each in uses if each[0] != board]

    def _begin(self, instruction, lanes, nanoseconds=0, is_own=False):
        meaning, word = instruction.meaning, instruction.word
        if meaning.operation in FIXED_LATENCY:
            return
        result, sources = RESULT.of(word), SOURCES.of(word)
        for name in _names(meaning.sources if is_own else read_late(meaning) & meaning.sources):
            self._under_way[name].append([result if sources == _NONE else sources, lanes, False])
        for name in _names(meaning.writes):
            # A generic atomic's predicate comes as its sources are read.
            is_early = result == _NONE and name.startswith("P")
            self._under_way[name].append([sources if is_early else result, lanes, True])
        board = result if meaning.writes else min(result, sources)
        ready = self._machine.cycles + nanoseconds * CYCLES_PER_NS
        self._ready[board] = max(self._ready[board], ready)

    def _set(self, name, value, lanes):
        if name.startswith("U") and lanes.any():
            value, lanes = (LANE * 0 + value)[lanes][0], LANE < 32
        self._values[name] = np.where(lanes, value & _WORD, self._values[name])
        return lanes

    def _stop_if_due(self):
        self._machine.cycles, self._deferred = self._machine.cycles + self._deferred, 0

    # The kernel's own instructions

    def _run_own(self, at, instruction, lanes):
        meaning, index, text = instruction.meaning, self._own[at], instruction.text
        self._stop_if_due()
        value = LANE * (self._diverges and meaning.operation == "S2R") + self._seed
        value = _mix(value, np.uint64(len(self.steps)))
        for name in _names(meaning.reads):
            value = _mix(value, self._values[name] * self._defined[name])
            for use in self._under_way[name]:  # ptxas knows that such a result is there
                use[1] = use[1] & ~lanes if use[2] and use[0] == _NONE else use[1]
        self.steps.append((index, lanes.tobytes(), hash(value[lanes].tobytes())))
        is_try = "PHASECHK" in meaning.modifiers and lanes.any()
        self._tries += is_try
        if is_try:
            self.last_try = [int(self._sum(each)[lanes][-1]) for each in meaning.operands[1:]]
        written = _CALLEES_OWN if "CALL.ABS" in text else meaning.writes
        for number, name in enumerate(_names(written)):
            result = _mix(value, np.uint64(number)) >> np.uint64(7)
            result = LANE * 0 + (self._tries % self.tries == 0) if is_try else result
            assert name not in self._being_stored, f"{text}: a probe is still storing {name}"
            self._defined[name] = self._defined[name] | self._set(name, result, lanes)
            for use in self._under_way[name]:  # and that this register is no longer needed
                use[1] = use[1] & ~lanes
            self._under_way[name] = [use for use in self._under_way[name] if use[1].any()]
        slow = BLOCKED_NS if is_try else LOAD_NS if _SLOW.search(text) and lanes.any() else 0
        self._begin(instruction, lanes, slow, is_own=True)
        if _BLOCKING.search(text) and lanes.any():
            self._deferred = BLOCKED_NS * CYCLES_PER_NS
            self._stops_at = self._machine.cycles + 6 * (meaning.operation == "BAR")
            if meaning.operation == "BAR" and DEFER_BLOCKING.of(instruction.word):
                self._stops_at = math.inf
        return self._go_on(at, instruction, lanes, value)

    def _go_on(self, at, instruction, lanes, value):
        meaning, index, target = instruction.meaning, self._own[at], instruction.target
        operation, starts = meaning.operation, [each // 16 for each in self._function.subroutines]
        if operation == "BRA" and meaning.modifiers:  # such as "if the warp is split"
            lanes = lanes & (len(self.steps) % 3 == 0)
        if operation in ("BRA", "EXIT"):
            return self._jump(at, target, lanes)
        if operation not in ("BRX", "CALL", "RET") or target is None:
            return [(at + 1, self._active)]
        tables, parts = jump_tables(self._function.attributes), defaultdict(lambda: LANE > 32)
        for lane in np.flatnonzero(lanes):
            if operation == "RET":
                offset = self._calls[lane].pop()
            elif operation == "BRX":
                offset = tables[index * 16][int(value[lane]) % len(tables[index * 16])] // 16
            else:
                offset = starts[int(value[lane]) % len(starts)] if meaning.operands else 0
                if meaning.operands or self._first[index].target in starts:
                    self._calls[lane].append(index + 1)
            parts[target + offset] = parts[target + offset] | (lane == LANE)
        return [(at + 1, self._active & ~lanes), *parts.items()]

    # The probes' instructions

    def _run_probe(self, instruction, lanes):
        meaning, operands = instruction.meaning, instruction.meaning.operands
        for name in _names(meaning.reads | meaning.writes):
            for _, held, is_result in self._under_way[name]:
                clashes = is_result or name in _names(meaning.writes)
                assert not (clashes and (held & lanes).any()), f"{instruction.text}: {name} is busy"
        if meaning.operation == "BAR":
            self._votes = self._holds(operands[1]) | self.others_record
            return
        if meaning.operation == "STG" and not operands[0].startswith("[RZ"):
            offset, base = re.fullmatch(r"\[(R\d+)\.U32\+(UR\d+)\]", operands[0]).groups()
            addresses = (self._read(base, wide=True) + self._read(offset))[lanes].tolist()
            values = self._read(operands[1], wide=True)[lanes].tolist()
            self._machine.store_by_lanes(set(zip(addresses, values, strict=True)))
        elif meaning.operation == "STG":
            for word, name in enumerate(_names(meaning.sources & registers("R"))):
                values = self._values[name][lanes].tolist()[-1 if self._is_reading else 0 :]
                for value in set(values):
                    assert value == values[0], "lanes store different values"
                    self._machine.store(self._address(operands[0], meaning) + 4 * word, 4, value, 0)
        elif meaning.operation != "NOP":
            result = LANE * 0 + self._compute(meaning, lanes)
            for word, name in enumerate(_names(meaning.writes)):
                self._set(name, result >> np.uint64(32 * word), lanes)
                self._probes_predicates |= {name} if not meaning.guard else set()
                if meaning.guard and name.startswith("P"):
                    self._defined[name] = self._defined[name] | lanes
        if meaning.operation == "STG":
            stored = _names(meaning.sources & registers("R"))
            self._being_stored |= dict.fromkeys(stored, SOURCES.of(instruction.word))
        self._begin(instruction, lanes)

    def _address(self, operand, meaning):
        number, offset = re.fullmatch(r"\[RZ\.U32\+UR(\d+)(?:\+(\S+))?\]", operand).groups()
        address = int(self._read(f"UR{number}", wide=True)[0]) + int(offset or "0", 16)
        size = int(meaning.modifiers[-1]) // 8 if meaning.modifiers[-1].isdigit() else 4
        assert address % size == 0, "a misaligned access"
        return address

    def _sum(self, operand):
        return sum(map(self._read, operand.strip("[]").split("+"))) & _WORD

    def _read(self, operand, wide=False):
        if found := re.fullmatch(r"(U?R)(\d+)", operand):
            high = self._values[f"{found[1]}{int(found[2]) + 1}"] if wide else LANE * 0
            return self._values[operand] | high << np.uint64(32)
        if operand.startswith("-UR"):
            return -self._read(operand[1:])
        if operand.startswith(("SR_", "c[")):
            return LANE * 0 + self._fixed(operand)
        if "P" in operand:
            return self._holds(operand)
        return LANE * 0 + (0 if operand.endswith("Z") else int(operand, 16) & 0xFFFFFFFF)

    def _fixed(self, name):
        special, machine = self._special, self._machine
        if found := re.fullmatch(r"SR_(TID|CTAID)\.(.)", name):
            return special[f"%{found[1]}.{found[2]}".lower()]
        return {
            "SR_GLOBALTIMERLO": machine.timer_ns,
            "SR_GLOBALTIMERHI": machine.timer_ns >> 32,
            "SR_CLOCKLO": machine.cycles & 0xFFFFFFFF,
            "SR_VIRTUALSMID": special["%smid"],
            "SR_VIRTID": special["%warpid"] << 8 | 0xFFFF80FF,
            "SR_VIRTCFG": special["%nwarpid"] << 8 | 0xFFFF00FF,
            "c[0x0][0x0]": special["%ntid.x"],
            "c[0x0][0x4]": special["%ntid.y"],
            "c[0x0][0x8]": special["%ntid.z"],
            "c[0x0][0xc]": special["%nctaid.x"],
            "c[0x0][0x10]": special["%nctaid.y"],
            "SR_LANEID": LANE,
            "c[0x0][0x30]": special["%gridid"],
        }[name]

    def _compute(self, meaning, lanes):
        name = ".".join((meaning.operation.removeprefix("U"), *meaning.modifiers))
        if meaning.operation == "LDG":
            size = 4 * len(_names(meaning.writes))
            address = self._address(meaning.operands[1], meaning)
            return self._machine.load(address, size) if lanes.any() else 0
        if meaning.operation == "B2R":
            return self._votes
        if name == "SYNCS.LD.64":
            self._is_reading = True
            return self.mbarrier_at(self._sum(meaning.operands[1]))
        inputs = list(map(self._read, meaning.operands[1:]))
        match name, inputs:
            case "MOV" | "S2R" | "CS2R" | "CS2R.32" | "LDC", [a]:
                return a
            case "R2UR", [a]:
                return a
            case "IADD3", [a, b, c]:
                return a + b + c
            case "IMAD" | "IMAD.SHL.U32", [a, b, c]:
                return a * b + c
            case "IMAD.WIDE.U32", [a, b, _]:
                return a * b + self._read(meaning.operands[-1], wide=True)
            case "LEA", [a, b, shift]:
                return (a << shift) + b
            case "SHF.R.U64", [low, shift, high]:
                return (high << np.uint64(32) | low) >> shift
            case "SHF.R.U32.HI", [_, shift, high]:
                return high >> shift
            case "BMSK", [first, count]:
                return (np.uint64(1) << count) - 1 << first
            case "POPC", [a]:
                return np.bitwise_count(a).astype(np.uint64)
            case "VIMNMX.U32", [a, b, is_least]:
                return np.where(is_least, np.minimum(a, b), np.maximum(a, b))
            case "VIMNMX", [a, b, is_least]:
                is_less = a.astype(np.int32) < b.astype(np.int32)
                return np.where(is_less == is_least, a, b)
            case "LOP3.LUT", [a, b, c, table, _]:
                terms = (
                    (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                    for row in range(8)
                    if int(table[0]) >> row & 1
                )
                return functools.reduce(np.bitwise_or, terms)
            case "PLOP3.LUT", [_, a, b, c, table, _] if table[0] == 0x80:
                return a & b & c
            case "VOTEU.ANY", [_, votes]:
                return sum(1 << int(lane) for lane in np.flatnonzero(lanes & votes))
            case "ISETP.EQ.AND", [_, a, b, also]:
                return (a == b) & also
            case "ISETP.NE.AND", [_, a, b, also]:
                return (a != b) & also
            case "ISETP.LE.U32.OR", [_, a, b, other]:
                return (a <= b) | other
            case "ISETP.LT.U32.AND", [_, a, b, also]:
                return (a < b) & also
        raise NotImplementedError(f"the model lacks {name}; add it")


class ModelledCubin:
    """A probed cubin, linked to the model's rings."""

    def __init__(self, probed, slots=GEOMETRY.slots):
        self.kernels = {each.report.symbol: each for each in probed.kernels}
        linked = probed.linked(BASE, slots, dict.fromkeys(self.kernels, FIRST_KERNEL_ID))
        self._functions, self._code = {}, {}
        for body, image in {"first": probed.original, "second": linked}.items():
            functions = [each for each in CubinFile(image).functions if each.symbol in self.kernels]
            for function, code in zip(
                functions, read_code([each.code for each in functions]), strict=True
            ):
                self._functions.setdefault(function.symbol, function)
                self._code[function.symbol, body] = code

    def run(self, path, name, grid, block, *, diverges=False, drain_every=997, state="on"):
        """Run both bodies, and check that the kernel did the same in each.

        Return the trace, and the index of each instruction that each warp ran. A warp that has not
        ended after some thousands of steps is left out beforehand.
        """
        kernel, function = self.kernels[name], self._functions[name]
        launch = Launch(path, [name], kernel.sites, drain_every, state, SharedRingMachine)
        first, second = self._code[name, "first"], self._code[name, "second"]
        own, paths = {place: at for at, place in enumerate(kernel.copies)}, []
        if second[kernel.back].text == first[0].text:
            own |= {kernel.back: 0} | {at: at for at in range(1, len(first))}
        bare = Machine(None, b"", lambda: None)
        for warp in launch.warps(grid, block):
            plain = SassWarp(
                function, first, {at: at for at in range(len(first))}, bare, *warp, diverges
            )
            if plain.run():
                probed = SassWarp(function, second, own, launch.machine, *warp, diverges, first)
                assert probed.run()
                # The last lanes of a warp that records leave by the probe's exit.
                assert len(plain.steps) - len(probed.steps) in (0, 1)
                for ours, theirs in zip(probed.steps, plain.steps, strict=False):
                    assert ours == theirs, f"`{first[ours[0]].text}` at {ours[0] * 16:#x} differs"
                paths.append(
                    [(at, np.frombuffer(lanes, bool).sum()) for at, lanes, _ in plain.steps]
                )
        return launch.trace(), paths, launch.machine.stores

    def hang(self, path, name, block):
        """Leave a block's warps wherever they are after some thousands of steps, and give them."""
        kernel, function = self.kernels[name], self._functions[name]
        launch = Launch(path, [name], kernel.sites, 997, "on", SharedRingMachine)
        first, second = self._code[name, "first"], self._code[name, "second"]
        own, warps = {place: at for at, place in enumerate(kernel.copies)}, []
        for warp in launch.warps((1, 1, 1), block):
            warps.append(SassWarp(function, second, own, launch.machine, *warp, True, first))
            assert not warps[-1].run()
        return launch.trace(reads_mbarriers=True), warps
