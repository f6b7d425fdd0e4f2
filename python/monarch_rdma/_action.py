"""Batches of reads and writes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import _runtime
from ._buffer import RDMABuffer
from ._errors import UnsupportedTypeError, checked, refusal
from ._future import Future, begin
from ._memory import LocalMemory, locate

if TYPE_CHECKING:
    from ._core_type import Core


class RDMAAction:
    """Reads and writes, on any owners, that run together and in no order.

    An operation whose local memory would race with another's is refused as it is added.
    An action keeps its local memory alive, and can be submitted any number of times.

        action = RDMAAction()
        for tensor, buffer in zip(tensors, buffers):
            action.read_remote(tensor, buffer)
        action.submit().get()
    """

    __slots__ = ("__weakref__", "_core", "_id", "_operations")

    def __init__(self) -> None:
        # Five items for each operation, flat so that the collector has no more objects to visit:
        # whether it reads, its handle, and the three of its local memory's location.
        self._operations: list[Any] = []
        self._core: Core | None = None
        self._bind()

    def read_remote(self, dst: LocalMemory, src: RDMABuffer) -> RDMAAction:
        """Adds a copy of `src` into the first `src.size()` bytes of `dst`."""
        return self._add(True, src, dst)

    def write_remote(self, dst: RDMABuffer, src: LocalMemory) -> RDMAAction:
        """Adds a copy of `src` to the start of `dst`."""
        return self._add(False, dst, src)

    def submit(self, *, timeout: float = 60) -> Future[None]:
        """Starts the operations added so far, after any earlier submit has ended."""
        core = _runtime.core
        if core is None or core is not self._core:
            core = self._bind()
        return begin(core, core.Submit, timeout, (self._id,), self._operations)

    def _add(self, read: bool, remote: RDMABuffer, local: LocalMemory) -> RDMAAction:
        if not isinstance(remote, RDMABuffer):
            raise UnsupportedTypeError(f"the remote side must be an RDMABuffer, not {type(remote).__name__}")
        core = _runtime.core
        if core is None or core is not self._core:
            core = self._bind()
        handle, result = remote._handle, 0
        address, size, memory = locate(local, read)
        try:
            result = (core.AddRead if read else core.AddWrite)(self._id, id(handle), address, size)
        finally:
            if not result:  # after Ctrl-C too, when Go may have taken it
                self._operations += (read, handle, address, size, memory)
        if result:
            raise refusal(core, result)
        return self

    def _bind(self) -> Core:
        """Makes the action in Go: at first, and again in a forked child."""
        core = _runtime.core or _runtime.start()
        if core is self._core:
            return core
        action = core.NewAction()
        items = iter(self._operations)
        for read, handle, address, size, _ in zip(*[items] * 5, strict=True):
            checked(core, (core.AddRead if read else core.AddWrite)(action, id(handle), address, size))
        self._core, self._id = core, action
        return core

    def __del__(self, runtime: Any = _runtime) -> None:
        core = getattr(self, "_core", None)
        if core is not None and core is runtime.core:
            core.FreeAction(self._id)

    def __reduce__(self) -> str:
        raise TypeError("an RDMAAction refers to this process's memory, and cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"<RDMAAction of {len(self._operations) // 5} operations>"
