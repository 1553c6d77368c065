"""Writes the dependency file of `-MD`. That step has no program to run: it is nvcc's own."""

from __future__ import annotations

import subprocess

from kerntrace.compiler.nvcc.command_line import INPUT, Argument, CommandLine

_ALONE = {
    "generate-dependencies-with-compile": "-M",
    "generate-nonsystem-dependencies-with-compile": "-MM",
}
_OTHER_WORK = {
    *("cuda", "cubin", "fatbin", "ptx", "ltoir", "compile", "device-c", "device-w", "link", "lib"),
    *("output-file", "dependency-output", "verbose", "threads", "jobserver", "time", *_ALONE),
}


def is_asked_for(line: CommandLine) -> bool:
    return line.has(*_ALONE)


def write(line: CommandLine, source: str, path: str, folder: str) -> int:
    """Have nvcc take that step alone, for one source."""

    def is_dropped(each: Argument) -> bool:
        return each.name in _OTHER_WORK or (each.name == INPUT and each.value != source)

    added = [next(flag for name, flag in _ALONE.items() if line.has(name)), "-MF", path]
    if line.has("output-file") and not line.has("dependency-target-name"):
        added += ["-MT", line.values("output-file")[-1]]
    if line.has("device-c"):
        added.append("-rdc=true")
    alone = line.rewritten(folder, is_dropped, added)
    return subprocess.run(alone.command, env=alone.environment).returncode
