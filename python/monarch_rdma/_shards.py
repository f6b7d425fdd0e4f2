"""The parts of a tensor that several owners hold between them."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ._buffer import RDMABuffer
from ._memory import is_instance


class Shard(NamedTuple):
    """A box of a tensor's elements, and where it lies in a buffer, in bytes."""

    buffer: RDMABuffer
    origin: tuple[int, ...]
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    def take(self, picks: Sequence[int | range | None]) -> Shard:
        """What is left after `expand_key`'s picks, which may be nothing."""
        origin, shape, strides, offset, missed = [], [], [], self.offset, False
        dims = zip(self.origin, self.shape, self.strides, strict=True)
        for pick in picks:
            if pick is None:
                first, count, step = 0, 1, 0
            elif isinstance(pick, int):
                start, size, stride = next(dims)
                offset, missed = offset + (pick - start) * stride, missed or not start <= pick < start + size
                continue
            else:
                start, size, stride = next(dims)
                first, count = _within(pick, start, start + size)
                offset, step = offset + (pick.start + first * pick.step - start) * stride, stride * pick.step
            origin.append(first)
            shape.append(count)
            strides.append(step if count > 1 else 0)
        if missed:
            return self._replace(origin=(), shape=(0,), offset=0, strides=())
        return Shard(self.buffer, tuple(origin), tuple(shape), offset, tuple(strides))


def _within(pick: range, low: int, high: int) -> tuple[int, int]:
    """The place of the first of a range's numbers from `low` up to `high`, and how many there are."""
    if pick.step < 0:
        pick, low, high = range(-pick.start, -pick.stop, -pick.step), 1 - high, 1 - low
    first, end = (min(max(-((pick.start - bound) // pick.step), 0), len(pick)) for bound in (low, high))
    return first, end - first


def expand_key(key: Any, shape: tuple[int, ...]) -> list[int | range | None]:
    """Basic indexing, as a number or a range for each dimension, and None for each new one."""
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, part in enumerate(parts) if part is Ellipsis]
    missing = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0 or len(dots) > 1:
        raise BadIndexError(f"too many indexes for a tensor of shape {shape}")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * missing
    sizes = iter(shape)
    return [None if part is None else _pick(part, next(sizes)) for part in parts]


class BadIndexError(ValueError, IndexError):
    """A ValueError as the rest of the API raises, and an IndexError as torch does."""


def _pick(part: Any, size: int) -> int | range:
    try:
        if isinstance(part, slice):
            return range(size)[part]
        if isinstance(part, bool) or getattr(part, "ndim", 0) > 0 or "bool" in str(getattr(part, "dtype", "")):
            raise TypeError
        return range(size)[operator.index(part)]
    except IndexError:
        raise BadIndexError(f"index {part} is out of range for a dimension of {size}") from None
    except TypeError:
        raise BadIndexError(
            f"index with integers, slices, None and ..., not {type(part).__name__}; for lists, use src_index"
        ) from None


def replicas(shards: Iterable[Shard]) -> list[list[Shard]]:
    """The shards that have elements, with those that hold the same ones together."""
    boxes: dict[object, list[Shard]] = {}
    for shard in shards:
        if 0 not in shard.shape:
            boxes.setdefault((shard.origin, shard.shape), []).append(shard)
    return list(boxes.values())


def one_of(copies: Sequence[Shard]) -> Shard:
    """Spreads readers over the replicas."""
    return copies[os.getpid() % len(copies)]


def count(shards: Iterable[Shard]) -> int:
    return sum(math.prod(copies[0].shape) for copies in replicas(shards))


def overlap(shards: Iterable[Shard]) -> bool:
    """Whether two shards share elements without being replicas."""
    boxes = [copies[0] for copies in replicas(shards)]
    if len(boxes) < 2:
        return False
    # Sorted along the dimension that tells most of them apart, each need meet only its neighbours.
    dim = max(range(len(boxes[0].shape)), key=lambda d: len({box.origin[d] for box in boxes}))
    boxes.sort(key=lambda box: box.origin[dim])
    for i, a in enumerate(boxes):
        for b in itertools.islice(boxes, i + 1, None):
            if b.origin[dim] >= a.origin[dim] + a.shape[dim]:
                break
            if all(p < q + n and q < p + m for p, m, q, n in zip(a.origin, a.shape, b.origin, b.shape, strict=True)):
                return True
    return False


def local_part(tensor: Any) -> tuple[Any, tuple[int, ...] | None]:
    """A DTensor's own shard and where that starts. Anything else is whole, and starts at None."""
    if not is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        return tensor, None
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    for i, placement in enumerate(placements):
        if placement.is_partial():
            raise ValueError(f"cannot transfer a DTensor placed {placement}, whose shards are not its values")
        # FSDP2 over tensor parallelism is strided, but leaves each rank one box.
        if (factor := getattr(placement, "split_factor", 1)) != 1:
            later = [mesh.size(j) for j, p in enumerate(placements) if j > i and getattr(p, "dim", -1) == placement.dim]
            if factor != math.prod(later):
                raise ValueError(f"cannot transfer a DTensor placed {placement}, whose shards have gaps")
    local = tensor._local_tensor
    shape, origin = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    if not local.numel():
        return local.new_empty([0] * tensor.ndim), (0,) * tensor.ndim
    if tuple(shape) != tuple(local.shape):
        raise ValueError(f"a DTensor's shard has shape {tuple(local.shape)}, but its placements say {tuple(shape)}")
    return local, tuple(origin)
