"""Triton and Gluon kernels with Proton's scopes, and Gluon kernels with kerntrace's markers."""

import triton
import triton.language as tl
import triton.profiler.language as pl
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

import kerntrace.triton as kt


def compiled(function, **options):
    source = GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
    signature = dict(zip(function.arg_names, ("*fp32", "*fp32", "i32"), strict=True))
    return triton.compile(source(function, signature), GPUTarget("cuda", 90, 32), options)


@triton.jit
def doubled(value):
    with pl.scope("helper"):
        value *= 2
    return value


@triton.jit
def scoped(x, out, steps):
    at = tl.arange(0, 128)
    pl.enter_scope("loop")
    for step in range(steps):
        with pl.scope("step"):
            tl.store(out + at, doubled(tl.load(x + 128 * step + at)))
    pl.exit_scope("loop")


@triton.jit
def badly_named(x, out, steps):
    with pl.scope(""):
        tl.store(out, tl.load(x))


@triton.jit
def event(x, out, steps):
    load = pl.allocate_event("load")
    pl.start_event(load)
    tl.store(out, tl.load(x))
    pl.end_event(load)


@triton.jit
def event_in_a_scope(x, out, steps):
    with pl.scope("all"):
        event(x, out, steps)


@gluon.jit
def first_part(x, steps):
    at = gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [4], [0]))
    for step in range(steps):
        with kt.range("step", step):
            gl.store(x + at, gl.load(x + at) + 1)


@gluon.jit
def second_part(out, steps):
    with pl.scope("store"):
        gl.store(out, 1.0)
    kt.mark("stored", steps.to(gl.int64))


@gluon.jit
def specialised(x, out, steps):
    kt.begin("all")
    gl.warp_specialize([(first_part, (x, steps)), (second_part, (out, steps))], [4], [40])
    kt.end("all")
