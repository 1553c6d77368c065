"""A Pallas kernel on Mosaic GPU, with JAX's own named scopes. Needs JAX with CUDA.

kerntrace run examples/pallas_scopes.py
"""

import hashlib
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the rings need memory too

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

BLOCKS, STEPS = 8, 16


def decay(x, out):
    block = jax.lax.axis_index("block")

    def add_row(step, total):
        with jax.named_scope("step"):
            return total * 0.9 + x[block, step]

    first = x[block, 0]
    with jax.named_scope("loop"):
        total = jax.lax.fori_loop(1, STEPS + 1, add_row, first)
    out[block] = total


@jax.jit
def launch(x):
    result = jax.ShapeDtypeStruct((BLOCKS, 128), jnp.float32)
    return plgpu.kernel(decay, out_type=result, grid=(BLOCKS,), grid_names=("block",))(x)


def main():
    x = np.random.default_rng(0).standard_normal((BLOCKS, STEPS + 1, 128), np.float32)
    out = np.asarray(launch(x))
    np.testing.assert_allclose(out, 0.9 ** np.arange(STEPS + 1)[::-1] @ x, atol=1e-4)
    print("correct; digest", hashlib.sha256(out).hexdigest()[:16])


if __name__ == "__main__":
    main()
