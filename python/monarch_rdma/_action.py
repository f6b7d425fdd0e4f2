"""Batches of reads and writes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _runtime
from ._buffer import RDMABuffer
from ._errors import UnsupportedTypeError, checked, refusal
from ._future import Future, begin
from ._memory import LocalMemory, locate
from ._storage import Guard, backing_of

if TYPE_CHECKING:
    from ._core_type import Core

# Guarding a storage costs about as much as moving 64 KiB. So a submit guards all of a few
# storages, and of many only the large ones.
_FEW, _LARGE = 64, 64 << 10


class RDMAAction:
    """Reads and writes, on any owners, that run together and in no order.

    An operation whose local memory would race with another's is refused as it is added.
    An action keeps its local memory alive, and can be submitted any number of times.

        action = RDMAAction()
        for tensor, buffer in zip(tensors, buffers):
            action.read_remote(tensor, buffer)
        action.submit().get()
    """

    __slots__ = ("__weakref__", "_core", "_id", "_operations", "_storages")
    _id: int

    def __init__(self) -> None:
        # Six items for each operation, flat so that the collector has no more objects to visit:
        # whether it reads, its handle, and its local memory's keeper, base, offset and size.
        self._operations: list[Any] = []
        self._storages: _Storages | None = None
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
        core = self._bind()
        if self._storages is None or self._storages.count != len(self._operations):
            self._storages = _Storages(self._operations)
        if self._storages.moved():
            self._rebuild(core)
            self._storages = _Storages(self._operations)
        future: Future[None] = begin(core, core.Submit, timeout, (self._id,), self._operations)
        if future._ticket:
            future._keep((self._operations, list(map(Guard, self._storages.worth_guarding))))
        return future

    def _add(self, read: bool, remote: RDMABuffer, local: LocalMemory) -> RDMAAction:
        if not isinstance(remote, RDMABuffer):
            raise UnsupportedTypeError(f"the remote side must be an RDMABuffer, not {type(remote).__name__}")
        core = _runtime.core
        if core is None or core is not self._core:
            core = self._bind()
        handle, result = remote._handle, 0
        address, size, memory, base = locate(local, read)
        backing = backing_of(memory) if _runtime.registers else 0
        try:
            result = (core.AddRead if read else core.AddWrite)(self._id, id(handle), address, size, backing)
        finally:
            if not result:  # after Ctrl-C too, when Go may have taken it
                self._operations += (read, handle, memory, base, address - base, size)
        if result:
            raise refusal(core, result)
        return self

    def _bind(self) -> Core:
        """Makes the action in Go: at first, and again in a forked child."""
        core = _runtime.core or _runtime.start()
        if core is not self._core:
            self._rebuild(core)
        return core

    def _rebuild(self, core: Core) -> None:
        """Adds every operation anew, at the address that its memory has now."""
        action = core.NewAction()
        operations: list[Any] = []
        try:
            for index, (read, handle, memory, base, offset, size) in enumerate(_rows(self._operations)):
                if type(memory) is not memoryview:
                    base = memory.data_ptr()
                    if size and offset + size > memory.nbytes():
                        raise ValueError(f"the tensor of operation {index} has lost its memory to a resize")
                backing = backing_of(memory) if _runtime.registers else 0
                add = core.AddRead if read else core.AddWrite
                checked(core, add(action, id(handle), base + offset, size, backing))
                operations += (read, handle, memory, base, offset, size)
        except BaseException:
            core.FreeAction(action)
            raise
        if core is self._core:
            core.FreeAction(self._id)
        self._core, self._id, self._operations, self._storages = core, action, operations, None

    def __del__(self, runtime: Any = _runtime) -> None:
        if self._core is not None and self._core is runtime.core:
            self._core.FreeAction(self._id)

    def __reduce__(self) -> str:
        raise TypeError("an RDMAAction refers to this process's memory, and cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"<RDMAAction of {len(self._operations) // 6} operations>"


def _rows(operations: list[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*[iter(operations)] * 6, strict=True)


class _Storages:
    """The torch storages of an action, and where its operations take them to be."""

    def __init__(self, operations: list[Any]) -> None:
        self.count = len(operations)
        ends: dict[tuple[int, int], int] = {}
        by_id = {}
        for _, _, memory, base, offset, size in _rows(operations):
            if size and type(memory) is not memoryview:
                by_id[id(memory)] = memory
                ends[id(memory), base] = max(ends.get((id(memory), base), 0), offset + size)
        self._places = [(by_id[key], base, end) for (key, base), end in ends.items()]
        self.worth_guarding = [s for s in by_id.values() if len(by_id) <= _FEW or s.nbytes() >= _LARGE]

    def moved(self) -> bool:
        return any(storage.data_ptr() != base or storage.nbytes() < end for storage, base, end in self._places)
