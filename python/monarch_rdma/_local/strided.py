"""Finds the elements of a tensor of any shape, from any library."""

import functools
from typing import Any, NamedTuple, TypeAlias

from .. import _native, _runtime, _stdlib
from .._errors import UnsupportedTypeError
from .._native import imported
from .dtypes import dtype_name
from .flat import Location, check_tensor, storage_of
from .gpu import HOST, await_stream, ordinal_of
from .guard import guard
from .kinds import is_exporter, is_instance, is_numpy, is_torch
from .sharded import check_dims, part_of

_DLPACK_CPU = 1

Place: TypeAlias = object
"""Equal for tensors that are tied: the same elements of the same memory."""


class Layout(NamedTuple):
    """Where a tensor's elements lie within its span, in bytes. The fields are those of `array` in bindings/."""

    dtype: str
    itemsize: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    numpy: bool
    whole: tuple[int, ...] | None
    origin: tuple[int, ...] | None


class Strided(NamedTuple):
    span: Location
    """From its lowest element to its highest."""
    layout: Layout
    tensor: Any
    """The torch tensor or numpy array that has those elements."""
    immutable: bool

    @property
    def place(self) -> Place:
        return self.span[0], self.layout


def describe(tensor: Any, writable: bool) -> Strided:
    if usual := _native.hot.locate_strided(tensor):
        return Strided(usual, _torch_layout(tensor.dtype, tensor.shape, tensor.stride()), tensor, False)
    local, whole, origin = part_of(tensor)
    immutable = False
    if is_exporter(local):
        local, immutable = _import_dlpack(local), _is_jax(local)
    if is_torch(local):
        check_tensor(local)
        itemsize, shape = local.element_size(), tuple(local.shape)
        strides = tuple([stride * itemsize for stride in local.stride()])
        below, size = _extent(shape, strides, itemsize)
        span = storage_of(local, size)
    elif is_numpy(local):
        itemsize, shape, strides = local.itemsize, local.shape, local.strides
        below, size = _extent(shape, strides, itemsize)
        export, address = _export(local), local.__array_interface__["data"][0] - below
        if (partial := _hides_fields(local)) and writable:
            raise ValueError("cannot fill some fields of an array without the others: give each field by itself")
        span, immutable = (address, size, export, address), immutable or partial or not local.flags.writeable
    else:
        raise UnsupportedTypeError(f"expected a torch.Tensor or a numpy.ndarray, not {type(local).__name__}")
    if writable and immutable:
        raise ValueError(f"the destination, an {type(tensor).__name__}, is read-only")
    layout = Layout(dtype_name(local.dtype), itemsize, below, shape, strides, is_numpy(local), whole, origin)
    return Strided(span, layout, local, immutable)


def place_of(tensor: Any) -> Place | None:
    """It is None for a tensor that cannot be transferred."""
    try:
        return describe(tensor, False).place
    except ValueError:
        return None


@functools.lru_cache(1024)
def _torch_layout(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    check_dims(len(shape))
    in_bytes = tuple([stride * dtype.itemsize for stride in strides])
    return Layout(dtype_name(dtype), dtype.itemsize, 0, tuple(shape), in_bytes, False, None, None)


def written_by(tensor: Any, local: Strided) -> list[Any]:
    """The torch tensors whose version counters a read into a tensor has to bump."""
    if local.layout.numpy:
        return []
    return [local.tensor, tensor] if tensor is not local.tensor and is_torch(tensor) else [local.tensor]


@functools.lru_cache(1024)
def as_document(layout: Layout) -> str:
    return _stdlib.json.dumps(layout._asdict())


def expose(local: Strided, readonly: bool, immutable: bool = False) -> str:
    """Returns the tensor's handle, in base64. Its memory is kept until that is dropped."""
    core = _runtime.core or _runtime.start()
    address, size, keeper, _ = local.span
    if (gpu := ordinal_of(keeper) if _runtime.gpus else HOST) != HOST:
        await_stream(gpu)
    guarded, layout = guard(keeper, address, size, local.tensor), as_document(local.layout)
    buffer_id, handle = core.ExposeTensor(address, size, gpu, readonly, immutable or local.immutable, layout)
    _runtime.exposed[buffer_id] = guarded
    return handle


def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """How far a tensor reaches below its first element, and its size from there."""
    if 0 in shape:
        return 0, 0
    below = above = 0
    for n, stride in zip(shape, strides, strict=True):
        if stride < 0:
            below -= (n - 1) * stride
        else:
            above += (n - 1) * stride
    return below, below + above + itemsize


def _export(array: Any) -> memoryview:
    if array.dtype.hasobject or not array.itemsize:
        raise ValueError(f"cannot transfer an array of dtype {array.dtype}: use a view of it as plain numbers")
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise ValueError("cannot transfer a masked array, whose mask would be left behind: use its data and its mask")
    if array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc":
        _native.hot.use_numpy(imported("numpy").ndarray)
        return memoryview(array)
    return memoryview(array.view(f"V{array.itemsize}"))  # the buffer protocol has no names for most other dtypes


def _hides_fields(array: Any) -> bool:
    """Whether it is a view such as `records[["a", "c"]]`, whose padding is the other fields."""
    names = array.dtype.names
    if not names or not is_numpy(array.base) or array.base.itemsize != array.itemsize:
        return False
    return set(names) < set(array.base.dtype.names or ())


def _is_jax(exporter: Any) -> bool:
    return is_instance(exporter, "jax", "Array")


def _import_dlpack(exporter: Any) -> Any:
    """An array or tensor over the same memory. numpy's DLPack knows neither GPUs nor bfloat16."""
    problem = None
    for library in ("numpy", "torch"):
        try:
            if _is_jax(exporter) and exporter.__dlpack_device__()[0] == _DLPACK_CPU:
                return _native.import_late("numpy").asarray(exporter)  # which needs no torch for bfloat16
            return _native.import_late(library).from_dlpack(exporter)
        except Exception as error:
            problem = error if problem is None or not isinstance(error, ImportError) else problem
    raise ValueError(f"cannot take a {type(exporter).__name__} through DLPack: {problem}")
