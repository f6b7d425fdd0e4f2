"""What tracing is given, and what it writes down."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

Loader: TypeAlias = Callable[[list[tuple[str, Tensor]]], object]


class Source(NamedTuple):
    """An owner's whole tensor."""

    shape: tuple[int, ...]
    dtype: str


class Write(NamedTuple):
    """Elements within the span of one target. The offset, from its first element, and the strides are in bytes."""

    target: int
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    dtype: str
    itemsize: int


class Load(NamedTuple):
    """A strided copy, which gives `source.to(via).to(to.dtype)`.

    The offset and strides count elements of the owner's tensor, taken as row-major. The shape is that of `to`.
    """

    key: str
    offset: int
    strides: tuple[int, ...]
    via: str
    to: Write


class Step(NamedTuple):
    """Something other than a load that the loader did, and the parts of the targets that it touched."""

    reads: list[Write]
    writes: list[Write]
    signature: object = None
    """Equal in two dry runs if both did the same to the same operands."""
    constant: Tensor | None = None
    """What it wrote, if that is always the same. It broadcasts to the step's one write."""


Event: TypeAlias = Load | Step


class Stop(BaseException):
    """Ends a run that cannot be followed further. It passes through a loader's `except Exception`."""
