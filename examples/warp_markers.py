"""Markers in a language that kerntrace knows nothing of, by inline assembly. Needs warp-lang.

kerntrace run --auto=warps examples/warp_markers.py
"""

import hashlib

import numpy as np
import warp as wp

import kerntrace

BLOCKS, STEPS = 8, 16
ASSEMBLY = '#ifdef __CUDA_ARCH__\nasm volatile("{}");\n#endif\n'

wp.config.log_level = wp.LOG_WARNING
wp.config.cuda_output = "cubin"  # and not PTX, which the driver would compile
wp.set_module_options({"enable_backward": False})


@wp.func_native(ASSEMBLY.format(kerntrace.marker_ptx("begin", "step")))
def begin_step(): ...


@wp.func_native(ASSEMBLY.format(kerntrace.marker_ptx("end", "step")))
def end_step(): ...


@wp.kernel
def decay(x: wp.array2d(dtype=float), out: wp.array(dtype=float)):
    thread = wp.tid()
    total = wp.float32(0.0)
    for step in range(x.shape[0]):
        begin_step()
        total = total * 0.9 + x[step, thread]
        end_step()
    out[thread] = total


def main():
    x = np.random.default_rng(0).standard_normal((STEPS, BLOCKS * 128), np.float32)
    with wp.ScopedDevice("cuda"):
        out = wp.empty(BLOCKS * 128, dtype=float)
        wp.launch(decay, len(out), [wp.array(x), out], block_dim=128)
    np.testing.assert_allclose(out.numpy(), 0.9 ** np.arange(STEPS)[::-1] @ x, atol=1e-4)
    print("correct; digest", hashlib.sha256(out.numpy()).hexdigest()[:16])


if __name__ == "__main__":
    main()
