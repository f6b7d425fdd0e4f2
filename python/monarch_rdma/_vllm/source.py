"""One trainer rank's part of a vLLM WeightSource, as a state that a StateDictBuffer follows."""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed.weight_transfer import ModuleSource, Shard

from .. import TensorShard


class SourceState:
    def __init__(self, source: Any, rank: int) -> None:
        self._source, self._rank = source, rank
        self._tensors: dict[str, Any] = {}
        self._copies: dict[str, torch.Tensor] = {}
        of_module = type(source).iter_local is ModuleSource.iter_local
        # A subclass that changes only iter_full inherits an iter_local that knows nothing of the change.
        self._in_place = of_module and type(source).iter_full is ModuleSource.iter_full
        self._local = self._in_place or (source.implements_iter_local() and not of_module)

    def state_dict(self) -> dict[str, Any]:
        return self._tensors

    def load_state_dict(self, state: Any) -> None:
        raise TypeError("a WeightSource can only be read")

    @torch.no_grad()
    def refresh(self) -> None:
        """Goes through the source once, as every rank has to."""
        metadata = {meta.name: meta for meta in self._source.metadata}
        tensors, names = dict[str, Any](), []
        for name, tensor in self._source.iter_local() if self._local else self._source.iter_full():
            names.append(name)
            if (meta := metadata.get(name)) is None:
                continue
            if self._local and meta.placements is not None:
                tensors[name] = TensorShard(self._keep(name, tensor), meta.shape, _origin(meta, self._rank))
            elif self._rank == (meta.owners or [0])[0]:
                tensors[name] = self._keep(name, tensor)
        if differing := sorted({*names} ^ {*self._source.owned_names(self._rank)}):
            raise ValueError(f"the source's tensors are not those of its metadata: {', '.join(differing[:8])}")
        self._tensors = tensors

    def _keep(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Any source but a module may use a tensor's memory again for the next."""
        if self._in_place:
            return tensor.detach()
        copy = self._copies.get(name)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
            with torch.inference_mode(False):
                copy = self._copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return copy.copy_(tensor)


def _origin(meta: Any, rank: int) -> list[int]:
    """Each axis of the mesh cuts what the one before has left, as torch.chunk does."""
    origin, box = [0] * len(meta.shape), list(meta.shape)
    place, stride = meta.owners.index(rank), len(meta.owners)
    for size, placement in zip(meta.mesh_shape, meta.placements, strict=True):
        stride //= size
        if isinstance(placement, Shard):
            dim = placement.dim
            chunk = -(-box[dim] // size)
            start = min(place // stride % size * chunk, box[dim])
            origin[dim], box[dim] = origin[dim] + start, min(chunk, box[dim] - start)
    return origin
