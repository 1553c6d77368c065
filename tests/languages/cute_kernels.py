"""CuTe DSL kernels with markers. Each body takes a tensor and a number."""

import os

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.experimental import iket

import kerntrace.cute as kt
from examples import cute_iket
from tests.support.kernels import AWKWARD_NAME


@cute.kernel
def kernel(body: cutlass.Constexpr, x: cute.Tensor, n: Int32):
    body(x, n)


@cute.jit
def launch(body: cutlass.Constexpr, x: cute.Tensor, n: Int32):
    kernel(body, x, n).launch(grid=(1, 1, 1), block=(128, 1, 1))


def floats(count):
    return cute.runtime.make_fake_compact_tensor(Float32, (count,))


def compiled(function, *arguments, arch="sm_90a", options="--generate-line-info"):
    """This leaves the cubin in the current folder too."""
    options = f"--gpu-arch {arch} --keep-cubin --dump-dir {os.getcwd()} {options}"
    return cute.compile(function, *arguments, options=options)


def cubin_of(body, **settings):
    return compiled(launch, body, floats(128), Int32(4), **settings).__cubin__


def example(**settings):
    rows = cute_iket.BLOCKS * cute_iket.STEPS
    tensors = floats(rows * 128), floats(cute_iket.BLOCKS * 128)
    return compiled(cute_iket.launch, *tensors, Int32(1), **settings)


@cute.jit
def doubled(value):
    with kt.range("helper"):
        value *= 2
    return value


@cute.jit
def words(x, n):
    kt.begin("all")
    for step in cutlass.range(n):
        with kt.range("step", step):
            x[step] = doubled(x[step])
    kt.end("all")
    kt.mark("bool", n > 0)
    kt.mark("long", cutlass.Int64(n) << 40)
    kt.mark("byte", cutlass.Uint8(n))
    kt.mark("short", cutlass.Int16(n))
    kt.mark("half", cutlass.Float16(1.5))
    kt.mark("double", cutlass.Float64(0.5))
    kt.mark("constant", 7)
    kt.mark("large", 2**40)
    kt.mark("true", True)
    kt.mark("raw", n.ir_value())
    kt.mark("high", n | 1 << 30)
    kt.mark(AWKWARD_NAME)


@cute.jit
def bare(x, n):
    for step in cutlass.range(n):
        x[step] = x[step] * 2


@cute.jit
def specialised(x, n):
    warp = cute.arch.thread_idx()[0] // 32
    iket.range_push("all")
    if warp == 0:
        iket.range_push("load", n)
    x[warp] = x[n]
    if warp == 0:
        iket.range_pop()  # load
    else:
        x[warp] = x[warp + n]
    if warp == 1:
        token = iket.range_start("mma")
        x[n] = x[warp + 1]
        iket.range_end(token)
    iket.mark("stored", cutlass.Uint32(warp))
    iket.range_pop()  # all


@cute.jit
def pipeline_words(x, n):
    kt.role("producer")
    kt.async_begin("load", n)
    x[0] = x[n]
    kt.async_end("load", n)
    kt.flow_out("free", 3)
    kt.flow_in("free", cutlass.Int64(n))
    kt.counter("queued", 1.5)


@cute.jit
def alternate_trips(x, n):
    token = iket.sentinel_token("pair")
    for step in cutlass.range(n):
        if step % 2 == 0:
            token = iket.range_start("pair")
        else:
            iket.range_end(token)
        x[step] = x[n]


@cute.jit
def either_push(x, n):
    iket.mark("kept")
    if n > 2:
        iket.range_push("many")
    else:
        iket.range_push("few")
    x[n] = x[0]
    iket.range_pop()


@cute.jit
def pop_of_an_earlier_trip(x, n):
    iket.mark("kept")
    iket.range_push("first")
    for step in cutlass.range(n):
        iket.range_pop()
        iket.range_push("later")
        x[step] = x[n]
    iket.range_pop()


@cute.jit
def overlapping_trips(x, n):
    iket.mark("kept")
    old = iket.sentinel_token("load")
    for step in cutlass.range(n):
        new = iket.range_start("load")
        x[step] = x[n]
        iket.range_end(old)
        old = new
    iket.range_end(old)


@cute.jit
def overlapping_in_line(x, n):
    iket.mark("kept")
    first = iket.range_start("load")
    second = iket.range_start("load")
    x[0] = x[n]
    iket.range_end(first)
    iket.range_end(second)


@cute.jit
def ends_with_a_payload(x, n):
    token = iket.range_start("load", n)
    x[0] = x[n]
    iket.range_end(token, n + 1)


@cute.jit
def unnamed(x, n):
    iket.mark("kept")
    iket.mark("new\nline")
    x[0] = x[n]


@cute.jit
def between_multiply_and_add(x, n):
    product = x[1] * x[n]
    kt.mark("between", n)
    x[2] = product + x[0]


@cute.jit
def on_a_branch_between_multiply_and_add(x, n):
    token = iket.sentinel_token("step")
    for step in cutlass.range(n, unroll=1):
        product = x[step] * x[n]
        iket.range_end(token)
        token = iket.range_start("step", step)
        x[step] = product + x[0]


@cute.jit
def records_a_product(x, n):
    product = x[1] * x[n]
    kt.mark("product", product)
    x[2] = product + x[0]


@cute.jit
def marked_on_the_host(x: cute.Tensor, n: Int32):
    kt.mark("host", n)
    kernel(bare, x, n).launch(grid=(1, 1, 1), block=(128, 1, 1))
