"""The fewest cycles between two of the probes' instructions at which the second still works.

NVIDIA does not publish these. Each pair runs at every distance, on warps that have a scheduler to
themselves and on a full SM. `python -m benchmarks.hazards FILE` writes tests/data/hazards.json.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

from kerntrace.compiler.ptx.build import build_untraced, standalone_source
from kerntrace.compiler.sass import encoding
from kerntrace.compiler.sass.assembler import Added, assemble, control, encode, idle, stalling
from kerntrace.compiler.sass.cubin import CubinFile, NewCode

SAFE = 30
DISTANCES = (*range(1, 16), SAFE)
HOST = """extern "C" __global__ void k(unsigned* out) {
    unsigned held[24];
    for (int at = 0; at < 24; ++at) held[at] = ((volatile unsigned*)out)[at];
    for (int at = 0; at < 24; ++at) ((volatile unsigned*)out)[at] = held[23 - at];
}"""
# `d` is the register that each writes, and `s` the one that it reads.
UNIFORM = [
    "UIADD3 UR{d}, UR{s}, 0x8, URZ",
    "UIMAD UR{d}, UR{s}, 0x3, URZ",
    "UIMAD UR{d}, UR30, 0x3, UR{s}",
    "UIMAD.WIDE.U32 UR{d}, UR{s}, 0x5, UR30",
    "ULOP3.LUT UR{d}, UR{s}, 0x6, URZ, 0x3c, !UPT",
    "ULEA UR{d}, UR{s}, 0x1, 0x2",
    "USHF.R.U32.HI UR{d}, URZ, 0x1, UR{s}",
    "UPOPC UR{d}, UR{s}",
    "UBMSK UR{d}, URZ, UR{s}",
]
ORDINARY = [
    "MOV R{d}, R{s}",
    "IADD3 R{d}, R{s}, 0x8, RZ",
    "IMAD R{d}, R{s}, 0x3, RZ",
    "LOP3.LUT R{d}, R{s}, 0x6, RZ, 0x3c, !PT",
    "SHF.R.U64 R{d}, R{s}, 0x1, RZ",
    "VIMNMX.U32 R{d}, R{s}, 0x7fff, PT",
]
FROM_UNIFORM = ["MOV R{d}, UR{s}", "IADD3 R{d}, RZ, UR{s}, RZ", "IMAD R{d}, R20, UR{s}, RZ"]
TO_UNIFORM, STORE = "R2UR UR{d}, R{s}", "STG.E [RZ.U32+UR44], R{s}"
WRITERS = {
    "UR": [
        *UNIFORM,
        TO_UNIFORM,
        "UMOV UR{d}, 0x1d",
        "ULDC UR{d}, c[0x0][0x4]",
        "VOTEU.ANY UR{d}, UPT, PT",
    ],
    "R": [*ORDINARY, *FROM_UNIFORM, "CS2R R{d}, SR_GLOBALTIMERLO", "CS2R.32 R{d}, SR_CLOCKLO"],
}
READERS = {"UR": UNIFORM + FROM_UNIFORM, "R": [*ORDINARY, TO_UNIFORM, STORE]}
AIMS = "UIADD3 UR44, UR46, URZ, URZ", "ULOP3.LUT UR44, UR46, URZ, URZ, 0xf0, !UPT", "R2UR UR44, R22"
AIMS += ("UIMAD.WIDE.U32 UR44, UR30, URZ, UR46",)


def pairs():
    """Each pair, the register that shows whether it worked, and where its store first points."""
    for file in ("UR", "R"):
        for writer, reader in itertools.product(WRITERS[file], READERS[file]):
            both = writer.format(d=10, s=14), reader.format(d=12, s=10)
            result = "" if reader == STORE else both[1].split()[1].rstrip(",")
            yield *both, result, "UR46"
            if result:
                yield both[1], both[0], result, "UR46"
        for first, second in itertools.permutations(WRITERS[file], 2):
            yield first.format(d=10, s=14), second.format(d=10, s=16), f"{file}10", "UR46"
    for aim in AIMS:
        yield aim, STORE.format(s=14), "", "UR40"
        yield STORE.format(s=14), aim.replace("UR46", "UR40").replace("R22", "R23"), "", "UR46"
    for user, result in (("@P1 MOV R12, R14", "R12"), ("VOTEU.ANY UR12, UPT, P1", "UR12")):
        yield "ISETP.NE.AND P1, PT, R14, RZ, PT", user, result, "UR46"


def trial(number, first, second, result, aim, distance):
    """It runs three times, so that fetching it does not keep the two apart."""
    slot = 4 * (number + 1)
    fresh = [
        f"MOV R{at}, {value}"
        for at, value in ((10, "0xb"), (12, "0x0"), (14, "0x19"), (16, "0x13"))
    ]
    fresh += [f"UMOV UR{at}, {value}" for at, value in ((10, "0xb"), (14, "0x19"), (16, "0x13"))]
    fresh += [
        f"UIADD3 UR46, UR40, {slot:#x}, URZ",
        "MOV R22, UR46",
        f"UIADD3 UR44, {aim}, URZ, URZ",
    ]
    fresh += ["ISETP.NE.AND P1, PT, RZ, RZ, PT", "STG.E [RZ.U32+UR46], RZ"]
    code = slowly(fresh)
    is_store = first.startswith("STG")
    word = encoding.SOURCES.put(encode(first), 0) if is_store else encode(first)
    code += [Added(stalling(word, min(distance, 15)), first), *idle(max(distance - 15, 0))]
    last = ["MOV R18, " + result, "STG.E [RZ.U32+UR46], R18"] if result else []
    code += slowly([second, *last, "IADD3 R21, R21, -0x1, RZ", "ISETP.NE.AND P0, PT, R21, RZ, PT"])
    back = encoding.with_distance(control("@P0 BRA").word, "BRA", -16 * (len(code) + 1))
    return [*slowly(["MOV R21, 0x3"]), *code, Added(back, "")]


def slowly(lines):
    code = []
    for line in lines:
        first, *_ = assemble([line], [0])
        code += [first._replace(word=stalling(first.word, 15)), *idle(5, waits=1)]
    return code


def cubin(trials):
    """Each warp has a row of words: one that is spare, and one for each trial."""
    start = ["ULDC UR40, c[0x0][0x210]", "ULDC UR41, c[0x0][0x214]", "S2R R0, SR_TID.X"]
    start += ["SHF.R.U32.HI R0, RZ, 0x5, R0", "R2UR UR30, R0"]
    start += [f"UIMAD.WIDE.U32 UR40, UR30, {4 * (len(trials) + 1):#x}, UR40", "MOV R23, UR40"]
    start += [f"UIADD3 UR{at}, UR41, URZ, URZ" for at in (45, 47)]
    start += ["UMOV UR30, 0x2", "UMOV UR31, 0x0", "MOV R20, 0x3"]
    lines = slowly(start) + [each for at, one in enumerate(trials) for each in trial(at, *one)]
    lines += [control("EXIT")] * (16 - len(lines) % 8)
    host = CubinFile(build_untraced(standalone_source(HOST, "sm_90", (), None))[1].image)
    (function,) = host.functions
    code = encoding.to_code(each.word for each in lines)
    return host.with_code({function.section: NewCode(code, [], [])})


def least_distances(chosen):
    import cupy

    trials = [(*pair, distance) for pair in chosen for distance in DISTANCES]
    module = cupy.cuda.function.Module()
    module.load(cubin(trials))
    rows = []
    for warps in (1, 4, 32):
        out = cupy.zeros((warps, len(trials) + 1), np.uint32)
        module.get_function("k")((1,), (32 * warps,), (out,))
        rows.append(out.get()[:, 1:])
    results = np.concatenate(rows).reshape(-1, len(chosen), len(DISTANCES))
    for at, (first, second, *_) in enumerate(chosen):
        seen = results[:, at]
        # A clock's value differs each time, but it is all but never as small as the others here.
        is_clock = "CS2R" in first + second and seen[0, -1] > 0xFF
        wrong = seen <= 0xFF if is_clock else seen != seen[0, -1]
        yield first, second, max(itertools.compress(DISTANCES, wrong.any(axis=0)), default=0) + 1


if __name__ == "__main__":
    every = list(pairs())
    found = [
        row for at in range(0, len(every), 100) for row in least_distances(every[at : at + 100])
    ]
    Path(sys.argv[1]).write_text("[\n" + ",\n".join(map(json.dumps, found)) + "\n]\n")
