"""Names allocations for Go, so that an RDMA device registers each only once."""

from __future__ import annotations

import weakref
from typing import Any

from . import _runtime
from ._errors import checked
from ._memory import is_instance


class Backing:
    """The identity of one allocation. Its registrations end with this object."""

    __slots__ = ("_core", "_extent", "id")

    def __init__(self, address: int, size: int, gpu: int = -1) -> None:
        self._core, self._extent = _runtime.core or _runtime.start(), (address, size)
        self.id = checked(self._core, self._core.NewBacking(address, size, gpu))

    def describes(self, address: int, size: int) -> bool:
        return self._extent == (address, size) and self._core is _runtime.core

    def __del__(self, runtime: Any = _runtime) -> None:
        if getattr(self, "id", 0) and self._core is runtime.core:
            self._core.ReleaseBacking(self.id)


_arrays: dict[int, tuple[Backing, weakref.ref[Any]]] = {}


def backing_of_export(view: memoryview) -> int:
    """The id of the numpy array that owns a view's memory, or zero.

    Other exporters can get new pages unseen. numpy will not resize an array that has a weak reference.
    """
    array: Any = view.obj
    if not is_instance(array, "numpy", "ndarray"):
        return 0
    while is_instance(array.base, "numpy", "ndarray"):
        array = array.base
    if not array.flags.owndata:
        return 0
    key, address = id(array), array.__array_interface__["data"][0]
    known = _arrays.get(key)
    if known is None or not known[0].describes(address, array.nbytes):
        forget = _arrays.pop
        _arrays[key] = known = Backing(address, array.nbytes), weakref.ref(array, lambda _: forget(key, None))
    return known[0].id
