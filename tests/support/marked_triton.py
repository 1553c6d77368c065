"""Triton kernels with markers."""

import triton
import triton.language as tl

import kerntrace.triton as kt


@triton.jit
def doubled(x):
    with kt.range("helper"):
        x *= 2
    return x


@triton.jit
def words(out, steps, size: tl.constexpr):
    at = tl.arange(0, size)
    total = tl.zeros((size,), tl.float32)
    kt.begin("all")
    for step in range(steps):
        with kt.range("step", step):
            total += doubled(tl.load(out + at))
    kt.end("all")
    kt.mark("bool", steps > 0)
    kt.mark("long", steps.to(tl.int64) << 40)
    kt.mark("byte", steps.to(tl.uint8))
    kt.mark("half", steps.to(tl.float16) / 4)
    kt.mark("double", steps.to(tl.float64) + 0.5)
    kt.mark("constant", size)
    kt.mark('100% %0 "q" {a|b} $0 \\ é 日本 */ // \\')
    tl.store(out + at, total)


@triton.jit
def bare(out, steps, size: tl.constexpr):
    at = tl.arange(0, size)
    total = tl.zeros((size,), tl.float32)
    for _ in range(steps):
        total += tl.load(out + at) * 2
    tl.store(out + at, total)


@triton.jit
def misused(out, name: tl.constexpr, size: tl.constexpr):
    kt.mark(name, tl.arange(0, size) if size else out)


@triton.autotune([triton.Config({"size": 2**n}) for n in range(5, 9)], [], restore_value=["out"])
@triton.jit
def tuned(out, size: tl.constexpr):
    kt.mark("size", size)
    for first in range(0, 1024, size):
        at = first + tl.arange(0, size)
        tl.store(out + at, tl.load(out + at) + 1)
