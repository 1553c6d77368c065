"""What a launch, a `kerntrace.range` and an eager step cost the script's own thread."""

import contextlib
import importlib.util
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.shared import Row, python, start

SCRIPT = """
import gc, timeit, cupy, kerntrace
source = '#include <kerntrace.cuh>\\nextern "C" __global__ void k() { KT_MARK("k"); }'
kernel = cupy.RawKernel(source, "k", ("-I" + kerntrace.get_include(),))

def empty_range():
    with kerntrace.range("empty"):
        pass

for step in (lambda: kernel((1,), (1,), ()), empty_range):
    times = timeit.repeat(step, cupy.cuda.Device().synchronize, number=200, repeat=21)
    print(sorted(times)[10] / 200 * 1e6)
# Long enough to include the thread that sends the ranges on, which takes the script's GIL.
print(timeit.timeit(empty_range, "gc.enable()", number=100_000, globals={"gc": gc}) * 10)
"""
STEP = """
import sys, timeit, torch
layer, x = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
step = lambda: layer(x).tanh().sum().backward()
for _ in sys.stdin:
    print(timeit.timeit(step, torch.cuda.synchronize, number=40) / 40 * 1e6, flush=True)
"""
PROCESSES, ROUNDS = 3, 30  # of each command


def take_turn(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def launch_bound_step(folder):
    (script := Path(folder, "step.py")).write_text(STEP)
    targets = {(): "<= 3%", ("--no-cupti",): "", ("--operators",): ""}
    commands = [(), *(("-m", "kerntrace", "run", *options) for options in targets)]
    # The host's speed drifts and processes differ, so several of each stay alive and take turns.
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        processes = [
            stack.enter_context(start(*each, script, cwd=tempfile.mkdtemp(dir=folder), **pipes))
            for each in commands * PROCESSES
        ]
        rounds = [list(map(take_turn, processes)) for _ in range(ROUNDS)]
    plain, *steps = np.median(np.reshape(rounds, (-1, len(commands))), axis=0)
    for (options, target), step in zip(targets.items(), steps, strict=True):
        label = " ".join([f"a launch-bound eager step of {plain:.0f} µs, kerntrace run", *options])
        yield Row(label, f"{step / plain - 1:+.1%}", target)


def measure():
    run = "-m", "kerntrace", "run"
    ways = {"python": (), "kerntrace run": run, "--no-cupti": (*run, "--no-cupti")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(SCRIPT)
        for label, command in ways.items():
            printed = python(*command, "script.py", cwd=folder)
            launch, in_range, sustained = map(float, printed.split())
            yield Row(f"a launch and a host range, {label}", f"{launch:.1f}, {in_range:.1f} µs")
            yield Row(f"each of 100,000 host ranges, {label}", f"{sustained:.1f} µs")
        if importlib.util.find_spec("torch"):
            yield from launch_bound_step(folder)
