"""The other processes, which own the buffers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar

from .. import RDMAError, RDMATcpFallbackWarning, configure

P = ParamSpec("P")
T = TypeVar("T")

kept: dict[str, Any] = {}
"""In an owner, what one call leaves for the next."""

handles: list[Any] = []
"""In an owner, what `clear` drops."""


def until_cleared(handle: T) -> T:
    handles.append(handle)
    return handle


def clear() -> None:
    while handles:
        handles.pop().drop().get()
    kept.clear()


def _obey(pipe: Connection, settings: dict[str, object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of the pipe ends this process
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    configure(rdma_host="127.0.0.1", **settings)
    try:
        pipe.send(os.getpid())
        while True:
            function, arguments, options = pipe.recv()
            pipe.send(function(*arguments, **options))
    except (EOFError, ConnectionError):
        pass


class Owner:
    """Spawned and not forked, because pages shared by a fork copy far more slowly at first."""

    def __init__(self, **settings: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_obey, args=(theirs, settings), daemon=True)
        self._process.start()
        theirs.close()
        self.pid: int = self.finish()

    def __enter__(self) -> Owner:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(10)
        self._process.kill()

    def call(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Runs a module's function there."""
        self.start(function, *arguments, **options)
        return self.finish()  # type: ignore[no-any-return]

    def start(self, function: Callable[P, object], *arguments: P.args, **options: P.kwargs) -> None:
        self._pipe.send((function, arguments, options))

    def finish(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise RDMAError("one of the benchmark's processes has ended") from None
