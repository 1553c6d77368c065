"""The source code round a module's sites, which a recording keeps for `kerntrace report`.

Whoever compiles a module gives each file's path and hash. The supervisor reads the file itself, so
that built programs carry no source, and keeps lines only if the hash still fits.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kerntrace.common.spans import Spans, as_spans
from kerntrace.common.units import format_size, shortened
from kerntrace.recording.sites import Site

CONTEXT_LINES = 20
MOST_FILE_BYTES = 1 << 20
MOST_KEPT_BYTES = 8 << 20  # in one recording
_LONGEST_LINE = 300


@dataclass(frozen=True)
class Snippet:
    first_line: int
    lines: list[str]

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Snippet:
        return cls(int(fields["first_line"]), list(map(str, fields["lines"])))


@dataclass(frozen=True)
class SourceFile:
    """What a recording has of one file that a module's sites name."""

    name: str
    snippets: list[Snippet] = field(default_factory=list)
    why_none: str = ""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> SourceFile:
        """The reverse of `dataclasses.asdict`, after a trip through JSON."""
        snippets = list(map(Snippet.from_fields, fields["snippets"]))
        return cls(str(fields["name"]), snippets, str(fields["why_none"]))


def lines_by_file(sites: Iterable[Site]) -> dict[str, set[int]]:
    """The lines of the sites, of their callers and of the loads that they wait for."""
    lines = defaultdict(set)
    for site in sites:
        loads = [site.load[:2]] if site.load else []
        for file, line in ((site.file, site.line), *site.callers, *loads):
            if file and line:
                lines[file].add(line)
    return lines


def with_context(lines: Iterable[int], reach: int = CONTEXT_LINES) -> Spans:
    near = {line + step for line in lines for step in range(-reach, reach + 1)}
    return as_spans(sorted(each for each in near if each > 0))


def cut_snippets(data: bytes, lines: Iterable[int]) -> list[Snippet]:
    rows = data.removesuffix(b"\n").split(b"\n")  # as compilers count them
    return [
        Snippet(first, list(map(_as_text, rows[first - 1 : last])))
        for first, last in with_context(lines)
        if first <= len(rows)
    ]


def _as_text(row: bytes) -> str:
    return shortened(row.decode("utf-8-sig", errors="replace").rstrip(), _LONGEST_LINE)


def read_source_file(path: str) -> bytes | None:
    """Give nothing unless it is a regular file of modest size. A pipe would block for ever."""
    try:
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size <= MOST_FILE_BYTES:
            with open(path, "rb") as file:
                return file.read(MOST_FILE_BYTES)
    except (OSError, ValueError):
        pass
    return None


def describe_file(name: str) -> dict[str, str]:
    """Give what `SnippetKeeper` needs to find a file again, or nothing if it cannot be read."""
    try:
        path = os.path.abspath(name)
    except OSError:
        return {}
    data = read_source_file(path)
    return {} if data is None else {"path": path, "sha256": hashlib.sha256(data).hexdigest()}


class SnippetKeeper:
    """Takes the snippets for one recording's modules, until `room` bytes are used.

    Machine code has as much again, so that a library's kernels cannot crowd out the user's source.
    """

    def __init__(self, room: int) -> None:
        self._room, self._left = room, {"source": room, "machine code": room}

    def keep_code(self, kernel: str, described: Iterable[Mapping[str, Any]]) -> SourceFile:
        return self._fit("machine code", kernel, list(map(Snippet.from_fields, described)))

    def keep(self, sites: list[Site], described: Mapping[str, Any]) -> list[SourceFile]:
        return [
            self._keep(name, lines, described[name])
            for name, lines in lines_by_file(sites).items()
            if name in described
        ]

    def _keep(self, name: str, lines: set[int], about: Mapping[str, str]) -> SourceFile:
        if "text" in about:
            data = about["text"].encode(errors="replace")
        elif "path" not in about or (found := read_source_file(about["path"])) is None:
            most = format_size(MOST_FILE_BYTES)
            return SourceFile(name, why_none=f"the run could not read it, or it is over {most}")
        elif hashlib.sha256(data := found).hexdigest() != about.get("sha256"):
            return SourceFile(name, why_none="it had changed since the kernel was built")
        return self._fit("source", name, cut_snippets(data, lines))

    def _fit(self, kind: str, name: str, snippets: list[Snippet]) -> SourceFile:
        size = sum(len(line) + 3 for each in snippets for line in each.lines)
        if size > self._left[kind]:
            room = format_size(self._room)
            return SourceFile(name, why_none=f"the recording's {room} for {kind} were used up")
        self._left[kind] -= size
        return SourceFile(name, snippets)
