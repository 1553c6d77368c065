"""A model of one warp, which interprets the PTX that probes are made of.

It is not a GPU, and does not replace the GPU tests. It knows what instructions compute, and nothing
of how ptxas schedules them, of caches, or of other warps. Lanes that have split take turns, the
lowest address first, so they meet again where they can. Registers start with garbage.
"""

import functools
import operator
import re

import numpy as np

from kerntrace.compiler.ptx.reader import StatementKind

LANE = np.arange(32, dtype=np.uint64)
BLOCKED_NS = 3200  # how long a barrier, or each try of an mbarrier, holds the warp up
CYCLES_PER_NS = 2

_BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": np.minimum,
}
_BLOCKING = re.compile(r"bar\.sync|wgmma\.wait_group|mbarrier\.try_wait")
_INERT = re.compile(r"bar\.warp\.sync|wgmma\.mma_async")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


class TrappedError(Exception):
    """The warp has stopped where it was, as at a fault."""


class Warp:
    """`machine` has the clocks and the memory; see tests/support/modelled_run.py."""

    def __init__(self, module, machine, special, threads=32):
        self._functions = {function.name: function for function in module.functions}
        self._machine, self._alive, self._tries = machine, threads > LANE, 0
        self._garbage = np.random.default_rng(0)
        self._special = {"%laneid": LANE, "%lanemask_lt": (np.uint64(1) << LANE) - 1, **special}

    def run(self, name, lanes=True):
        statements = self._functions[name].statements
        labels = {each.text: at for at, each in enumerate(statements) if not each.opcode}
        registers, done = {}, len(statements)
        counter = np.where(self._alive & lanes, 0, done)
        while (at := counter.min()) < done:
            statement, active = statements[at], counter == at
            counter[active] += 1
            if statement.part is not StatementKind.INSTRUCTION:
                continue
            self._registers, self._active = registers, active
            taking = active & (self._read(statement.guard) > 0) if statement.guard else active
            if statement.operation == "bra":
                counter[taking] = labels[statement.text]
            elif statement.operation == "ret":
                counter[taking] = done
            elif statement.operation == "exit":
                self._alive = self._alive & ~taking
            elif statement.operation == "call":
                self.run(statement.text, taking)
            elif taking.any():
                self._execute(statement.opcode, _split(statement.text), taking)
            counter[~self._alive] = done
            self._machine.cycles += 1
            self._machine.after_step()

    def _execute(self, opcode, operands, lanes):
        name, *modifiers = opcode.split(".")
        if name == "trap":
            raise TrappedError
        if name == "nanosleep":
            self._machine.cycles += int(operands[0]) * CYCLES_PER_NS
        elif _BLOCKING.match(opcode):
            self._machine.cycles += BLOCKED_NS * CYCLES_PER_NS
            if name == "mbarrier":  # every third try succeeds
                self._tries += 1
                self._write(operands[0], 1, LANE * 0 + (self._tries % 3 == 0), lanes)
        elif name in ("ld", "st"):
            self._access(name, _bits(modifiers[-1]) // 8, operands, lanes)
        elif not _INERT.match(opcode):
            bits = _bits(modifiers[0] if name == "cvt" else modifiers[-1])
            inputs = [self._read(each, _bits(modifiers[-1])) for each in operands[1:]]
            if "wide" in modifiers:
                bits, inputs[2] = 64, self._read(operands[3])
            self._write(operands[0], bits, self._compute(name, modifiers, inputs, lanes), lanes)

    def _compute(self, name, modifiers, inputs, lanes):
        match name, inputs:
            case "mov" | "cvt", [a]:
                return a
            case _, [a, b] if name in _BINARY:
                return _BINARY[name](a, b)
            case "mad", [a, b, c]:
                return a * b + c
            case "selp", [a, b, chooses]:
                return np.where(chooses, a, b)
            case "popc", [a]:
                return np.bitwise_count(a)
            case "setp", [a, b, *other]:
                result = getattr(operator, modifiers[0])(a, b)
                return _BINARY[modifiers[1]](result, other[0] > 0) if other else result
            case "lop3", [a, b, c, table]:
                rows = (row for row in range(8) if int(table[0]) >> row & 1)
                terms = (
                    (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                    for row in rows
                )
                return functools.reduce(operator.or_, terms)
            case "activemask", []:
                return LANE * 0 + _as_mask(self._active)
            case "vote", [votes, members]:
                assert members[lanes][0] == _as_mask(lanes), "a vote that some lanes never join"
                return LANE * 0 + _as_mask(lanes & (votes > 0))
            case "shfl", [values, source, _, _]:
                assert (lanes == self._alive).all(), "a shuffle that some lanes never join"
                return values[source]
        raise NotImplementedError(f"the model lacks {name}; add it")

    def _access(self, name, size, operands, lanes):
        place, data = operands[::-1] if name == "ld" else operands
        base, _, offset = place.strip("[]").partition("+")
        addresses, parts = self._read(base), _split(data.strip("{}"))
        for lane in np.flatnonzero(lanes).tolist():
            address = int(addresses[lane]) + int(offset or 0)
            assert address % (size * len(parts)) == 0, "a misaligned access"
            for index, part in enumerate(parts):
                if name == "ld":
                    value = self._machine.load(address + index * size, size)
                    self._write(part, 8 * size, LANE * 0 + value, lane == LANE)
                else:
                    value = int(self._read(part, 8 * size)[lane])
                    self._machine.store(address + index * size, size, value, lane)

    def _read(self, text, bits=64):
        if text.startswith("!"):
            return self._read(text[1:]) ^ 1
        if text.startswith("{"):
            low, high = (self._read(each, 32) for each in _split(text[1:-1]))
            return low | high << 32
        clocks = {"%clock": self._machine.cycles, "%globaltimer": self._machine.timer_ns}
        if text in clocks or text in self._special:
            value = LANE * 0 + (clocks | self._special)[text]
        elif text.startswith("%"):
            is_predicate = re.search(r"(%p\d|_p|_on|_leader|_zero|_waiting)$", text)
            if text not in self._registers:
                limit = 2 if is_predicate else 1 << 32
                self._registers[text] = self._garbage.integers(limit, size=32, dtype=np.uint64)
            value = self._registers[text]
        else:
            value = LANE * 0 + int(text, 0) % (1 << 64)
        return value & (1 << bits) - 1

    def _write(self, text, bits, value, lanes):
        if text.startswith("{"):
            for shift, part in zip((0, 32), _split(text[1:-1]), strict=True):
                self._write(part, 32, value >> shift, lanes)
        else:
            value = value.astype(np.uint64) & (1 << bits) - 1
            self._registers[text] = np.where(lanes, value, self._read(text))


@functools.cache
def _split(operands):
    return [each.strip() for each in _OPERAND.findall(operands)]


def _bits(type_name):
    return 1 if type_name == "pred" else int(type_name[1:])


def _as_mask(lanes):
    return int((np.uint64(1) << LANE)[lanes].sum())
