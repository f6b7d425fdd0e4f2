"""Counters to wait on."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from . import _runtime
from ._buffer import RDMABuffer
from ._future import Future, begin
from ._handle import Handle, unpack_state
from ._native import from_base64


class RDMASignal(Handle):
    """A counter in the process that makes it, from 0, which batches add to once they have landed.

    RDMAAction().write_remote(buffer, tensor).signal(signal).submit()  # in one process
    signal.wait(1).get()  # in another, which then sees the tensor
    """

    __slots__ = ("__weakref__", "_forks", "_handle")
    _kinds = ("signal",)

    def __init__(self) -> None:
        self._set(from_base64((_runtime.core or _runtime.start()).NewSignal()))

    def wait(self, at_least: int, *, timeout: float | None = 60) -> Future[int]:
        """Resolves, in any holder, with the counter's value once that is `at_least` or more."""
        return wait_for((_runtime.core or _runtime.start()).AwaitSignal, self._handle, at_least, timeout)

    def __getstate__(self) -> tuple[Any, ...]:
        return 1, RDMABuffer.from_bytes(self._handle)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (counter,) = unpack_state(state, 1)
        self._set(counter.to_bytes())

    def __repr__(self) -> str:
        return f"<RDMASignal on {self.owner}>"


def wait_for(start: Callable[..., int], counter: object, at_least: int, timeout: float | None) -> Future[int]:
    if not -(2**63) <= (at_least := operator.index(at_least)) < 2**63:
        raise ValueError(f"cannot wait for {at_least}: a counter is a signed 64-bit number")
    return begin(start, float("inf") if timeout is None else timeout, (counter, at_least), counter)
