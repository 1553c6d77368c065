"""A minute of Llama training under `kerntrace run --auto`, with no other option."""

import os
import select
import tempfile
import time
from pathlib import Path

import numpy as np

import kerntrace
from benchmarks.shared import ROOT, Row, python, start
from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.gpu_time import KERNEL, GpuTime
from kerntrace.config import Selection
from kerntrace.perfetto.choice import Choice
from kerntrace.recording.sites import CLOSED_PREFIX

SCRIPT, SECONDS = ROOT / "tests" / "unedited" / "training.py", 60


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


def traced(how, folder):
    """Give the steady step, the seconds from the script's exit to the command's, and its memory."""
    command = "-m", "kerntrace", "run", "--auto", SCRIPT, how, SECONDS
    with start(*command, cwd=folder) as run:  # its summary is worth seeing
        script, each_second = os.pidfd_open(int(run.stdout.readline())), []
        while not select.select([script], [], [], 1)[0]:
            each_second.append(resident_mib(run.pid))
        exited = time.perf_counter()
        return float(run.communicate()[0]), time.perf_counter() - exited, each_second[-SECONDS:]


def count_kernels_without(coverage, launches):
    closed, covered = coverage.survey.recording.untouched, coverage.survey.launches[launches]
    return sum(
        each.kind == KERNEL
        and each.share >= 0.005
        and not closed.get(each.name, "").startswith(CLOSED_PREFIX)
        and not np.isin(covered["kernel"], each.builds).any()
        for each in GpuTime(coverage).ranked
    )


def judge(recording):
    coverage = Coverage(survey := kerntrace.load(recording)._survey)
    cut, is_whole = survey.recording.cut, coverage.is_whole | coverage.is_thinned
    yield Row("  records lost", f"{survey.scan.lost:,}", "0")
    yield Row("  records and slices evicted", f"{cut.records + cut.activities:,}", "0")
    yield Row("  recording", f"{recording.stat().st_size / 2**20:.0f} MiB", "<= 300")
    yield Row("  picks", f"{len(coverage.left_out.log.picks):,}")
    is_drawn = is_whole & Choice(coverage, Selection()).quotas.has_a_whole_sm
    for where, launches in {"recording": is_whole, "trace": is_drawn}.items():
        missing = count_kernels_without(coverage, launches)
        yield Row(f"  kernels of 0.5% with no whole launch in the {where}", str(missing), "0")


def measure():
    for how in ("eager", "compiled"):
        with tempfile.TemporaryDirectory() as folder:
            plain = float(python(SCRIPT, how, SECONDS / 6, cwd=folder).split()[1])
            step, at_exit, memory = traced(how, folder)
            figure = f"{SECONDS} s of Llama, {how}: a step of {plain * 1e3:.1f} ms"
            yield Row(figure, f"{step / plain - 1:+.1%}", "<= 2%")
            yield Row("  from the script's exit to the end", f"{at_exit:.1f} s", "<= 3 s")
            yield Row("  kerntrace's MiB, each 10 s", " ".join(map(str, memory[5::10])), "flat")
            yield from judge(Path(folder, "training.ktrace"))
