"""What the handles that are made of buffers have in common."""

from __future__ import annotations

import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from . import _runtime
from ._buffer import RDMABuffer
from ._errors import checked_text
from ._future import Future, begin

_Self = TypeVar("_Self", bound="Handle")

FORMAT = 1
"""The version of every pickle here, which is the first item of its state."""


def pack(numbers: Iterable[int]) -> bytes:
    """The form in which Go takes a list of numbers."""
    return array.array("q", numbers).tobytes()


def pack_handles(buffers: Iterable[RDMABuffer]) -> bytes:
    """Valid for as long as the buffers are."""
    return pack(id(buffer._handle) for buffer in buffers)


def unpack_state(state: tuple[Any, ...]) -> tuple[Any, ...]:
    if state[0] != FORMAT:
        raise ValueError(f"the handle has format version {state[0]!r}: upgrade monarch_rdma in this process")
    return state[1:]


class Handle:
    __slots__ = ("__weakref__",)

    def _buffers(self) -> Sequence[RDMABuffer]:
        """Every buffer that this is made of."""
        raise NotImplementedError

    def _one_per_owner(self) -> Iterable[RDMABuffer]:
        return {buffer.owner: buffer for buffer in self._buffers()}.values()

    @property
    def owner(self) -> str:
        """The owning process, as `host:pid:instance`; or several, between commas."""
        return ", ".join(buffer.owner for buffer in self._one_per_owner())

    @property
    def transport(self) -> str:
        """The route from this process, or the slowest of several. Connects if it must."""
        return max((buffer.transport for buffer in self._one_per_owner()), key=("memory", "ibverbs", "tcp").index)

    def drop(self, *, timeout: float = 60) -> Future[None]:
        """Revokes it for every holder. Once this resolves, no transfer touches its memory."""
        core, buffers = _runtime.core or _runtime.start(), self._buffers()
        own = [checked_text(core, core.OwnID(id(buffer._handle))) for buffer in buffers]

        def release() -> None:
            for buffer_id in own:
                _runtime.exposed.pop(buffer_id, None)

        handles = pack_handles(buffers)
        return begin(core, core.DropAll, timeout, (id(handles),), None, release)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        if all(buffer._forks == _runtime.forks for buffer in self._buffers()):
            self.drop().get()
