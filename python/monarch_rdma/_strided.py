"""Finds the elements of a torch tensor or numpy array of any shape."""

from __future__ import annotations

import functools
import operator
import sys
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


def index_list(index: Any, size: int) -> list[int]:
    """Checks a list, range, array or tensor of indexes, of which negative ones count from the end."""
    try:
        listed = index.tolist() if hasattr(index, "tolist") else list(index)
        if not isinstance(listed, list) or bool in (types := set(map(type, listed))):
            raise TypeError
        numbers = listed if types == {int} else list(map(operator.index, listed))
    except TypeError:
        raise ValueError("an index is a flat list of integers, and not a mask or a single number") from None
    lowest, highest = min(numbers, default=0), max(numbers, default=-1)
    if lowest < -size or highest >= size:
        raise ValueError(f"index {lowest if lowest < -size else highest} is out of range for a dimension of {size}")
    return [i + size if i < 0 else i for i in numbers] if lowest < 0 else numbers
