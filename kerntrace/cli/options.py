"""Arguments and options that several commands take."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kerntrace.common.spans import parse_spans
from kerntrace.common.units import parse_size
from kerntrace.config import (
    DEFAULT_CAP,
    DEFAULT_MAX_SLICES,
    FEWEST_SLICES,
    Auto,
    Route,
    parse_budget,
)
from kerntrace.errors import KerntraceError
from kerntrace.protocol import ROUTE_VARIABLE

Command = TypeVar("Command", bound=Callable[..., Any])

PERFETTO_UI, PERFETTO_PORT = "https://ui.perfetto.dev", 9001
FAILED, INCONCLUSIVE = 1, 3  # exit statuses of the commands that judge
_SMALLEST_CAP, _MOST_LAUNCHES = 1 << 20, 1 << 48

# Everything after the script's name is the script's own.
SCRIPT_SETTINGS = {"allow_interspersed_args": False}
recordings_argument = click.argument(
    "recordings", nargs=-1, required=True, type=click.Path(path_type=Path)
)


def _parsed_by(parse: Callable[[str], object], unset: object = None) -> Callable[..., object]:
    def convert(_: click.Context, __: click.Parameter, text: str | None) -> object:
        try:
            return unset if text is None else parse(text)
        except KerntraceError as error:
            raise click.BadParameter(str(error)) from error

    return convert


def _parse_cap(text: str) -> int:
    if (size := parse_size(text)) < _SMALLEST_CAP:
        raise KerntraceError(f"{text!r} is too small for a recording; allow 1M or more")
    return size


def list_option(name: str, purpose: str) -> Callable[[Command], Command]:
    callback = _parsed_by(parse_spans, ())
    return click.option(name, metavar="LIST", callback=callback, help=purpose)


class WithAuto(click.Command):
    """Reads a bare `--auto` as a flag. click would take the script's name for its value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag and option.name != "auto"
            for name in option.opts
        }
        args, index = list(args), 0
        while index < len(args) and args[index] != "--":
            if args[index] == "--auto":
                args[index] = f"--auto={Auto.WAITS.value}"
            elif self.ends_options(args[index]):
                break
            index += 1 + (args[index] in valued)
        return super().parse_args(ctx, self.set_apart(args, index))

    def ends_options(self, word: str) -> bool:
        return False

    def set_apart(self, args: list[str], end: int) -> list[str]:
        return args


class RunsAScript(WithAuto):
    """A command that passes on all from the script's name on, with the `-m` or `--` before it."""

    def ends_options(self, word: str) -> bool:
        return word.startswith("-m") or not word.startswith("-")

    def set_apart(self, args: list[str], end: int) -> list[str]:
        return [*args[:end], "--", *args[end:]] if end < len(args) else args


auto_option = click.option(
    "--auto",
    type=click.Choice([Auto.WAITS.value, Auto.WARPS.value]),
    metavar="[=warps]",
    callback=lambda _, __, mode: Auto.parse(mode or False),
    help="Trace every kernel, markers or not: its warps and, unless =warps, each of their waits.",
)


route_option = click.option(
    "--route",
    type=click.Choice([Route.MACHINE_CODE.value, Route.PTX.value]),
    envvar=ROUTE_VARIABLE,
    callback=lambda _, __, route: Route(route or ""),
    help="Put probes only there. [default: machine code on sm_90, and otherwise PTX]",
)


def _parse_seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,7}(\.\d*)?s?|\.\d+s?", text) or not float(text.rstrip("s")):
        raise KerntraceError(
            f"{text!r} is not a time; write a number of seconds, such as 30 or 0.5"
        )
    return float(text.rstrip("s"))


def seconds_option(name: str, purpose: str) -> Callable[[Command], Command]:
    return click.option(name, metavar="SECONDS", callback=_parsed_by(_parse_seconds), help=purpose)


def launch_options(command: Command) -> Command:
    options = (
        click.option(
            "--skip",
            type=click.IntRange(0, _MOST_LAUNCHES),
            default=0,
            metavar="N",
            help="Leave each kernel's first N launches without probes.",
        ),
        click.option(
            "--count",
            type=click.IntRange(1, _MOST_LAUNCHES),
            metavar="M",
            help="Probe only M launches of each kernel.",
        ),
        click.option(
            "--budget",
            metavar="PERCENT",
            callback=_parsed_by(parse_budget),
            help="Sample launches from the start, so that probes take at most this much time. "
            "[default: 2, once a run no longer fits]",
        ),
        click.option(
            "--all",
            "probes_all",
            is_flag=True,
            help="Never sample, even if records are lost. --timeout and --hang-after imply it.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def kernel_option(verb: str) -> Callable[[Command], Command]:
    purpose = f"{verb} only kernels with such a name, as in 'gemm*'. It may be repeated."
    return click.option("--kernel", "kernels", metavar="PATTERN", multiple=True, help=purpose)


def _trace_name(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path is not None and path.suffix != ".pftrace":
        raise click.BadParameter(f"a trace's name ends in .pftrace, as in {path.stem}.pftrace")
    return path


ring_size_option = click.option(
    "--ring-size",
    metavar="SIZE",
    callback=_parsed_by(parse_size),
    help="Device memory for the rings, such as 512M. [default: 1G, or 5% of what is free if less]",
)
max_size_option = click.option(
    "--max-size",
    metavar="SIZE",
    callback=_parsed_by(_parse_cap, DEFAULT_CAP),
    help="The recording's largest size. Beyond it, the oldest warps go. [default: 1G]",
)
max_slices_option = click.option(
    "--max-slices",
    type=click.IntRange(min=FEWEST_SLICES),
    default=DEFAULT_MAX_SLICES,
    metavar="N",
    show_default=True,
    help="The most slices to draw. The latest launches of each kernel come first.",
)
ui_option = click.option(
    "--ui", default=PERFETTO_UI, metavar="URL", help="Another copy of Perfetto's UI."
)
trace_option = click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="OUT.pftrace",
    callback=_trace_name,
    help="Where to write the Perfetto trace.",
)
