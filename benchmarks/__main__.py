"""Runs each case through all the libraries in interleaved rounds, and prints the tables."""

import argparse
import json
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from typing import IO

from . import plan, report, rounds, ucx
from .cases import CASES
from .libraries import LIBRARIES
from .runner import Runner


def version(name: str) -> str:
    """Raises if the library is not there."""
    if name == "sockets":
        return f"of Linux {platform.release()}"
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


def rows(
    names: list[str], route: str, cases: list[str], count: int, log: IO[str]
) -> Iterator[tuple[str, dict[str, rounds.Outcome]]]:
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(closing(Runner(name, route, variables, log)))
            for name in names
            if (variables := variables_for(name, route)) is not None and any(plan.takes_part(name, c) for c in cases)
        }
        # All start at once. One that fails here says why at its first case.
        list(stack.enter_context(ThreadPoolExecutor(len(names) + 1)).map(lambda r: r.ask("start"), runners.values()))
        for case in cases:
            yield (
                case,
                rounds.measure({n: r for n, r in runners.items() if plan.takes_part(n, case)}, route, case, count),
            )


def main() -> None:
    names, parser = [*LIBRARIES, "ucx"], argparse.ArgumentParser(prog="scripts/bench-peers", description=__doc__)
    parser.add_argument("--library", action="append", choices=names, help="only this one; may be repeated")
    parser.add_argument("--route", action="append", choices=list(plan.ROUTES), help="likewise")
    parser.add_argument("--case", action="append", choices=list(CASES), metavar="CASE", help="likewise")
    parser.add_argument("--rounds", type=int, default=7, help="for each case (default: 7)")
    parser.add_argument("--out", type=Path, default=Path("_build/peers"), help="for results.json, chart.png and log")
    arguments, present = parser.parse_args(), []
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.library or names:
        try:
            print(f"- {name} {version(name)}", flush=True)
            present.append(name)
        except ImportError as error:
            print(f"- {name} did not run: {error}")
    results: report.Results = {route: {} for route in arguments.route or plan.ROUTES}
    start = time.monotonic()
    with open(arguments.out / "log", "w") as log:
        for route, libraries in results.items():
            for case, row in rows(present, route, plan.cases_on(route, arguments.case), arguments.rounds, log):
                print(f"{time.monotonic() - start:4.0f} s  {route}: {case}", file=sys.stderr, flush=True)
                for name, outcome in row.items():
                    libraries.setdefault(name, {})[case] = outcome
                (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    print("", *report.table(results), sep="\n")
    if results.keys() - {"delay"}:
        report.chart(results, arguments.out / "chart.png")


if __name__ == "__main__":
    main()
