"""Gives the line by which a user knows a PTX statement."""

from __future__ import annotations

import os
from collections.abc import Iterable

from kerntrace.common.text import decode
from kerntrace.compiler.lines import LineChooser
from kerntrace.compiler.ptx.markers import unquote
from kerntrace.compiler.ptx.reader import Frame, Module, Statement, StatementKind
from kerntrace.recording.sites import Kind, Site


class UserLines:
    def __init__(self, module: Module, busy: Iterable[Statement]) -> None:
        paths = {number: decode(unquote(name)) for number, name in module.files.items()}
        self._paths: dict[int | str, str] = {
            os.path.basename(each): each for each in paths.values()
        }
        self._paths |= paths.items()
        self._chooser = LineChooser(
            each.callers for each in busy if each.part is StatementKind.INSTRUCTION
        )

    def wait_site(self, kind: str, statement: Statement) -> Site:
        frames = (Frame(*statement.loc, 0), *statement.callers)
        lines = [(self._paths.get(each.file, str(each.file)), each.line) for each in frames]
        depth = self._chooser.depth(lines, statement.callers)
        if depth is None:
            return Site(Kind.WAIT, kind, "", 0)
        callers = tuple(each for each in lines[depth + 1 :] if each[1])
        return Site(Kind.WAIT, kind, *lines[depth], callers=callers)
