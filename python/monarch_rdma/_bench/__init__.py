"""The benchmark: each case between two processes, beside its ceiling, with the bytes checked."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence

from .. import configure
from . import (
    arrays,
    counters,
    crowds,
    endurance,
    footprint,
    gpus,
    huge_pages,
    models,
    owner,
    perftest,
    replicas,
    scale,
    snapshots,
    sweep,
    tensors,
    transfers,
)
from .ceilings import Ceilings
from .results import Result, Run, table

ROUTES = ("memory", "tcp")
ON_EACH_ROUTE = transfers.CASES | models.ON_EACH_ROUTE | tensors.ON_EACH_ROUTE
ON_EACH_ROUTE |= replicas.ON_EACH_ROUTE | snapshots.ON_EACH_ROUTE | huge_pages.ON_EACH_ROUTE
ON_EACH_ROUTE |= footprint.ON_EACH_ROUTE | endurance.ON_EACH_ROUTE
ON_EACH_ROUTE |= crowds.ON_EACH_ROUTE | {"sweep": sweep.sweep, "gpu": gpus.bulk}
ONCE = footprint.ONCE | counters.ONCE | crowds.ONCE | endurance.ONCE | models.ONCE | scale.ONCE
ONCE |= replicas.ONCE | {"ibverbs": perftest.bulk}
_NEEDING_TORCH = {*tensors.ON_EACH_ROUTE, *models.ON_EACH_ROUTE, *models.ONCE, *replicas.ON_EACH_ROUTE, *replicas.ONCE}
_NEEDING_NUMPY = {*scale.ONCE, *snapshots.ON_EACH_ROUTE}
_PATIENCE = 3600  # of --serve, in seconds


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--quick", action="store_true", help="small sizes: checks that it runs, not how fast")
    parser.add_argument("--plot", metavar="FILE", help="draw the size sweep, as PNG, SVG or PDF; needs matplotlib")
    parser.add_argument("--route", action="append", choices=ROUTES, help="only this route; may be repeated")
    what, cases = parser.add_mutually_exclusive_group(), [*ON_EACH_ROUTE, *ONCE]
    what.add_argument("--case", action="append", choices=cases, help="only this case; may be repeated")
    what.add_argument("--serve", action="store_true", help="print a token, and be the owner for another host's sweep")
    what.add_argument("--connect", metavar="TOKEN", help="run the size sweep against the host that printed the token")
    parser.set_defaults(run=main)


def main(arguments: argparse.Namespace) -> int:
    remote = arguments.connect is not None
    if arguments.route and (arguments.serve or remote):
        raise ValueError("two hosts take their best route: rule out others with MONARCH_RDMA_DISABLE_IBVERBS=1")
    if arguments.serve:
        return sweep.serve(sweep.LARGEST >> 6 * arguments.quick, _PATIENCE)
    cases = arguments.case or [*ON_EACH_ROUTE, *ONCE]
    if arguments.plot:
        sweep.figure().savefig(arguments.plot)  # whatever will go wrong does so now
        cases = list(dict.fromkeys([*cases, "sweep"]))
    if remote:
        results = list(sweep.connect(arguments.connect, arguments.quick))
    else:
        configure(rdma_host="127.0.0.1")
        with owner.Owner(rdma_disable_huge_pages=True) as second:
            run = Run(second, Ceilings(second), arguments.quick)
            results = list(_measure(run, arguments.route or ROUTES, cases))
    _report(results, arguments)
    return 0


def _report(results: list[Result], arguments: argparse.Namespace) -> None:
    machine = {
        "cores": len(os.sched_getaffinity(0)),
        "kernel": os.uname().release,
        "machine": platform.machine(),
        "python": platform.python_version(),
        "memory": "torch.empty" if arrays.TORCH else "mmap (torch is not installed)",
    }
    if arguments.json:
        report = {"machine": machine, "quick": arguments.quick, "results": [r.as_json() for r in results]}
        print(json.dumps(report, indent=2))
    else:
        print(", ".join(f"{name}: {value}" for name, value in machine.items()))
        print(table(results))
    if arguments.plot and any(result.size for result in results):
        sweep.plot(results, arguments.plot)


def _measure(run: Run, routes: Sequence[str], cases: list[str]) -> Iterator[Result]:
    steps = [(route, case) for route in routes for case in cases if case in ON_EACH_ROUTE]
    steps += [("", case) for case in cases if case in ONCE]
    for number, (route, case) in enumerate(steps, 1):
        progress = f"[{number}/{len(steps)}] {route} {case}".replace("  ", " ")
        if run.ceilings.refusal and case != "gpu" and (route == "memory" or case == "shared"):
            print(f"{progress}: skipped, as {run.ceilings.refusal}", file=sys.stderr)
        elif case in _NEEDING_TORCH and not arrays.TORCH:
            print(f"{progress}: skipped, as torch is not installed", file=sys.stderr)
        elif case in _NEEDING_NUMPY and not arrays.NUMPY:
            print(f"{progress}: skipped, as numpy is not installed", file=sys.stderr)
        else:
            print(progress, file=sys.stderr, flush=True)
            with run.on(route):
                yield from ON_EACH_ROUTE[case](run, route) if route else ONCE[case](run)
            run.owner.call(owner.clear)
