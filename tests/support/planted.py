"""Runs a kernel with one planted cause of slowness: `planted.py NAME [fixed]`."""

import sys
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).with_suffix(".cu").read_text()
CAUSES = {
    "slow_block": "a tail",
    "last_wave": "a tail",
    "few_sms": "too few SMs",
    "slow_warp": "uneven warps",
    "starved": "a starved pipeline",
    "chain": "exposed load latency",
    "crowded_out": "low occupancy",
    "gaps": "gaps between launches",
}
MOST_SHARED = 120 << 10  # which leaves room for one block


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    numbers: tuple[int, ...]
    shared: int = 0
    times: int = 3


def launches(sms):
    """Each before its fix and after it. A fix does all the work, or takes away only the cause."""
    more = sms + sms // 8
    return {
        "slow_block": [
            Launch("blocks", sms, 128, each) for each in [(160_000, 5000), (6200, 6200)]
        ],
        "last_wave": [
            Launch("blocks", more, 128, (40_000, 40_000), MOST_SHARED),
            Launch("blocks", sms, 128, (40_000 * more // sms,) * 2, MOST_SHARED),
        ],
        "few_sms": [
            Launch("blocks", 16, 128, (1000 * sms,) * 2),
            Launch("blocks", sms, 128, (16_000, 16_000), MOST_SHARED),
        ],
        "slow_warp": [Launch("warps", sms, 128, each) for each in [(2000, 200), (650, 650)]],
        "starved": [Launch("pipeline", sms, 160, each) for each in [(2000, 500), (250, 500)]],
        "chain": [Launch(each, sms, 1024, (), times=1) for each in ("one_by_one", "together")],
        "crowded_out": [Launch("chase", 32 * sms, 64, (10,), each, 1) for each in (100 << 10, 0)],
        "gaps": [Launch("blocks", sms, 128, (5000, 5000), MOST_SHARED, 100)] * 2,
    }


if __name__ == "__main__":
    import cupy

    name, is_fixed, device = sys.argv[1], "fixed" in sys.argv, cupy.cuda.Device()
    launch = launches(device.attributes["MultiProcessorCount"])[name][is_fixed]
    kernel = cupy.RawKernel(SOURCE, launch.kernel)
    kernel.max_dynamic_shared_size_bytes = MOST_SHARED
    tables = [cupy.empty(launch.blocks, "f4")]
    if launch.kernel == "chase":
        tables.append(cupy.asarray([(at + 1031 * 8) % 4096 for at in range(4096)], "i4"))
    if name == "chain":  # its start, which is read, is then no longer in L2
        tables.append(cupy.zeros(1 << 26, "i4"))
    arguments = *tables, *map(cupy.int32, launch.numbers)
    for _ in range(launch.times):
        kernel((launch.blocks,), (launch.threads,), arguments, shared_mem=launch.shared)
        if name == "gaps" and not is_fixed:
            device.synchronize()
    device.synchronize()
