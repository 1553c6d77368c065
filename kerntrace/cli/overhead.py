"""`kerntrace overhead`"""

from __future__ import annotations

import json
import re
import sys
import tempfile
from typing import Any

import click

from kerntrace import protocol
from kerntrace.cli import options
from kerntrace.cli.options import FAILED, INCONCLUSIVE
from kerntrace.errors import KerntraceError
from kerntrace.supervisor.script import exit_like, running_script


@click.command(
    "overhead",
    context_settings=options.SCRIPT_SETTINGS,
    epilog="Example: kerntrace overhead --max-percent 3 gemm.py",
)
@click.option(
    "--max-percent",
    type=click.FloatRange(min=0),
    metavar="N",
    help="The slowdown to allow. It may also follow SCRIPT. [default: 5]",
)
@options.script_argument
@options.script_arguments
def overhead_command(max_percent: float | None, script: str, args: tuple[str, ...]) -> None:
    """Run SCRIPT, and measure how much tracing slows each of its kernels.

    A kernel's first launch of each shape is repeated many times, with both builds. The arrays
    passed to it are restored each time; memory that it reaches through pointers is not.

    Exits with 0 if every kernel passes, 1 if one fails, gives other outputs or records nothing,
    and 3 if the timings are too noisy to tell. If the script fails, exits as it did.
    """
    from kerntrace.device.driver import why_no_gpu

    if max_percent is None:
        max_percent, args = _trailing_budget(args)
    if obstacle := why_no_gpu():
        raise KerntraceError(f"overhead can only be measured on a GPU, and {obstacle}")
    with tempfile.NamedTemporaryFile("r", prefix="kerntrace-") as results:
        variables = {
            protocol.CHILD_VARIABLE: "kerntrace.testing.script_overhead",
            protocol.RESULTS_VARIABLE: results.name,
            protocol.BUDGET_VARIABLE: str(max_percent),
        }
        with running_script([sys.executable, script, *args], variables) as running:
            status = running.process.wait()
        verdict = report([json.loads(line) for line in results])
    exit_like(status or verdict)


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
    from kerntrace.testing.overhead import Overhead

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
        lines.append("Error: nothing was measured; launch a CuPy RawKernel that has markers")
    for line in dict.fromkeys(lines):
        console.print(plain(line))
    return FAILED if FAILED in statuses else max(statuses)
