"""C++ symbols, as people write them."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any


@functools.cache
def _runtime() -> Any:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library


def demangle(symbol: str) -> str:
    """`gemm<float>` for the symbol of `void gemm<float>(float*)`. Other text stays as it is."""
    library: Any = _runtime() if symbol.startswith("_Z") else None
    address = library and library.__cxa_demangle(symbol.encode(errors="replace"), None, None, None)
    if not address:
        return symbol
    signature = ctypes.string_at(address).decode(errors="replace")
    signature = re.sub(r"\[abi:\w+\]", "", signature)  # Numba's run to a hundred characters
    ctypes.CDLL(None).free(ctypes.c_void_p(address))  # the process's own, which may be preloaded
    depth = 0
    for index in reversed(range(len(signature))):
        depth += {")": 1, "(": -1}.get(signature[index], 0)
        if not depth:
            signature = signature[:index] if signature[index] == "(" else signature
            break
    return signature.removeprefix("void ")


def matches(patterns: Sequence[str], *names: str) -> bool:
    """Whether a kernel fits a shell pattern, with or without its namespaces and template part."""
    if not patterns:
        return True
    spellings = {each for name in names for each in _spellings(demangle(name))} | set(names)
    wanted = [each.replace(" ", "") for each in patterns]
    return any(name == each or fnmatchcase(name, each) for name in spellings for each in wanted)


def _spellings(name: str) -> Iterator[str]:
    """People leave out the spaces that a demangler puts in, so none are compared."""
    depth, starts, end = 0, [0], None
    for index, character in enumerate(name := name.replace(" ", "")):
        if not depth and character == "<":
            end = index
        elif not depth and name.startswith("::", index):
            starts.append(index + 2)
            end = None
        depth += (character in "<(") - (character in ">)")
    for start in starts:
        yield from (name[start:], name[start:end])
