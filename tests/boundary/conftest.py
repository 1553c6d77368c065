"""Fixtures that run a program behind the real boundary and supervisor, over a stand-in driver."""

import ast
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import kerntrace
from kerntrace import protocol
from kerntrace.common.files import native_library
from kerntrace.compiler import cache
from kerntrace.compiler.sass.twin import make_twin
from kerntrace.config import Auto, LaunchChoice, ProbeConfig, RunSettings
from kerntrace.device import driver
from kerntrace.recording.writer import RecordingWriter
from kerntrace.supervisor.run_state import RunState
from kerntrace.supervisor.server import Supervisor
from kerntrace.supervisor.twins import TwinMaker
from tests.support.commands import ROOT
from tests.support.cubins import by_nvcc, by_nvrtc

SUPPORT = ROOT / "tests" / "support"
AUTO = ProbeConfig(auto=Auto.WARPS)
EVERY_LAUNCH = LaunchChoice()  # until the run no longer fits
SLOTS, CONTROL = 8448, 0x7F12 << 32  # the stand-in reserves that address in its first context
SOURCE = """\
__device__ int bias = 100;
__constant__ int factors[4] = {1, 2, 3, 4};
extern "C" __global__ void twice(int* out) { out[threadIdx.x] = 2 * out[threadIdx.x] + bias; }
extern "C" __global__ void scaled(int* out) { out[threadIdx.x] *= factors[out[0] & 3]; }
extern "C" __global__ void nothing() {}
"""
MARKED = """\
#include <kerntrace.cuh>
extern "C" __global__ void marked(int* out) { KT_MARK("here"); out[threadIdx.x] *= out[0]; }
extern "C" __global__ void plain(int* out) { out[threadIdx.x] *= out[0]; }
"""
# A library of our own, which holds an image and loads others'.
HOLDER = r"""
__asm__(".section .rodata; .balign 8; .global image; image: .incbin \"k.cubin\"; .text");
int load_for(int (*load)(void *, void *), void *out, void *image) { return load(out, image); }
"""
# Each nap seems to take a second, so that the boundary's patience runs out at once.
HASTY_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
long naps;
int usleep(useconds_t us) { return ++naps, 0; }
int clock_gettime(clockid_t clock, struct timespec *now) {
    const int status = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_BOOTTIME) now->tv_sec += naps;
    return status;
}
"""
SET_UP = "import pathlib, sys, kerntrace.device.boundary as b; b.set_up(pathlib.Path(sys.argv[1]))"


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """The program's files, and the boundary in front of the stand-in."""
    folder = tmp_path_factory.mktemp("boundary")
    images = {
        "k.cubin": by_nvrtc(SOURCE),
        "k.ptx": by_nvcc(SOURCE, "-arch=compute_90", "-ptx"),
        "marked.cubin": by_nvrtc(MARKED, "-DKERNTRACE_MARKERS"),
        "unlinked.cubin": by_nvrtc(f"{SOURCE} __device__ char roomy[4096];", "-rdc=true"),
    }
    for name, image in images.items():
        (folder / name).write_bytes(image)
    for name, arch in {"k.fatbin": "sm_90a", "ptx.fatbin": "compute_90"}.items():
        command = "nvcc", "-fatbin", "--no-compress", f"-arch={arch}", "k.ptx", "-o", name
        subprocess.run(command, cwd=folder, check=True)

    def build(name, text, *flags):
        command = "cc", "-shared", "-fPIC", "-xc", "-", *flags, "-o", name
        subprocess.run(command, input=text, text=True, cwd=folder, check=True)

    stand_in = (SUPPORT / "stand_in_loader.c").read_text()
    build("libcuda.so.1", stand_in, "-Wl,-soname,libcuda.so.1,-Bsymbolic", "-ldl")
    build("libhasty.so", HASTY_CLOCK)
    build("libours.so", HOLDER)
    shutil.copy(folder / "libours.so", folder / "libcublas_named_ours.so")
    # In a process of its own, as this one must not take the stand-in for its driver.
    variables = {**os.environ, "LD_LIBRARY_PATH": str(folder)}
    subprocess.run([sys.executable, "-c", SET_UP, folder / "front"], env=variables, check=True)
    return folder


class StandInRings:
    device, geometry = 0, SimpleNamespace(slots=SLOTS)
    mappings = [SimpleNamespace(size=2 << 20, share=lambda: os.open(os.devnull, os.O_RDONLY))] * 2


@pytest.fixture
def asked(monkeypatch):
    """Each image that the supervisor is sent. Twins are made in this process, which is quicker."""
    images, make = [], TwinMaker.make

    def note(self, file, symbol):
        images.append(os.pread(file, 1 << 20, 0))
        return make(self, file, symbol)

    def make_here(self, key, *job):
        cache.keep(key, twin := make_twin(*job))
        return twin

    monkeypatch.setattr(TwinMaker, "make", note)
    monkeypatch.setattr(TwinMaker, "_ask_worker", make_here)
    return images


@pytest.fixture
def run(folder, asked, tmp_path, monkeypatch):
    """Runs text in loading_program.py. Gives what it said, and the recording's notes."""
    monkeypatch.setattr(driver, "on_device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(RunState, "make_rings", lambda *_: StandInRings())
    monkeypatch.chdir(tmp_path)  # a socket's path must be short

    def run(text, config=AUTO, launches=EVERY_LAUNCH, **variables):
        writer = RecordingWriter(tmp_path / "k.ktrace", config=config, packs=False)
        paused = protocol.PAUSED_VARIABLE in variables
        standby = protocol.STANDBY_VARIABLE in variables
        settings = RunSettings(config=config, launches=launches, paused=paused, standby=standby)
        state = RunState(writer, settings)
        state.collector.open = state.collector.close = lambda *_, **__: None
        variables = {
            "LD_LIBRARY_PATH": str(folder / "front"),
            "MALLOC_PERTURB_": "165",  # so that freed memory is of no use
            "PYTHONPATH": str(ROOT),
            protocol.BOUNDARY_VARIABLE: str(folder / "front"),
            protocol.SOCKET_VARIABLE: "socket",
            protocol.HELPER_VARIABLE: str(native_library(protocol.HELPER_LIBRARY)),
            **({protocol.PROBES_ALL_VARIABLE: "1"} if config.auto else {}),
            **variables,
        }
        for each in folder.glob("*.*"):
            if not os.path.exists(each.name):
                os.symlink(each, each.name)
        command = sys.executable, "-S", SUPPORT / "loading_program.py", textwrap.dedent(text)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("socket")
            listener.listen()
            writer.start()
            supervisor = Supervisor(listener, state)
            try:
                done = subprocess.run(
                    command, env=os.environ | variables, capture_output=True, text=True, timeout=60
                )
            finally:
                supervisor.stop(0)
                os.unlink("socket")
        assert (done.returncode, done.stderr) == (0, "")
        said = list(map(ast.literal_eval, done.stdout.splitlines()))
        return said, kerntrace.load(writer.path).notes

    return run
