"""Text and tables for the terminal."""

from __future__ import annotations

import io
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from kerntrace.common.units import escaped

Item = TypeVar("Item")

WIDTH = 100
_LEAST_ELIDED = 20  # columns
_PATIENCE_SECONDS = 0.5
_BOLD = Style(bold=True)


def new_console(*, stderr: bool = False) -> Console:
    """Make a console. On stderr, long lines stay whole, so that a log can be searched."""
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
    lines = []
    for line in _as_shown(console, escaped(text)).split("\n"):
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        if not console.soft_wrap:
            line = textwrap.fill(
                line, console.width, subsequent_indent=indent, break_on_hyphens=False
            )
        lines.append(line)
    console.print(Text("\n".join(lines)))


def show_title(console: Console, name: str, facts: str = "") -> None:
    name, facts = (_as_shown(console, escaped(each)) for each in (name, facts))
    console.print(Text.assemble("\n", (name, "bold"), facts))


def plain(text: str) -> Text:
    """Text from a source or a recording, which must not style the terminal either."""
    return Text(escaped(text))


class _Aside(str):
    pass


class Table:
    """Columns of words, then of numbers. No cell is ever folded, so names can be searched for.

    A row whose words are too long for their columns has them on a line of their own, unless the
    table `elides` the first. A `remark`, even an empty one, heads a last column of words.
    """

    def __init__(
        self,
        words: Sequence[str],
        numbers: Sequence[str] = (),
        remark: str | None = None,
        *,
        gap: int = 3,
        elides: bool = False,
    ) -> None:
        self._word_columns, self._number_columns = len(words), len(numbers)
        self._gap, self._elides = " " * gap, elides
        self._rows: list[list[str] | str] = []
        self.add_row(*words, *numbers, *([] if remark is None else [remark]))

    def add_row(self, *cells: str) -> None:
        self._rows.append(list(map(escaped, cells)))

    def add_heading(self, text: str) -> None:
        self._rows.append(escaped(text))

    def add_aside(self, text: str) -> None:
        """Add a line about the row before, which is not held to the columns."""
        self._rows.append(_Aside(escaped(text)))

    def show(self, console: Console) -> None:
        """Print the table, unless it has no rows."""
        if len(self._rows) == 1:
            return
        self._rows = [
            row if isinstance(row, str) else [_as_shown(console, cell) for cell in row]
            for row in self._rows
        ]
        widths, count = self._widths(console.width), self._word_columns
        lines: list[Segment] = []  # printed as they are, since laying out text is slow

        def add_line(text: str, style: Style | None = None) -> None:
            lines.extend((Segment(f" {text}".rstrip(), style), Segment.line()))

        for number, row in enumerate(self._rows):
            if isinstance(row, str):
                style = None if isinstance(row, _Aside) else _BOLD
                add_line(without_middle(_as_shown(console, row), console.width - 1), style)
                continue
            if self._elides:
                row = [without_middle(row[0], widths[0]), *row[1:]]
            if any(cell_len(cell) > width for cell, width in zip(row, widths, strict=True)):
                add_line(without_middle(self._gap.join(row[:count]), console.width - 1))
                row = [""] * count + row[count:]
            padding = (
                " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
            )
            cells = (
                room + cell if 0 <= column - count < self._number_columns else cell + room
                for column, (cell, room) in enumerate(zip(row, padding, strict=True))
            )
            add_line(self._gap.join(cells), None if number else _BOLD)
            if not number:
                rule = "-" if console.options.ascii_only else "─"
                lines.append(Segment(rule * self._width(widths) + "\n"))
        console.print(Segments(lines), soft_wrap=True)

    def _widths(self, room: int) -> list[int]:
        headings, *rows = ([*map(cell_len, row)] for row in self._rows if not isinstance(row, str))
        count = self._word_columns
        widths = (
            headings[:count] + [max(column) for column in zip(headings, *rows, strict=True)][count:]
        )
        if self._elides:
            spare = max(room - self._width(widths) + widths[0], _LEAST_ELIDED)
            rows = [[min(first, spare), *rest] for first, *rest in rows]
        for row in sorted(rows, key=lambda each: sum(each[:count])):
            wider = [max(both) for both in zip(widths, row, strict=True)]
            widths = wider if self._elides or self._width(wider) <= room else widths
        return widths

    def _width(self, widths: Sequence[int]) -> int:
        return sum(widths) + len(self._gap) * (len(widths) - 1) + 2


def _as_shown(console: Console, text: str) -> str:
    """Escape the characters that the locale lacks, so that the text is measured as it prints."""
    if text.isascii():  # asking the console is slow
        return text
    if console.options.ascii_only:
        text = text.replace("µ", "u").replace("±", "+/-")
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def without_middle(text: str, room: int) -> str:
    """The end of a name is kept, since a line number stands there."""
    if cell_len(text) <= room:
        return text
    half = (room - 3) // 2
    return f"{set_cell_size(text, half)}...{set_cell_size(text[::-1], half)[::-1]}"
