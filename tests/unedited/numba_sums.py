import hashlib
import math

import numpy as np
from numba import cuda


@cuda.jit(device=True)
def shaped(value):
    return value * value + math.sin(value)


@cuda.jit
def block_sums(values, sums):
    partial, lane = cuda.shared.array(256, np.float32), cuda.threadIdx.x
    index = cuda.grid(1)
    partial[lane] = shaped(values[index]) if index < len(values) else 0
    step = 128
    while step:
        cuda.syncthreads()
        if lane < step:
            partial[lane] += partial[lane + step]
        step //= 2
    if lane == 0:
        sums[cuda.blockIdx.x] = partial[0]


if __name__ == "__main__":
    values = cuda.to_device(np.random.default_rng(0).standard_normal(50_000, np.float32))
    sums = cuda.device_array(196, np.float32)
    block_sums[196, 256](values, sums)
    print("digest", hashlib.sha256(sums.copy_to_host()).hexdigest())
