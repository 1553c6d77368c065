"""`kerntrace compile`"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerntrace.cli import options
from kerntrace.common.files import check_output, write_file
from kerntrace.common.text import decode, encode
from kerntrace.compiler.options import DEFAULT_ARCH, read_arch
from kerntrace.compiler.sass.encoding import is_understood_arch
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import CompileError, InstrumentError, KerntraceError
from kerntrace.ring_layout import LINK_SIGNATURE

if TYPE_CHECKING:
    from kerntrace.compiler.module import Binary

_MACHINE_CODE = (".cubin", ".fatbin")
# In the source, or in NVRTC's complaint: it has none of the host's headers.
_HOST_CODE = re.compile(
    r"<<<|\bmain\s*\(|\b__host__\b|\bcudaMalloc|source file \"(\w+|std\w+\.h|math\.h)\""
)


@click.command(
    "compile",
    cls=options.WithAuto,
    epilog="Example: kerntrace compile gemm.cu --arch sm_80 -o gemm.cubin",
)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--arch", default=DEFAULT_ARCH, show_default=True, help="The GPU.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="A .ptx, .cubin or .fatbin to write."
)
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
    """Instrument a FILE, and report its sites and resources. Needs no GPU.

    FILE is a .cu or a .ptx. For sm_90, it may be a .cubin, a .fatbin, or a .py with TileLang
    kernels.
    """
    kind = file.suffix.lower()
    if kind == ".py":
        from kerntrace.cli.compile_tilelang import report_kernels

        if output or folders or macros or off:
            raise KerntraceError("TileLang builds its own kernels; leave out -o, -I, -D and --off")
        report_kernels(file, read_arch(arch), auto)
        return
    if output:
        check_output(output, file)
        endings = (kind,) if kind in _MACHINE_CODE else (".ptx", ".cubin")
        if output.suffix not in endings:
            raise KerntraceError(
                f"the output's name ends in {' or '.join(endings)}, unlike {output}"
            )
    flags = [*(f"-I{folder}" for folder in folders), *(f"-D{macro}" for macro in macros)]
    if kind not in (".cu", ".ptx", *_MACHINE_CODE):
        raise KerntraceError(
            f"the input's name ends in .cu, .ptx, .cubin or .fatbin, or in .py, unlike {file}"
        )
    if kind in _MACHINE_CODE:
        if flags or off or not is_understood_arch(read_arch(arch)):
            raise KerntraceError(f"{file} is compiled already; leave out -I, -D, --arch and --off")
        _probe_machine_code(file, output, auto)
        return
    if auto is not Auto.OFF and off:
        raise KerntraceError("--off builds it untraced; leave out either that or --auto")
    if flags and _is_ptx(file):
        raise KerntraceError("PTX has no preprocessor; leave out -I and -D")
    try:
        binary = compile_and_report(file, read_arch(arch), flags, off=off, auto=auto)
    except (CompileError, InstrumentError):
        if output:
            output.unlink(missing_ok=True)  # the source is at fault, so the old build is stale
        raise
    if output:
        write_file(output, encode(binary.ptx) if output.suffix == ".ptx" else binary.cubin)
        has_probes = LINK_SIGNATURE in binary.cubin
        click.echo(f"Wrote {output}, {'with probes' if has_probes else 'untraced'}.")


def _probe_machine_code(file: Path, output: Path | None, auto: Auto) -> None:
    from kerntrace.cli import compile_report
    from kerntrace.compiler.sass.files import probe_file

    probed = probe_file(file, ProbeConfig(auto=auto))
    if auto is Auto.OFF and not any(each.kernels or each.declined for each in probed.cubins):
        raise KerntraceError(f"{file} is machine code, and has no markers; add --auto")
    compile_report.show_probed(probed)
    if output:
        write_file(output, probed.data)
        has_probes = any(each.kernels for each in probed.cubins)
        click.echo(f"Wrote {output}, {'with probes' if has_probes else 'untraced'}.")


def _is_ptx(file: Path) -> bool:
    return file.suffix.lower() == ".ptx"


def compile_and_report(
    file: Path, arch: str, flags: Sequence[str], *, off: bool, auto: Auto = Auto.OFF
) -> Binary:
    from kerntrace.compiler import tools

    text = decode(file.read_bytes())
    if "\0" in text:
        raise KerntraceError(f"{file} is not 8-bit text; save it as UTF-8")
    if not tools.find_ptxas().knows(arch):
        raise KerntraceError(f"ptxas does not know {arch}; write one like {DEFAULT_ARCH}")
    try:
        return _compile(text, file, arch, flags, None if off else ProbeConfig(auto=auto))
    except CompileError as error:
        if _is_ptx(file) or not _HOST_CODE.search(f"{text}\n{error}"):
            raise
        raise CompileError(
            f"{error}\nThis command takes device code alone. For a file with host code, use "
            "`kerntrace nvcc`"
        ) from None


def _compile(
    text: str, file: Path, arch: str, flags: Sequence[str], config: ProbeConfig | None
) -> Binary:
    """Build a file and report on it. With no configuration, it is built untraced."""
    from kerntrace.cli import compile_report
    from kerntrace.compiler import tools
    from kerntrace.compiler.module import Binary
    from kerntrace.compiler.ptx import build
    from kerntrace.compiler.resources import read_resources

    source = None if _is_ptx(file) else build.standalone_source(text, arch, flags, file)
    if config is None:
        if source:
            text, cubin = build.build_untraced(source)
        else:
            cubin = tools.find_ptxas().assemble(text, arch, [])
        compile_report.show_untraced(read_resources(cubin.log), arch)
        return Binary(cubin.image, text)
    if source:
        built = build.build_source(dataclasses.replace(source, config=config))
    else:
        built = build.build_ptx(build.standalone_ptx(text, arch, config))
    compile_report.show_build(built, arch)
    return built.traced
