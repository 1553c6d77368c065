"""Each check of a second body finds the fault that it is for, when that fault is planted."""

import re

import pytest

from kerntrace.compiler.sass import assembler, encoding, placement
from kerntrace.compiler.sass.assembler import Added
from kerntrace.compiler.sass.build import probe_cubin
from kerntrace.compiler.sass.encoding import RESULT, REUSE, SOURCES, STALL, WAITS
from kerntrace.compiler.sass.kernel import Callees, KernelPatch
from kerntrace.compiler.sass.listing import read_code
from kerntrace.compiler.sass.operands import numbers_in
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import DeclinedError
from tests.support.cubins import built, listings, small

pytestmark = pytest.mark.usefixtures("remembered_tools")

AUTO = ProbeConfig(auto=Auto.WAITS)
SOURCE = """KERNEL(k) {
    unsigned value = I;
    #pragma unroll 1
    for (int step = 0; step < n; ++step) {
        const unsigned far = in[value];
        __syncthreads();
        value = I % 3 ? value * value + far : far;
    }
    out[I] = value;
}"""


class Tampering:
    """The kernel's second body. A load is under way during the probes round its barrier."""

    def __init__(self):
        ((function, self.code),) = listings(small(SOURCE))
        self.patch = KernelPatch(function, self.code, Callees(0, 0), AUTO)
        self.lines, body = self.patch.body.lines, self.patch.body
        self.copies = [each - body.first for each in body.copies]
        self.barrier, self.load = self.own("BAR"), self.own("LDG")

    def own(self, pattern):
        return next(at for at, each in enumerate(self.code) if re.search(pattern, each.text))

    def added(self, pattern):
        """The first such instruction of the probe before the barrier, or of those that follow."""
        places = range(self.copies[self.barrier - 1] + 1, len(self.lines))
        return next(at for at in places if re.match(pattern, self.lines[at].text))

    def set(self, place, field, value):
        self.lines[place] = self.lines[place]._replace(
            word=field.put(self.lines[place].word, value)
        )

    def rewrite(self, place, text):
        scheduling = self.lines[place].word >> STALL.at << STALL.at
        self.lines[place] = Added(assembler.encode(text) % (1 << STALL.at) | scheduling, text)

    def aim(self, place, goal):
        word = encoding.with_distance(self.lines[place].word, "BRA", 16 * (goal - place - 1))
        self.lines[place] = self.lines[place]._replace(word=word)

    def before_the_barrier(self, text):
        """In place of the probe's store, with all the time that it could need."""
        place = self.copies[self.barrier] - 1
        self.rewrite(place, text)
        self.set(place, SOURCES, 7)
        for each in (place - 1, place):
            self.lines[each] = self.lines[each]._replace(
                word=assembler.stalling(self.lines[each].word, 15)
            )

    def register(self, file, among):
        return f"{file}{next(numbers_in(file, among))}"

    def check(self):
        return self.patch.checked(read_code([self.patch.body.code])[0])


def overwrite_a_live_register(body):
    usage, at = body.patch.usage, body.barrier
    body.before_the_barrier(f"MOV {body.register('R', usage.live[at] & ~usage.held(at))}, 0x0")


def overwrite_a_live_predicate(body):
    usage, at = body.patch.usage, body.barrier
    name = body.register("P", usage.live[at])
    body.before_the_barrier(f"ISETP.NE.AND {name}, PT, RZ, RZ, PT")


def take_a_loads_register(body):
    body.before_the_barrier(f"MOV {body.register('R', body.code[body.load].meaning.writes)}, 0x0")


def take_a_register_that_the_warp_lacks(body):
    body.before_the_barrier(f"MOV R{body.patch.function.registers - 2}, 0x0")


def take_a_uniform_register(body):
    body.before_the_barrier(f"UMOV {body.register('UR', body.code[body.load].meaning.reads)}, 0x0")


def cut_a_stall(body):
    body.set(body.added("CS2R"), STALL, 1)


def start_before_the_kernel_has_settled(body):
    usage, at = body.patch.usage, body.own("EXIT")
    name = body.register("R", usage.unsettled(at))
    body.rewrite(place := body.copies[at - 1] + 1, f"MOV {name}, {name}")
    body.lines[place] = body.lines[place]._replace(
        word=assembler.stalling(body.lines[place].word, 15)
    )


def leave_a_store_under_way(body):
    body.set(body.copies[body.barrier] - 1, SOURCES, 7)


def drop_the_kernels_own_wait(body):
    at = next(at for at, each in enumerate(body.code) if WAITS.of(each.word))
    body.set(body.copies[at], WAITS, 0)


def go_back_to_the_wrong_place(body):
    body.aim(body.patch.body.back - body.patch.body.first + 1, 2 - body.patch.body.first)


def use_a_result_before_it_comes(body):
    body.set(next(at for at, each in enumerate(body.lines) if "SR_VIRTID" in each.text), RESULT, 7)


def change_the_kernels_own(body):
    body.set(body.copies[body.load], encoding.BitField(16, 8), 1)


def change_its_stall(body):
    body.set(body.copies[body.load], STALL, 9)


def misassemble(body):
    body.set(body.added("CS2R"), encoding.BitField(72, 8), 0x50)


def swap_two_instructions(body):
    copies = body.patch.body.copies
    copies[1], copies[2] = copies[2], copies[1]


def loops_end(body):
    return next(at for at, each in enumerate(body.code) if (each.target or at) < at)


def jump_elsewhere(body):
    body.aim(body.copies[loops_end(body)], body.copies[1])


def jump_into_the_first_body(body):
    body.aim(body.copies[loops_end(body)], -5)


def jump_to_the_padding(body):
    body.aim(body.copies[loops_end(body)], len(body.lines) - 1)


def end_the_warp(body):
    body.before_the_barrier("EXIT")


FAULTS = {
    overwrite_a_live_register: r"it overwrites R\d+, which is live",
    overwrite_a_live_predicate: r"it overwrites P\d, which is live",
    take_a_loads_register: r"touches R\d+, which is in use or absent",
    take_a_register_that_the_warp_lacks: r"touches R\d+, which is in use or absent",
    take_a_uniform_register: r"takes the kernel's UR\d+",
    cut_a_stall: "comes too soon",
    start_before_the_kernel_has_settled: "before the kernel's results have settled",
    leave_a_store_under_way: "goes on with a probe under way",
    use_a_result_before_it_comes: "does not wait for a scoreboard",
    change_the_kernels_own: "LDG.* has changed",
    drop_the_kernels_own_wait: "has changed",
    go_back_to_the_wrong_place: "now leads nowhere",
    change_its_stall: "LDG.* has changed",
    misassemble: "SR_GLOBALTIMER..` reads as `CS2R.*SR_CLOCKLO",
    swap_two_instructions: "out of order",
    jump_elsewhere: "now leads elsewhere",
    jump_into_the_first_body: "now leads nowhere",
    jump_to_the_padding: "now leads to a trap",
    end_the_warp: "a probe ends the warp",
}


def test_a_sound_body_passes():
    body = Tampering()
    body.before_the_barrier("NOP")
    assert body.check().code == body.patch.function.code + body.patch.body.code


@pytest.mark.parametrize("plant", FAULTS, ids=lambda plant: plant.__name__)
def test_a_fault_is_found(plant):
    plant(body := Tampering())
    with pytest.raises(DeclinedError, match=FAULTS[plant]):
        body.check()


def test_an_operand_may_not_be_kept_for_reuse_across_a_probe():
    patch, at = next(
        (patch, at)
        for function, code in listings(built("nvrtc"))
        for patch in [KernelPatch(function, code, Callees(0, 0), AUTO)]
        for at in (each.at - 1 for each in patch.plan.timed)
        if REUSE.of(code[at].word)
    )
    place = patch.body.copies[at] - patch.body.first
    patch.body.lines[place] = Added(patch.flow.code[at].word, "")
    with pytest.raises(DeclinedError, match="kept for reuse across a probe"):
        patch.checked(read_code([patch.body.code])[0])


def test_a_kernel_whose_probes_fail_a_check_is_left_untouched(monkeypatch):
    monkeypatch.setattr(placement, "_await_store", lambda *_: None)
    result = probe_cubin(small(SOURCE), ProbeConfig(auto=Auto.WAITS))
    assert (result.kernels, result.image) == ([], result.original)
    assert "a fault in kerntrace; please report it" in result.declined["k"]
