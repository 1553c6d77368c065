"""From the end of a script to a trace on disk: time, size, and how both scale."""

import os
import select
import subprocess
import tempfile
import time
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

import kerntrace
from benchmarks.shared import ROOT, Row, proton, python, shown, start
from kerntrace.config import Selection
from kerntrace.perfetto.writer import write_perfetto
from kerntrace.recording.reader import read_recording

BLOCKS, WARPS, RANGES = 1100, 8, 59  # with the warps' own slices, 528,000
WORKLOAD = ROOT / "benchmarks" / "workload.py"
EXPORT_ALONE = """
import pathlib, re, sys, time
from kerntrace.cli.export import export_and_report
from kerntrace.config import Selection
from kerntrace.recording.reader import read_recording
import kerntrace.perfetto.writer
start = time.perf_counter()
recording, trace = read_recording(sys.argv[1]), pathlib.Path(sys.argv[2])
export_and_report(recording, None, trace, Selection(max_slices=10**8))
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(time.perf_counter() - start, peak)
"""


def seconds_from_exit_to_trace(trace):
    trace.unlink(missing_ok=True)
    command = "-m", "kerntrace", "run", "-o", trace, WORKLOAD, BLOCKS, WARPS, RANGES
    with start(*command, stderr=subprocess.DEVNULL) as run:
        script = os.pidfd_open(int(run.stdout.readline()))
        select.select([script], [], [])
        exited = time.perf_counter()
        while not trace.exists() and run.poll() is None:
            time.sleep(0.001)
        return time.perf_counter() - exited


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


def against_the_builder(recording, trace):
    decoded = kerntrace.load(recording)
    assert decoded.lost == 0
    columns = ("name", "warp_id", "start_ns", "duration_ns")
    ranges = list(zip(*(decoded.ranges[name].to_pylist() for name in columns), strict=True))
    theirs = len(ranges) / best_of(3, lambda: builder_loop(ranges))
    slices = len(ranges) + len(decoded.warps)
    ours = slices / best_of(
        3, lambda: write_perfetto(read_recording(recording), trace, Selection())
    )
    return slices, ours, theirs


def measure():
    with tempfile.TemporaryDirectory() as folder:
        trace, recording = Path(folder, "x.pftrace"), Path(folder, "x.ktrace")
        seconds = sorted(seconds_from_exit_to_trace(trace) for _ in range(3))[1]
        slices, ours, builders = against_the_builder(recording, trace)
        size, theirs = trace.stat().st_size / slices, proton("export")
        figure = f"script's exit to {slices:,} slices on disk"
        yield Row(figure, f"{seconds:.2f} s", "<= 0.5 s", shown(theirs, "seconds", "{:.2f} s"))
        yield Row("bytes per slice", f"{size:.1f}", "<= 16", shown(theirs, "bytes", "{:.0f}"))
        if theirs:
            yield Row("  sooner than Proton", f"{theirs['seconds'] / seconds:.0f}x", ">= 10x")
            yield Row("  smaller than Proton", f"{theirs['bytes'] / size:.0f}x", ">= 15x")
        yield Row("decode and export, million slices a second", f"{ours / 1e6:.1f}")
        figure = f"  against a TraceProtoBuilder loop's {builders / 1e6:.2f}"
        yield Row(figure, f"{ours / builders:.1f}x", ">= 8x")

        results = []
        for ranges in (113, 1139):  # one million slices, and ten
            python("-m", "kerntrace", "run", "-o", trace, WORKLOAD, BLOCKS, WARPS, ranges)
            runs = (python("-c", EXPORT_ALONE, recording, trace).split() for _ in range(2))
            results.append(min((float(seconds), int(peak)) for seconds, peak in runs))
        (short, _), (long, peak_kib) = results
        figure = f"10 million slices over one million ({short:.2f} s)"
        yield Row(figure, f"{long / short:.1f}x", "<= 12x")
        yield Row("  peak memory", f"{peak_kib / 2**20:.2f} GiB", "< 2 GiB")
