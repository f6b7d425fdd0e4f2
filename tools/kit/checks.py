"""Runs checks, each in a process of its own, within the time that the whole kit has."""

from __future__ import annotations

import dataclasses
import enum
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_GRACE = 2  # seconds in which a check that hangs may print its stacks


class State(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    SKIPPED = "skipped"
    UNFINISHED = "unfinished"  # the kit ended before the check's own limit


Skips = tuple[list[str], bool]
"""The reasons for what a check left out, and whether that was all of it."""


@dataclasses.dataclass
class Check:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    limit: float = 120
    skips: Callable[[str], Skips] = lambda _: ([], False)
    keep_output: bool = False  # in the report, even if it passes
    expects: str = ""  # a pattern that its output has to have


@dataclasses.dataclass
class Group:
    checks: Sequence[Check]
    weight: int = 1  # its claim on the time, if there is not enough for all
    at_once: int = 1


@dataclasses.dataclass
class Result:
    check: Check
    state: State
    seconds: float
    output: str
    skipped: Sequence[str] = ()

    @property
    def bad(self) -> bool:
        return self.state in (State.FAILED, State.TIMED_OUT)


class Running:
    """A check's process, and whatever that starts."""

    def __init__(self, check: Check, directory: Path) -> None:
        self.check, self.began = check, time.monotonic()
        # A file and not a pipe, which a stray child could hold open.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            check.command,
            cwd=directory,
            env=check.variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def output(self) -> str:
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="backslashreplace")

    def poll(self) -> Result | None:
        if (status := self._process.poll()) is not None:
            return self.end(State.FAILED if status else State.PASSED)
        if time.monotonic() - self.began < self.check.limit:
            return None
        self._signal(signal.SIGABRT)  # Go and Python both answer with their stacks
        self._signal(signal.SIGCONT)
        self._wait()
        return self.end(State.TIMED_OUT)

    def end(self, state: State) -> Result:
        self._signal(signal.SIGKILL)
        self._wait()
        with self._log:
            output = self.output()
        if state is State.PASSED and not re.search(self.check.expects, output, re.M):
            state = State.FAILED
        skipped, wholly = self.check.skips(output)
        if state is State.PASSED and wholly:
            state = State.SKIPPED
        elif state is State.FAILED:
            output += f"\n(exit status {self._process.returncode})"
        return Result(self.check, state, time.monotonic() - self.began, output, skipped)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver may never end
            self._process.wait(_GRACE)


class Runner:
    def __init__(self, directory: Path, deadline: float, record: Callable[[Result], None]) -> None:
        self._directory, self._deadline, self._record = directory, deadline, record

    def run_one(self, check: Check, watch: Callable[[str], None] | None = None) -> Result:
        """Runs a check now. `watch` is shown its output so far, again and again."""
        (result,) = self._drain(deque([check]), 1, float("inf"), watch)
        return result

    def run_groups(self, groups: Sequence[Group]) -> None:
        """Runs the groups in order, as far as time allows.

        Each first gets only its share, so that one whose checks all hang leaves time for the rest.
        """
        queues = [(deque(group.checks), group) for group in groups if group.checks]
        for place, (queue, group) in enumerate(queues):
            now, share = time.monotonic(), group.weight / sum(later.weight for _, later in queues[place:])
            self._drain(queue, group.at_once, now + share * (self._deadline - now))
        for queue, group in queues:
            self._drain(queue, group.at_once, self._deadline)

    def _drain(
        self, queue: deque[Check], at_once: int, last_start: float, watch: Callable[[str], None] | None = None
    ) -> list[Result]:
        running: list[Running] = []
        results: list[Result] = []
        try:
            while True:
                while queue and len(running) < at_once and time.monotonic() < last_start:
                    running.append(Running(queue.popleft(), self._directory))
                if not running or time.monotonic() >= self._deadline:
                    return results
                time.sleep(0.02)
                for process in list(running):
                    if watch:
                        watch(process.output())
                    if result := process.poll():
                        running.remove(process)
                        results.append(result)
                        self._record(result)
        finally:
            for process in running:
                results.append(process.end(State.UNFINISHED))
                self._record(results[-1])
