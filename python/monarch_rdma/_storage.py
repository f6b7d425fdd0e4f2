"""Watches torch storages, which torch frees even while they are referenced.

`resize_`, an `out=` that grows, and `share_memory_()`, which any multiprocessing queue calls,
all move a storage to new memory. A `Guard` makes them raise instead, and leaves no mark once
it has gone. It rests on private parts of torch, and does what this torch allows.
"""

from __future__ import annotations

import os
import sys
import weakref
from _thread import RLock
from typing import Any, NoReturn

from . import _runtime
from ._backing import Backing, backing_of_export
from ._gpu import ordinal_of

_SHARING = ("_share_fd_cpu_", "_share_filename_cpu_")
_lock = RLock()  # reentrant for finalizers, whose worst is to leave a storage unguarded


def _refuse(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "cannot resize this tensor or move it to shared memory while monarch_rdma is using its memory: "
        "drop its RDMABuffer and wait for its transfers first, or use a clone"
    )


class Watcher:
    """Lives in a storage's `__dict__` as its `resize_`, for as long as there is a reason to."""

    __slots__ = ("backing", "guards", "real", "storage")

    def __init__(self, storage: Any) -> None:
        self.storage = storage  # a weak reference, which costs 80 bytes, once this may outlast its guards
        self.guards = 0
        self.real: Any = None  # owns the allocation while the storage only points at it
        self.backing: Backing | None = None

    def __call__(self, size: int) -> Any:
        storage: Any = self.storage() if isinstance(self.storage, weakref.ref) else self.storage
        if self.guards:
            return storage if size == storage.nbytes() else _refuse()
        self.backing = None  # even the same address will have new pages
        return type(storage).resize_(storage, size)


def _watcher(storage: Any) -> Watcher | None:
    """None if some other library has replaced `resize_`."""
    attributes = storage.__dict__
    found = attributes.get("resize_") or attributes.setdefault("resize_", Watcher(storage))
    return found if type(found) is Watcher else None


def backing_of(storage: Any) -> int:
    """The id of the present allocation behind a result of `locate`, or zero."""
    if type(storage) is memoryview:
        return backing_of_export(storage) if _runtime.has_nic else 0
    if (gpu := ordinal_of(storage) if _runtime.gpus else -1) >= 0:  # Go has to be told of that, come what may
        watcher = _watcher(storage) or storage.__dict__.setdefault("_monarch_rdma", Watcher(storage))
    elif not (_runtime.has_nic and (watcher := _watcher(storage))):
        return 0
    address, size, backing = storage.data_ptr(), storage.nbytes(), watcher.backing
    if backing is None or not backing.describes(address, size):
        watcher.storage = weakref.ref(storage)
        watcher.backing = backing = Backing(address, size, gpu)
    return backing.id


class Guard:
    """Keeps a storage alive, and where it is."""

    __slots__ = ("_storage", "_watcher")

    def __init__(self, storage: Any) -> None:
        self._storage, self._watcher = storage, None
        with _lock:
            if not (watcher := _watcher(storage)):
                return
            self._watcher = watcher
            watcher.guards += 1
            if watcher.guards > 1 or storage.is_shared():  # as one on a GPU says it is
                return
            storage._share_fd_cpu_ = storage._share_filename_cpu_ = _refuse
            if storage.resizable() and hasattr(storage, "_swap_data_ptr_") and not _pinned(storage):
                # Trade places with a storage that points at the same bytes and cannot be resized,
                # which is what stops torch's C++.
                make = sys.modules["torch"]._C._construct_storage_from_data_pointer
                watcher.real = make(storage.data_ptr(), storage.device, storage.nbytes())
                storage._swap_data_ptr_(watcher.real)

    def __del__(self) -> None:
        storage, watcher = self._storage, self._watcher
        if watcher is None:
            return
        with _lock:
            watcher.guards -= 1
            if watcher.guards:
                return
            real, watcher.real = watcher.real, None
            # It is resizable only if the swap happened, which Ctrl-C may have prevented.
            if real is not None and real.resizable() and real.data_ptr() == storage.data_ptr():
                storage._swap_data_ptr_(real)
            for name in _SHARING if watcher.backing else (*_SHARING, "resize_"):
                storage.__dict__.pop(name, None)


def _pinned(storage: Any) -> bool:
    """torch's allocator of pinned memory has to recognise its own."""
    return bool(sys.modules["torch"].cuda.is_initialized() and storage.is_pinned())


def guard(memory: Any) -> object:
    """What to hold so that the result of `locate` stays valid. An export already does that."""
    return memory if type(memory) is memoryview else Guard(memory)


def _new_lock() -> None:
    global _lock
    _lock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
