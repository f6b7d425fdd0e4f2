"""Which checks the devices allow, and in what order. What has run only on stand-ins or in emulation comes first."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from .checks import Check, Group, Result, Runner, Skips, State

_DEVICE_WEIGHT = 4
_AT_ONCE = min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)
_PYTEST = ["-m", "pytest", "-q", "--tb=short", "--color=no", "-p", "kit.plugin", "-p", "no:cacheprovider"]
_NO_MEMORY_ROUTE = {"MONARCH_RDMA_DISABLE_MEMORY_TRANSPORT": "1"}


def _pytest_skips(output: str) -> Skips:
    return re.findall(r"^SKIPPED \[\d+\] \S+ (.*)", output, re.M), not re.search(r"\d+ passed", output)


def _listing_skips(output: str) -> Skips:
    """pytest tells here of the files that it skips whole."""
    return [f"{file}: {why}" for file, why in re.findall(r"^SKIPPED \[\d+\] ([^:]+)\S* (.*)", output, re.M)], False


def _go_skips(output: str) -> Skips:
    return re.findall(r"_test\.go:\d+: (.*)\n\s*--- SKIP", output), "--- PASS" not in output


def _bench_skips(output: str) -> Skips:
    reasons = re.findall(r"skipped(?:, as|:) (.*)", output)
    return reasons, len(reasons) >= max(len(re.findall(r"^\[\d+/\d+\]", output, re.M)), 1)


def _json_in(result: Result) -> dict[str, Any] | None:
    return json.loads(re.findall(r"^{.*}$", result.output, re.M)[-1]) if result.state is State.PASSED else None


class Planner:
    """Makes the checks of a kit unpacked in `directory`, and runs the few that tell it what there is."""

    def __init__(self, directory: Path, runner: Runner, not_tried: list[str], quick: bool) -> None:
        self._directory, self._runner, self._not_tried = directory, runner, not_tried
        self._sizes = ["--quick"] if quick else []
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RDMA_TEST_") or "STANDINS" in k}
        path = [str(directory / "site"), str(directory), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._users = inherited | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONWARNINGS": "ignore:Failed to initialize NumPy",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TMPDIR": str(directory / "tmp"),
        }
        # The suites choose their own settings, and a variable would override them.
        self._suites = {name: value for name, value in self._users.items() if not name.startswith("MONARCH_")}

    def _python(self, name: str, *arguments: str, **variables: str) -> Check:
        return Check(name, [sys.executable, *arguments], self._users | variables)

    def _shown(self, name: str, *arguments: str, **variables: str) -> Check:
        return dataclasses.replace(self._python(name, *arguments, **variables), keep_output=True, skips=_bench_skips)

    def examine(self) -> dict[str, Any] | None:
        """Runs the doctor, and returns what torch and the library can use, unless they cannot even be asked."""
        self._runner.run_one(self._shown("doctor", "-m", "monarch_rdma", "doctor"))
        if (found := _json_in(self._runner.run_one(self._shown("devices", "-m", "kit.devices")))) is None:
            self._not_tried.append("everything else: the devices could not be listed")
            return None
        if not found["gpus"]:
            self._not_tried.append(f"CUDA IPC, GPUDirect and staging: torch {found['torch']} finds no GPU")
        if not found["ibverbs"]:
            self._not_tried.append("ibverbs, EFA and GPUDirect: no usable RDMA device; the doctor's output says why")
        return found

    def one_host(self, found: dict[str, Any]) -> list[Group]:
        gpu, ibverbs = bool(found["gpus"]), bool(found["ibverbs"])
        if found["gpus"] == 1:
            self._not_tried.append("transfers between two GPUs: there is one")
        if ibverbs:
            self._not_tried.append("links that go down: those tests would change this host's network")
        self._not_tried.append("two hosts: use --serve on one and --connect on the other")
        routes = {"RDMA_TEST_ROUTES": "memory,tcp,ibverbs" if ibverbs else "memory,tcp"}
        on_gpu = routes | {"RDMA_TEST_GPU": "1"}
        go, python, cases = self._list(on_gpu if gpu else routes)
        cuda_tests = [test.partition("[")[0] for test in python if "gpu" in test.partition("::")[0]]
        others = [test for test in python if "gpu" not in test.partition("::")[0]]

        suites, benchmarks = [], []
        if gpu:
            suites += [self._pytest("gpu", cuda_tests, on_gpu), self._go("gpu", go, on_gpu)]
            benchmarks.append(self._bench("gpu"))
        if ibverbs:
            on_card = {"RDMA_TEST_ROUTES": "ibverbs"}
            files = [test.partition("::")[0] for test in others if "ibverbs" in test]
            suites += [self._go("ibverbs", go, on_card), self._pytest("ibverbs", files, on_card, "-k", "ibverbs")]
            only_card = _NO_MEMORY_ROUTE | {"MONARCH_RDMA_ALLOW_TCP_FALLBACK": "0", "MONARCH_RDMA_HOST": "127.0.0.1"}
            sweep = self._shown(
                "bench ibverbs sweep", "-m", "kit.two_hosts", "benchmark_alone", *self._sizes, **only_card
            )
            benchmarks += [sweep, self._bench("ibverbs")]
        if gpu:
            expandable = on_gpu | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
            suites.insert(1, self._pytest("gpu expandable", cuda_tests, expandable))
        return [
            *(Group(suite, _DEVICE_WEIGHT, _AT_ONCE) for suite in suites),
            Group(benchmarks, _DEVICE_WEIGHT),
            Group(self._pytest("cpu", [test.partition("::")[0] for test in others], {}), 2, _AT_ONCE),
            Group(self._go("cpu", go, {}), 2, _AT_ONCE),
            Group([self._bench(case) for case in cases if case not in ("gpu", "ibverbs")]),
        ]

    def _list(self, variables: dict[str, str]) -> tuple[list[str], list[str], list[str]]:
        """The Go tests, the Python tests and the benchmark's cases. An empty list is a failure."""

        def names(what: str, command: list[str], pattern: str) -> list[str]:
            check = Check(f"list {what}", command, self._suites | variables, skips=_listing_skips, expects=pattern)
            return re.findall(pattern, self._runner.run_one(check).output, re.M)

        go = names("the Go tests", [str(self._directory / "go.test"), "-test.list", "."], r"^Test\w+$")
        python = names("the Python tests", [sys.executable, *_PYTEST, "--collect-only"], r"^\S+\.py::.+")
        cases = names("the benchmarks", [sys.executable, "-m", "monarch_rdma", "bench", "-h"], r"--case\s+{(.*?)}")
        return go, python, cases[0].split(",") if cases else []

    def _pytest(self, where: str, targets: list[str], variables: dict[str, str], *options: str) -> list[Check]:
        command, variables = [sys.executable, *_PYTEST, *options], self._suites | variables
        return [
            Check(f"{where} {target.removeprefix('tests/py/')}", [*command, target], variables, skips=_pytest_skips)
            for target in dict.fromkeys(targets)
        ]

    def _go(self, where: str, tests: list[str], variables: dict[str, str]) -> list[Check]:
        command, variables = [str(self._directory / "go.test"), "-test.v", "-test.run"], self._suites | variables
        return [Check(f"{where} go {test}", [*command, f"^{test}$"], variables, skips=_go_skips) for test in tests]

    def _bench(self, case: str) -> Check:
        return self._shown(f"bench {case}", "-m", "monarch_rdma", "bench", "--case", case, *self._sizes)

    def serve(self) -> Check:
        """It lasts until the other host has finished."""
        check = self._python("serve", "-m", "kit.two_hosts", "serve", *self._sizes)
        return dataclasses.replace(check, limit=float("inf"))

    def _remote(self, name: str, token: str, *arguments: str, **variables: str) -> Check:
        return self._python(name, "-m", "kit.two_hosts", *arguments, KIT_TOKEN=token, **_NO_MEMORY_ROUTE, **variables)

    def two_hosts(self, found: dict[str, Any], token: str) -> list[Group]:
        greeting = dataclasses.replace(self._remote("reach the other host", token, "greet"), keep_output=True)
        if (theirs := _json_in(self._runner.run_one(greeting))) is None:
            return []
        for device, name in (("gpus", "GPU"), ("ibverbs", "usable RDMA device")):
            if not theirs[device]:
                self._not_tried.append(f"the other host's {name}: it has none")
        routes = ["ibverbs", "tcp"] if found["ibverbs"] and theirs["ibverbs"] else ["tcp"]
        places = (["cuda", "cpu"] if host["gpus"] else ["cpu"] for host in (found, theirs))
        checks = [
            self._remote(f"{route} {here} here, {there} there", token, "exchange", route, here, there)
            for route, here, there in itertools.product(routes, *places)
        ]
        checks.append(self._remote("encrypted", token, "exchange", "tcp", "cpu", "cpu", MONARCH_RDMA_ENCRYPT="1"))
        sweep = dataclasses.replace(self._remote("bench sweep", token, "benchmark", *self._sizes), keep_output=True)
        return [Group(checks, 2), Group([dataclasses.replace(sweep, limit=300)])]

    def finish(self, token: str, passed: bool) -> Check:
        return self._remote("tell the other host", token, "finish", "+" if passed else "-")
