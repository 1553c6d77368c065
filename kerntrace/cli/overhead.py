"""`kerntrace overhead`"""

from __future__ import annotations

import dataclasses
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from kerntrace import protocol
from kerntrace.cli import options
from kerntrace.cli.options import FAILED, INCONCLUSIVE
from kerntrace.common.messages import tell
from kerntrace.config import Auto
from kerntrace.errors import KerntraceError
from kerntrace.supervisor.script import exit_like, running_script


@click.command(
    "overhead",
    cls=options.RunsAScript,
    context_settings=options.SCRIPT_SETTINGS,
    epilog="""\b
Examples: kerntrace overhead --max-percent 3 gemm.py
          kerntrace overhead --auto -- ./solver --steps 5000""",
)
@click.option(
    "--max-percent",
    type=click.FloatRange(min=0),
    metavar="N",
    help="The slowdown to allow. It may also follow SCRIPT. [default: 5]",
)
@options.auto_option
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
def overhead_command(max_percent: float | None, auto: Auto, words: tuple[str, ...]) -> None:
    """Run SCRIPT, and measure how much tracing slows each of its CuPy kernels.

    A kernel's first launch of each shape is repeated many times, with both builds. The arrays
    passed to it are restored each time; memory that it reaches through pointers is not.

    With --auto, -m MODULE or -- COMMAND, it times the whole program instead, whatever its kernels'
    language. That runs it 18 or 34 times, half of them under `kerntrace run`.

    Exits with 0 if all passes, 1 if something fails, gives other outputs or records nothing,
    and 3 if the timings are too noisy to tell. If the script fails, exits as it did.
    """
    from kerntrace.cli.targets import read_target
    from kerntrace.device.driver import why_no_gpu

    name, command = read_target(words)
    target = words[words[0] == "--"]
    is_script = command[0] != target and command[0] == sys.executable and command[1][:2] != "-m"
    if max_percent is None:
        max_percent, rest = _trailing_budget(tuple(command)) if is_script else (5.0, command)
        command = list(rest)
    if obstacle := why_no_gpu():
        raise KerntraceError(f"overhead can only be measured on a GPU, and {obstacle}")
    if is_script and auto is Auto.OFF:
        exit_like(_measure_kernels(command, max_percent))
    exit_like(measure_program(name, command, max_percent, auto))


def _measure_kernels(command: list[str], max_percent: float) -> int:
    with tempfile.NamedTemporaryFile("r", prefix="kerntrace-") as results:
        variables = {
            protocol.CHILD_VARIABLE: "kerntrace.testing.script_overhead",
            protocol.RESULTS_VARIABLE: results.name,
            protocol.BUDGET_VARIABLE: str(max_percent),
        }
        with running_script(command, variables) as running:
            status = running.process.wait()
        verdict = report([json.loads(line) for line in results])
    return status or verdict


def measure_program(name: str, command: list[str], max_percent: float, auto: Auto) -> int:
    from kerntrace.testing.wall_time import measure_command

    tell(f"timing {name} as a whole, in 18 or 34 runs")
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        result = measure_command(name, command, max_percent, auto, Path(folder))
    return report([{"name": name, "shape": "whole program", "result": dataclasses.asdict(result)}])


def _trailing_budget(args: tuple[str, ...]) -> tuple[float, tuple[str, ...]]:
    """Take `--max-percent N` from among the script's arguments."""
    for index, word in enumerate(args):
        name, equals, value = word.partition("=")
        if name == "--max-percent":
            text = value if equals else "".join(args[index + 1 : index + 2])
            if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
                raise click.BadParameter("it takes a number", param_hint="'--max-percent'")
            return float(text), args[:index] + args[index + (1 if equals else 2) :]
    return 5.0, args


def report(entries: list[dict[str, Any]]) -> int:
    """Print what the script's processes found, and return the exit status."""
    from rich.console import Console

    from kerntrace.reports.terminal import plain
    from kerntrace.testing.verdict import Overhead

    console, statuses = Console(file=sys.stderr, highlight=False, soft_wrap=True), set()
    handled = {(each["name"], each["shape"]) for each in entries if "skipped" not in each}
    lines = []
    for entry in entries:
        if "result" in entry:
            result = Overhead(**entry["result"])
            verdicts = {"pass": 0, "fail": FAILED, "inconclusive": INCONCLUSIVE}
            statuses.add(FAILED if result.identical is False else verdicts[result.verdict])
            lines.append(f"{result} [{entry['shape']}]")
        elif "error" in entry:
            statuses.add(FAILED)
            lines.append(f"Error: {entry['error']}")
        elif (entry["name"], entry["shape"]) not in handled:
            lines.append(f"{entry['name']}: not measured, as {entry['skipped']} [{entry['shape']}]")
    if not statuses:
        statuses.add(FAILED)
        lines.append(
            "Error: nothing was measured, as it launched no CuPy RawKernel that has markers. "
            "For other kernels, time the whole program: add --auto, or write `-- python SCRIPT`"
        )
    for line in dict.fromkeys(lines):
        console.print(plain(line))
    return FAILED if FAILED in statuses else max(statuses)
