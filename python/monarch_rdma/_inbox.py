"""Queues of messages."""

from __future__ import annotations

import operator
from typing import Any

from . import _runtime
from ._buffer import RDMABuffer
from ._future import Future, seconds
from ._handle import Handle
from ._native import from_base64
from ._receive import Receive


class RDMAInbox(Handle):
    """A queue of up to 1,024 messages in the process that makes it, which batches add to once they have landed.

    RDMAAction().write_remote(buffer, tensor).notify(inbox, b"request 7").submit()  # in any process
    inbox.receive().get()  # in the owner, which then sees the tensor
    """

    __slots__ = ("__weakref__", "_forks", "_handle")
    _kinds = ("inbox",)

    def __init__(self) -> None:
        self._set(from_base64((_runtime.core or _runtime.start()).NewInbox()))

    def receive(self, *, timeout: float | None = 60) -> Future[bytes]:
        """Resolves, in the owner, with the oldest message.

        The future takes it only while something waits for it or asks `done()`. So one that times
        out, is cancelled or is thrown away takes none.
        """
        return Receive(self._handle, float("inf") if timeout is None else seconds(timeout))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader(self), (self._handle,)

    def __repr__(self) -> str:
        return f"<RDMAInbox on {self.owner}>"


class _Loader:
    """Unpickles as the inbox's `from_bytes`, but loads its handle as an RDMABuffer first.

    A release that has no inboxes then asks for an upgrade, before it can fail to find the class.
    """

    def __init__(self, inbox: RDMAInbox) -> None:
        self._inbox = inbox

    def __call__(self, handle: bytes) -> RDMAInbox:
        return self._inbox.from_bytes(handle)

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = RDMABuffer.__new__(RDMABuffer)
        buffer._handle = self._inbox.to_bytes()
        return operator.getitem, ((buffer, self._inbox.from_bytes), 1)
