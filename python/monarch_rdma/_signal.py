"""Counters to wait on."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from . import _runtime
from ._buffer import RDMABuffer
from ._errors import checked_text
from ._future import Future, begin_valued
from ._handle import FORMAT, Handle, pack_handles, unpack_state


class RDMASignal(Handle):
    """A counter in the process that makes it, from 0, which batches add to once they have landed.

    RDMAAction().write_remote(buffer, tensor).signal(signal).submit()  # in one process
    signal.wait(1).get()  # in another, which then sees the tensor
    """

    __slots__ = ("_counter",)

    def __init__(self) -> None:
        core = _runtime.core or _runtime.start()
        self._counter = RDMABuffer.from_bytes(bytes.fromhex(checked_text(core, core.NewSignal()).split()[1]))

    def wait(self, at_least: int, *, timeout: float | None = 60) -> Future[int]:
        """Resolves, in any holder, with the counter's value once that is `at_least` or more."""
        return wait_for([self._counter], at_least, timeout)

    def _buffers(self) -> Sequence[RDMABuffer]:
        return (self._counter,)

    def __getstate__(self) -> tuple[Any, ...]:
        return FORMAT, self._counter

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (self._counter,) = unpack_state(state)

    def __repr__(self) -> str:
        return f"<RDMASignal on {self.owner}>"


def wait_for(counters: Sequence[RDMABuffer], at_least: int, timeout: float | None) -> Future[int]:
    if not -(2**63) <= (at_least := operator.index(at_least)) < 2**63:
        raise ValueError(f"cannot wait for {at_least}: a counter is a signed 64-bit number")
    core, handles = _runtime.core or _runtime.start(), pack_handles(counters)
    return begin_valued(core, core.Await, float("inf") if timeout is None else timeout, (id(handles), at_least))
