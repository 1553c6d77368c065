"""Makes this folder's recordings. On a GPU, from the repository's root:

python -m tests.data.record FOLDER [NAME...]

tests/gpu/test_built.py leaves smooth and ranks_kill under pytest's --basetemp.
Recordings of a released format stay as they are. Add new ones beside them.
"""

import os
import sys

from kerntrace.recording.format import VERSION
from tests.support import endings, planted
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


def record(name, folder):
    trace = os.path.abspath(f"{folder}/{name}.v{VERSION}.pftrace")
    if name.startswith("ended_by_"):
        done = endings.end(name.removeprefix("ended_by_"), trace)
    else:
        status = 124 if name == "deadlock" else 0
        words = "run", "-o", trace, *COMMANDS[name]
        done = cli(*words, cwd=ROOT, env=with_repository(), status=status, timeout=400)
    print(done.stderr)
    return trace.removesuffix(".pftrace") + ".ktrace"


if __name__ == "__main__":
    for name in sys.argv[2:] or [*COMMANDS, *(f"ended_by_{how}" for how in endings.STATUSES)]:
        record(name, sys.argv[1])
