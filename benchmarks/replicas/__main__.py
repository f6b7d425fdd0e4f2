"""Times replicas, each on a host of its own behind a limited link. T is the time of one reader's plain read."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from monarch_rdma import RDMAError
from monarch_rdma._bench.results import Result, table

from . import chart, deltas, faults, gloo, network, pretrained, sharing, simulated
from .run import Run

CASES = {
    "replicas": sharing.replicas,
    "plain": sharing.plain,
    "gloo": gloo.broadcast,
    "killed": faults.killed,
    "frozen": faults.frozen,
    "slowed": faults.slowed,
    "sparse": deltas.sparse,
    "unchanged": deltas.unchanged,
    "finding": deltas.finding,
    "dense": deltas.dense,
    "fast": deltas.fast,
    "pretrained": pretrained.training,
    "predicted": simulated.predicted,
    "cluster": simulated.cluster,
}


def _isolate(arguments: argparse.Namespace) -> int:
    """Runs this command again, in namespaces of its own."""
    if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter", "setpriv") if not shutil.which(tool)]:
        sys.exit(f"cannot find {', '.join(missing)}: install iproute2 and util-linux")
    if subprocess.call([*network.ISOLATED, "true"]):
        sys.exit("cannot make namespaces: that takes root, or a kernel that lets users make their own")
    cases, extra = arguments.case or CASES, ["--isolated"]
    if "pretrained" in cases and not arguments.model and (folder := pretrained.download()):
        extra.append(f"--model={folder}")
    if "finding" in cases:
        subprocess.run(["go", "mod", "download"], check=True)
    if {"predicted", "cluster"} & {*cases}:
        subprocess.run(["go", "build", "-o", os.devnull, "./tools/simulate"], check=True)
    # The namespaces end with unshare, which ends with this process.
    command = ["setpriv", "--pdeathsig", "KILL", *network.ISOLATED, sys.executable, "-m", __package__]
    return subprocess.call([*command, *sys.argv[1:], *extra])


def _measure(arguments: argparse.Namespace) -> int:
    if not network.is_isolated():
        sys.exit("--isolated is for the benchmark's own use")
    network.ip("link set lo up")
    run, cases, start = Run(arguments.quick, arguments.model), arguments.case or list(CASES), time.monotonic()
    results: list[Result] = []
    failed = []
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case}, at {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
        try:
            results.extend(CASES[case](run))
        except RDMAError as error:
            print(f"{case} failed: {error}", file=sys.stderr)
            failed.append(case)
    if arguments.json:
        report = {"cores": len(os.sched_getaffinity(0)), "quick": run.quick, "failed": failed, "points": run.points}
        print(json.dumps(report | {"results": [result.as_json() for result in results]}, indent=2))
    else:
        print(table(results))
    if arguments.plot:
        chart.draw(run.points, arguments.plot)
    return 1 if failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench-replicas", description=__doc__)
    parser.add_argument("--case", action="append", choices=list(CASES), help="only this case; may be repeated")
    parser.add_argument("--quick", action="store_true", help="small sizes: checks that it runs, not how fast")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw time against replicas, as in docs/replicas.png")
    parser.add_argument("--model", metavar="FOLDER", help="a pretrained model, instead of downloading one")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plot and not Path(arguments.plot).parent.is_dir():
        parser.error(f"cannot write {arguments.plot}: there is no such folder")
    return _measure(arguments) if arguments.isolated else _isolate(arguments)


if __name__ == "__main__":
    sys.exit(main())
