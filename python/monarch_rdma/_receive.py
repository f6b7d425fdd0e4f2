"""The future of a message."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import _native, _runtime
from ._errors import RDMAError, from_report
from ._future import Future, begin, seconds

if TYPE_CHECKING:
    import asyncio


class Receive(Future[bytes]):
    """Takes its message only as it is asked for it, so one that nobody waits for any more takes none.

    It has no ticket of its own. Its waits are for futures that only say when to ask again.
    """

    _wake: Future[None] | None = None

    def __init__(self, inbox: bytes, timeout: float) -> None:
        core = _runtime.core or _runtime.start()
        self._go, self._forks = _runtime.GoObject(core, core.NewReceive(inbox, timeout)), _runtime.forks
        self._ticket = -1  # until it ends

    def done(self) -> bool:
        if self._ticket and self._forks != _runtime.forks:
            self._callbacks = None
            self._end(None, RDMAError("this receive was started before a fork, and only the parent sees its end"))
        elif self._ticket and (outcome := self._go.core.TakeMessage(self._go.id)):
            error = from_report(outcome["error"]) if outcome["error"] else None
            message = _native.from_base64(outcome["message"])
            self._size = len(message)
            self._end(None if error else message, error)
            self._call_back()
        return not self._ticket

    def add_done_callback(self, fn: Callable[[Future[bytes]], object]) -> None:
        super().add_done_callback(fn)
        self._ask_until_done()

    def as_asyncio(self) -> asyncio.Future[bytes]:
        """An asyncio future on the running loop. If it is cancelled, it has taken no message."""
        loop: asyncio.AbstractEventLoop = _native.import_late("asyncio").get_running_loop()
        return loop.create_task(self._awaited())

    async def _awaited(self) -> bytes:
        return await self

    def __await__(self) -> Generator[Any, None, bytes]:
        while not self.done():  # no task can be cancelled between this and the return
            with suppress(RDMAError):  # which `done` finds too
                yield from self._next_wake().as_asyncio()
        return self.get()

    def __repr__(self) -> str:
        return "<monarch_rdma.Future pending>" if self._ticket else super().__repr__()

    def _interrupt(self) -> None:
        if self._ticket and self._forks == _runtime.forks:
            self._go.core.CancelReceive(self._go.id)

    def _wait(self, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + seconds(timeout, allow_zero=True)
        while not self.done():
            try:
                self._next_wake()._wait(None if deadline is None else max(deadline - time.monotonic(), 0))
            except TimeoutError:
                raise TimeoutError(f"no message after {timeout} s; none is taken until the next wait") from None

    def _next_wake(self) -> Future[None]:
        if (wake := self._wake) is None or not wake._ticket:
            wake = self._wake = begin(self._go.core.AwaitMessage, 1, (self._go.id,))
        return wake

    def _ask_until_done(self, _: object = None) -> None:
        if not self.done():
            self._next_wake().add_done_callback(self._ask_until_done)
