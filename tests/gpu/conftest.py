import numpy as np
import pytest

import kerntrace
from kerntrace.client.recorders import recorder
from kerntrace.config import Route
from tests.support.commands import cli, write


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def sm_90(cupy):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("needs an sm_90 card")


@pytest.fixture(params=["ptx", "machine-code"])
def route(request, monkeypatch):
    """Forces each in turn, for captures and for `kerntrace run`."""
    if request.param == "machine-code":
        request.getfixturevalue("sm_90")
    monkeypatch.setenv("KERNTRACE_ROUTE", request.param)
    monkeypatch.setattr(recorder, "config", recorder.config.by(Route(request.param)))
    return request.param


@pytest.fixture
def both_ways(cupy):
    """Launch a kernel untraced, then traced, check that its outputs agree, and give the trace."""

    def launch(source, name, grid, block, *args, **capture_options):
        # CuPy keeps its builds by their source.
        kernel, outputs = kerntrace.Kernel(f"{source}\n// {recorder.config.route}", name), []
        for build in ("untraced", "traced"):
            on_gpu = [cupy.asarray(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            with kerntrace.capture(**capture_options) as capture:
                getattr(kernel, build)(grid, block, tuple(on_gpu))
            outputs.append([arg.get().tobytes() for arg in on_gpu if hasattr(arg, "get")])
        assert outputs[0] == outputs[1]
        return capture.trace

    return launch


@pytest.fixture
def run(tmp_path):
    """`kerntrace run` on a script, which starts with the usual imports. Gives (process, trace)."""

    def run_script(text, *options, status=0, **sources):
        header = "import cupy, kerntrace, numpy as np"
        header += "".join(f"; {name} = {source!r}" for name, source in sources.items())
        script = write(tmp_path / "script.py", text)
        script.write_text(f"{header}\n{script.read_text()}")
        done = cli("run", *options, "script.py", cwd=tmp_path, status=status)
        recording = tmp_path / "script.ktrace"
        return done, kerntrace.load(recording) if recording.exists() else None

    return run_script
