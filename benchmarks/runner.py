"""One library's processes, in network and pid namespaces of their own, and frozen between its turns."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO

import psutil

PATIENCE = 90  # seconds for one step
THAW = 0.01  # seconds before a step, for the timers that ran out while it was frozen
_ISOLATE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_INSIDE = """
import subprocess, sys
from benchmarks import network
network.lay_out(*sys.argv[1:])
subprocess.run([sys.executable, "-m", "benchmarks.turns", *sys.argv[1:]])
"""


class Runner:
    def __init__(self, name: str, route: str, variables: dict[str, str], log: IO[str]) -> None:
        self._arguments, self._variables, self._log = (name, route), variables, log
        self._process: subprocess.Popen[str] | None = None
        self._stack = contextlib.ExitStack()
        self._retried = ""  # the latest case that had its second try

    def ask(self, step: str, case: str = "") -> float | str:
        """Seconds, or why there are none. A library that has minded being frozen starts anew, once for each case."""
        was_frozen = self._process is not None
        outcome = self._step(step, case)
        if isinstance(outcome, str) and was_frozen and step != "end" and self._retried != case:
            print(f"{self._arguments[0]} starts anew, after: {outcome}", file=sys.stderr, flush=True)
            self._retried, outcome = case, self._step("begin", case)
            if step == "turn" and isinstance(outcome, float):
                outcome = self._step(step, case)
        return outcome

    def _step(self, step: str, case: str) -> float | str:
        outcome = self._ask(f"{step} {case}")
        if isinstance(outcome, float):
            self._signal(signal.SIGSTOP)  # some spin when idle
        else:
            self.close()
        return outcome

    def close(self) -> None:
        self._stack.close()
        self._process = None

    def _ask(self, line: str) -> float | str:
        self._process = process = self._process or self._start()
        assert process.stdin and process.stdout
        self._signal(signal.SIGCONT)
        time.sleep(THAW)
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), f"{line}\n".encode())
        if not select.select([process.stdout], [], [], PATIENCE)[0]:
            return f"no result within {PATIENCE} s"
        outcome: float | str = json.loads(process.stdout.readline() or '"its process ended"')
        return outcome

    def _start(self) -> subprocess.Popen[str]:
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        command = [*_ISOLATE, *["--map-root-user"] * (os.geteuid() != 0), sys.executable, "-c", _INSIDE]
        environment = os.environ | self._variables | {"TMPDIR": scratch, "HOME": scratch, "PYTHONPATH": os.getcwd()}
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [*command, *self._arguments], env=environment, stdin=pipe, stdout=pipe, stderr=self._log, text=True
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)  # the pid namespace ends every other process
        return process

    def _signal(self, number: int) -> None:
        assert self._process
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
