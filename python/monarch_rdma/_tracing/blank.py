"""A tensor that has a shape, a dtype and a device, but no data."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .boxes import reach

_NO_DATA = "this tensor holds no data: a Replica gave it to a loader to trace it, and it cannot be used elsewhere"
_forbid_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)


class Blank(Tensor):
    """Only a recorder can operate on it. Its views share its storage, by which the recorder knows them."""

    strays: ClassVar[int] = 0
    """Counts the uses that no recorder saw, such as those on another thread."""

    _pin: object
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not Blank for kind in types):
            return NotImplemented
        Blank.strays += 1
        raise RuntimeError(_NO_DATA)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


def blank(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = Tensor._make_wrapper_subclass(Blank, shape, strides, dtype=dtype, device=device)
    if _forbid_access:  # so that code which goes round the dispatcher raises, rather than follows a null pointer
        _forbid_access(tensor.untyped_storage()._cdata, _NO_DATA)
    return _pinned(tensor)


def view_of(view: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs torch's own kernel, which does not touch the data."""
    with torch._C._DisableTorchDispatch():
        result = view(*args, **kwargs)
        if isinstance(result, (list, tuple)):
            return type(result)([_pinned(Tensor._make_subclass(Blank, each)) for each in result])
        return result if result is args[0] else _pinned(Tensor._make_subclass(Blank, result))


def _pinned(tensor: Blank) -> Blank:
    tensor._pin = weakref.ref(tensor)  # torch.utils.swap_tensors refuses a tensor that has a weak reference
    return tensor


def stand_in(tensor: Tensor) -> Tensor:
    """A real tensor of the same layout. Its values are made up to be harmless: divisors of 1, and indexes of 0."""
    size = reach(tensor.shape, tensor.stride()) + 1 if tensor.numel() else 0
    make = torch.ones if tensor.dtype.is_floating_point or tensor.dtype.is_complex else torch.zeros
    return make(size, dtype=tensor.dtype, device=tensor.device).as_strided(tensor.shape, tensor.stride())
