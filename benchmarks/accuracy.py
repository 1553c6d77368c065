"""What a sampled run says of five kernels, against a lossless recording and `measure_overhead`."""

import json
import tempfile

import kerntrace
from benchmarks import five_kernels
from benchmarks.shared import Row, python
from kerntrace.testing import measure_overhead

SECONDS, BURSTS, SCALES = 20, 12, (1, 4)


def kernels_of(folder, *words):
    python("-m", "kerntrace", "run", "--auto", "-o", "k.pftrace", *words, cwd=folder)
    summary = json.loads(python("-m", "kerntrace", "summary", "k.ktrace", "--json", cwd=folder))
    assert summary["lost"] == 0, summary["notes"]
    assert (summary["left_out"] == 0) == ("paced" in words), summary["notes"]
    return {each["name"]: each for each in summary["kernels"]}


def shares_of(kernel):
    return {(row["name"], row["kind"]): row for row in kernel["waits"]}


def compare_shares(sampled, whole):
    inside = []
    for name in five_kernels.BLOCKS:
        truth = shares_of(whole[name])
        for place, row in shares_of(sampled[name]).items():
            off, margin = row["share"] - truth[place]["share"], row["share_error"]
            inside.append(margin is not None and abs(off) <= margin)
            figure = f"{name}: {place[1]} at {place[0]}, {truth[place]['share']:.1%} of its time"
            yield Row(figure, f"{100 * off:+.2f} ± {100 * (margin or 0):.2f}", "within 2")
    yield Row("  inside their stated margins", f"{sum(inside)} of {len(inside)}", ">= 90%")


def compare_slowdowns(sampled, scale):
    for name, blocks in five_kernels.BLOCKS.items():
        launch = (scale * blocks,), (five_kernels.THREADS,), five_kernels.arguments()
        kernel, said = kerntrace.Kernel(five_kernels.SOURCE, name), sampled[name]["slowdown"]
        timed = measure_overhead(kernel, *launch, max_percent=1000, auto=True)
        shown = f"{said['percent']:+.1f}%" if said else "not given"
        figure = f"{name}: its slowdown, timed as {timed.percent:+.1f}%"
        yield Row(f"{figure} of {timed.untraced_ns / 1000:.1f} µs", shown, "within 2")


def measure():
    for scale in SCALES:
        script = five_kernels.__file__, scale
        with tempfile.TemporaryDirectory() as folder:
            sampled = kernels_of(folder, *script, "flat-out", SECONDS)
            # Not `--all`, whose probes are other ones.
            whole = kernels_of(folder, "--max-size=16G", *script, "paced", BURSTS)
        lengths = [round(sampled[name]["mean_launch_ns"] / 1000) for name in five_kernels.BLOCKS]
        yield Row(f"five kernels, with {scale} times their grids, in µs", str(lengths))
        yield from compare_shares(sampled, whole)
        yield from compare_slowdowns(sampled, scale)
