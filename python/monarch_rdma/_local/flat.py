"""Finds the bytes of a tensor or a buffer-protocol object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from .._errors import UnsupportedTypeError
from .._native import hot, imported
from .gpu import open_gpu
from .guard import start_watching
from .kinds import is_collective, is_torch

if TYPE_CHECKING:
    import torch

LocalMemory: TypeAlias = Any
"""A 1-D contiguous tensor, or such an object with the buffer protocol."""

Location: TypeAlias = tuple[int, int, Any, int]
"""An address, a size in bytes, the keeper (the storage or memoryview that keeps them valid), and its start."""

_torch: Any = None  # once one of its tensors has been seen


def locate(data: LocalMemory, writable: bool) -> Location:
    if location := hot.locate_flat(data):
        return location
    if not is_torch(data):
        return _locate_buffer(data, writable)
    tensor = data.wait() if is_collective(data) else data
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
    """Refuses a tensor whose bytes are not its values, or are out of reach. Each kind that _hot takes passes here."""
    if problem := _obstacle(_torch or _meet_torch(), tensor):
        raise ValueError(f"cannot transfer {problem}")


def _meet_torch() -> Any:
    global _torch
    torch = imported("torch")
    start_watching(torch)
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    hot.use_torch(torch.Tensor, torch.nn.Parameter, torch.UntypedStorage, exchange, _heap_start())
    _torch = torch
    return torch


def _heap_start() -> int:
    """`start_brk` in proc_pid_stat(5), or zero."""
    try:
        with open("/proc/self/stat", "rb") as status:
            return int(status.read().rpartition(b")")[2].split()[44])
    except (OSError, IndexError):
        return 0


def mark_written(tensors: Sequence[torch.Tensor]) -> None:
    """Bumps their version counters as `copy_` does, so that autograd notices."""
    if not tensors:
        return
    try:
        _torch._C._increment_version(tensors)
    except (TypeError, RuntimeError):  # before torch 2.5 it takes one at a time, and no inference tensor
        for tensor in tensors:
            if not tensor.is_inference():
                _torch._C._increment_version(tensor)


def _obstacle(torch: Any, tensor: torch.Tensor) -> str | None:
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return "a lazy module's tensor before its first forward"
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
    address = hot.address_of(view)
    return address, view.nbytes, view, address


def _not_flat(what: str, shape: object, strides: object, remedy: str) -> ValueError:
    return ValueError(
        f"expected a 1-D contiguous {what}, not one of shape {shape} and strides {strides}; "
        f"if it is contiguous, pass {remedy}, or else use TensorBuffer"
    )
