"""The processes that stand for hosts. Each runs the functions that it is sent."""

from __future__ import annotations

import socket
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar

from monarch_rdma import RDMAError, RDMATcpFallbackWarning

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE = 600  # seconds for one call


class Process:
    def __init__(self, wrapper: Sequence[str] = ()) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*wrapper, sys.executable, "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, stdout=sys.stderr, pass_fds=[theirs.fileno()])
        self._pipe, self.pid = Connection(ours.detach()), self._process.pid

    def call(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Runs a module's function there."""
        self.start(function, *arguments, **options)
        return self.finish()  # type: ignore[no-any-return]

    def start(self, function: Callable[P, object], *arguments: P.args, **options: P.kwargs) -> None:
        self._pipe.send((function, arguments, options))

    def finish(self) -> Any:
        if not self._pipe.poll(_PATIENCE):
            raise RDMAError(f"one of the benchmark's processes has not answered in {_PATIENCE} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RDMAError("one of the benchmark's processes has ended") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def on_each(processes: Iterable[Process], function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> list[T]:
    """Runs a function in all of them at once."""
    processes = list(processes)
    for process in processes:
        process.start(function, *arguments, **options)
    return [process.finish() for process in processes]


def _obey(pipe: Connection) -> None:
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    while True:
        function, arguments, options = pipe.recv()
        pipe.send(function(*arguments, **options))


if __name__ == "__main__":
    _obey(Connection(int(sys.argv[1])))
