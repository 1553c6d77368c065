"""Text and tables for the terminal."""

from __future__ import annotations

import io
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kerntrace.common.units import escaped

Item = TypeVar("Item")

WIDTH = 100
_PATIENCE_SECONDS = 0.5


def new_console(*, stderr: bool = False) -> Console:
    """On stderr, long lines are left whole, since they are what a log is searched for."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = min(Console(stderr=stderr).width, WIDTH) if is_terminal else WIDTH
    return Console(stderr=stderr, highlight=False, width=width, soft_wrap=stderr)


def as_text(show: Callable[[Console], None]) -> str:
    file = io.StringIO()
    show(Console(file=file, width=WIDTH, color_system=None, force_jupyter=False))
    return file.getvalue()


def with_progress(items: Iterable[Item], count: int, doing: str, /) -> Iterator[Item]:
    """Show a bar on a terminal, once the work has turned out to be long."""
    began, rest = time.monotonic(), iter(items)
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() - began > _PATIENCE_SECONDS and sys.stderr.isatty():
            from rich.progress import Progress

            with Progress(
                console=Console(stderr=True), transient=True, redirect_stdout=False
            ) as bar:
                task = bar.add_task(doing, total=count, completed=done)
                for later in rest:
                    yield later
                    bar.advance(task)


def say(console: Console, text: str) -> None:
    """Print a line, or where it has to be folded, a paragraph with a hanging indent."""
    for line in escaped(text).split("\n"):
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        if not console.soft_wrap:
            line = textwrap.fill(
                line, console.width, subsequent_indent=indent, break_on_hyphens=False
            )
        console.print(Text(line))


def plain(text: str) -> Text:
    """Text from a source or a recording, which must not style the terminal either."""
    return Text(escaped(text))


def new_table(words: Sequence[str], numbers: Sequence[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table
