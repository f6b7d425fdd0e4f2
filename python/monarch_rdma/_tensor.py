"""The handle to a tensor of any shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from . import _shards
from ._buffer import RDMABuffer
from ._future import Future
from ._handle import FORMAT, Handle, pack, unpack_state
from ._memory import Location, is_plain, locate, storage_of
from ._shards import Shard
from ._strided import Strided, describe, dtype_name, dtype_named, from_start, index_list

Addition = tuple[bytes, bytes | None, Location]
"""One call of Go's AddTensor: a handle, the details, and the local memory. A flat copy has no details."""


class TensorBuffer(Handle):
    """A torch tensor or numpy array, of any shape and strides, exposed in place.

    remote = TensorBuffer(weight)  # in the owner
    rows = remote[2:4, :, ::2].read().get()  # in any holder; only those bytes move
    """

    __slots__ = ("_dtype", "_is_view", "_itemsize", "_library", "_shape", "_shards")

    def __init__(self, tensor: Any, *, readonly: bool = False) -> None:
        self._expose(tensor, readonly, immutable=False, stacklevel=4)

    def _expose(self, tensor: Any, readonly: bool, immutable: bool, stacklevel: int) -> None:
        part, origin = _shards.local_part(tensor)
        local, buffer = describe(part, False), RDMABuffer.__new__(RDMABuffer)
        # An empty tensor has no bytes, but its handle still needs an owner and a life.
        buffer._expose(local.span if local.span[1] else locate(bytearray(1), False), readonly, immutable, stacklevel)
        shard = Shard(buffer, origin or (0,) * len(local.shape), local.shape, local.offset, local.strides)
        self._set(tuple(tensor.shape), local.dtype, local.itemsize, local.library, (shard,), False)

    def _set(
        self, shape: tuple[int, ...], dtype: str, itemsize: int, library: str, shards: tuple[Shard, ...], is_view: bool
    ) -> None:
        self._shape, self._dtype, self._itemsize, self._library = shape, dtype, itemsize, library
        self._shards, self._is_view = shards, is_view

    def _with(self, shape: tuple[int, ...], shards: tuple[Shard, ...], is_view: bool = True) -> TensorBuffer:
        other = TensorBuffer.__new__(TensorBuffer)
        other._set(shape, self._dtype, self._itemsize, self._library, shards, is_view)
        return other

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> Any:
        """A `torch.dtype` or a `numpy.dtype`, as the source was."""
        return dtype_named(self._dtype, self._library)

    @property
    def nbytes(self) -> int:
        """How many bytes its elements have."""
        return math.prod(self._shape) * self._itemsize

    def __getitem__(self, key: Any) -> TensorBuffer:
        """A view, by integers, slices, None and `...`. It shares this handle's life and permission."""
        picks = _shards.expand_key(key, self._shape)
        shape = tuple(1 if pick is None else len(pick) for pick in picks if not isinstance(pick, int))
        shards = [shard.take(picks) for shard in self._shards if 0 not in shard.shape]
        # If nothing is left, one shard stays to say whose it was.
        nothing = self._shards[0]._replace(origin=(), shape=(0,), offset=0, strides=())
        return self._with(shape, tuple(shard for shard in shards if 0 not in shard.shape) or (nothing,))

    def read_into(self, dst: Any, *, timeout: float = 60) -> Future[None]:
        """Starts copying into a tensor or array of the same shape and dtype, with any strides."""
        from ._action import RDMAAction

        return RDMAAction().read_remote(dst, self).submit(timeout=timeout)

    def write_from(self, src: Any, *, timeout: float = 60) -> Future[None]:
        """Starts copying from a tensor or array of the same shape and dtype, with any strides."""
        from ._action import RDMAAction

        return RDMAAction().write_remote(self, src).submit(timeout=timeout)

    def read(self, *, timeout: float = 60) -> Future[Any]:
        """Starts copying into a new CPU tensor, or an array if the source is one."""
        from ._action import RDMAAction

        options = {"device": "cpu"} if self._library == "torch" else {}
        fresh = __import__(self._library).empty(self._shape, dtype=self.dtype, **options)
        action = RDMAAction().read_remote(fresh, self)
        return action._start(*action._ready(), timeout, lambda: fresh)

    def drop(self, *, timeout: float = 60) -> Future[None]:
        """Revokes it for every holder. Once this resolves, no transfer touches its memory."""
        if self._is_view:
            raise ValueError("cannot drop a view or slice: drop the handle that it came from")
        return super().drop(timeout=timeout)

    def _buffers(self) -> Sequence[RDMABuffer]:
        return [shard.buffer for shard in self._shards]

    def _word(self) -> RDMABuffer:
        """The bytes of a one-element tensor, for an atomic."""
        if (
            (math.prod(self._shape), self._itemsize) != (1, 8)
            or len(self._shards) != 1
            or not _shards.count(self._shards)
        ):
            raise ValueError(f"an atomic needs one element of 8 bytes in one owner, not {self!r}")
        return self._shards[0].buffer[self._shards[0].offset :][:8]

    def _additions(self, read: bool, tensor: Any, dim: int, local_index: Any, remote_index: Any) -> list[Addition]:
        """The operations that move between this and a local tensor: one for each shard involved."""
        plain, (shard, *others) = is_plain(tensor), self._shards
        if plain and local_index is None is remote_index and not others and self._is_like(tensor, shard):
            return [(shard.buffer._handle, None, storage_of(tensor, tensor.nbytes))]
        part, origin = _shards.local_part(tensor)
        local = describe(part, read)
        if local.dtype != self._dtype:
            raise ValueError(f"the dtypes differ: {local.dtype} here, and {self._dtype} in the owner")
        if local_index is not None or remote_index is not None:
            if origin is not None:
                raise ValueError("an index list cannot be used with a local DTensor")
            return list(self._gather(read, local, operator.index(dim), local_index, remote_index))
        if tuple(tensor.shape) != self._shape:
            raise ValueError(f"the shapes differ: {tuple(tensor.shape)} here, and {self._shape} in the owner")
        remote = self
        if origin is not None:
            remote = self[tuple(slice(at, at + n) for at, n in zip(origin, local.shape, strict=True))]
        return [_addition(read, local, shard) for shard in remote._involved(read)] or [self._touch(read, local)]

    def _is_like(self, tensor: Any, shard: Shard) -> bool:
        """Whether a contiguous torch tensor lies just as the shard's whole buffer does."""
        size = self._itemsize
        return (
            tensor.shape == shard.shape == self._shape
            and dtype_name(tensor.dtype) == self._dtype
            and tensor.nbytes == shard.buffer._size
            and tuple([stride * size for stride in tensor.stride()]) == shard.strides
        )

    def _involved(self, read: bool) -> list[Shard]:
        """A read takes one of each set of replicas, and a write all."""
        if (have := _shards.count(self._shards)) != math.prod(self._shape):
            raise ValueError(
                f"this handle has only {have} of the {math.prod(self._shape)} elements wanted: "
                "merge those of all ranks with StateDictBuffer.merge"
            )
        return [s for copies in _shards.replicas(self._shards) for s in ([_shards.one_of(copies)] if read else copies)]

    def _touch(self, read: bool, local: Strided) -> Addition:
        """Moves nothing, but fails if the buffer was dropped."""
        nothing = (0, local.itemsize, 0, 1, 0, 0, -1)
        return self._shards[0].buffer._handle, pack((read, *nothing, *nothing)), local.span

    def _gather(self, read: bool, local: Strided, dim: int, local_index: Any, remote_index: Any) -> Iterator[Addition]:
        if not -len(self._shape) <= dim < len(self._shape) or len(local.shape) != len(self._shape):
            raise ValueError(f"cannot index dim {dim} of shapes {local.shape} here and {self._shape} in the owner")
        dim %= len(self._shape)
        ours, theirs = (
            range(shape[dim]) if index is None else index_list(index)
            for index, shape in ((local_index, local.shape), (remote_index, self._shape))
        )
        shapes = [
            (*shape[:dim], len(i), *shape[dim + 1 :]) for shape, i in ((local.shape, ours), (self._shape, theirs))
        ]
        if shapes[0] != shapes[1]:
            raise ValueError(f"the shapes differ after indexing: {shapes[0]} here, and {shapes[1]} in the owner")
        if not math.prod(shapes[0]) or any(s.shape[dim : dim + 1] != (self._shape[dim],) for s in self._shards):
            ours, theirs = from_start(ours, local.shape[dim]), from_start(theirs, self._shape[dim])
        if not math.prod(shapes[0]):
            yield self._touch(read, local)
            return
        for shard in self._involved(read):
            start, size = shard.origin[dim], shard.shape[dim]
            if size == self._shape[dim]:
                yield _addition(read, local, shard, dim, ours, theirs)
            elif pairs := [(i, j - start) for i, j in zip(ours, theirs, strict=True) if start <= j < start + size]:
                yield _addition(read, local, shard, dim, *zip(*pairs, strict=True))

    def __getstate__(self) -> tuple[Any, ...]:
        shards = tuple(map(tuple, self._shards))
        return FORMAT, self._shape, self._dtype, self._itemsize, self._library, shards, self._is_view

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, itemsize, library, shards, is_view = unpack_state(state)
        self._set(shape, dtype, itemsize, library, tuple(Shard(*shard) for shard in shards), is_view)

    def __repr__(self) -> str:
        return f"<TensorBuffer {self._dtype}{list(self._shape)} on {self.owner}>"


def _addition(read: bool, local: Strided, shard: Shard, dim: int = -1, *indexes: Sequence[int]) -> Addition:
    """Pairs a shard with its box of the local tensor, which along an indexed `dim` is all of it."""
    offset = local.offset + sum(at * local.strides[d] for d, at in enumerate(shard.origin) if d != dim)
    shape = tuple(local.shape[d] if d == dim else n for d, n in enumerate(shard.shape))
    details = pack((read,))
    for side, (at, sizes, strides) in enumerate(
        ((offset, shape, local.strides), (shard.offset, shard.shape, shard.strides))
    ):
        details += pack((at, local.itemsize, dim, len(sizes), *sizes, *strides, len(indexes[side]) if indexes else -1))
        details += pack(indexes[side]) if indexes else b""
    return shard.buffer._handle, details, local.span
