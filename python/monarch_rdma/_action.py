"""Batches of reads and writes."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from . import _batch
from ._buffer import RDMABuffer
from ._errors import UnsupportedTypeError
from ._future import Future
from ._handle import as_bytes
from ._inbox import RDMAInbox
from ._local.flat import LocalMemory, locate
from ._local.kinds import is_instance, is_torch
from ._signal import RDMASignal
from ._tensor import TensorBuffer


class RDMAAction(_batch.Batch):
    """Reads and writes, on any owners, that run together and in no order.

    An operation whose local memory would race with another's is refused as it is added.
    An action keeps its local memory alive, and can be submitted any number of times.

        action = RDMAAction()
        for tensor, buffer in zip(tensors, buffers):
            action.read_remote(tensor, buffer)
        action.submit().get()
    """

    __slots__ = ()

    # `read_remote` and `write_remote` are in action.c, which leaves to these all but a flat tensor and an RDMABuffer.

    def _read_remote(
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
        return self._add_copy(True, src, dst, dim, dst_index, src_index)

    def _write_remote(
        self,
        dst: RDMABuffer | TensorBuffer,
        src: LocalMemory,
        *,
        dim: int = 0,
        dst_index: Any = None,
        src_index: Any = None,
    ) -> RDMAAction:
        """The reverse of `read_remote`."""
        return self._add_copy(False, dst, src, dim, src_index, dst_index)

    if TYPE_CHECKING:
        read_remote, write_remote = _read_remote, _write_remote

    def fetch_add(self, src: RDMABuffer | TensorBuffer, dst: LocalMemory, add: int) -> RDMAAction:
        """Adds an atomic addition to the first 8 bytes of `src`. Their old value goes to the start of `dst`."""
        return self._add_atomic(src, dst, False, add, 0)

    def compare_and_swap(self, src: RDMABuffer | TensorBuffer, dst: LocalMemory, compare: int, swap: int) -> RDMAAction:
        """`fetch_add` for an atomic that stores `swap` if the old value is `compare`."""
        return self._add_atomic(src, dst, True, swap, compare)

    def signal(self, signal: RDMASignal, add: int = 1) -> RDMAAction:
        """Adds to a signal after every other operation has landed, and not at all if one fails."""
        if not isinstance(signal, RDMASignal):
            raise UnsupportedTypeError(f"expected an RDMASignal, not {type(signal).__name__}")
        _batch.add(self, ("AddSignal", _word(add)), signal.to_bytes(), (0, 0, memoryview(b""), 0))
        return self

    def notify(self, inbox: RDMAInbox, message: bytes | bytearray | memoryview) -> RDMAAction:
        """Delivers a copy of up to 64 KiB after all else has landed, signals included, and not at all if any fails.

        This process's messages reach an inbox in the order of their submits. If it is full, the submit waits for room.
        """
        if not isinstance(inbox, RDMAInbox):
            raise UnsupportedTypeError(f"expected an RDMAInbox, not {type(inbox).__name__}")
        if not isinstance(message, (bytes, bytearray, memoryview)):
            raise UnsupportedTypeError(f"a message is bytes, not {type(message).__name__}")
        _batch.add(self, ("AddNotify", as_bytes(message)), inbox.to_bytes(), (0, 0, memoryview(b""), 0))
        return self

    def submit(self, *, timeout: float = 60) -> Future[None]:
        """Starts the operations added so far, after any earlier submit has ended."""
        return _batch.submit(self, timeout)

    def _add_copy(self, read: bool, remote: object, local: Any, dim: int, ours: Any, theirs: Any) -> RDMAAction:
        indexes = None if ours is None and theirs is None else (dim, ours, theirs)
        if isinstance(remote, TensorBuffer):
            _batch.add_tensor(self, read, remote.to_bytes(), local, indexes)
        elif not isinstance(remote, RDMABuffer):
            raise _not_remote(remote)
        elif indexes:
            raise ValueError("index lists need a TensorBuffer: an RDMABuffer has no dimensions")
        else:
            _batch.add(self, read, remote.to_bytes(), locate(local, read), local if read and is_torch(local) else None)
        return self

    def _add_atomic(self, remote: object, local: Any, swaps: bool, operand: int, compare: int) -> RDMAAction:
        if not isinstance(remote, (RDMABuffer, TensorBuffer)):
            raise _not_remote(remote)
        written = local if is_torch(local) else None
        if getattr(local, "ndim", 1) == 0 and hasattr(local, "reshape") and not is_instance(local, "numpy", "generic"):
            local = local.reshape(1)
        how = "AddAtomic", swaps, _word(operand), _word(compare)
        _batch.add(self, how, remote.to_bytes(), locate(local, True), written)
        return self

    def __reduce__(self) -> str:
        raise TypeError("an RDMAAction refers to this process's memory, and cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"<RDMAAction of {self._count} operations>"


def _not_remote(remote: object) -> UnsupportedTypeError:
    return UnsupportedTypeError(f"the remote side must be an RDMABuffer or a TensorBuffer, not {type(remote).__name__}")


def _word(value: int) -> int:
    """Takes signed and unsigned 64-bit numbers alike."""
    if not hasattr(value, "__index__") or not -(2**63) <= operator.index(value) < 2**64:
        raise ValueError(f"{value!r} is not a 64-bit integer")
    return (operator.index(value) + 2**63) % 2**64 - 2**63
