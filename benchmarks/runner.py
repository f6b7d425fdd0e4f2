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
from typing import IO

import psutil

PATIENCE = 90  # seconds for one case
_ISOLATE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_INSIDE = """
import os, socket, subprocess, sys
subprocess.run("ip link set lo up".split(), check=True)
socket.sethostname("localhost")
if sys.argv[1] == "monarch":  # it refuses a host name that stands for a loopback address
    subprocess.run("ip address add 198.51.100.1 dev lo".split(), check=True)
    socket.sethostname("198.51.100.1")
if sys.argv[2] == "delay":
    __import__("benchmarks.delay").delay.start()
subprocess.run([sys.executable, "-m", "benchmarks.turns", *sys.argv[1:]])
"""


class Runner:
    def __init__(self, name: str, route: str, variables: dict[str, str], log: IO[str]) -> None:
        self._arguments, self._variables, self._log = (name, route), variables, log
        self._process: subprocess.Popen[str] | None = None
        self._stack = contextlib.ExitStack()

    def measure(self, case: str) -> float | str:
        """Seconds, or why there are none. A library that has minded being frozen gets a second try."""
        for _ in range(2 if self._process else 1):
            outcome = self._ask(case)
            if isinstance(outcome, float):
                self._signal(signal.SIGSTOP)  # some spin when idle
                break
            self.close()
        return outcome

    def close(self) -> None:
        self._stack.close()
        self._process = None

    def _ask(self, case: str) -> float | str:
        self._process = process = self._process or self._start()
        assert process.stdin and process.stdout
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), f"{case}\n".encode())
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
