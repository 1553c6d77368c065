"""Chooses the line by which a user knows an instruction, among those that it was inlined at."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence

TILELANG_HEADERS = "/tl_templates/"
# The languages' own libraries, and then other people's kernels and templates. Each is known by a
# folder inside it: it may be installed anywhere, and a user's kernel may be in its examples/.
_RUNTIME = re.compile(
    r"/(?:cuda[^/]*|cu\d+|[\w-]+-linux|cccl)/include/|/(?:cupy|numba|numba_cuda)/"
    r"|/triton/(?:experimental/gluon/)?language/|/torch/_inductor/|^/usr/include/|^__nv_"
    rf"|{TILELANG_HEADERS}|/tilelang/3rdparty/|/warp/native/|/nvidia_cutlass_dsl/"
    r"|/jax/(?:_src|experimental/mosaic/gpu(?!/examples))/|/kerntrace\.cuh$"
)
_THIRD_PARTY = re.compile(r"-packages/|/include/(?:cutlass|cute|cub|thrust|ATen|c10|torch)/")


class LineChooser:
    def __init__(self, busy: Iterable[tuple[Hashable, ...]]) -> None:
        """Takes the callers of the instructions that do real work, innermost first.

        An inlined function with none of those is a mere wrapper.
        """
        self._substantial = {chain[depth:] for chain in set(busy) for depth in range(len(chain))}

    def depth(self, lines: Sequence[tuple[str, int]], callers: tuple[Hashable, ...]) -> int | None:
        """Which of `lines` is the innermost in the user's own code that is not just a wrapper's."""
        choices = []
        for depth, (path, line) in enumerate(lines):
            if line:
                distance = 2 if _RUNTIME.search(path) else bool(_THIRD_PARTY.search(path))
                is_wrapper = bool(callers[depth:]) and callers[depth:] not in self._substantial
                choices.append((distance, is_wrapper, depth))
        return min(choices)[-1] if choices else None
