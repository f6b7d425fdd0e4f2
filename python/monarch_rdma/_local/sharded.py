"""Tensors of which this process holds one box."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._errors import UnsupportedTypeError
from .kinds import is_collective, is_dtensor, is_exporter, is_numpy, is_torch

_MAX_DIMS = 1024  # as in a handle


class TensorShard:
    """A plain tensor that is the box at `origin` of a larger one, whose shape is `shape`.

    TensorShard(weight, (4096, 1024), (rank * 512, 0))  # 512 of the rows on each of 8 ranks
    """

    __slots__ = ("__weakref__", "_local", "_origin", "_shape")

    def __init__(self, local: Any, shape: Sequence[int], origin: Sequence[int]) -> None:
        if is_dtensor(local) or not (is_torch(local) or is_numpy(local) or is_exporter(local)):
            raise UnsupportedTypeError(f"a TensorShard is made of a plain tensor, not {type(local).__name__}")
        try:
            self._shape, self._origin = tuple(map(operator.index, shape)), tuple(map(operator.index, origin))
        except TypeError:
            raise ValueError(f"shape and origin are sequences of integers, not {shape!r} and {origin!r}") from None
        if math.prod(self._shape) >= 2**63:
            raise ValueError(f"a tensor of shape {self._shape} is too large")
        self._local = local
        self._check()

    def _check(self) -> None:
        box = tuple(self._local.shape)
        if not len(box) == len(self._shape) == len(self._origin) or not all(
            0 <= at <= at + n <= size < 2**63 for at, n, size in zip(self._origin, box, self._shape, strict=True)
        ):
            raise ValueError(f"a box of shape {box} at {self._origin} is not within a tensor of shape {self._shape}")

    @property
    def local(self) -> Any:
        """The part that this process holds."""
        return self._local

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole tensor."""
        return self._shape

    @property
    def origin(self) -> tuple[int, ...]:
        """The index, in the whole tensor, of the first element of `local`."""
        return self._origin

    def __repr__(self) -> str:
        return f"<TensorShard {list(self._local.shape)} at {list(self._origin)} of {list(self._shape)}>"


class Part(NamedTuple):
    """What this process holds of a tensor. If that is not sharded, the other fields are None."""

    local: Any
    whole: tuple[int, ...] | None = None
    origin: tuple[int, ...] | None = None


def check_dims(count: int) -> None:
    if count > _MAX_DIMS:
        raise ValueError(f"cannot transfer a tensor of {count} dimensions: the limit is {_MAX_DIMS}")


def part_of(tensor: Any) -> Part:
    """Waits for a collective that has not ended, as `copy_` would."""
    if isinstance(tensor, TensorShard):
        tensor._check()  # its tensor may have been resized
        return Part(part_of(tensor.local).local, tensor.shape, tensor.origin)
    if is_collective(tensor):
        return part_of(tensor.wait())
    check_dims(getattr(tensor, "ndim", 0))
    if not is_dtensor(tensor):
        return Part(tensor)
    mesh, whole, local = tensor.device_mesh, tuple(tensor.shape), part_of(tensor._local_tensor).local
    coordinate = mesh.get_coordinate()
    if coordinate is None and not whole:
        raise ValueError("cannot transfer a scalar DTensor from a rank that is not in its mesh")
    shape, origin = _box(whole, tensor.placements, tuple(mesh.shape), coordinate and tuple(coordinate))
    if not local.numel() and not math.prod(shape):
        return Part(local.new_empty([0] * len(whole)), whole, (0,) * len(whole))
    if shape != local.shape:
        raise ValueError(f"a DTensor's shard has shape {tuple(local.shape)}, but its placements say {shape}")
    return Part(local, whole, origin)


@functools.lru_cache(4096)
def _box(
    whole: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and origin of a rank's shard. torch's own function is wrong for uneven FSDP2 over TP."""
    shape, origin = list(whole), [0] * len(whole)
    orders = _split_orders(placements, mesh, len(whole))
    if coordinate is None:  # this rank is not in the mesh
        return tuple(origin), tuple(origin)
    for dim, order in orders.items():
        for mesh_dim in order:
            chunk = -(-shape[dim] // mesh[mesh_dim])  # as torch.chunk cuts
            start = min(chunk * coordinate[mesh_dim], shape[dim])
            shape[dim], origin[dim] = min(chunk, shape[dim] - start), origin[dim] + start
    return tuple(shape), tuple(origin)


def _split_orders(placements: tuple[Any, ...], mesh: tuple[int, ...], dims: int) -> dict[int, list[int]]:
    """For each sharded dimension, the dimensions of the mesh that split it, from first to last."""
    orders: dict[int, list[int]] = {}
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        if placement.is_partial() or not hasattr(placement, "dim"):
            raise ValueError(f"cannot transfer a DTensor placed {placement}, whose shards are not its values")
        # A strided shard, as FSDP2 makes over tensor parallelism, splits after some that come later in the mesh.
        order, factor = orders.setdefault(placement.dim % dims, []), getattr(placement, "split_factor", 1)
        places = [at for at in range(len(order) + 1) if math.prod(mesh[d] for d in order[:at]) == factor]
        if not places:
            raise ValueError(f"cannot transfer a DTensor placed {placement}, whose shards have gaps")
        order.insert(places[0], mesh_dim)
    return orders
