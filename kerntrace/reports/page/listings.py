"""Each kernel's source with its times, from the recording or from a folder that the user names."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from kerntrace.analysis.line_times import LineUse, line_times
from kerntrace.decode.survey import Survey
from kerntrace.recording.snippets import (
    Snippet,
    SourceFile,
    cut_snippets,
    read_source_file,
    with_context,
)

# A recording may come from anyone, and must not get a key that lies in the folder onto the page.
_SOURCE_SUFFIXES = {".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inl", ".ptx"}
_Origin = tuple[list[Snippet], str]  # what there is of a file, and a remark on it


@dataclass
class Listings:
    """`texts` has each different stretch of source once, as many kernels may share one."""

    survey: Survey
    shows_source: bool = True
    folder: Path | None = None
    texts: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._times = line_times(self.survey)
        self._files = {
            module.first_kernel_id + index: module.files
            for module in self.survey.recording.modules
            for index in range(len(module.kernels))
        }
        self._code = {
            module.first_kernel_id + index: each
            for module in self.survey.recording.modules
            for index, each in enumerate(module.code)
        }

    def of(self, kernel: int) -> list[dict[str, Any]]:
        """Give a listing for each file, the one with the most time first."""
        times, listings = self._times[kernel], []
        for (name, has_lines), some in itertools.groupby(sorted(times), _file_of):
            uses = list(some)
            lines = [use.line for use in uses]
            snippets, remark = (
                self._find(kernel, name, lines) if has_lines else self._code_of(kernel)
            )
            listings.append(
                {
                    "file": name,
                    "is_code": not has_lines,
                    "remark": remark,
                    "snippets": [(each.first_line, self._number(each)) for each in snippets],
                    "uses": [vars(use) | dataclasses.asdict(times[use]) for use in uses],
                }
            )
        return sorted(listings, key=lambda each: -sum(use["total_ns"] for use in each["uses"]))

    def _number(self, snippet: Snippet) -> int:
        return self.texts.setdefault("\n".join(snippet.lines).expandtabs(4), len(self.texts))

    def _code_of(self, kernel: int) -> _Origin:
        remark = "No source: the kernel has no line numbers here. Build it with -lineinfo."
        if not self.shows_source or not (code := self._code.get(kernel)):
            return [], remark
        return (
            code.snippets,
            f"{remark} No machine code: {code.why_none}." if code.why_none else remark,
        )

    def _find(self, kernel: int, name: str, lines: list[int]) -> _Origin:
        if not self.shows_source:
            return [], "No source: the page was made with --no-source."
        lacking = SourceFile(name, why_none="the recording has none")
        kept = next((each for each in self._files[kernel] if each.name == name), lacking)
        if kept.snippets:
            return _near(kept.snippets, lines), ""
        why = f"No source: {kept.why_none or 'the file has no such lines'}"
        if self.folder is None:
            return [], f"{why}. `kerntrace report --source FOLDER` reads it from disk."
        return _from_disk(self.folder, name, lines) or (
            [],
            f"{why}, and the folder of --source has no such source file.",
        )


def _file_of(use: LineUse) -> tuple[str, bool]:
    return use.file, bool(use.line)


def _near(snippets: list[Snippet], lines: list[int]) -> list[Snippet]:
    """A module's snippets also cover its other kernels."""
    parts = []
    for (first, last), each in itertools.product(with_context(lines), snippets):
        start, end = max(first - each.first_line, 0), max(last + 1 - each.first_line, 0)
        if own := each.lines[start:end]:
            parts.append(Snippet(each.first_line + start, own))
    return parts


def _from_disk(folder: Path, name: str, lines: list[int]) -> _Origin | None:
    """Take the longest end of the path that names a file in the folder, as checkouts differ."""
    folder, parts = folder.resolve(), PurePath(name.lstrip("/")).parts
    for start in range(len(parts)):
        with contextlib.suppress(ValueError):  # it lies outside, or cannot be a path
            path = Path(os.path.realpath(folder.joinpath(*parts[start:])))
            within = path.relative_to(folder)
            if path.suffix in _SOURCE_SUFFIXES and (data := read_source_file(str(path))):
                return cut_snippets(data, lines), (
                    f"Read from disk, as {within}. It may have changed since the recording."
                )
    return None
