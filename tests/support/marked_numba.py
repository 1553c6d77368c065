"""Numba kernels with markers."""

import numpy as np
from numba import cuda

import kerntrace.numba as kt


@cuda.jit(device=True)
def doubled(x):
    kt.begin("helper")
    x *= np.float32(2)
    kt.end("helper")
    return x


def words(out, steps):
    total = np.float32(0)
    kt.begin("all")
    for step in range(steps):
        kt.begin("step", step)
        total += doubled(out[cuda.threadIdx.x])
        kt.end("step")
    kt.end("all")
    kt.mark("bool", steps > 0)
    kt.mark("long", steps << 40)
    kt.mark("byte", np.uint8(steps))
    kt.mark("half", np.float32(steps / 4))
    kt.mark("double", steps + 0.5)
    kt.mark("constant", 64)
    kt.mark('100% %0 "q" {a|b} $0 \\ é 日本 */ // \\')
    out[cuda.threadIdx.x] = total


def bare(out, steps):
    total = np.float32(0)
    for _ in range(steps):
        total += out[cuda.threadIdx.x] * np.float32(2)
    out[cuda.threadIdx.x] = total
