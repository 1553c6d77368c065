"""kerntrace's own lines on stderr, among those of the program that it runs."""

import io
import sys

from kerntrace.common.units import escaped


def tell(text: str) -> None:
    print(f"kerntrace: {escaped(text)}.", file=sys.stderr, flush=True)


def print_warning(text: str) -> None:
    print(f"kerntrace: warning: {escaped(text)}", file=sys.stderr, flush=True)


def escape_what_the_locale_lacks() -> None:
    """Python does so on stderr, but raises an error on stdout."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
