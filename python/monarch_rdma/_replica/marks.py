"""Tells whether a tensor still lies where it did, without keeping it alive."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

from .._local.guard import Watcher, backing_of, pages_of
from .._local.kinds import is_numpy
from .._local.strided import Layout, Strided, describe

_unregistered = itertools.count(-1, -1)  # Go's ids are positive


class Mark(NamedTuple):
    address: int
    layout: Layout
    allocation: object
    """New memory often has an old address."""


class Found(NamedTuple):
    """A tensor as it lies now."""

    tensor: Any
    local: Strided

    @property
    def keeper(self) -> Any:
        return self.local.span[2]

    def mark(self) -> Mark:
        address, size, keeper, _ = self.local.span
        return Mark(address, self.local.layout, allocation_of(keeper)) if size else Mark(0, self.local.layout, None)


def find(tensors: dict[str, Any], problems: dict[str, str]) -> dict[str, Found]:
    """Those that can be filled. The others get a problem."""
    found = {}
    for key, tensor in tensors.items():
        try:
            found[key] = Found(tensor, describe(tensor, True))
        except ValueError as error:
            problems[key] = str(error)
    return found


class _Unregistered:
    """Is a watcher's backing where no device needs a real one, so that a resize shows by taking it away."""

    __slots__ = ("id",)
    remappable = False

    def __init__(self) -> None:
        self.id = next(_unregistered)

    def describes(self, address: int, size: int) -> bool:
        return False


def allocation_of(keeper: Any) -> object:
    """Equal for as long as a keeper has the same memory. A storage that is freed and refilled has other memory,
    and so has one whose allocator has slept.
    """
    if type(keeper) is memoryview:
        array: Any = keeper.obj
        while is_numpy(array.base):
            array = array.base
        return _identity(array)
    backing, attributes = backing_of(keeper), keeper.__dict__
    watcher = attributes.get("resize_") or attributes.setdefault("resize_", Watcher())
    if type(watcher) is not Watcher:  # another library has replaced resize_
        return backing, _identity(keeper), pages_of(keeper)
    if (present := watcher.backing) is None:
        watcher.storage = weakref.ref(keeper)
        watcher.backing = present = _Unregistered()
    return (present.id, present.pages()) if present.remappable else present.id


def _identity(keeper: Any) -> object:
    """An object has one plain weak reference. Its id comes first, since references compare by their objects."""
    reference = weakref.ref(keeper)
    return id(reference), reference
