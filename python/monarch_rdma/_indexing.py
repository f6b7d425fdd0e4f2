"""Turns Python's indexes into the numbers that Go takes."""

from __future__ import annotations

import operator
from typing import Any

from . import _stdlib
from ._local.dtypes import dtype_name

_SLICE, _INDEX, _NEW_AXIS = range(3)  # as in internal/shard


class BadIndexError(ValueError, IndexError):
    """A ValueError as the rest of the API raises, and an IndexError as torch does."""


def picks(key: Any, shape: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
    """Basic indexing, as a start, a step, a count and a kind for each dimension, old or new."""
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, part in enumerate(parts) if part is Ellipsis]
    missing = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0 or len(dots) > 1:
        raise BadIndexError(f"too many indexes for a tensor of shape {shape}")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * missing
    sizes = iter(shape)
    return [(0, 1, 1, _NEW_AXIS) if part is None else _pick(part, next(sizes)) for part in parts]


def shape_after(chosen: list[tuple[int, int, int, int]]) -> list[int]:
    return [count for _, _, count, kind in chosen if kind != _INDEX]


def pack(chosen: list[tuple[int, int, int, int]]) -> bytes:
    return b"".join([_stdlib.struct.pack("4q", *pick) for pick in chosen])


def _pick(part: Any, size: int) -> tuple[int, int, int, int]:
    try:
        if isinstance(part, slice):
            steps = range(size)[part]
            return steps.start if steps else 0, steps.step if len(steps) > 1 else 1, len(steps), _SLICE
        if getattr(part, "ndim", 0) > 0 or _is_bool(part):
            raise TypeError
        return range(size)[operator.index(part)], 1, 1, _INDEX
    except IndexError:
        raise BadIndexError(f"index {part} is out of range for a dimension of {size}") from None
    except TypeError:
        raise BadIndexError(
            f"index with integers, slices, None and ..., not {type(part).__name__}; for lists, use src_index"
        ) from None


def index_list(index: Any) -> bytes:
    """A list, range, array or tensor of indexes as 64-bit numbers. None is a single byte."""
    if index is None:
        return b"\0"
    try:
        listed = index.tolist() if hasattr(index, "tolist") else list(index)
        if not isinstance(listed, list) or (listed and _is_bool(listed[0])):
            raise TypeError
        return _stdlib.struct.Struct(f"{len(listed)}q").pack(*listed)
    except (TypeError, _stdlib.struct.error):
        raise ValueError("an index is a flat list of 64-bit integers, and not a mask or a single number") from None


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or (hasattr(value, "dtype") and dtype_name(value.dtype) == "bool")
