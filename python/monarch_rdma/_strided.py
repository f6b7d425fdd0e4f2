"""Finds the elements of a torch tensor or numpy array of any shape."""

from __future__ import annotations

import functools
import struct
import sys
from array import array as packed
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._errors import UnsupportedTypeError
from ._memory import Location, check_tensor, is_instance, storage_of


class Strided(NamedTuple):
    """A local tensor. Strides and offsets are in bytes."""

    span: Location
    """From its lowest element to its highest."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    """A name that torch and numpy share where they can, such as "float32"."""
    itemsize: int
    library: str


def describe(tensor: Any, writable: bool) -> Strided:
    if is_instance(tensor, "torch", "Tensor"):
        return _describe_tensor(tensor)
    if is_instance(tensor, "numpy", "ndarray"):
        return _describe_array(tensor, writable)
    raise UnsupportedTypeError(f"expected a torch.Tensor or a numpy.ndarray, not {type(tensor).__name__}")


@functools.cache
def dtype_name(dtype: Any) -> str:
    if not is_instance(dtype, "numpy", "dtype"):
        return str(dtype).removeprefix("torch.")
    return str(dtype.name if dtype.isnative and dtype.kind in "biufc" else dtype.str)


def dtype_named(name: str, library: str) -> Any:
    __import__(library)
    return getattr(sys.modules["torch"], name) if library == "torch" else sys.modules["numpy"].dtype(name)


def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """How far a tensor reaches below its first element, and its size from there."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + itemsize


def _describe_tensor(tensor: Any) -> Strided:
    check_tensor(tensor)
    itemsize, shape = tensor.element_size(), tuple(tensor.shape)
    strides = tuple(stride * itemsize for stride in tensor.stride())
    span = storage_of(tensor, extent(shape, strides, itemsize)[1])
    return Strided(span, 0, shape, strides, dtype_name(tensor.dtype), itemsize, "torch")


def _describe_array(array: Any, writable: bool) -> Strided:
    if array.dtype.hasobject or array.dtype.kind not in "biufcmMSU" or not array.itemsize:
        raise ValueError(f"cannot transfer an array of dtype {array.dtype}: use a view of it as plain numbers")
    if writable and not array.flags.writeable:
        raise ValueError("the destination, an ndarray, is read-only")
    below, size = extent(array.shape, array.strides, array.itemsize)
    address = array.__array_interface__["data"][0] - below
    export = memoryview(array.view("i8") if array.dtype.kind in "mM" else array)  # times cannot be exported
    span = address, size, export, address
    return Strided(span, below, array.shape, array.strides, dtype_name(array.dtype), array.itemsize, "numpy")


def index_list(index: Any) -> Sequence[int]:
    """Takes a list, range, array or tensor of indexes, and gives 64-bit numbers that `pack` only has to copy."""
    try:
        listed = index.tolist() if hasattr(index, "tolist") else list(index)
        if not isinstance(listed, list) or (listed and _is_bool(listed[0])):
            raise TypeError
        return packed("q", struct.Struct(f"{len(listed)}q").pack(*listed))
    except (TypeError, struct.error):
        raise ValueError("an index is a flat list of 64-bit integers, and not a mask or a single number") from None


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or (hasattr(value, "dtype") and dtype_name(value.dtype) == "bool")


def from_start(indexes: Sequence[int], size: int) -> list[int]:
    """Checks indexes, of which negative ones count from the end. Go does so itself for a whole dimension."""
    for index in indexes:
        if not -size <= index < size:
            raise ValueError(f"index {index} is out of range for a dimension of size {size}")
    return [index % size for index in indexes]
