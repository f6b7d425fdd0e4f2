"""The waits of a replica's steps, which all end at one deadline."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _stdlib, _threads
from .._errors import RDMAError, RDMATimeoutError
from .._future import Future, promise, seconds
from .._steps import Steps

T = TypeVar("T")

_SLICE = 0.5  # seconds between calls of `on_wake`


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = 1e9 if timeout is None else seconds(timeout)
        self._at = time.monotonic() + self._timeout
        self.on_wake: Callable[[], object] = int
        """Is called now and then during a wait, and may raise."""

    def left(self) -> float:
        """In whole milliseconds, since an error shows it."""
        return max(round(self._at - time.monotonic(), 3), 0.001)

    def check(self, reason: object) -> None:
        if time.monotonic() >= self._at:
            raise RDMATimeoutError(f"timed out after {self._timeout} s: {reason}")

    def restate(self, error: Exception) -> None:
        """Has a step's timeout name the whole operation's, in place of what was left of that."""
        error.args = (re.sub(r"(?<=timed out after )[0-9.hmµn]+s", f"{self._timeout} s", str(error), count=1),)

    def wait_for(self, future: Future[Any], reason: str) -> Steps[None]:
        while not future.done():
            self.check(reason)
            yield from self._nap(_SLICE, future)

    def pause(self, length: float, reason: str) -> Steps[None]:
        yield from self._nap(length)
        self.check(reason)

    def _nap(self, length: float, until: Future[Any] | None = None) -> Steps[None]:
        napping: Future[None]
        napping, wake = promise(lambda _: None)
        timer = _stdlib.threading.Timer(min(self.left() + 0.001, length), wake)
        timer.daemon = True
        try:
            timer.start()
            if until is not None:
                until.add_done_callback(lambda _: wake())
            yield napping
        finally:
            timer.cancel()
            wake()
        napping.get()  # which raises after a cancel
        self.on_wake()


def in_thread(function: Callable[[], T]) -> Future[T]:
    """For a user's function, which may block for longer than anyone waits."""
    outcome: list[Any] = [None, RDMAError("the process began to exit before this operation had ended")]

    def result(_: object) -> T:
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]  # type: ignore[no-any-return]

    def call() -> None:
        try:
            outcome[:] = _threads.rest(function), None
        except BaseException as error:
            outcome[1] = error if isinstance(error, Exception) else RDMAError(f"a step was stopped by {error!r}")
        finally:
            resolve()

    future, resolve = promise(result)
    if not _threads.start("monarch_rdma lookup", call):
        resolve()
    return future
