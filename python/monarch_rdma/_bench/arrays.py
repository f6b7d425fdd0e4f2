"""The memory that the benchmark moves: ordinary tensors, or anonymous mappings without torch."""

from __future__ import annotations

import ctypes
import importlib.util
import math
import mmap
import random
import zlib
from collections.abc import Iterable
from typing import Any

from .. import RDMAError, shared_bytes, shared_empty
from .._local.flat import locate

TORCH = importlib.util.find_spec("torch") is not None
NUMPY = importlib.util.find_spec("numpy") is not None  # torch works without it

_PERIOD = 1_000_003  # a prime, so that bytes which land at a wrong offset differ


def empty(size: int, shared: bool = False) -> Any:
    if TORCH:
        import torch

        return (shared_empty if shared else torch.empty)(size, dtype=torch.uint8)
    return shared_bytes(size) if shared else memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def view(array: Any) -> memoryview:
    if isinstance(array, memoryview):
        return array
    if NUMPY:
        return memoryview(array.numpy())
    memory: Any = (ctypes.c_ubyte * array.nbytes).from_address(array.data_ptr())
    memory.tensor = array
    return memoryview(memory).cast("B")


def address(array: Any) -> int:
    return locate(array, False)[0]


def fill(arrays: Iterable[Any], seed: int) -> None:
    """Touches every page, with bytes that depend on the seed and on their place."""
    pattern, at = memoryview(random.Random(seed).randbytes(_PERIOD) * 2), 0
    for array in arrays:
        target = view(array)
        for start in range(0, len(target), _PERIOD):
            part = target[start : start + _PERIOD]
            part[:] = pattern[at : at + len(part)]
            at = (at + len(part)) % _PERIOD


def filled(sizes: Iterable[int], seed: int, shared: bool = False) -> list[Any]:
    arrays = [empty(size, shared) for size in sizes]
    fill(arrays, seed)
    return arrays


def checksum(arrays: Iterable[Any]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(view(array), total)
    return total


def require_same(same: bool) -> None:
    """Where every check of the bytes ends. Before it, the two sides are made to differ and moved once more."""
    if not same:
        raise RDMAError("WRONG BYTES: the two processes differ after a transfer")


def gpt2_shapes() -> list[tuple[int, ...]]:
    """Those of its 148 float32 tensors."""
    width = 768
    block: list[tuple[int, ...]] = [(width,)] * 4  # two layer norms
    for rows, columns in ((1, 3), (1, 1), (1, 4), (4, 1)):  # attention, then the MLP
        block += [(rows * width, columns * width), (columns * width,)]
    return [(50257, width), (1024, width), *block * 12, (width,), (width,)]


def gpt2_sizes() -> list[int]:
    return [4 * math.prod(shape) for shape in gpt2_shapes()]
