"""Damages cubins and fatbins at random.

`python -m tests.support.damaging SECONDS` puts such files through all of the machine-code route.
"""

import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

from kerntrace.compiler.sass.cubin import CubinFile, NewCode
from kerntrace.compiler.sass.fatbin import FATBIN_MAGIC, read_fatbin
from kerntrace.compiler.sass.files import probe_file
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import BinaryError
from tests.support.cubins import CORPUS, by_nvcc

_EDGES = 0, 1, 2, 16, 0x7F, 0xFF, 0xFFFF, 1 << 31, (1 << 32) - 1, 1 << 63, (1 << 64) - 1


def damage(data, chance):
    """The tables are at either end of a file, so most of the damage goes there."""
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 8))):
        width, reach = chance.choice((1, 2, 4, 8)), chance.choice((128, 2048, len(data)))
        at = chance.randrange(-reach, reach) % len(data) // width * width
        old = int.from_bytes(data[at : at + width], "little")
        new = chance.choice(
            (chance.choice(_EDGES), old ^ 1 << chance.randrange(8 * width), old + 1)
        )
        data[at : at + width] = (new % 256**width).to_bytes(width, "little")
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


def read_and_write(data):
    """All that the route does with the containers, which needs no nvdisasm."""
    is_fat = data.startswith(FATBIN_MAGIC)
    for image in (
        [each.image() for each in read_fatbin(data) if each.is_cubin] if is_fat else [data]
    ):
        cubin = CubinFile(image)
        cubin.with_code(
            {
                each.section: NewCode(each.code * 2, each.attributes * 2, each.relocations * 2)
                for each in cubin.functions
            }
        )


def fuzz(seconds, path):
    """If anything but a refusal is raised, `path` is left with the input."""
    builds = ["-cubin", "-lineinfo"], ["-rdc=true", "-dlink", "-cubin"], ["-fatbin"]
    seeds = [by_nvcc(CORPUS, "-arch=sm_90a", *flags) for flags in builds]
    config = ProbeConfig(auto=Auto.WAITS, kernels=("calls", "jump_table", "speaks", "cluster"))
    chance, end, runs = random.Random(), time.monotonic() + seconds, 0
    while time.monotonic() < end:
        path.write_bytes(data := damage(chance.choice(seeds), chance))
        with contextlib.suppress(BinaryError):
            read_and_write(data)
            if runs % 50 == 0:
                probe_file(path, config)
        runs += 1
    path.unlink()
    print(f"{runs:,} damaged files were refused or read")


if __name__ == "__main__":
    fuzz(int(sys.argv[1]), Path(tempfile.gettempdir(), "kerntrace-damaged.cubin"))
