"""Runs commands as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from kerntrace.cli import main

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def with_repository():
    """An environment in which a script can import `tests`."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
    }


def python(*arguments, cwd, status=0, timeout=120, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli(*arguments, **options):
    return python("-m", "kerntrace", *arguments, **options)


def cli_in_process(*arguments, cwd, status=0):
    """The same without Python's start-up, for the commands that only read and write files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path
