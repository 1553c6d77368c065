"""A CuTe DSL kernel with `iket` ranges, and one of kerntrace's markers. Needs nvidia-cutlass-dsl.

CUTE_DSL_LINEINFO=1 kerntrace run examples/cute_iket.py
"""

import hashlib

import cutlass
import numpy as np
from cutlass import cute
from cutlass.cute.experimental import iket

import kerntrace.cute as kt

BLOCKS, STEPS = 8, 16


@cute.kernel
def decay(x: cute.Tensor, out: cute.Tensor, steps: cutlass.Int32):
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    total = cutlass.Float32(0)
    iket.range_push("loop")
    token = iket.sentinel_token("step")
    for step in cutlass.range(steps):
        iket.range_end(token)  # the step before this one
        token = iket.range_start("step", step)
        total = total * 0.9 + x[128 * (block * steps + step) + thread]
    iket.range_end(token)
    iket.range_pop()
    out[128 * block + thread] = total
    kt.mark("stored", block)


@cute.jit
def launch(x: cute.Tensor, out: cute.Tensor, steps: cutlass.Int32):
    decay(x, out, steps).launch(grid=(BLOCKS, 1, 1), block=(128, 1, 1))


def main():
    import cupy

    x = np.random.default_rng(0).standard_normal((BLOCKS, STEPS, 128), np.float32)
    on_gpu, out = cupy.asarray(x.ravel()), cupy.empty(BLOCKS * 128, np.float32)
    launch(cute.runtime.from_dlpack(on_gpu), cute.runtime.from_dlpack(out), STEPS)
    expected = 0.9 ** np.arange(STEPS)[::-1] @ x
    np.testing.assert_allclose(out.get(), expected.ravel(), atol=1e-4)
    print("correct; digest", hashlib.sha256(out.get()).hexdigest()[:16])


if __name__ == "__main__":
    main()
