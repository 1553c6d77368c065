"""Asks nvcc for the steps that it would take, and takes them one by one."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass

from kerntrace.compiler import tools
from kerntrace.compiler.nvcc.command_line import CommandLine
from kerntrace.errors import MissingToolError

NVCC_VARIABLE = "KERNTRACE_NVCC"
_SETTING = re.compile(r"(\w+)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Step:
    """A line for the shell."""

    line: str

    @property
    def words(self) -> list[str]:
        try:
            return shlex.split(self.line)
        except ValueError:
            return self.line.split()

    @property
    def tool(self) -> str:
        return os.path.basename(self.words[0])

    @property
    def output(self) -> str:
        words = self.words
        return words[len(words) - words[::-1].index("-o")] if "-o" in words[:-1] else ""

    def input(self, *endings: str) -> str:
        found = (word for word in self.words[1:] if word.endswith(endings) and word != self.output)
        return next(found, "")


class NvccPlan:
    def __init__(self, line: CommandLine, folder: str) -> None:
        """`folder` is for what lies between the steps. There are none if nvcc has a complaint."""
        # Waits are named by their lines, and rounding is checked by them. The code stays the same.
        added = ["--dryrun"] if line.has("device-debug") else ["--dryrun", "-lineinfo"]
        # With threads, nvcc lists its steps out of order.
        dry_run = line.rewritten(folder, lambda each: each.name in ("threads", "jobserver"), added)
        self.folder, self.environment = folder, {**dry_run.environment, "TMPDIR": folder}
        done = subprocess.run(
            dry_run.command, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        self.complaint = os.fsdecode(done.stderr).strip() if done.returncode else ""
        self.lines = [] if done.returncode else os.fsdecode(done.stderr).splitlines()
        self.steps: list[Step] = []
        for text in (each[3:] for each in self.lines if each.startswith("#$ ")):
            if setting := _SETTING.fullmatch(text):
                self.environment[setting[1]] = setting[2].strip()
            else:
                self.steps.append(Step(text))
        self.compiles = [step for step in self.steps if step.tool == "cicc"]

    def run(self, line: str, *, quietly: bool = False) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(line, shell=True, env=self.environment, capture_output=quietly)

    def ptxas(self) -> tools.Ptxas:
        path = shutil.which("ptxas", path=self.environment["PATH"])
        if not (found := path and tools.ptxas_at(path)):
            raise MissingToolError("nvcc's own ptxas was not found")
        return found


def find_nvcc() -> str:
    """The real one, even if a link named nvcc leads to kerntrace-nvcc."""
    if chosen := os.environ.get(NVCC_VARIABLE):
        return chosen
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [
        *os.get_exec_path(),
        *(f"{home}/bin" for home in homes if home),
        "/usr/local/cuda/bin",
    ]
    for path in filter(None, (shutil.which("nvcc", path=folder) for folder in folders)):
        if not os.path.realpath(path).endswith("kerntrace-nvcc"):
            return path
    raise MissingToolError(f"nvcc was not found; put it on PATH, or name it in {NVCC_VARIABLE}")
