"""Reads nvcc's command line as nvcc does, with its options files and its environment variables.

kerntrace needs to know a few options, and to run nvcc again without some. Each word is kept as it
was written and where it was written, since nvcc unquotes those places in different ways.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

INPUT = ""  # in place of an option's name

_VARIABLES = "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"
_IN_HELP = re.compile(r"^--([\w-]+)(?: +([^\s(-].*?))?\s+\(-([\w-]+)\)", re.MULTILINE)
# These take a value, though `nvcc --help` does not say so.
_UNLISTED = "-MF", "--dependency-output", "-Xcicc", "-Xcudafe", "-Xfatbin", "-Xnvasm", "-Xnvdisasm"
_JOINED = re.compile(r"(-[DUIlL](?=.)|-[A-Za-z](?=\d+$))(.*)", re.DOTALL)
_WORD = re.compile(r'(?:"(?:[^"\\]|\\.)*"|\\.|\S)+', re.DOTALL)
_MOST_NESTING = 16  # of options files; nvcc itself refuses one that names itself


@dataclass(frozen=True)
class Argument:
    """An option under its long name, with its value; or an input file."""

    name: str
    value: str
    words: tuple[str, ...]
    contents: tuple[Argument, ...] = ()  # of an options file


@dataclass(frozen=True)
class Invocation:
    command: list[str]
    environment: dict[str, str]


class CommandLine:
    def __init__(self, nvcc: Sequence[str], words: Sequence[str]) -> None:
        self._nvcc = tuple(nvcc)
        self._given = self._parse(words, str)
        self._inherited = {name: self._parse_text(os.environ.get(name, "")) for name in _VARIABLES}
        first, last = self._inherited.values()
        self._every = list(_flattened([*first, *self._given, *last]))

    def has(self, *names: str) -> bool:
        return any(each.name in names for each in self._every)

    def values(self, name: str) -> list[str]:
        return [each.value for each in self._every if each.name == name]

    def rewritten(
        self, folder: str, is_dropped: Callable[[Argument], bool], added: Sequence[str]
    ) -> Invocation:
        """The same, less some arguments. An options file that must change is copied to `folder`."""

        def spell(arguments: Iterable[Argument]) -> Iterator[str]:
            for each in arguments:
                if any(map(is_dropped, _flattened(each.contents))):
                    descriptor, copy = tempfile.mkstemp(dir=folder)
                    with open(descriptor, "wb") as file:
                        file.write(os.fsencode(" ".join(spell(each.contents))))
                    yield from ("--options-file", copy)
                elif not is_dropped(each):
                    yield from each.words

        variables = {name: " ".join(spell(each)) for name, each in self._inherited.items() if each}
        return Invocation([*self._nvcc, *spell(self._given), *added], {**os.environ, **variables})

    def _parse_text(self, text: str, depth: int = 0) -> list[Argument]:
        return self._parse(_WORD.findall(text), _unquote, depth)

    def _parse(
        self, words: Iterable[str], unquote: Callable[[str], str], depth: int = 0
    ) -> list[Argument]:
        long_names, valued = _options_of(self._nvcc)
        arguments, rest = [], iter(words)
        for word in rest:
            text, written = unquote(word), [word]
            option, equals, value = text.partition("=")
            if not text.startswith("-") or text == "-":
                option, value = INPUT, text
            elif option in valued and not equals:
                written += [each for each in [next(rest, None)] if each is not None]
                value = unquote("".join(written[1:]))
            elif option not in long_names and (joined := _JOINED.fullmatch(text)):
                option, value = joined.groups()
            name, contents = long_names.get(option, option), []
            if name == "options-file" and depth < _MOST_NESTING:
                for path in filter(os.path.isfile, value.split(",")):
                    contents += self._parse_text(os.fsdecode(Path(path).read_bytes()), depth + 1)
            arguments.append(Argument(name, value, tuple(written), tuple(contents)))
        return arguments


def _unquote(word: str) -> str:
    return re.sub(r'\\(.)|"', r"\1", word)


def _flattened(arguments: Iterable[Argument]) -> Iterator[Argument]:
    for each in arguments:
        yield each
        yield from _flattened(each.contents)


@functools.cache
def _options_of(nvcc: tuple[str, ...]) -> tuple[dict[str, str], set[str]]:
    """Read from nvcc's help the long name of each option, and which ones take a value."""
    environment = {name: value for name, value in os.environ.items() if name not in _VARIABLES}
    done = subprocess.run([*nvcc, "--help"], env=environment, capture_output=True)
    long_names: dict[str, str] = {}
    valued = set(_UNLISTED)
    for long, value, short in _IN_HELP.findall(os.fsdecode(done.stdout)):
        spellings = f"--{long}", f"-{short}"
        long_names |= dict.fromkeys(spellings, long)
        valued.update(spellings if value else ())
    return long_names, valued
