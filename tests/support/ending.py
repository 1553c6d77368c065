"""A script whose kernel or process comes to a bad end: ending.py HOW. endings.py runs it."""

import ctypes
import os
import sys
import time

import cupy
import numpy as np

from tests.support.kernels import HEAD

# Warp 0 exits. The others wait for warp 1, which stays in "stuck" for 15 s at most.
SOURCE = (
    HEAD
    + r"""
extern "C" __global__ void doomed(volatile int* arrived, int* nowhere, int how, long long ns) {
    if (threadIdx.x < 32) { KT_ROLE("helper"); KT_MARK("last word"); atomicAdd((int*)arrived, 1); return; }
    if (threadIdx.x < 64) { KT_ROLE("producer"); } else { KT_ROLE("consumer"); }
    for (int step = 0; step < 3; ++step) { KT_RANGE("step", step); }
    if (threadIdx.x < 64) {
        KT_RANGE("stuck", blockIdx.x == 2 ? 16 : 17);
        atomicAdd((int*)arrived, 1);
        for (const auto until = now() + ns; *arrived < 64 * gridDim.x && now() < until;) {}
        spin(1000000);
        if (how == 1) *nowhere = 1;
        if (how == 2) __trap();
        assert(how != 3 || threadIdx.x != 32);
        spin(ns);
    }
    KT_RANGE("meet");
    __syncthreads();
}
"""  # noqa: E501
)
FAULTS = {"bad_address": 1, "trap": 2, "assertion": 3}

if __name__ == "__main__":
    how = sys.argv[1]
    ns = 3 * 10**9 if how in ("snapshot", "orphaned") else 15 * 10**9
    arguments = cupy.zeros(1, "i4"), np.uint64(8), np.int32(FAULTS.get(how, 0)), np.int64(ns)
    cupy.RawKernel(SOURCE, "doomed")((4,), (128,), arguments)
    time.sleep(0.7)
    print(os.getpid(), flush=True)
    if how == "segfault":
        ctypes.string_at(0)
    if how == "os_exit":
        os._exit(3)
    cupy.cuda.Device().synchronize()
    print("finished")
