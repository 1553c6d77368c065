"""A minute of Llama training under `kerntrace run --auto`, with no other option."""

import os
import select
import tempfile
import time
from pathlib import Path

import kerntrace
from benchmarks.shared import ROOT, Row, python, start
from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.gpu_time import KERNEL, GpuTime
from kerntrace.recording.sites import CLOSED_PREFIX

SCRIPT, SECONDS = ROOT / "tests" / "unedited" / "training.py", 60


def traced(how, folder):
    """Give the steady step, and the seconds from the script's exit to the command's."""
    command = "-m", "kerntrace", "run", "--auto", SCRIPT, how, SECONDS
    with start(*command, cwd=folder) as run:  # its summary is worth seeing
        select.select([os.pidfd_open(int(run.stdout.readline()))], [], [])
        exited = time.perf_counter()
        return float(run.communicate()[0]), time.perf_counter() - exited


def without_a_whole_launch(survey):
    coverage, closed = Coverage(survey), survey.recording.untouched
    whole = set(survey.launches["kernel"][coverage.is_whole].tolist())
    return [
        each.label
        for each in GpuTime(coverage).ranked
        if each.kind == KERNEL
        and each.share >= 0.005
        and not closed.get(each.name, "").startswith(CLOSED_PREFIX)
        and whole.isdisjoint(each.builds)
    ]


def measure():
    for how in ("eager", "compiled"):
        with tempfile.TemporaryDirectory() as folder:
            plain = float(python(SCRIPT, how, SECONDS / 4, cwd=folder).split()[1])
            step, at_exit = traced(how, folder)
            recording = Path(folder, "training.ktrace")
            survey = kerntrace.load(recording)._survey
            cut, figure = survey.recording.cut, f"{SECONDS} s of Llama, {how}: a step"
            yield Row(f"{figure} of {plain * 1e3:.0f} ms", f"{step / plain - 1:+.1%}", "<= 2%")
            yield Row("  records lost", f"{survey.scan.lost:,}", "0")
            yield Row("  records and slices evicted", f"{cut.records + cut.activities:,}", "0")
            yield Row("  recording", f"{recording.stat().st_size / 2**20:.0f} MiB", "<= 300")
            yield Row("  from the script's exit to the end", f"{at_exit:.1f} s", "<= 3 s")
            missing = without_a_whole_launch(survey)
            yield Row("  kernels of 0.5% or more with no whole launch", str(len(missing)), "0")
