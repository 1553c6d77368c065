import hashlib
import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas
from jax.experimental.pallas import triton


def softmax(rows, out):
    powers = jnp.exp(rows[...] - rows[...].max(axis=1, keepdims=True))
    out[...] = powers / powers.sum(axis=1, keepdims=True)


@jax.jit
def step(x):
    tile = pallas.BlockSpec((8, 512), lambda row: (row, 0))
    weights = pallas.pallas_call(
        softmax,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // 8,),
        in_specs=[tile],
        out_specs=tile,
        compiler_params=triton.CompilerParams(),
    )(jnp.tanh(x))
    return jnp.sort(weights.sum(0)) + jnp.cumsum(x, 1)[0]


if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (512, 512))
    print("digest", hashlib.sha256(np.asarray([step(x), step(2 * x)])).hexdigest())
