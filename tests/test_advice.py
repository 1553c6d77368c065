"""What `kerntrace run` advises when it got no warps. It is told here that there is a GPU."""

import shutil
import subprocess

import pytest

from tests.support import native
from tests.support.commands import cli, python, write

pytestmark = pytest.mark.usefixtures("no_gpu")

AS_IF_WITH_A_GPU = """
from kerntrace.device import driver; driver.why_no_gpu = lambda: None
from kerntrace.cli import main; main()"""


def advice(tmp_path, *words, status=0):
    return python("-c", AS_IF_WITH_A_GPU, "run", *words, cwd=tmp_path, status=status).stderr


@pytest.mark.parametrize(("options", "words"), [(["--auto"], "like JAX's"), ([], "Try --auto")])
def test_a_script_is_not_sent_to_nvcc(tmp_path, options, words):
    text = advice(tmp_path, *options, write(tmp_path / "s.py", "pass"))
    assert (words in text, "nvcc" in text) == (True, False)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (None, "build the program with `kerntrace nvcc --auto`"),
        ([], "add --auto to that build"),
        (["--auto", "-rdc=true"], "remove -rdc=true"),
        (["--auto"], "has kernels with probes, but launched none"),
    ],
    ids=["plain", "no markers", "rdc", "not launched"],
)
def test_a_program_is_told_what_its_build_lacks(tmp_path, flags, words):
    write(tmp_path / "k.cu", native.MIRROR + "int main() {}")
    if flags is None:
        subprocess.run(["nvcc", "k.cu", "-o", "k"], cwd=tmp_path, check=True)
    else:
        cli("nvcc", *flags, "k.cu", "-o", "k", cwd=tmp_path)
    text = advice(tmp_path, "--auto", "./k")
    assert words in text
    assert ("build the program with" in text) == (flags is None)


def test_a_script_that_ran_out_of_time_is_not_told_to_add_markers(tmp_path):
    script = write(tmp_path / "s.py", "import time; time.sleep(30)")
    assert "was ended, before it ran" in advice(tmp_path, "--timeout=0.1", script, status=124)
