"""Names dtypes as handles do: alike in torch and numpy where both have them, such as "float32"."""

from __future__ import annotations

import functools
from typing import Any

from .. import _native, _stdlib
from .kinds import is_instance


@functools.lru_cache(1024)
def dtype_name(dtype: Any) -> str:
    return str(_as_literal(dtype)) if is_instance(dtype, "numpy", "dtype") else str(dtype).removeprefix("torch.")


def dtype_named(name: str, numpy: bool) -> Any:
    """The reverse of `dtype_name`, for a name that an owner has sent."""
    if not numpy:
        torch = _native.import_late("torch")
        if not isinstance(dtype := vars(torch).get(name), torch.dtype):
            raise ValueError(f"this torch has no dtype {name!r}")
        return dtype
    try:
        return _from_literal(_stdlib.ast.literal_eval(name) if name.startswith("{") else name)
    except Exception as error:
        raise ValueError(f"this numpy has no dtype {name!r:.200}: {error!s:.200}") from None


def _as_literal(dtype: Any) -> Any:
    """What `numpy.dtype` takes. Its own `descr` knows neither ml_dtypes nor fields that are out of order."""
    if dtype.subdtype:
        return _as_literal(dtype.base), dtype.shape
    if dtype.names is None:
        known_by_name = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
        return dtype.name if dtype.isnative and known_by_name else dtype.str
    formats, offsets = (
        [_as_literal(dtype[name]) for name in dtype.names],
        [dtype.fields[name][1] for name in dtype.names],
    )
    return {"names": list(dtype.names), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


def _from_literal(literal: Any) -> Any:
    make = _native.import_late("numpy").dtype
    if isinstance(literal, dict):
        return make(literal | {"formats": list(map(_from_literal, literal["formats"]))})
    if isinstance(literal, tuple):
        return make((_from_literal(literal[0]), literal[1]))
    try:
        return make(literal)
    except TypeError:  # such as bfloat16
        return make(vars(_native.import_late("ml_dtypes"))[literal])


def is_floating(dtype: Any) -> bool:
    return getattr(dtype, "kind", "") == "f" or dtype_name(dtype).startswith(("float", "bfloat"))


def empty(shape: tuple[int, ...], dtype: str, numpy: bool) -> Any:
    """A new array, or tensor on the CPU."""
    if numpy:
        return _native.import_late("numpy").empty(shape, dtype_named(dtype, True))
    return _native.import_late("torch").empty(shape, dtype=dtype_named(dtype, False), device="cpu")
