"""Runs a replica's operations one at a time, in the order of their calls."""

from __future__ import annotations

from _thread import allocate_lock
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .._future import Future, promise
from .._steps import Steps, run_steps
from .waiting import Deadline

T = TypeVar("T")


class Turns:
    """No step runs in the caller's thread, so Ctrl-C cannot leave one half done."""

    def __init__(self) -> None:
        self.queue: list[Future[None]] = []
        """One for each operation that has not ended. The first is running."""

    def take(self, steps: Steps[T], deadline: Deadline, operation: str, handle: bytes) -> Future[T]:
        turn: Future[None]
        turn, end = promise(lambda _: None)
        claim = allocate_lock()  # by whoever is to end the turn

        def run() -> Steps[T]:
            yield Future()  # which is done, and ends the caller's part
            if not claim.acquire(False):
                raise ValueError("the call was interrupted")
            try:
                while (first := self.queue[0]) is not turn:
                    yield from deadline.wait_for(first, "an earlier pull or fetch has not ended")
                return (yield from steps)
            finally:
                self._leave(turn, end)

        try:
            self.queue.append(turn)
            return run_steps(run(), operation, handle)
        except BaseException:
            if claim.acquire(False):
                self._leave(turn, end)
            raise

    def _leave(self, turn: Future[None], end: Callable[[], object]) -> None:
        with suppress(ValueError):
            self.queue.remove(turn)
        end()
