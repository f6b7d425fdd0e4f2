"""Runs each case through each library in turn, and prints the table."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from typing import IO

from . import report, ucx
from .cases import CASES
from .libraries import LIBRARIES
from .runner import Runner

DELAYED = ["8 B read", "8 B write", "1 MiB read", "16 MiB read", "10,000 x 4 KiB read", "10,000 x 4 KiB write"]


def version(name: str) -> str:
    """Raises if the library is not there."""
    if name != "ucx":
        return metadata.version(LIBRARIES[name].distribution)
    if not shutil.which("ucx_perftest"):
        raise ImportError("ucx_perftest is not on the PATH")
    return subprocess.check_output(["ucx_info", "-v"], text=True).partition("\n")[0].split()[-1]


def variables_for(name: str, route: str) -> dict[str, str] | None:
    """None if the library has no such route. On one host, one that has only TCP uses that."""
    if name == "ucx":
        return ucx.ROUTES.get(route)
    routes = LIBRARIES[name].routes
    return routes.get(route, routes.get("tcp"))


def take_turns(names: list[str], route: str, cases: list[str], log: IO[str]) -> Iterator[tuple[str, str, float | str]]:
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(closing(Runner(name, route, variables, log)))
            for name in names
            if (variables := variables_for(name, route)) is not None
        }
        for case in cases:
            print(f"{route}: {case}", file=sys.stderr, flush=True)
            for name, runner in runners.items():
                if name != "ucx" or case in ucx.CASES:
                    yield name, case, runner.measure(case)
                if case == cases[-1]:
                    runner.close()


def main() -> None:
    names, parser = [*LIBRARIES, "ucx"], argparse.ArgumentParser(prog="scripts/bench-peers", description=__doc__)
    parser.add_argument("--library", action="append", choices=names, help="only this one; may be repeated")
    parser.add_argument("--route", action="append", choices=list(report.TITLES), help="likewise")
    parser.add_argument("--case", action="append", choices=list(CASES), metavar="CASE", help="likewise")
    parser.add_argument("--out", type=Path, default=Path("_build/peers"), help="for results.json, chart.png and log")
    arguments, present = parser.parse_args(), []
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.library or names:
        try:
            print(f"- {name} {version(name)}", flush=True)
            present.append(name)
        except ImportError as error:
            print(f"- {name} did not run: {error}")
    results: report.Results = {route: {} for route in arguments.route or report.TITLES}
    with open(arguments.out / "log", "w") as log:
        for route, libraries in results.items():
            cases = [c for c in CASES if c in (arguments.case or CASES) and (route != "delay" or c in DELAYED)]
            for name, case, outcome in take_turns(present, route, cases, log):
                libraries.setdefault(name, {})[case] = outcome
                (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    print("", *report.table(results), sep="\n")
    if results.keys() - {"delay"}:
        report.chart(results, arguments.out / "chart.png")


if __name__ == "__main__":
    main()
