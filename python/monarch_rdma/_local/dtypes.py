"""Names dtypes as handles do: alike in torch and numpy where both have them, such as "float32"."""

from __future__ import annotations

import functools
from typing import Any

from .. import _native, _stdlib
from .kinds import is_instance


@functools.lru_cache(1024)
def dtype_name(dtype: Any) -> str:
    if not is_instance(dtype, "numpy", "dtype"):
        return str(dtype).removeprefix("torch.")
    if dtype.names is not None:
        return repr(_native.import_late("numpy.lib.format").dtype_to_descr(dtype))
    known_by_name = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
    return str(dtype.name if dtype.isnative and known_by_name else dtype.str)


def dtype_named(name: str, numpy: bool) -> Any:
    """The reverse of `dtype_name`, for a name that an owner has sent."""
    if not numpy:
        torch = _native.import_late("torch")
        if not isinstance(dtype := vars(torch).get(name), torch.dtype):
            raise ValueError(f"this torch has no dtype {name!r}")
        return dtype
    try:
        if name.startswith("["):
            return _native.import_late("numpy.lib.format").descr_to_dtype(_stdlib.ast.literal_eval(name))
        try:
            return _native.import_late("numpy").dtype(name)
        except TypeError:  # such as bfloat16
            return _native.import_late("numpy").dtype(vars(_native.import_late("ml_dtypes"))[name])
    except Exception as error:
        raise ValueError(f"this numpy has no dtype {name!r}: {error}") from None


def is_floating(dtype: Any) -> bool:
    return getattr(dtype, "kind", "") == "f" or dtype_name(dtype).startswith(("float", "bfloat"))


def empty(shape: tuple[int, ...], dtype: str, numpy: bool) -> Any:
    """A new array, or tensor on the CPU."""
    if numpy:
        return _native.import_late("numpy").empty(shape, dtype_named(dtype, True))
    return _native.import_late("torch").empty(shape, dtype=dtype_named(dtype, False), device="cpu")
