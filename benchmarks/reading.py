"""Reading large recordings on two cores, beside the release that first had format 2. Needs no GPU.

That release comes from git, or from the checkout that KERNTRACE_RELEASED names.
"""

import compileall
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

import kerntrace
from benchmarks.shared import ROOT, Row
from kerntrace.config import Selection
from kerntrace.perfetto.writer import write_perfetto
from tests.support.bulk import write_bulk
from tests.support.reading import add_index, coverage_of

RELEASE = "e8c98a0"
# The peak that the system reports for a child can be its parent's.
COMMAND = """
import atexit, re, sys
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print("\\n", peak(), file=sys.stderr))
from kerntrace.cli import main
main()
"""


@contextlib.contextmanager
def on_two_cores():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def check_out_release(folder):
    if given := os.environ.get("KERNTRACE_RELEASED"):
        return shutil.copytree(given, folder)
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def run(checkout, *arguments, times=5):
    """Return the least wall time of the whole command, in seconds, and its least peak in MiB."""
    compileall.compile_dir(checkout / "kerntrace", quiet=2)
    seconds, peaks = [], []
    for _ in range(times):
        began = time.perf_counter()
        command = [sys.executable, "-c", COMMAND, *map(str, arguments)]
        done = subprocess.run(command, cwd=checkout, capture_output=True, check=True)
        seconds.append(time.perf_counter() - began)
        peaks.append(int(done.stderr.split()[-1]) / 1024)
    return min(seconds), min(peaks)


def best_of(count, function):
    def timed():
        begun = time.perf_counter()
        function()
        return time.perf_counter() - begun

    return min(timed() for _ in range(count))


def builder_loop(slices):
    """The usual way, given slices that are already decoded. It writes no arguments, and no file."""
    builder = TraceProtoBuilder()
    for name, track, start_ns, duration_ns in slices:
        packet = builder.add_packet()
        packet.timestamp, packet.trusted_packet_sequence_id = start_ns, 1
        event = packet.track_event
        event.type, event.track_uuid, event.name = TrackEvent.TYPE_SLICE_BEGIN, track, name
        packet = builder.add_packet()
        packet.timestamp, packet.trusted_packet_sequence_id = start_ns + duration_ns, 1
        event = packet.track_event
        event.type, event.track_uuid = TrackEvent.TYPE_SLICE_END, track
    return builder.serialize()


def against_the_builder(what, recording, trace, target, times):
    """The builder is timed on a million slices at most, which spares it the cost of more memory."""
    decoded = kerntrace.load(recording)
    slices, some = len(decoded.ranges) + len(decoded.warps), decoded.ranges[: 10**6]
    columns = ("name", "warp_id", "start_ns", "duration_ns")
    ranges = list(zip(*(some[name].to_pylist() for name in columns), strict=True))
    theirs = len(ranges) / best_of(3, lambda: builder_loop(ranges))
    del decoded, some
    ranges.clear()
    everything = Selection(max_slices=10**8)
    ours = slices / best_of(
        times, lambda: write_perfetto(coverage_of(recording), trace, everything)
    )
    yield Row(f"export of {what}, million slices a second", f"{ours / 1e6:.1f}")
    yield Row(f"  against a builder loop's {theirs / 1e6:.2f}", f"{ours / theirs:.1f}x", target)
    yield Row(
        f"  bytes for each of {slices:,} slices", f"{trace.stat().st_size / slices:.1f}", "<= 7"
    )


def summaries(folder, release):
    recording, trace = folder / "x.ktrace", folder / "x.pftrace"
    for warps, launches, ranges in (("long", 5, 480), ("short", 400, 1)):
        size = write_bulk(recording, launches, ranges).stat().st_size
        theirs, their_peak = run(release, "summary", recording, times=3)
        ours, peak = run(ROOT, "summary", recording)
        yield Row(f"summary of {size / 1e6:.0f} MB of {warps} warps", f"{ours:.2f} s")
        yield Row(f"  against {RELEASE}'s {theirs:.1f} s", f"{theirs / ours:.1f}x", ">= 20x")
        yield Row(f"  peak memory, against its {their_peak:.0f} MiB", f"{peak:.0f} MiB", "<= 400")
        add_index(write_bulk(recording, launches, ranges, packs=True))
        ours, _ = run(ROOT, "summary", recording)
        packed = f"  as a run leaves it: {recording.stat().st_size / 1e6:.0f} MB, with an index"
        yield Row(packed, f"{ours:.2f} s, {theirs / ours:.1f}x", ">= 20x")
    seconds, its_peak = run(ROOT, "export", recording, "--launches=200", "--sms=7", "-o", trace)
    yield Row("export of one launch on one SM from that", f"{seconds:.2f} s", "<= 1 s")
    yield Row("  peak memory", f"{its_peak:.0f} MiB", "<= 300")
    _, tenfold = run(ROOT, "summary", write_bulk(recording, 10 * launches, ranges), times=1)
    yield Row("summary's peak memory at ten times the size", f"{tenfold / peak:.2f}x", "<= 1.25x")


def measure():
    with on_two_cores(), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from summaries(folder, check_out_release(folder / "release"))
        trace, demo = folder / "x.pftrace", ROOT / "kerntrace" / "demo" / "attention.ktrace"
        yield from against_the_builder("the demo", demo, trace, ">= 15x", 30)
        recording = write_bulk(folder / "x.ktrace", 2, 592)
        yield from against_the_builder("10 M slices", recording, trace, ">= 40x", 5)
