"""C++ symbols, as people write them."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence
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
    library.free(ctypes.c_void_p(address))
    depth = 0
    for index in reversed(range(len(signature))):
        depth += {")": 1, "(": -1}.get(signature[index], 0)
        if not depth:
            signature = signature[:index] if signature[index] == "(" else signature
            break
    return signature.removeprefix("void ")


def matches(patterns: Sequence[str], *names: str) -> bool:
    """Whether a kernel fits a shell pattern, with or without its namespace and template part."""
    whole = {*names, *map(demangle, names)}
    bare = {name.partition("<")[0] for name in whole}
    spellings = whole | bare | {name.rpartition("::")[2] for name in bare}
    return not patterns or any(fnmatchcase(name, each) for name in spellings for each in patterns)
