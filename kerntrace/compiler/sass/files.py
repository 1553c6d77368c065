"""Probes a .cubin or a .fatbin file."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from kerntrace.compiler.sass.build import ProbedCubin, probe_cubin
from kerntrace.compiler.sass.elf import MAX_IMAGE_BYTES, too_large
from kerntrace.compiler.sass.encoding import SM
from kerntrace.compiler.sass.fatbin import FATBIN_MAGIC, read_fatbin, write_fatbin
from kerntrace.config import ProbeConfig
from kerntrace.errors import BinaryError


class ProbedFile(NamedTuple):
    data: bytes
    cubins: list[ProbedCubin]
    untouched: list[str]  # what else a fatbin holds, such as `sm_80` or `PTX`


def probe_file(path: Path, config: ProbeConfig) -> ProbedFile:
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise too_large()
        return _probe(path.read_bytes(), config)
    except BinaryError as error:
        raise BinaryError(f"cannot probe {path}: {error}") from None


def _probe(data: bytes, config: ProbeConfig) -> ProbedFile:
    if not data.startswith(FATBIN_MAGIC):
        cubin = probe_cubin(data, config)
        return ProbedFile(cubin.image, [cubin], [])
    entries = list(read_fatbin(data))
    chosen = [at for at, each in enumerate(entries) if each.is_cubin and each.sm == SM]
    others = (each for each in entries if not (each.is_cubin and each.sm == SM))
    untouched = list(dict.fromkeys(each.label for each in others))
    if not chosen:
        raise BinaryError(
            f"it holds {', '.join(untouched) or 'nothing'}, and only sm_{SM} machine code can be "
            f"probed; build it with -arch=sm_{SM}, or give the source or the PTX"
        )
    if sum(entries[at].image_bytes for at in chosen) > MAX_IMAGE_BYTES:
        raise too_large()
    cubins = []
    for at in chosen:
        cubins.append(probe_cubin(entries[at].image(), config))
        entries[at] = entries[at].with_image(cubins[-1].image)
    return ProbedFile(write_fatbin(entries), cubins, untouched)
