"""The benchmark: each case between two processes, beside its ceiling, with the bytes checked."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
from collections.abc import Iterator

from .. import configure, configured
from . import footprint, perftest, transfers
from .arrays import KIND
from .ceilings import Ceilings
from .owner import Owner
from .results import Result, Run, table

ROUTES = ("memory", "tcp")
ON_EACH_ROUTE = transfers.CASES | footprint.ON_EACH_ROUTE
ONCE = footprint.ONCE | {"ibverbs": perftest.bulk}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--quick", action="store_true", help="small sizes: checks that it runs, not how fast")
    parser.add_argument("--route", action="append", choices=ROUTES, help="only this route; may be repeated")
    cases = [*ON_EACH_ROUTE, *ONCE]
    parser.add_argument("--case", action="append", choices=cases, help="only this case; may be repeated")
    parser.set_defaults(run=main)


def main(arguments: argparse.Namespace) -> int:
    configure(rdma_host="127.0.0.1")
    with Owner() as owner:
        run = Run(owner, Ceilings(owner), arguments.quick)
        results = list(_measure(run, arguments.route or ROUTES, arguments.case or [*ON_EACH_ROUTE, *ONCE]))
    machine = {
        "cores": run.ceilings.lanes,
        "kernel": os.uname().release,
        "machine": platform.machine(),
        "python": platform.python_version(),
        "memory": KIND,
    }
    if arguments.json:
        report = {"machine": machine, "quick": run.quick, "results": [r.as_json() for r in results]}
        print(json.dumps(report, indent=2))
    else:
        print(", ".join(f"{name}: {value}" for name, value in machine.items()))
        print(table(results))
    return 0


def _measure(run: Run, routes: tuple[str, ...], cases: list[str]) -> Iterator[Result]:
    steps = [(route, case) for route in routes for case in cases if case in ON_EACH_ROUTE]
    steps += [("", case) for case in cases if case in ONCE]
    for number, (route, case) in enumerate(steps, 1):
        progress = f"[{number}/{len(steps)}] {route} {case}".replace("  ", " ")
        if run.ceilings.refusal and (route == "memory" or case == "add"):
            print(f"{progress}: skipped, as {run.ceilings.refusal}", file=sys.stderr)
            continue
        print(progress, file=sys.stderr, flush=True)
        with configured(rdma_disable_memory_transport=route == "tcp", rdma_disable_ibverbs=bool(route)):
            yield from ON_EACH_ROUTE[case](run, route) if route else ONCE[case](run)
        run.owner.call("clear")
