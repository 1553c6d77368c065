"""Tries each thing that tracing depends on."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kerntrace.api.results import load
from kerntrace.common import native_build
from kerntrace.common.files import native_library
from kerntrace.compiler import tools
from kerntrace.compiler.occupancy import resident_blocks
from kerntrace.compiler.ptx.build import build_source, build_untraced, standalone_source
from kerntrace.compiler.sass.encoding import SM
from kerntrace.device import cupti, driver, memory
from kerntrace.device.calibration import Calibrator
from kerntrace.device.memory import Copier, Mapping
from kerntrace.errors import INSTALL_HINT, KerntraceError
from kerntrace.protocol import HELPER_LIBRARY
from kerntrace.ring_layout import MAX_RING_BYTES, TICK_SHIFT

_SAMPLE = '#include <kerntrace.cuh>\n__global__ void sample() { KT_MARK("sample"); }'
_ADDING = 'extern "C" __global__ void add(int* words) { words[threadIdx.x] += words[1]; }'
_IMPORT = "import cupy; print(cupy.__version__, cupy.cuda.runtime.runtimeGetVersion() // 1000)"
_ADOPT = "import sys; from kerntrace.cli.diagnosis import adopt; adopt(int(sys.argv[1]))"
_CHILD_SECONDS = 60
_MARK = b"kerntrace"


class Diagnosis(NamedTuple):
    state: str  # ok, warning, FAULT or skipped
    subject: str
    text: str
    fix: str = ""


def diagnose() -> Iterator[Diagnosis]:
    has_gpu = not driver.why_no_gpu()
    checks: list[tuple[str, Callable[[], str], str, bool, str]] = [
        ("driver", _driver, "FAULT", False, _driver_fix()),
        ("NVRTC", _nvrtc, "FAULT", False, INSTALL_HINT),
        ("ptxas", _ptxas, "FAULT", False, INSTALL_HINT),
        ("nvdisasm", _nvdisasm, "warning", False, "pip install nvidia-cuda-nvdisasm"),
        ("CuPy", _cupy, "warning", False, INSTALL_HINT),
        ("libraries", _libraries, "FAULT", False, "install kerntrace again"),
        ("CUPTI", _cupti, "warning", False, f"run without the other tool, or {INSTALL_HINT}"),
        ("boundary", _boundary, "warning", True, "use --route ptx, and please report this"),
        ("IPC", _sharing, "warning", True, "use the default compute mode, or accept --in-process"),
        (
            "timer",
            _timer,
            "warning",
            True,
            "trust sums and long ranges, or use a Hopper or later GPU",
        ),
    ]
    for subject, check, severity, needs_gpu, fix in checks:
        if needs_gpu and not has_gpu:
            yield Diagnosis("skipped", subject, "it needs a GPU")
            continue
        try:
            yield Diagnosis("ok", subject, check())
        except (KerntraceError, OSError, subprocess.SubprocessError) as error:
            text, _, own_fix = str(error).partition("; ")
            yield Diagnosis(severity, subject, text, own_fix or fix)
    for name, package in (("Triton", "triton"), ("Numba", "numba-cuda"), ("PyTorch", "torch")):
        try:
            yield Diagnosis("ok", name, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Diagnosis("skipped", name, "it is not installed")


def _driver_fix() -> str:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a GPU"
    return "install NVIDIA's driver, or give this container a GPU. Recordings open without one"


def _driver_version() -> int:
    return int(driver.call("cuDriverGetVersion"))


def _driver() -> str:
    if obstacle := driver.why_no_gpu():
        raise KerntraceError(obstacle)
    names = (driver.device_name(each) for each in range(driver.call("cuDeviceGetCount")))
    major, minor = divmod(_driver_version(), 1000)
    return f"CUDA {major}.{minor // 10}, with {', '.join(names)}"


def _nvrtc() -> str:
    major, minor = tools.nvrtc_version()
    if not driver.why_no_gpu() and major > (allowed := _driver_version() // 1000):
        raise KerntraceError(
            f"{major}.{minor} is too new for the driver; use the extra cu{allowed}"
        )
    return f"{major}.{minor}"


def _ptxas() -> str:
    ptxas = tools.find_ptxas(tools.nvrtc_version())
    build_source(standalone_source(_SAMPLE, "sm_80", (), None))
    return f"{'.'.join(map(str, ptxas.version))}; a kernel with a marker builds"


def _nvdisasm() -> str:
    tools.disassemble(build_source(standalone_source(_SAMPLE, "sm_80", (), None)).traced.cubin)
    return "it reads ptxas's output, so rounding can be checked"


def _python(code: str, *arguments: int) -> str:
    """Run a check in a process of its own, since it may crash."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, pass_fds=arguments, timeout=_CHILD_SECONDS
    )
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if "Error" in line]
        raise KerntraceError(
            lines[-1].strip() if lines else f"it ended with status {done.returncode}"
        )
    return done.stdout


def _cupy() -> str:
    version, cuda = _python(_IMPORT).split()
    if not version.startswith("14."):
        raise KerntraceError(f"{version} has not been tested with kerntrace; use CuPy 14")
    if int(cuda) != tools.nvrtc_version()[0]:
        raise KerntraceError(f"it is for CUDA {cuda}, unlike NVRTC; use the extra cu{cuda} alone")
    return f"{version}, for CUDA {cuda}"


def _libraries() -> str:
    for name in (HELPER_LIBRARY, native_build.LIBRARY):
        _python(f"import ctypes; ctypes.CDLL({str(native_library(name))!r})")
    resident_blocks("sm_80", 32, 32, 1, 0, 0)
    return "kerntrace's own are whole, and load"


def _cupti() -> str:
    if obstacle := cupti.why_taken() or (
        "" if cupti.find_library() else "its library was not found"
    ):
        raise KerntraceError(obstacle)
    return os.path.basename(cupti.find_library())


def _boundary() -> str:
    capability = (driver.attribute(0, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    if (arch := "sm_{}{}".format(*capability)) != f"sm_{SM}":
        raise KerntraceError(f"{arch} machine code cannot be probed; kernels need source or PTX")
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        Path(folder, "check.py").write_text(f"from {__name__} import launch; launch()")
        command = (
            sys.executable,
            "-m",
            "kerntrace",
            "run",
            "--auto",
            "--route=machine-code",
            "check.py",
        )
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_CHILD_SECONDS
        )
        recording = Path(folder, "check.ktrace")
        if done.returncode or not recording.exists() or not load(recording).waits.num_rows:
            raise KerntraceError(f"a kernel was not probed: {done.stderr.strip().splitlines()[-1]}")
    return "a kernel that came as machine code was probed, and gave the right answer"


def launch() -> None:
    cubin = build_untraced(standalone_source(_ADDING, f"sm_{SM}", (), None))[1].image
    driver.call("cuInit", 0)
    with driver.on_device(0):
        function = driver.call(
            "cuModuleGetFunction", driver.call("cuModuleLoadData", cubin), b"add"
        )
        words = memory.PinnedBuffer(8)
        words.bytes[:] = 3
        arguments = (words.address,), (ctypes.c_void_p,)
        driver.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0)
        driver.call("cuCtxSynchronize")
    if words.bytes.tolist() != [6] * 4 + [3] * 4:
        raise KerntraceError("a probed kernel gave a wrong answer")


def _sharing() -> str:
    if obstacle := driver.why_no_sharing(0) or driver.why_faults_spread(0):
        raise KerntraceError(obstacle)
    with driver.on_device(0):
        mapping = Mapping.allocate(
            0, memory.reserve(MAX_RING_BYTES), MAX_RING_BYTES, shareable=True
        )
        descriptor = mapping.share()
        _python(_ADOPT, descriptor)
        os.close(descriptor)
        copier, seen = Copier(), memory.PinnedBuffer(len(_MARK))
        copier.read(seen.address, mapping.address, len(_MARK))
        copier.wait()
        mapping.free()
    if seen.bytes.tobytes() != _MARK:
        raise KerntraceError("what a second process wrote did not arrive; use --in-process")
    return "a second process can write to this one's memory"


def adopt(descriptor: int) -> None:
    with driver.on_device(0):
        mapping = Mapping.adopt(0, descriptor, memory.reserve(MAX_RING_BYTES), MAX_RING_BYTES)
        Copier().write(mapping.address, _MARK)


def _timer() -> str:
    with driver.on_device(0):
        step = Calibrator(Copier()).measure().timer_step_ns
    if step > 1 << TICK_SHIFT:
        raise KerntraceError(f"it steps by {step:,} ns, which is then every time's error")
    return f"it steps by {step} ns"
