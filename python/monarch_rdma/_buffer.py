"""The handle to exposed memory."""

from __future__ import annotations

import operator
from typing import Any

from . import _native, _runtime
from ._backend import get_rdma_backend
from ._errors import UnsupportedTypeError
from ._future import Future, begin, keep, may_skip_ticket
from ._handle import Handle, as_bytes
from ._local.flat import LocalMemory, locate, mark_written
from ._local.gpu import HOST, await_stream, current_stream, ordinal_of
from ._local.guard import backing_of, guard
from ._native import from_base64, hot


class RDMABuffer(hot.Buffer, Handle):
    """Memory that any process with this handle can read and write.

    `data` is a 1-D contiguous tensor, memoryview or other object with the buffer protocol.
    It is exposed in place, and kept alive until `drop()`. With `readonly=True`, holders can
    neither write nor drop.

        with RDMABuffer(tensor.view(-1)) as buffer:
            queue.put(buffer)  # the other side calls buffer.read_into(its_tensor).get()
            ...
    """

    __slots__ = ("__weakref__", "_forks", "_size")
    _kinds = ("buffer", "signal")

    def __init__(self, data: LocalMemory, *, readonly: bool = False) -> None:
        core = _runtime.core or _runtime.start()
        address, size, keeper, _ = locate(data, False)
        if size:
            _runtime.check_backend(core)
        if (gpu := ordinal_of(keeper) if _runtime.gpus else HOST) != HOST:
            await_stream(gpu)
        guarded, immutable = guard(keeper, address, size, data), type(keeper) is memoryview and keeper.readonly
        buffer_id, handle = core.Expose(address, size, gpu, bool(readonly), immutable)
        _runtime.exposed[buffer_id] = guarded
        self._handle, self._size, self._forks = from_base64(handle), size, _runtime.forks

    def _set(self, handle: bytes) -> None:
        self._handle, self._size, self._forks = handle, _native.load().Size(handle), _runtime.forks

    def size(self) -> int:
        """The buffer's length in bytes."""
        return self._size

    @property
    def backend(self) -> str:
        """What `get_rdma_backend()` returns: the transport between hosts."""
        return get_rdma_backend()

    # `read_into` and `write_from` are in buffer.c, which leaves to these whatever it cannot do at once.

    def _read_into(self, dst: LocalMemory, *, timeout: float = 60) -> Future[None]:
        return self._transfer(True, dst, timeout)

    def _write_from(self, src: LocalMemory, *, timeout: float = 60) -> Future[None]:
        return self._transfer(False, src, timeout)

    def _transfer(self, read: bool, local: LocalMemory, timeout: float) -> Future[None]:
        core = _runtime.core or _runtime.start()
        tried = hot.locate_flat(local)  # buffer.c has tried the tensors that it knows
        address, size, keeper, _ = tried or locate(local, read)
        gpu = ordinal_of(keeper) if _runtime.gpus else HOST
        future: Future[None]
        if (
            not tried
            and gpu == HOST
            and may_skip_ticket(timeout)
            and (moved := core.Try(read, False, self._handle, address, size))
        ):
            future = Future()
            future._size = moved - 1
        else:
            stream = 0 if gpu == HOST else current_stream(gpu).cuda_stream
            arguments = read, self._handle, address, size, backing_of(keeper), gpu, stream
            future = begin(core.Transfer, timeout, arguments, keeper, None, "read" if read else "write")
        if type(keeper) is not memoryview:
            keep(future, guard, keeper, address, size)
            if read:
                mark_written((local,))
        return future

    def __getitem__(self, key: slice) -> RDMABuffer:
        """A handle to a range of bytes, which shares this buffer's life and permission."""
        if not isinstance(key, slice):
            raise UnsupportedTypeError(f"index an RDMABuffer with a slice of bytes, not {type(key).__name__}")
        if key.step not in (None, 1):
            raise ValueError(f"a slice of an RDMABuffer is contiguous, and cannot have step {key.step!r}")
        start, stop = self._bound(key.start, 0), self._bound(key.stop, self._size)
        view, handle = RDMABuffer.__new__(RDMABuffer), _native.load().Slice(self._handle, start, stop)
        view._handle, view._size, view._forks = from_base64(handle), stop - start, _runtime.forks
        return view

    def _bound(self, index: Any, default: int) -> int:
        bound = default if index is None else operator.index(index)
        if abs(bound) > self._size:
            raise ValueError(f"{bound} is out of range for a buffer of {self._size} bytes")
        return bound + self._size if bound < 0 else bound

    def __getstate__(self) -> bytes:
        return self._handle

    def __setstate__(self, data: bytes | bytearray | memoryview) -> None:
        self._set(as_bytes(data))

    def __repr__(self) -> str:
        return f"<RDMABuffer of {self._size} bytes on {self.owner}>"
