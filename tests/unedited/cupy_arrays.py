import hashlib

import cupy
import numpy as np

if __name__ == "__main__":
    x = cupy.asarray(np.random.default_rng(0).standard_normal((300, 500), np.float32))
    norm = cupy.ReductionKernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0", "length")
    blend = cupy.ElementwiseKernel("T x, T y", "T z", "z = x * y + sin(x) * 0.3f", "blend")
    results = [x.sum(axis=0), x.var(axis=1), x.argmax(axis=0), norm(x, axis=1), blend(x, x[::-1])]
    results += [cupy.cumsum(cupy.exp(x) * 2 + 1, axis=1), x @ x.T]
    print("digest", hashlib.sha256(b"".join(each.get().tobytes() for each in results)).hexdigest())
