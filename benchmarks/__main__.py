import argparse
import importlib
import traceback

from benchmarks.shared import Row

NAMES = [
    "event_cost",
    "slowdown",
    "auto",
    "attention",
    "whole_program",
    "sampling",
    "accuracy",
    "replays",
    "bursts",
    "verdicts",
    "export",
    "drain",
    "start_up",
    "host",
    "reading",
    "timeline",
    "report",
]
WITHOUT_GPU = ["reading", "timeline", "report"]


def show(row):
    figures = f"{row.kerntrace:>21}{row.target:>10}{row.ptx:>21}{row.proton:>14}"
    print(f"{row.figure:<56}{figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark is called {min(unknown)}")
    from kerntrace.device import driver

    obstacle = driver.why_no_cupy_kernels()
    if obstacle and not set(names) <= set(WITHOUT_GPU):
        parser.error(f"all the benchmarks but {', '.join(WITHOUT_GPU)} need a GPU: {obstacle}")
    show(
        Row(
            "no GPU" if obstacle else driver.device_name(0),
            "kerntrace",
            "target",
            "Proton",
            "PTX route",
        )
    )
    failures = 0
    for name in names:
        try:
            for row in importlib.import_module(f"benchmarks.{name}").measure():
                show(row)
        except Exception:
            traceback.print_exc()
            failures += 1
    raise SystemExit(bool(failures))


main()
