"""A Gluon kernel that is annotated for Proton, and not for kerntrace. Needs Triton and PyTorch.

kerntrace run examples/gluon_scopes.py
"""

import hashlib

import triton.profiler.language as pl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BLOCKS, STEPS = 8, 16


@gluon.jit
def decay(x, out, steps):
    lanes = gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [4], [0]))
    total = gl.zeros_like(lanes).to(gl.float32)
    pl.enter_scope("loop")
    for step in range(steps):
        with pl.scope("step"):
            total = total * 0.9 + gl.load(x + 128 * (gl.program_id(0) * steps + step) + lanes)
    pl.exit_scope("loop")
    gl.store(out + 128 * gl.program_id(0) + lanes, total)


def main():
    import torch

    torch.manual_seed(0)
    x, out = torch.randn(BLOCKS, STEPS, 128).cuda(), torch.empty(BLOCKS, 128, device="cuda")
    decay[(BLOCKS,)](x, out, STEPS, num_warps=4)
    weights = 0.9 ** torch.arange(STEPS).flip(0)
    torch.testing.assert_close(out.cpu(), weights @ x.cpu(), rtol=1e-4, atol=1e-4)
    print("correct; digest", hashlib.sha256(out.cpu().numpy()).hexdigest()[:16])


if __name__ == "__main__":
    main()
