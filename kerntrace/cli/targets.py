"""What `kerntrace run` or `overhead` is to run, and where it is to write."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from kerntrace.common.ranks import count_ranks, read_rank
from kerntrace.errors import KerntraceError

_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID")


def read_target(words: Sequence[str]) -> tuple[str, list[str]]:
    """Return a name for the trace, and the command. `words` may start with `--` or `-m`."""
    is_explicit = bool(words) and words[0] == "--"
    first, *rest = words[is_explicit:] or [""]
    if not first or (first == "-m" and not rest):
        raise click.UsageError("name a SCRIPT, or give -m MODULE or -- COMMAND")
    if first.startswith("-m") and not is_explicit:
        return first[2:] or rest[0], [sys.executable, first, *rest]
    path, program = Path(first), shutil.which(first)
    if program and not first.endswith(".py"):
        start = _first_bytes(program)
        if is_explicit and start.startswith((b"#!", b"\x7fELF")):
            return path.name, [first, *rest]
        if path.exists() and start == b"\x7fELF":
            return path.name, [program, *rest]
    if not path.exists():
        hint = f"; to run that command, write: kerntrace run -- {first}" if program else ""
        raise click.UsageError(f"{first!r} does not exist{hint}")
    if path.is_file() and _first_bytes(first) == b"\x7fELF":
        return path.name, [os.path.abspath(first), *rest]
    python = [sys.executable, "--"] if first.startswith("-") else [sys.executable]
    return path.resolve().stem, [*python, first, *rest]


def _first_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(4)


@contextlib.contextmanager
def claim_output(asked: Path) -> Iterator[Path]:
    """Fill in its placeholders, and keep it from being another run's too."""
    text, rank = str(asked), read_rank(os.environ)
    if (
        rank is not None
        and count_ranks(os.environ) > 1
        and "{rank}" not in text
        and "{pid}" not in text
    ):
        is_per_node = "{host}" in text and "LOCAL_RANK" not in os.environ
        text = text if is_per_node else f"{text.removesuffix('.pftrace')}.rank{{rank}}.pftrace"
    if "{rank}" in text:
        nodes = (os.environ[name] for name in _NODE_VARIABLES if name in os.environ)
        number = next(nodes, None) if rank is None else str(rank)
        if number is None:
            raise KerntraceError("no launcher has given this process a rank; use {host} or {pid}")
        text = text.replace("{rank}", number)
    output = Path(text.replace("{host}", socket.gethostname()).replace("{pid}", str(os.getpid())))
    # A name in this namespace is freed however its process ends, and leaves no file behind.
    name = hashlib.sha256(os.fsencode(output.resolve())).hexdigest()
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0kerntrace-{name}")
        except OSError:
            taken, output = output, output.with_suffix(f".{os.getpid()}.pftrace")
            click.echo(
                f"kerntrace: another run is writing {taken}; this one writes {output}.", err=True
            )
        yield output
