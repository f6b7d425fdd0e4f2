"""What runs in the trainer's process: models of random 16-bit weights, by name."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from monarch_rdma import StateDictBuffer

Layout = dict[str, tuple[tuple[int, ...], Any]]
"""By key, the shape and numpy's dtype."""

_TENSORS, _ROW = 12, 2048

_models: dict[str, tuple[Any, StateDictBuffer]] = {}
_random = np.random.default_rng(0)


def random_bits(count: int) -> Any:
    """None is zero, so each changes the weight that it is xored with."""
    return _random.integers(1, 1 << 16, count, np.uint16)


def digest_of(arrays: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.view(np.uint8))
    return digest.digest()


def serve(name: str, size: int, snapshots: int) -> tuple[StateDictBuffer, Layout, bytes]:
    bits = random_bits(size // 2)
    tensors = np.array_split(bits.view(np.float16).reshape(-1, _ROW), _TENSORS)
    state = {f"layers.{number}.weight": tensor for number, tensor in enumerate(tensors)}
    weights = StateDictBuffer(state, snapshots=snapshots)
    _models[name] = bits, weights
    return weights, {key: (tensor.shape, tensor.dtype) for key, tensor in state.items()}, digest_of([bits])


def step(name: str, share: float) -> bytes:
    """Publishes a version in which that share of the weights, in random places, has changed."""
    bits, weights = _models[name]
    count = round(len(bits) * share)
    places = slice(None) if share == 1 else _random.choice(len(bits), count, replace=False)
    with weights.updating():
        bits[places] ^= random_bits(count)
    return digest_of([bits])
