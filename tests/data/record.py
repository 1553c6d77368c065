"""Makes this folder's recordings. On a GPU, from the repository's root:

python -m tests.data.record FOLDER [NAME...]

benchmarks/hazards.py makes hazards.json.
Recordings of a released format stay as they are. Add new ones beside them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kerntrace.recording.format import VERSION
from tests.support import endings, planted
from tests.support.built import build_cmake_example, stand_in
from tests.support.commands import ROOT, cli, with_repository

SCENES = "tests/support/scenes.py"
BY_PTX = "--auto", "--route=ptx"
SAMPLED = "--auto", "--budget=2", "--blocks=0-3", "--no-source"
CUTE_PROGRAMS = os.environ.get("CUTE_PROGRAMS")  # as in tests/gpu/test_languages.py
COMMANDS = {
    **{
        name: [SCENES, name] for name in ("half_a_minute", "relay", "streams", "variety", "workers")
    },
    "markers": ["--no-cupti", SCENES, "markers"],
    "flood": ["--no-cupti", "--ring-size=128M", SCENES, "flood"],
    "paused": ["--paused", "--kernel=tick*", "--blocks=1-2,5", SCENES, "paused"],
    "reduction": ["--no-cupti", "examples/reduction.py"],
    "pipeline": ["--blocks=0-15", "examples/hopper_gemm.py", "--pipeline"],
    "steps": ["examples/steps.py"],
    "waits": [*BY_PTX, "--no-cupti", "--kernel=imbalance", "--kernel=kinds", SCENES, "waits"],
    "before": [*BY_PTX, "examples/normalise.py"],
    "after": [*BY_PTX, "examples/normalise.py", "--fixed"],
    "deadlock": ["--auto", "--timeout=5", "examples/deadlock.py"],
    "eager": ["--auto", "tests/unedited/eager_layer.py"],
    "sifted": ["--auto", "--budget=20", "--max-size=2M", "--kernel=imbalance", SCENES, "sifted"],
    "training": [*SAMPLED, "tests/unedited/training.py", "eager", "4"],
    **{
        "_".join(["planted", name, *fix]): [
            "--auto",
            "--all",
            "tests/support/planted.py",
            name,
            *fix,
        ]
        for name in planted.CAUSES
        for fix in ([], ["fixed"])
    },
    "operators": ["--operators", "tests/unedited/llama.py", "eager", "1"],
    "tilelang": ["--auto", "--blocks=0-7", "examples/tilelang_gemm.py"],
    "cute": [f"{CUTE_PROGRAMS}/marked/decay" if CUTE_PROGRAMS else "examples/cute_iket.py"],
    "gluon": ["examples/gluon_scopes.py"],
    "pallas": ["examples/pallas_scopes.py"],
    "attention": ["kerntrace/demo/attention.py"],  # for kerntrace/demo
}
STATUSES = {"deadlock": 124, "stuck": 124, "ranks_kill": 1}


def smooth(scratch):
    return [build_cmake_example(scratch / "build", stand_in(scratch), "--auto")]


def stuck(scratch):
    flags = "-arch=sm_90a", "-lineinfo", "-o", scratch / "stuck"
    subprocess.run(["nvcc", *flags, "tests/support/stuck.cu"], cwd=ROOT, check=True)
    return ["--auto", "--timeout=4", scratch / "stuck", "15"]


def ranks_kill(scratch):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    return ["--", *torchrun, "tests/support/ranks.py", scratch, "kill"]


PREPARED = {each.__name__: each for each in (smooth, stuck, ranks_kill)}
NAMES = [*COMMANDS, *PREPARED, *(f"ended_by_{how}" for how in endings.STATUSES)]


def stem_of(name):
    return f"planted/{name}" if name.startswith("planted_") else name


def record(name, folder):
    trace = os.path.abspath(f"{folder}/{stem_of(name)}.v{VERSION}.pftrace")
    os.makedirs(os.path.dirname(trace), exist_ok=True)
    if name.startswith("ended_by_"):
        done = endings.end(name.removeprefix("ended_by_"), trace)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            command = PREPARED[name](Path(scratch)) if name in PREPARED else COMMANDS[name]
            words, status = ("run", "-o", trace, *command), STATUSES.get(name, 0)
            done = cli(*words, cwd=ROOT, env=with_repository(), status=status, timeout=400)
    print(done.stderr)
    return trace.removesuffix(".pftrace") + ".ktrace"


if __name__ == "__main__":
    for name in sys.argv[2:] or NAMES:
        record(name, sys.argv[1])
