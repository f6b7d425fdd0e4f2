"""Batches of reads and writes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from sys import modules
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _runtime
from ._buffer import RDMABuffer
from ._errors import UnsupportedTypeError, checked, refusal
from ._future import TIMES, Future, begin, begin_valued
from ._gpu import current_stream, open_gpu, ordinal_of
from ._handle import pack, pack_handles
from ._memory import LocalMemory, Location, is_instance, locate
from ._signal import RDMASignal
from ._storage import Guard, backing_of
from ._tensor import TensorBuffer

if TYPE_CHECKING:
    from ._core_type import Core

# Guarding a storage costs about as much as moving 64 KiB. So a submit guards all of a few
# storages, and of many only the large ones.
_FEW, _LARGE = 64, 64 << 10

_How: TypeAlias = "bool | tuple[str, bytes]"
"""Whether a flat operation reads; or else the native function that adds it, and its details."""

_NOTHING: Location = (0, 0, memoryview(b""), 0)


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
        # how it is added, its handle, and its local memory's keeper, base, offset and size.
        self._operations: list[Any] = []
        self._storages: _Storages | None = None
        self._core: Core | None = None
        self._bind()

    def read_remote(
        self,
        dst: LocalMemory,
        src: RDMABuffer | TensorBuffer,
        *,
        dim: int = 0,
        dst_index: Any = None,
        src_index: Any = None,
    ) -> RDMAAction:
        """Adds a copy of an RDMABuffer to the start of `dst`, or of a TensorBuffer to a tensor of its shape.

        For a TensorBuffer, index lists gather and scatter: `dst[dst_index] = src[src_index]` along `dim`.
        """
        if src_index is None and dst_index is None and isinstance(src, RDMABuffer):
            return self._add(True, src._handle, locate(dst, True))
        return self._add_tensor(True, src, dst, dim, dst_index, src_index)

    def write_remote(
        self,
        dst: RDMABuffer | TensorBuffer,
        src: LocalMemory,
        *,
        dim: int = 0,
        dst_index: Any = None,
        src_index: Any = None,
    ) -> RDMAAction:
        """The reverse of `read_remote`."""
        if src_index is None and dst_index is None and isinstance(dst, RDMABuffer):
            return self._add(False, dst._handle, locate(src, False))
        return self._add_tensor(False, dst, src, dim, src_index, dst_index)

    def fetch_add(self, src: RDMABuffer | TensorBuffer, dst: LocalMemory, add: int) -> RDMAAction:
        """Adds an atomic addition to the first 8 bytes of `src`. Their old value goes to the start of `dst`."""
        return self._add_atomic(src, dst, add)

    def compare_and_swap(self, src: RDMABuffer | TensorBuffer, dst: LocalMemory, compare: int, swap: int) -> RDMAAction:
        """`fetch_add` for an atomic that stores `swap` if the old value is `compare`."""
        return self._add_atomic(src, dst, compare, swap)

    def signal(self, signal: RDMASignal, add: int = 1) -> RDMAAction:
        """Adds to a signal after every other operation has landed, and not at all if one fails."""
        if not isinstance(signal, RDMASignal):
            raise UnsupportedTypeError(f"expected an RDMASignal, not {type(signal).__name__}")
        return self._add(("AddSignal", _words(add)), signal._counter._handle, _NOTHING)

    def submit(self, *, timeout: float = 60) -> Future[None]:
        """Starts the operations added so far, after any earlier submit has ended."""
        core, storages = self._ready()
        usual = storages.lone and type(timeout) in TIMES and timeout > 0 and "opentelemetry.sdk" not in modules
        if usual and core.TrySubmit(self._id):
            return Future()
        return self._start(core, storages, timeout, None)

    def _start(self, core: Core, storages: _Storages, timeout: float, result: Callable[[], Any] | None) -> Future[Any]:
        future = begin(core, core.Submit, timeout, (self._id,), self._operations, result)
        if future._ticket:
            future._keep((self._operations, storages.guards()))
        return future

    def _submit_versioned(self, write: bool, versions: Sequence[RDMABuffer], timeout: float) -> Future[int]:
        (core, storages), handles = self._ready(), pack_handles(versions)
        future = begin_valued(core, core.SubmitVersioned, timeout, (self._id, write, id(handles)), self)
        future._keep((self, storages.guards()))
        return future

    def _ready(self) -> tuple[Core, _Storages]:
        """Checks that the local memory is still where Go takes it to be, and marks the work queued on it."""
        core, storages = _runtime.core, self._storages
        if core is None or core is not self._core:
            core, storages = self._bind(), None
        if storages is None or storages.count != len(self._operations):
            self._storages = storages = _Storages(self._operations)
        for storage, base, end in storages.places:
            if storage.data_ptr() != base or storage.nbytes() < end:
                self._rebuild(core)
                storages = _Storages(self._operations)
                break
        for gpu in storages.gpus:
            checked(core, core.After(self._id, gpu, current_stream(gpu).cuda_stream))
        return core, storages

    def _add(self, how: _How, handle: bytes, location: Location) -> RDMAAction:
        core = _runtime.core
        if core is None or core is not self._core:
            core = self._bind()
        address, size, memory, base = location
        backing, result = backing_of(memory) if _runtime.registers else 0, 0
        try:
            if how is True:
                result = core.AddRead(self._id, id(handle), address, size, backing)
            else:
                result = _call(core, how, (self._id, id(handle), address, size, backing))
        finally:
            if not result:  # after Ctrl-C too, when Go may have taken it
                self._operations += (how, handle, memory, base, address - base, size)
        if result:
            raise refusal(core, result)
        return self

    def _add_tensor(self, read: bool, remote: object, local: Any, dim: int = 0, *indexes: Any) -> RDMAAction:
        if isinstance(remote, RDMABuffer):
            raise ValueError("index lists need a TensorBuffer: an RDMABuffer has no dimensions")
        if not isinstance(remote, TensorBuffer):
            raise _not_remote(remote)
        before = len(self._operations)
        try:
            for handle, details, location in remote._additions(read, local, dim, *indexes or (None, None)):
                self._add(("AddTensor", details) if details else read, handle, location)
        except ValueError:
            if len(self._operations) > before:  # earlier shards were taken
                self._operations = self._operations[:before]
                self._rebuild(self._bind())
            raise
        return self

    def _add_atomic(self, remote: object, local: Any, *operands: int) -> RDMAAction:
        word = remote._word() if isinstance(remote, TensorBuffer) else remote
        if not isinstance(word, RDMABuffer):
            raise _not_remote(remote)
        if getattr(local, "ndim", 1) == 0 and hasattr(local, "reshape") and not is_instance(local, "numpy", "generic"):
            local = local.reshape(1)
        return self._add(("AddAtomic", _words(*operands)), word._handle, locate(local, True))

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
            for index, (how, handle, memory, base, offset, size) in enumerate(_rows(self._operations)):
                if type(memory) is not memoryview:
                    base = memory.data_ptr()
                    if (gpu := ordinal_of(memory)) >= 0:
                        open_gpu(gpu)  # which fails in a forked child
                    if size and offset + size > memory.nbytes():
                        raise ValueError(f"the tensor of operation {index} has lost its memory to a resize")
                backing = backing_of(memory) if _runtime.registers else 0
                checked(core, _call(core, how, (action, id(handle), base + offset, size, backing)))
                operations += (how, handle, memory, base, offset, size)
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


def _call(core: Core, how: _How, arguments: tuple[int, int, int, int, int]) -> int:
    if isinstance(how, tuple):
        return int(getattr(core, how[0])(*arguments, id(how[1])))
    return (core.AddRead if how else core.AddWrite)(*arguments)


def _not_remote(remote: object) -> UnsupportedTypeError:
    return UnsupportedTypeError(f"the remote side must be an RDMABuffer or a TensorBuffer, not {type(remote).__name__}")


def _words(*values: int) -> bytes:
    """Takes signed and unsigned 64-bit numbers alike."""
    for value in values:
        if not hasattr(value, "__index__") or not -(2**63) <= operator.index(value) < 2**64:
            raise ValueError(f"{value!r} is not a 64-bit integer")
    return pack((operator.index(value) + 2**63) % 2**64 - 2**63 for value in values)


def _rows(operations: list[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*[iter(operations)] * 6, strict=True)


class _Storages:
    """The torch storages of an action, and where its operations take them to be."""

    def __init__(self, operations: list[Any]) -> None:
        self.count = len(operations)
        self.lone = self.count == 6 and type(operations[0]) is bool
        """Whether it is one plain read or write."""
        ends: dict[tuple[int, int], int] = {}
        by_id = {}
        for _, _, memory, base, offset, size in _rows(operations):
            if size and type(memory) is not memoryview:
                by_id[id(memory)] = memory
                ends[id(memory), base] = max(ends.get((id(memory), base), 0), offset + size)
        self.places = [(by_id[key], base, end) for (key, base), end in ends.items()]
        self.gpus = {ordinal_of(storage) for storage in by_id.values()} - {-1} if _runtime.gpus else ()
        self._worth_guarding = [s for s in by_id.values() if len(by_id) <= _FEW or s.nbytes() >= _LARGE]

    def guards(self) -> list[Guard]:
        return list(map(Guard, self._worth_guarding))
