"""`kerntrace doctor`"""

from __future__ import annotations

import sys

import click


@click.command("doctor", epilog="Example: kerntrace doctor")
def doctor_command() -> None:
    """Check all that tracing needs, and name the fix for each fault.

    Exits with 1 if nothing could be traced here.
    """
    from kerntrace.cli.diagnosis import diagnose

    findings = list(diagnose())
    for each in findings:
        click.echo(f"{each.state:<8}{each.subject:<14}{each.text}")
        if each.fix:
            click.echo(f"{'':<22}Fix: {each.fix}.")
    sys.exit(any(each.state == "FAULT" for each in findings))
