"""`kerntrace compile`"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerntrace.cli import options
from kerntrace.common.files import check_output, replace_atomically
from kerntrace.common.text import decode, encode
from kerntrace.compiler.options import DEFAULT_ARCH, read_arch
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import KerntraceError

if TYPE_CHECKING:
    from kerntrace.compiler.module import Binary


@click.command(
    "compile",
    cls=options.WithAuto,
    epilog="Example: kerntrace compile gemm.cu --arch sm_80 -o gemm.cubin",
)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--arch", default=DEFAULT_ARCH, show_default=True, help="The GPU.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .ptx or .cubin to write.")
@click.option("-I", "folders", multiple=True, metavar="FOLDER", help="Look for headers here.")
@click.option("-D", "macros", multiple=True, metavar="NAME[=VALUE]", help="Define a macro.")
@options.auto_option
@click.option("--off", is_flag=True, help="Build it untraced.")
def compile_command(
    file: Path,
    arch: str,
    output: Path | None,
    folders: tuple[str, ...],
    macros: tuple[str, ...],
    auto: Auto,
    off: bool,
) -> None:
    """Instrument a .cu or .ptx FILE, and report its sites and resources. Needs no GPU."""
    if output:
        check_output(output, file)
        if output.suffix not in (".ptx", ".cubin"):
            raise KerntraceError(f"the output's name ends in .ptx or .cubin, unlike {output}")
        output.unlink(missing_ok=True)  # so that a failure leaves nothing stale
    flags = [*(f"-I{folder}" for folder in folders), *(f"-D{macro}" for macro in macros)]
    if file.suffix not in (".cu", ".ptx"):
        raise KerntraceError(f"the input's name ends in .cu or .ptx, unlike {file}")
    if auto and off:
        raise KerntraceError("--off builds it untraced; leave out either that or --auto")
    if flags and file.suffix == ".ptx":
        raise KerntraceError("PTX has no preprocessor; leave out -I and -D")
    binary = compile_and_report(file, read_arch(arch), flags, off=off, auto=auto)
    if output:
        with replace_atomically(output) as written:
            written.write(encode(binary.ptx) if output.suffix == ".ptx" else binary.cubin)
        click.echo(f"Wrote {output}, {'untraced' if off else 'with probes'}.")


def compile_and_report(
    file: Path, arch: str, flags: Sequence[str], *, off: bool, auto: Auto = Auto.OFF
) -> Binary:
    from kerntrace.cli import compile_report
    from kerntrace.compiler import tools
    from kerntrace.compiler.module import Binary
    from kerntrace.compiler.ptx import build
    from kerntrace.compiler.resources import read_resources

    text = decode(file.read_bytes())
    if "\0" in text:
        raise KerntraceError(f"{file} is not 8-bit text; save it as UTF-8")
    source = None if file.suffix == ".ptx" else build.standalone_source(text, arch, flags, file)
    if off:
        if source:
            text, cubin = build.build_untraced(source)
        else:
            cubin = tools.find_ptxas().assemble(text, arch, [])
        compile_report.show_untraced(read_resources(cubin.log), arch)
        return Binary(cubin.image, text)
    config = ProbeConfig(auto=auto)
    if source:
        built = build.build_source(dataclasses.replace(source, config=config))
    else:
        built = build.build_ptx(build.standalone_ptx(text, arch, config))
    compile_report.show_build(built, arch)
    return built.traced
