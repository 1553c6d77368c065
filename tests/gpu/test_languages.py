"""Each language's example keeps its bits when traced, and records exactly its markers.

tests/languages compiles the same kernels without a GPU. Where CuTe DSL cannot be installed, build
its programs elsewhere with tests.languages.cute_program, and name that folder in CUTE_PROGRAMS.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kerntrace
from tests.languages import cute_program
from tests.support.commands import ROOT, cli, write
from tests.support.language_checks import (
    BLOCKS,
    STEPS,
    WARPS,
    check_cute,
    check_gluon,
    check_pallas,
)
from tests.support.rows import count

pytestmark = pytest.mark.requires_gpu

AUTO = pytest.mark.parametrize("options", [(), ("--auto",)], ids=["markers", "auto"])


def needs(*libraries):
    """Without importing them, as this process should not start their runtimes."""
    for library in libraries:
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")


@pytest.fixture
def traced(tmp_path):
    """Gives a command's output and trace, once the untraced command has printed the same."""

    def run(command, *options, untraced=None):
        output = subprocess.check_output(untraced or command, cwd=tmp_path, text=True)
        done = cli("run", *options, *command, cwd=tmp_path, timeout=600)
        assert done.stdout == output, done.stderr
        assert "last bits" not in done.stderr
        assert "keeps its rounding" not in done.stderr
        (recording,) = tmp_path.glob("*.ktrace")
        trace = kerntrace.load(recording)
        assert trace.lost == 0
        return output, trace

    return run


def example(name):
    return sys.executable, ROOT / "examples" / f"{name}.py"


@AUTO
def test_gluon_with_protons_scopes(traced, route, options):
    needs("triton", "torch")
    check_gluon(traced(example("gluon_scopes"), *options)[1])


@AUTO
def test_cute_with_iket_ranges(traced, sm_90, options, monkeypatch):
    needs("nvidia_cutlass_dsl")
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    check_cute(traced(example("cute_iket"), *options)[1])


def test_cute_exported_with_iket_ranges(traced, sm_90, tmp_path):
    folder = Path(os.environ.get("CUTE_PROGRAMS", tmp_path / "built")).resolve()
    if "CUTE_PROGRAMS" not in os.environ:
        needs("nvidia_cutlass_dsl")
        cute_program.build(folder)
    output, trace = traced([folder / "marked" / "decay"], untraced=[folder / "plain" / "decay"])
    x = 1 / (1 + np.arange(BLOCKS * STEPS * 128).reshape(BLOCKS, STEPS, 128) % 97)
    expected = 0.9 ** np.arange(STEPS)[::-1] @ x
    np.testing.assert_allclose(list(map(float.fromhex, output.split())), expected.ravel(), 1e-5)
    check_cute(trace)


@AUTO
def test_pallas_with_named_scopes(traced, sm_90, options):
    needs("jax", "jax_plugins")
    check_pallas(traced(example("pallas_scopes"), *options)[1])


def test_a_host_range_reaches_jaxs_stream(traced, tmp_path):
    needs("jax", "jax_plugins")
    script = f"""
        import sys; sys.path.insert(0, {str(ROOT)!r})
        from examples.pallas_scopes import jnp, launch
        import kerntrace
        x = jnp.ones((8, 17, 128))
        launch(x).block_until_ready()
        with kerntrace.range("again"):
            launch(x).block_until_ready()
    """
    _, trace = traced([sys.executable, write(tmp_path / "script.py", script)])
    assert count(trace.activity, "kind", "name")["stream_range", "again"] >= 1


def test_warp_with_markers_in_inline_assembly(traced, sm_90):
    needs("warp")
    _, trace = traced(example("warp_markers"), "--auto=warps")
    assert count(trace.ranges, "name", "status") == {("step", "complete"): WARPS * STEPS}
