import importlib.metadata
import subprocess

import pytest

import kerntrace
from tests.support.commands import ROOT, cli, write


@pytest.fixture(scope="session")
def nvidia_headers():
    files = importlib.metadata.files("nvidia-cuda-cupti")
    return next(each.locate().parent for each in files if each.name == "cupti.h")


@pytest.fixture
def run(tmp_path, no_gpu):
    """Runs a script under `kerntrace run`, and gives the process and its trace."""

    def run_script(text, *options, status=0):
        write(tmp_path / "script.py", text)
        done = cli("run", *options, "script.py", cwd=tmp_path, status=status)
        return done, kerntrace.load(tmp_path / "script.ktrace")

    return run_script


@pytest.fixture(scope="session")
def start_cupti(tmp_path_factory, nvidia_headers):
    """A line that does with the stand-in what the driver does at cuInit."""
    # Under the newer name, PyTorch would take it for the one that it is linked to.
    library = tmp_path_factory.mktemp("stand-in") / "libcupti.so.12"
    flags = "-shared", "-fPIC", "-w", f"-Wl,-soname,{library.name}", f"-I{nvidia_headers}"
    subprocess.run(
        ["cc", *flags, ROOT / "tests/support/stand_in_cupti.c", "-o", library], check=True
    )
    return (
        f"import ctypes, os, kerntrace; stand_in = ctypes.PyDLL({str(library)!r}); "
        "work, wait = stand_in.make_up_work, stand_in.make_up_wait; "
        "launch = lambda stream, ns: stand_in.make_up_launch(stream, ctypes.c_int64(ns)); "
        "ctypes.CDLL(os.environ['CUDA_INJECTION64_PATH']).InitializeInjection()\n"
    )
