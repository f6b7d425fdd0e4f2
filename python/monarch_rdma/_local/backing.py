"""Names allocations for Go, so that an RDMA device registers each only once."""

from __future__ import annotations

import weakref
from typing import Any

from .. import _runtime
from .gpu import HOST
from .kinds import is_numpy

UNMAPPED = -1  # as cuda.Unmapped


class Backing(_runtime.GoObject):
    """The identity of one allocation. Its registrations end with this object."""

    __slots__ = ("_extent", "_gpu", "remappable")

    def __init__(self, address: int, size: int, gpu: int = HOST) -> None:
        core = _runtime.core or _runtime.start()
        super().__init__(core, core.NewBacking(address, size, gpu))
        self._extent, self._gpu = (address, size), gpu
        self.remappable = gpu != HOST and self.pages() != 0
        """Whether its allocator can replace its pages, as vLLM's sleep mode does."""

    def pages(self) -> int:
        """For remappable memory, a number that changes with its pages, or UNMAPPED."""
        return self.core.Pages(*self._extent, self._gpu)

    def describes(self, address: int, size: int) -> bool:
        return self._extent == (address, size) and self.core is _runtime.core


_arrays: dict[int, tuple[Backing, weakref.ref[Any]]] = {}


def backing_of_export(view: memoryview) -> int:
    """The id of the numpy array that owns a view's memory, or zero.

    Other exporters can get new pages unseen. numpy will not resize an array that has a weak reference.
    """
    array: Any = view.obj
    if not is_numpy(array):
        return 0
    while is_numpy(array.base):
        array = array.base
    if not array.flags.owndata:
        return 0
    key, address = id(array), array.__array_interface__["data"][0]
    known = _arrays.get(key)
    if known is None or not known[0].describes(address, array.nbytes):
        forget = _arrays.pop
        _arrays[key] = known = Backing(address, array.nbytes), weakref.ref(array, lambda _: forget(key, None))
    return known[0].id
