"""The command line of the kit's `run`."""

from __future__ import annotations

import argparse
import dataclasses
import os
import platform
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path

from .checks import Group, Runner, State
from .plan import Planner
from .report import Report

_KIT = Path(__file__).resolve().parent.parent
_WIND_UP = 15  # seconds kept back to end the last checks and tidy up
_BENCHMARK_MEMORY = 12 << 30


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Runs the checks and benchmarks of monarch_rdma that this host's devices allow.",
        epilog="It exits with 1 if a check fails or hangs. The report has host names and addresses, but no keys.",
    )
    add = parser.add_argument
    add("--report", type=Path, default="monarch-rdma-report.txt", metavar="FILE", help="default: %(default)s")
    add("--minutes", type=_positive, default=8, help="how long the whole run may take; default: %(default)s")
    add("--limit", type=_positive, metavar="SECONDS", help="how long one check may take; default: 120")
    add("--only", type=_pattern, default="", metavar="REGEX", help="only the checks whose names match")
    add("--quick", action="store_true", help="small sizes in the benchmarks")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--serve", action="store_true", help="print a token, and wait for another host to test against this one")
    add("--connect", metavar="TOKEN", help="test against the host that printed the token")
    return parser


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("it has to be above zero")
    return float(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    deadline = time.monotonic() + max(60 * options.minutes - _WIND_UP, 30 * options.minutes)
    if missing := [name for name in ("torch", "pytest") if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {' and '.join(missing)}: start this with a Python that has both")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a check that hangs is aborted, and its core would be huge
    heading = f"monarch_rdma {(_KIT / 'COMMIT').read_text().strip()}, {time.strftime('%F %T UTC', time.gmtime())}\n"
    heading += f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}\n"
    try:
        report = Report(options.report.resolve(), heading)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    try:
        with tempfile.TemporaryDirectory(prefix="kit", ignore_cleanup_errors=True) as scratch:
            status = _test(_unpack(Path(scratch)), options, deadline, report)
    except KeyboardInterrupt:
        status = 130
    report.write()
    print(f"\n{report.summary()}\n\nThe report is {report.path}")
    return status


def _unpack(scratch: Path) -> Path:
    """The kit may be read-only or have lost its modes on the way, and there may be no pip."""
    for source in (path for part in ("kit", "tests") for path in (_KIT / part).rglob("*") if path.is_file()):
        (copy := scratch / source.relative_to(_KIT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    for name in ("go.test", "pyproject.toml"):
        shutil.copyfile(_KIT / name, scratch / name)
    (scratch / "go.test").chmod(0o700)
    (scratch / "tmp").mkdir()
    (wheel,) = _KIT.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch / "site")
    return scratch


def _test(directory: Path, options: argparse.Namespace, deadline: float, report: Report) -> int:
    small = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < _BENCHMARK_MEMORY
    if small or options.quick:
        why = f"this host has less than {_BENCHMARK_MEMORY >> 30} GiB" if small else "--quick was given"
        report.not_tried.append(f"benchmarks at full size: {why}")
    runner = Runner(directory, deadline, report.record)
    planner = Planner(directory, runner, report.not_tried, small or options.quick)
    if (found := planner.examine()) is None:
        return 1
    if options.serve:
        return int(runner.run_one(planner.serve(), _TokenPrinter()).state is not State.PASSED or report.failed)

    groups = planner.one_host(found) if options.connect is None else planner.two_hosts(found, options.connect)
    chosen = [_narrowed(group, options) for group in groups]
    report.planned = [check for group in chosen for check in group.checks]
    if not report.planned:
        report.not_tried.append("every check: none is left to run" + bool(groups) * ", since none matches --only")
    runner.run_groups(chosen)
    passed = bool(report.planned) and not report.failed
    if options.connect is not None and groups:
        Runner(directory, time.monotonic() + _WIND_UP, report.record).run_one(planner.finish(options.connect, passed))
    return int(not passed or report.failed)


def _narrowed(group: Group, options: argparse.Namespace) -> Group:
    checks = [check for check in group.checks if options.only.search(check.name)]
    return dataclasses.replace(group, checks=[dataclasses.replace(c, limit=options.limit or c.limit) for c in checks])


class _TokenPrinter:
    """Shows the server's token once, on the terminal alone."""

    _done = False

    def __call__(self, output: str) -> None:
        if not self._done and (match := re.search(r"^token (\S+)\n", output, re.M)):
            print(f"On the other host, in its copy of the kit:\n./run --connect {match[1]}", flush=True)
            self._done = True
