"""The manual's samples, as they are written. tests/test_open.py has `kerntrace open`."""

import re
import subprocess

import pytest

import kerntrace
from tests.support.commands import ROOT, cli, python, write
from tests.support.manual import PAGES, commands, samples
from tests.support.rows import count

pytestmark = pytest.mark.requires_gpu


def sample(page, path, index=0):
    return write(path, samples(page, "python")[index])


def is_timed(page):
    return any("--timeout" in line or "--fail-above" in line for line in commands(page))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.alone if is_timed(page) else ())
        for page in PAGES
        if commands(page)
    ],
)
def test_commands(tmp_path, page):
    if any("examples/llama.py" in line for line in commands(page)):
        pytest.importorskip("transformers")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    sample("README.md", tmp_path / "script.py")
    for line in commands(page):
        if not line.startswith(("pip install", "kerntrace open")):
            done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
            print(f"$ {line}\n{done.stdout[:3000]}{done.stderr[-3000:]}")
            assert done.returncode == (124 if "--timeout" in line else 0)
            assert "no warps" not in done.stderr


def test_readme(tmp_path):
    script = sample("README.md", tmp_path / "script.py")
    done = cli("run", script, cwd=tmp_path)
    assert done.stdout == python(script, cwd=tmp_path).stdout == "524288.0\n"
    assert re.search(r"load +32,768", done.stderr)


@pytest.mark.parametrize(
    ("index", "ranges"), [(0, {"step": 8 * 4, "reduce": 4}), (1, {"double": 256 * 4})]
)
def test_triton_and_numba(tmp_path, index, ranges):
    cli("run", sample("docs/markers.md", tmp_path / "script.py", index), cwd=tmp_path)
    assert count(kerntrace.load(tmp_path / "script.ktrace").ranges, "name") == ranges


def test_python_api(tmp_path):
    done = python(sample("docs/python-api.md", tmp_path / "script.py"), cwd=tmp_path)
    assert sum(map(int, re.findall(r"(\d+) new ranges", done.stdout))) == 16
    assert (tmp_path / "square.pftrace").exists()


def test_checks_in_tests(pytester):
    sample("docs/testing.md", pytester.path / "test_sample.py")
    pytester.runpytest_subprocess().assert_outcomes(passed=3)


def test_doctor(tmp_path):
    lines = cli("doctor", cwd=tmp_path).stdout
    assert re.search(r"ok +IPC", lines)
    assert re.search(r"timer +it steps by [\d,]+ ns", lines)
