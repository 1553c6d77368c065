"""Chooses the line by which a user knows an instruction, among those that it was inlined at."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from kerntrace.common.text import decode
from kerntrace.compiler.ptx.markers import unquote
from kerntrace.compiler.ptx.reader import Frame, Module, Statement, StatementKind

# The languages' own libraries, and then other people's kernels and templates.
_RUNTIME = re.compile(
    r"/(?:cuda[^/]*|cu\d+|[\w-]+-linux|cccl)/include/|/(?:cupy|numba|numba_cuda)/"
    r"|/triton/(?:experimental/gluon/)?language/|/torch/_inductor/|^/usr/include/|^__nv_"
)
_THIRD_PARTY = re.compile(r"-packages/|/include/(?:cutlass|cute|cub|thrust)/")


class UserLines:
    def __init__(self, module: Module, busy: Iterable[Statement]) -> None:
        """An inlined function with none of the `busy` statements is a mere wrapper."""
        paths = {number: decode(unquote(name)) for number, name in module.files.items()}
        self._paths: dict[int | str, str] = {
            os.path.basename(each): each for each in paths.values()
        }
        self._paths |= paths.items()
        chains = {each.callers for each in busy if each.part is StatementKind.INSTRUCTION}
        self._substantial = {chain[depth:] for chain in chains for depth in range(len(chain))}

    def of(self, statement: Statement) -> tuple[str, int]:
        """The innermost line in the user's own code that is not just a wrapper's."""
        frames = (Frame(*statement.loc, 0), *statement.callers)
        choices = []
        for depth, frame in enumerate(frames):
            path, callers = self._paths.get(frame.file, str(frame.file)), frames[depth + 1 :]
            if frame.line:
                distance = 2 if _RUNTIME.search(path) else bool(_THIRD_PARTY.search(path))
                is_wrapper = bool(callers) and callers not in self._substantial
                choices.append((distance, is_wrapper, depth, path, frame.line))
        return min(choices)[-2:] if choices else ("", 0)
