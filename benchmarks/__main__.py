"""Runs the benchmarks. Each prints its tables, with the median of its repeats and their range."""

import argparse
import resource
import signal
from collections.abc import Callable

from benchmarks import (
    auto,
    bypass,
    deadlines,
    endings,
    flood,
    grpc_overhead,
    guard,
    outcomes,
    overhead,
    programs,
    real_model,
    report,
    scaling,
    soak,
    throttled,
)

PARTS: dict[str, Callable[[int], None]] = {
    "overhead": overhead.run,
    "grpc": grpc_overhead.run,
    "deadlines": deadlines.run,
    "scaling": scaling.run,
    "outcomes": outcomes.run,
    "auto": auto.run,
    "throttled": throttled.run,
    "real-model": real_model.run,
    "endings": endings.run,
    "guard": guard.run,
    "bypass": bypass.run,
    "report": report.run,
    "flood": flood.run,
    "soak": soak.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    asked = parser.parse_args()
    if unknown := [name for name in asked.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if asked.repeats < 1:
        parser.error("--repeats must be 1 or more")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the programs it started are stopped too
    programs.keep_off_the_proxys_core()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in asked.parts or PARTS:
        PARTS[name](asked.repeats)


main()
