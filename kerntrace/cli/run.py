"""`kerntrace run`"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import click

from kerntrace.cli import options
from kerntrace.cli.options import PERFETTO_PORT, PERFETTO_UI
from kerntrace.common.spans import Spans
from kerntrace.config import Auto, LaunchChoice, ProbeConfig, Route, RunSettings
from kerntrace.errors import KerntraceError


@click.command(
    "run",
    cls=options.RunsAScript,
    context_settings=options.SCRIPT_SETTINGS,
    epilog="""\b
Examples: kerntrace run -o gemm.pftrace gemm.py --size 4096
          kerntrace run --auto --hang-after 5 -m package.train
          kerntrace run -o '{host}.pftrace' -- torchrun --nproc-per-node 8 train.py""",
)
@options.trace_option
@click.option(
    "--open", "opens", is_flag=True, help="Then open the trace, as `kerntrace open` does."
)
@options.auto_option
@options.route_option
@options.kernel_option("Record")
@options.list_option("--blocks", "Record only these blocks, as in 0-3,8,100-. x counts fastest.")
@options.list_option("--sms", "Record only on these SMs.")
@options.launch_options
@click.option("--paused", is_flag=True, help="Record nothing until kerntrace.resume().")
@click.option(
    "--range",
    "only_range",
    metavar="PATTERN",
    help="Record only inside a kerntrace.range with such a name. Both its ends wait for the GPU.",
)
@click.option("--standby", is_flag=True, help="Record nothing until SIGUSR2, which switches it.")
@options.seconds_option("--timeout", "End the script after this long, and exit with 124.")
@options.seconds_option("--hang-after", "Report a launch that records nothing for this long.")
@click.option(
    "--operators",
    is_flag=True,
    help="Record PyTorch's operators and record_function ranges, with their Python lines.",
)
@click.option(
    "--no-cupti", is_flag=True, help="Leave out untraced kernels, copies, calls and NVTX."
)
@click.option("--in-process", is_flag=True, help="Drain inside the script, with no second context.")
@click.option("--no-source", is_flag=True, help="Keep no source code in the recording.")
@options.ring_size_option
@options.max_size_option
@options.max_slices_option
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
def run_command(
    output: Path | None,
    opens: bool,
    auto: Auto,
    route: Route,
    kernels: tuple[str, ...],
    blocks: Spans,
    sms: Spans,
    skip: int,
    count: int | None,
    budget: float | None,
    probes_all: bool,
    paused: bool,
    only_range: str | None,
    standby: bool,
    timeout: float | None,
    hang_after: float | None,
    operators: bool,
    no_cupti: bool,
    in_process: bool,
    no_source: bool,
    ring_size: int | None,
    max_size: int,
    max_slices: int,
    words: tuple[str, ...],
) -> None:
    """Run SCRIPT as python would, and trace its kernels' markers, or their waits.

    In place of SCRIPT, give -m MODULE, or -- and any COMMAND. Writes its name with .pftrace in the
    current folder, and the raw recording beside it with .ktrace. Exits as the script does.
    SIGUSR1 writes a snapshot.
    """
    from kerntrace.cli.targets import claim_output, read_target
    from kerntrace.cli.tracing import trace_command
    from kerntrace.supervisor.script import exit_like

    name, command = read_target(words)
    if only_range == "":
        raise click.BadParameter("it takes a range's name", param_hint="'--range'")
    if standby and (in_process or route is Route.PTX):
        raise click.UsageError("--standby works with neither --in-process nor --route ptx")
    if operators and no_cupti:
        raise click.UsageError("--operators needs CUPTI's launch calls; leave out --no-cupti")
    needs_all = {
        "--all": probes_all,
        "--count": count,
        "--timeout": timeout,
        "--hang-after": hang_after,
    }
    settings = RunSettings(
        ring_size=ring_size,
        config=ProbeConfig(
            kernels, blocks, sms, auto, route, reads_mbarriers=bool(timeout or hang_after)
        ),
        launches=_choose_launches(skip, count, budget, needs_all),
        paused=paused or bool(only_range),
        only_range=only_range or "",
        standby=standby,
        cupti=not no_cupti,
        operators=operators,
        in_process=in_process,
        max_size=max_size,
        max_slices=max_slices,
        timeout=timeout,
        hang_after=hang_after,
        keeps_source=not no_source,
    )
    with claim_output(output or Path(f"{name}.pftrace")) as own:
        status, has_trace = trace_command(command, own, settings)
    if opens and has_trace:
        from kerntrace.cli.serving import show_in_browser

        try:
            show_in_browser(own, PERFETTO_UI, PERFETTO_PORT, launch=True)
        except KerntraceError as error:  # the exit status stays the script's
            click.echo(f"kerntrace: {error}.", err=True)
    exit_like(status)


def _choose_launches(
    skip: int, count: int | None, budget: float | None, needs_all: Mapping[str, object]
) -> LaunchChoice:
    """`needs_all` has the options that rule sampling out, each with its value."""
    given = [name for name, value in needs_all.items() if value]
    if given and budget is not None:
        raise click.UsageError(
            f"--budget samples launches, and {given[0]} needs each one probed; give only one"
        )
    if needs_all["--all"] and (skip or count):
        raise click.UsageError("--all probes every launch; leave it out to use --skip or --count")
    return LaunchChoice(skip, count, budget, may_sample=not given)
