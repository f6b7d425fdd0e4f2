"""Tells whether a tensor is still the one that was filled, without keeping it alive."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from .._local.guard import backing_of
from .._local.kinds import is_numpy
from .._local.strided import Layout, Strided, describe, written_by


class Mark(NamedTuple):
    address: int
    layout: Layout
    allocation: weakref.ref[Any]
    """New memory often has an old address."""
    backing: int
    counters: tuple[int, ...]
    """torch's version counters. Arrays and inference tensors have none."""

    def lies_as(self, other: Mark) -> bool:
        same_place = self.address == other.address and self.layout == other.layout and self.backing == other.backing
        return same_place and (not self.address or self.allocation() is other.allocation() is not None)

    def is_as(self, other: Mark) -> bool:
        return self.counters == other.counters and self.lies_as(other)


class Found(NamedTuple):
    """A tensor as it lies now."""

    tensor: Any
    local: Strided

    def mark(self) -> Mark:
        address, size, keeper, _ = self.local.span
        if self.local.layout.numpy:
            keeper = self.local.tensor
            while is_numpy(keeper.base):
                keeper = keeper.base
        # A storage that is freed and given memory again keeps its identity, but not its backing.
        return Mark(
            address if size else 0,
            self.local.layout,
            weakref.ref(keeper),
            backing_of(self.local.span[2]),
            self.counters(),
        )

    def counters(self) -> tuple[int, ...]:
        return tuple([tensor._version for tensor in self.written() if not tensor.is_inference()])

    def written(self) -> list[Any]:
        return written_by(self.tensor, self.local)


def find(tensors: dict[str, Any], problems: dict[str, str]) -> dict[str, Found]:
    """Those that can be filled. The others get a problem."""
    found = {}
    for key, tensor in tensors.items():
        try:
            found[key] = Found(tensor, describe(tensor, True))
        except ValueError as error:
            problems[key] = str(error)
    return found


def marks_of(found: dict[str, Found]) -> dict[str, Mark]:
    return {key: one.mark() for key, one in found.items()}


def all_lie_as(a: dict[str, Mark], b: dict[str, Mark]) -> bool:
    return list(a) == list(b) and all(mark.lies_as(b[key]) for key, mark in a.items())


def all_are_as(a: dict[str, Mark], b: dict[str, Mark]) -> bool:
    return list(a) == list(b) and all(mark.is_as(b[key]) for key, mark in a.items())
