"""One rank under torchrun: ranks.py FOLDER [kill]. Rank r launches r + 2 times, taking turns."""

import os
import signal
import sys
import time
from pathlib import Path

import cupy
import numpy as np

from tests.support.kernels import TICKS

if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
    ticks = cupy.RawKernel(TICKS, "ticks")
    ticks.compile()
    for turn in (0, 2) if rank == 0 else (1, 3, 4):
        while turn and not (folder / f"turn {turn - 1}").exists():
            time.sleep(0.0005)
        ticks((2,), (64,), (np.int32(10 + turn), np.int32(1000)))
        cupy.cuda.Device().synchronize()
        (folder / f"turn {turn}").touch()
    if "kill" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(20)
