"""The handle to exposed memory."""

from __future__ import annotations

import operator
import warnings
from sys import modules
from typing import Any

from . import _native, _runtime
from ._backend import get_rdma_backend
from ._errors import RDMATcpFallbackWarning, UnsupportedTypeError, checked, checked_text
from ._future import TIMES, Future, begin
from ._gpu import current_stream, ordinal_of
from ._memory import LocalMemory, Location, locate
from ._storage import backing_of, guard

_CONNECT_TIMEOUT = 60
_warned = False


class RDMABuffer:
    """Memory that any process with this handle can read and write.

    `data` is a 1-D contiguous tensor, memoryview or other object with the buffer protocol.
    It is exposed in place, and kept alive until `drop()`. With `readonly=True`, holders can
    neither write nor drop.

        with RDMABuffer(tensor.view(-1)) as buffer:
            queue.put(buffer)  # the other side calls buffer.read_into(its_tensor).get()
            ...
    """

    __slots__ = ("__weakref__", "_forks", "_handle", "_size")

    def __init__(self, data: LocalMemory, *, readonly: bool = False) -> None:
        _runtime.core or _runtime.start()  # so that a missing module is the first thing reported
        self._expose(locate(data, False), readonly, immutable=False, stacklevel=3)

    def _expose(self, location: Location, readonly: bool, immutable: bool, stacklevel: int) -> None:
        global _warned
        core = _runtime.core or _runtime.start()
        address, size, memory, _ = location
        if not _warned and size and core.Backend() == "tcp":
            warnings.warn(
                "no RDMA device is in use, so transfers to other hosts will go by TCP "
                "(those within this host do not need one)",
                RDMATcpFallbackWarning,
                stacklevel=stacklevel,
            )
            _warned = True
        immutable = immutable or (isinstance(memory, memoryview) and memory.readonly)
        if (gpu := ordinal_of(memory) if _runtime.gpus else -1) >= 0:
            current_stream(gpu).synchronize()
        guarded = guard(memory)
        buffer_id, handle = checked_text(core, core.Expose(address, size, gpu, bool(readonly), immutable)).split()
        _runtime.exposed[buffer_id] = guarded
        self._set(bytes.fromhex(handle), size)

    def _set(self, handle: bytes, size: int) -> None:
        self._handle, self._size, self._forks = handle, size, _runtime.forks

    def size(self) -> int:
        """The buffer's length in bytes."""
        return self._size

    @property
    def backend(self) -> str:
        """What `get_rdma_backend()` returns: the transport between hosts."""
        return get_rdma_backend()

    @property
    def owner(self) -> str:
        """The owning process, as `host:pid:instance`."""
        core = _native.load()
        return checked_text(core, core.Owner(id(self._handle)))[1:]

    @property
    def transport(self) -> str:
        """The route from this process: "memory", "ibverbs" or "tcp". Connects if it must."""
        core = _runtime.core or _runtime.start()
        connecting: Future[None] = begin(core, core.Connect, _CONNECT_TIMEOUT, (id(self._handle),))
        connecting.get()
        return checked_text(core, core.WaitTransport(id(self._handle), _CONNECT_TIMEOUT))

    def read_into(self, dst: LocalMemory, *, timeout: float = 60) -> Future[None]:
        """Starts copying the buffer into the first `size()` bytes of `dst`."""
        return self._transfer(True, dst, timeout)

    def write_from(self, src: LocalMemory, *, timeout: float = 60) -> Future[None]:
        """Starts copying `src` to the start of the buffer."""
        return self._transfer(False, src, timeout)

    def _transfer(self, read: bool, local: LocalMemory, timeout: float) -> Future[None]:
        core = _runtime.core or _runtime.start()
        address, size, memory, _ = location = locate(local, read)
        if _runtime.gpus and ordinal_of(memory) >= 0:
            from ._action import RDMAAction  # which knows how to wait for a stream

            return RDMAAction()._add(read, self._handle, location).submit(timeout=timeout)
        usual = type(timeout) in TIMES and timeout > 0 and "opentelemetry.sdk" not in modules
        if usual and core.Try(read, id(self._handle), address, size):
            return Future()
        arguments = id(self._handle), address, size, backing_of(memory) if _runtime.registers else 0
        future: Future[None] = begin(core, core.Read if read else core.Write, timeout, arguments, memory)
        if future._ticket:
            future._keep(guard(memory))
        return future

    def drop(self, *, timeout: float = 60) -> Future[None]:
        """Revokes the buffer, for every holder. Once this resolves, no transfer touches its memory."""
        core = _runtime.core or _runtime.start()
        buffer_id = checked_text(core, core.OwnID(id(self._handle)))

        def release() -> None:
            _runtime.exposed.pop(buffer_id, None)

        return begin(core, core.Drop, timeout, (id(self._handle),), None, release)

    def __getitem__(self, key: slice) -> RDMABuffer:
        """A handle to a range of bytes, which shares this buffer's life and permission."""
        if not isinstance(key, slice):
            raise UnsupportedTypeError(f"index an RDMABuffer with a slice of bytes, not {type(key).__name__}")
        if key.step not in (None, 1):
            raise ValueError(f"a slice of an RDMABuffer is contiguous, and cannot have step {key.step!r}")
        start, stop = self._bound(key.start, 0), self._bound(key.stop, self._size)
        core = _native.load()
        view = RDMABuffer.__new__(RDMABuffer)
        view._set(bytes.fromhex(checked_text(core, core.Slice(id(self._handle), start, stop))), stop - start)
        return view

    def _bound(self, index: Any, default: int) -> int:
        bound = default if index is None else operator.index(index)
        if abs(bound) > self._size:
            raise ValueError(f"{bound} is out of range for a buffer of {self._size} bytes")
        return bound + self._size if bound < 0 else bound

    def to_bytes(self) -> bytes:
        """The handle without pickle. Whoever has these bytes has the buffer's permission."""
        return self._handle

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> RDMABuffer:
        """The inverse of `to_bytes`, which also reads handles from Go. Connects nothing."""
        buffer = cls.__new__(cls)
        buffer.__setstate__(data)
        return buffer

    def __getstate__(self) -> bytes:
        return self._handle

    def __setstate__(self, data: bytes | bytearray | memoryview) -> None:
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise UnsupportedTypeError(f"a handle is bytes, not {type(data).__name__}")
        core, handle = _native.load(), memoryview(data).tobytes()
        self._set(handle, checked(core, core.Size(id(handle))))

    def __enter__(self) -> RDMABuffer:
        return self

    def __exit__(self, *_: object) -> None:
        if self._forks == _runtime.forks:
            self.drop().get()

    def __repr__(self) -> str:
        return f"<RDMABuffer of {self._size} bytes on {self.owner}>"
