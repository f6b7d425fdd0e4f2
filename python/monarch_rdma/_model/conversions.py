"""The copies in another dtype that an owner serves in place of its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import _native
from .._local.dtypes import dtype_name, dtype_named, is_floating
from .._local.kinds import is_exporter, is_instance
from .._local.sharded import TensorShard, part_of
from .._local.strided import Strided, describe
from .._native import imported
from .state import Flat

_GO_CASTS = {"float64", "float32", "float16", "bfloat16"}


class Conversions:
    """`dtype` is one for every floating-point tensor, or a mapping from key to dtype."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dict(dtype) if isinstance(dtype, Mapping) else dtype
        self._copies: dict[str, Any] = {}  # by the first of the keys that share each

    def unknown_keys(self, flat: Flat) -> dict[str, str]:
        keys = self._dtype if isinstance(self._dtype, dict) else ()
        known = flat.tensors.keys() | flat.wrappers.keys()
        return {str(key): "is in dtype, but is not a tensor of the state" for key in keys if key not in known}

    def apply(
        self, flat: Flat, tensors: dict[str, Strided], problems: dict[str, str], casts: dict[str, str] | None
    ) -> bool:
        """Replaces tensors by up-to-date copies, and returns whether it has replaced any.

        Given `casts`, it leaves the tensors that Go can cast by itself, and puts their new dtypes there.
        """
        by_key = isinstance(self._dtype, dict)
        inner: set[str] = set()
        for key, wrapper in flat.wrappers.items():
            inner |= Flat(wrapper, key + ".").tensors.keys()
            if (self._dtype.get(key) if by_key else self._dtype) not in (None, wrapper.dtype):
                problems[key] = f"cannot convert a {type(wrapper).__name__}, which is more than its bytes"
        copies: dict[str, Any] = {}
        tied: dict[object, Strided] = {}
        for key, local in tensors.items():
            dtype = self._dtype.get(key) if by_key else None if key in inner else self._dtype
            try:
                if dtype is None or (dtype := _wanted(local, dtype, by_key, flat.tensors[key])) is None:
                    continue
                if key in inner:
                    raise ValueError("cannot convert one part of a tensor subclass")
                if casts is not None and _go_casts(local, dtype_name(dtype)):
                    casts[key] = dtype_name(dtype)
                    continue
                if (tie := (local.place, dtype_name(dtype))) not in tied:
                    copy = copies[key] = _converted(local.tensor, dtype, self._copies.get(key))
                    whole, origin = local.layout.whole, local.layout.origin
                    tied[tie] = describe(
                        copy if whole is None or origin is None else TensorShard(copy, whole, origin), False
                    )
                tensors[key] = tied[tie]
            except (ValueError, TypeError, RuntimeError) as error:
                problems[key] = str(error)
        self._copies = copies
        return bool(copies)


def _go_casts(local: Strided, dtype: str) -> bool:
    """Go rounds as torch does, by way of float32. numpy does not."""
    rounds_twice = local.layout.dtype == "float64" and dtype != "float32"
    return {local.layout.dtype, dtype} <= _GO_CASTS and not (local.layout.numpy and rounds_twice)


def _wanted(local: Strided, dtype: Any, by_key: bool, given: Any) -> Any:
    """The dtype to convert a tensor to, or None to leave it."""
    of_numpy = not is_instance(dtype, "torch", "dtype")
    if not is_floating(dtype := _native.import_late("numpy").dtype(dtype) if of_numpy else dtype):
        raise ValueError(f"dtype has to be a floating-point dtype, not {dtype}")
    if not is_floating(local.tensor.dtype):
        if by_key:
            raise ValueError(f"cannot convert {local.layout.dtype}, which is not floating-point")
        return None
    if of_numpy != local.layout.numpy and not is_exporter(part_of(given).local):
        kind = "dtype of numpy for arrays" if local.layout.numpy else "torch.dtype"
        raise ValueError(f"dtype has to be a floating-point {kind}, not {dtype!r}")
    return None if dtype_name(dtype) == local.layout.dtype else dtype_named(dtype_name(dtype), local.layout.numpy)


def _converted(tensor: Any, dtype: Any, earlier: Any) -> Any:
    """Fills the earlier copy if that still fits, so that its handle stays good."""
    fits = earlier is not None and earlier.dtype is dtype and earlier.shape == tensor.shape
    if is_instance(tensor, "numpy", "ndarray"):
        copy = earlier if fits else _native.import_late("numpy").empty_like(tensor, dtype, subok=False)
        copy[...] = tensor
        return copy
    torch = imported("torch")
    with torch.inference_mode(False), torch.no_grad():  # a copy made in inference mode could be filled only there
        fits = fits and earlier.device == tensor.device
        return (earlier if fits else torch.empty_like(tensor, dtype=dtype)).copy_(tensor)
