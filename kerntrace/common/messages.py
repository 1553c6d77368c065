"""kerntrace's own lines on stderr, among those of the program that it runs."""

import sys

from kerntrace.common.units import escaped


def tell(text: str) -> None:
    print(f"kerntrace: {escaped(text)}.", file=sys.stderr, flush=True)


def print_warning(text: str) -> None:
    print(f"kerntrace: warning: {escaped(text)}", file=sys.stderr, flush=True)
