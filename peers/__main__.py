"""Runs each library in turn, in network and pid namespaces of its own, and prints the table."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from . import report, ucx
from .cases import CASES
from .libraries import LIBRARIES

PATIENCE = 90  # seconds for one case
DELAYED = ["8 B read", "8 B write", "1 MiB read", "16 MiB read", "10,000 x 4 KiB read", "10,000 x 4 KiB write"]
_ISOLATE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_INSIDE = """
import os, socket, subprocess, sys
subprocess.run("ip link set lo up".split(), check=True)
socket.sethostname("localhost")
if sys.argv[2] == "monarch":  # it refuses a host name that stands for a loopback address
    subprocess.run("ip address add 198.51.100.1 dev lo".split(), check=True)
    socket.sethostname("198.51.100.1")
if sys.argv[3] == "delay":
    __import__("peers.delay").delay.start()
subprocess.run([sys.executable, "-m", *sys.argv[1:]])
"""


def version(name: str) -> str:
    """Raises if the library is not there."""
    if name != "ucx":
        return metadata.version(LIBRARIES[name].distribution)
    if not shutil.which("ucx_perftest"):
        raise ImportError("ucx_perftest is not on the PATH")
    return subprocess.check_output(["ucx_info", "-v"], text=True).partition("\n")[0].split()[-1]


def run(name: str, route: str, variables: dict[str, str], cases: list[str], log: Any) -> dict[str, Any]:
    """After a failure or a hang, the remaining cases get new processes."""
    outcomes: dict[str, Any] = {}
    while left := [case for case in cases if case not in outcomes]:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "results")).touch()
            module, ordinary = "peers.ucx" if name == "ucx" else "peers.cases", os.geteuid() != 0
            command = [*_ISOLATE, *["--map-root-user"] * ordinary, sys.executable, "-c", _INSIDE, module, name, route]
            environment = os.environ | variables | {"TMPDIR": scratch, "HOME": scratch, "PYTHONPATH": os.getcwd()}
            with subprocess.Popen([*command, path, *left], env=environment, stdout=log, stderr=log) as process:
                why = _watch(process, path)
            lines = [json.loads(line) for line in path.read_text().splitlines()]
        outcomes |= {line["case"]: line.get("seconds") or line["error"] for line in lines}
        if len(lines) < len(left) and not (lines and "error" in lines[-1]):
            outcomes[left[len(lines)]] = why
    return outcomes


def _watch(process: "subprocess.Popen[bytes]", path: Path) -> str:
    while process.poll() is None:
        if time.time() - path.stat().st_mtime > PATIENCE:
            process.kill()
            return f"no result within {PATIENCE} s"
        time.sleep(0.5)
    return "its process ended"


def main() -> None:
    names, parser = [*LIBRARIES, "ucx"], argparse.ArgumentParser(prog="scripts/bench-peers", description=__doc__)
    parser.add_argument("--library", action="append", choices=names, help="only this one; may be repeated")
    parser.add_argument("--route", action="append", choices=list(report.TITLES), help="likewise")
    parser.add_argument("--case", action="append", choices=list(CASES), metavar="CASE", help="likewise")
    parser.add_argument("--out", type=Path, default=Path("_build/peers"), help="for results.json, chart.png and log")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results: report.Results = {route: {} for route in arguments.route or report.TITLES}
    with open(arguments.out / "log", "w") as log:
        for name in arguments.library or names:
            try:
                print(f"- {name} {version(name)}", flush=True)
            except ImportError as error:
                print(f"- {name} did not run: {error}")
                continue
            routes = ucx.ROUTES if name == "ucx" else LIBRARIES[name].routes
            for route, outcomes in results.items():
                if (variables := routes.get("tcp" if route == "delay" else route)) is not None:
                    print(f"running {name}, {route}", file=sys.stderr, flush=True)
                    cases = [c for c in arguments.case or CASES if route != "delay" or c in DELAYED]
                    cases = [c for c in cases if name != "ucx" or (c in ucx.CASES and route != "delay")]
                    if cases:
                        outcomes[name] = run(name, route, variables, cases, log)
                    (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    print("", *report.table(results), sep="\n")
    if results.keys() - {"delay"}:
        report.chart(results, arguments.out / "chart.png")


if __name__ == "__main__":
    main()
