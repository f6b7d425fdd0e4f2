"""Finds the bytes of a tensor or a buffer-protocol object."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from ._errors import UnsupportedTypeError
from ._gpu import open_gpu

if TYPE_CHECKING:
    import torch

LocalMemory: TypeAlias = Any
"""A 1-D contiguous tensor, or such an object with the buffer protocol."""

Location: TypeAlias = "tuple[int, int, torch.UntypedStorage | memoryview, int]"
"""An address, a size in bytes, the object that keeps them valid, and where that object starts."""

_tensor_types: set[type] = set()  # Tensor and Parameter, once one has been seen
_plain_dtypes: set[object] = set()  # those seen that can be neither quantized nor conjugated


def locate(data: LocalMemory, writable: bool) -> Location:
    if type(data) in _tensor_types:
        # The usual tensor, in as few calls as will do. Any doubt is for the full check.
        try:
            flat = data.ndim == 1 and data.is_contiguous()
            if flat and data.is_cpu and data.dtype in _plain_dtypes and not data.is_neg():
                storage = data.untyped_storage()
                address, size, base = data.data_ptr(), data.nbytes, storage.data_ptr()
                if base and address + size <= base + storage.nbytes():
                    return address, size, storage, base
        except RuntimeError:
            pass
        return _locate_tensor(data)
    if is_instance(data, "torch", "Tensor"):
        return _locate_tensor(data)
    return _locate_buffer(data, writable)


def is_plain(data: Any) -> bool:
    """Whether it is a contiguous tensor on the CPU, of a kind that has passed `check_tensor`. If not, it still may."""
    try:
        known = type(data) in _tensor_types and data.dtype in _plain_dtypes
        return (
            known and data.is_cpu and data.is_contiguous() and not (data.is_neg() or data.is_nested or data.is_mkldnn)
        )
    except RuntimeError:
        return False


def is_instance(data: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that is not to be imported here."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _locate_tensor(tensor: torch.Tensor) -> Location:
    check_tensor(tensor)
    if tensor.dim() != 1 or not tensor.is_contiguous():
        raise _not_flat("tensor", tuple(tensor.shape), tensor.stride(), "tensor.view(-1)")
    return storage_of(tensor, tensor.nbytes)


def storage_of(tensor: torch.Tensor, size: int) -> Location:
    """The `size` bytes from a tensor's first element."""
    try:
        # The storage, since a tensor lets go of it when its .data is assigned.
        storage = tensor.untyped_storage()
        address, base = tensor.data_ptr(), storage.data_ptr()
    except RuntimeError as error:
        raise ValueError(f"cannot transfer a {type(tensor).__name__} without storage of its own") from error
    if size and (not base or address + size > base + storage.nbytes()):
        raise ValueError(f"cannot transfer a {type(tensor).__name__} without storage for its {size} bytes")
    if tensor.is_cuda:
        open_gpu(tensor.device.index)
    return address, size, storage, base


def check_tensor(tensor: torch.Tensor) -> None:
    if problem := _obstacle(tensor):
        raise ValueError(f"cannot transfer {problem}")
    if tensor.dtype not in _plain_dtypes and not tensor.is_complex():
        torch = sys.modules["torch"]
        _tensor_types.update((torch.Tensor, torch.nn.Parameter))
        _plain_dtypes.add(tensor.dtype)


def _obstacle(tensor: torch.Tensor) -> str | None:
    """Why a tensor's bytes are not its values, or are out of reach."""
    import torch

    if tensor.layout != torch.strided or tensor.is_nested:
        return f"a sparse, nested or opaque tensor (layout {tensor.layout}): make it dense first"
    if tensor.is_meta:
        return "a meta tensor, which has no memory"
    if tensor.is_quantized:
        return "a quantized tensor, whose bytes are not its values: use int_repr() or dequantize()"
    if tensor.is_conj():
        return "a lazily conjugated tensor, whose bytes are not its values: use resolve_conj()"
    if tensor.is_neg():
        return "a lazily negated tensor, whose bytes are not its values: use resolve_neg()"
    if not tensor.is_cpu and (not tensor.is_cuda or torch.version.hip):
        return f"a tensor on {tensor.device}: of GPUs only NVIDIA's are supported, so use .cpu()"
    return None


def _locate_buffer(data: LocalMemory, writable: bool) -> Location:
    try:
        view = memoryview(data)  # our own, which holds the export whatever becomes of the caller's
    except TypeError:
        raise UnsupportedTypeError(
            f"expected a torch.Tensor, a memoryview or another object with the buffer protocol, "
            f"not {type(data).__name__}"
        ) from None
    try:
        if view.ndim != 1 or not view.c_contiguous:
            raise _not_flat("buffer", view.shape, view.strides, 'memoryview(data).cast("B")')
        if "O" in view.format and "O" in "".join(view.format.split(":")[::2]):  # field names aside
            raise ValueError("cannot transfer Python objects, whose bytes are pointers")
        if writable and view.readonly:
            raise ValueError(f"the destination, a {type(data).__name__}, is read-only")
    except ValueError:
        view.release()  # the traceback would hold the export
        raise
    address = address_of(view)
    return address, view.nbytes, view, address


def _not_flat(what: str, shape: object, strides: object, remedy: str) -> ValueError:
    return ValueError(
        f"expected a 1-D contiguous {what}, not one of shape {shape} and strides {strides}; "
        f"if it is contiguous, pass {remedy}, or else use TensorBuffer"
    )


def address_of(view: memoryview) -> int:
    import ctypes

    if not view.nbytes:
        return 0
    if not view.readonly:
        return ctypes.addressof(ctypes.c_char.from_buffer(view))
    export = (ctypes.c_void_p * 10)()  # a Py_buffer, which starts with the address
    ctypes.pythonapi["PyObject_GetBuffer"](ctypes.py_object(view), export, 0)
    address = export[0] or 0
    ctypes.pythonapi["PyBuffer_Release"](export)
    return address
