"""The handle to a tensor of any shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from . import _batch, _native, _runtime
from ._buffer import RDMABuffer
from ._future import Future
from ._handle import SpelledHandle, unpack_state
from ._indexing import pack, picks, shape_after
from ._local.dtypes import dtype_named, empty
from ._local.strided import describe, expose
from ._native import from_base64


class TensorBuffer(SpelledHandle):
    """A torch tensor or numpy array, of any shape and strides, exposed in place.

    remote = TensorBuffer(weight)  # in the owner
    rows = remote[2:4, :, ::2].read().get()  # in any holder; only those bytes move
    """

    __slots__ = ("__weakref__", "_dtype", "_forks", "_handle", "_itemsize", "_numpy", "_shape")
    _kinds = ("tensor",)

    def __init__(self, tensor: Any, *, readonly: bool = False) -> None:
        core = _runtime.core or _runtime.start()
        local = describe(tensor, False)
        _runtime.check_backend(core)
        layout, handle = local.layout, from_base64(expose(local, bool(readonly)))
        self._describe(handle, layout.whole or layout.shape, layout.dtype, layout.itemsize, layout.numpy)

    def _set(self, handle: bytes) -> None:
        self._describe(handle, *_native.load().DescribeTensor(handle))

    def _describe(self, handle: bytes, shape: Sequence[int] | None, dtype: str, itemsize: int, numpy: bool) -> None:
        self._shape, self._dtype, self._itemsize, self._numpy = tuple(shape or ()), dtype, itemsize, numpy
        super()._set(handle)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> Any:
        """A `torch.dtype` or a `numpy.dtype`, as the source was."""
        return dtype_named(self._dtype, self._numpy)

    @property
    def nbytes(self) -> int:
        """How many bytes its elements have."""
        return math.prod(self._shape) * self._itemsize

    def __getitem__(self, key: Any) -> TensorBuffer:
        """A view, by integers, slices, None and `...`. It shares this handle's life and permission."""
        view, chosen = object.__new__(TensorBuffer), picks(key, self._shape)
        handle = from_base64(_native.load().ViewTensor(self._handle, pack(chosen)))
        view._describe(handle, shape_after(chosen), self._dtype, self._itemsize, self._numpy)
        return view

    def read_into(self, dst: Any, *, timeout: float = 60) -> Future[None]:
        """Starts copying into a tensor or array of the same shape and dtype, with any strides."""
        return self._transfer(True, dst, timeout)

    def write_from(self, src: Any, *, timeout: float = 60) -> Future[None]:
        """Starts copying from a tensor or array of the same shape and dtype, with any strides."""
        return self._transfer(False, src, timeout)

    def read(self, *, timeout: float = 60) -> Future[Any]:
        """Starts copying into a new CPU tensor, or an array if the source is one."""
        fresh = empty(self._shape, self._dtype, self._numpy)
        return self._transfer(True, fresh, timeout, lambda _: fresh)

    def _transfer(
        self, read: bool, local: Any, timeout: float, then: Callable[[Any], Any] | None = None
    ) -> Future[Any]:
        batch = _batch.Batch()
        _batch.add_tensor(batch, read, self._handle, local)
        return _batch.submit(batch, timeout, then)

    def __getstate__(self) -> tuple[Any, ...]:
        spelled = _native.load().SpellTensor(self._handle)
        shards = tuple(
            (RDMABuffer.from_bytes(from_base64(s["buffer"])), *(_as_tuple(s[field]) for field in _SHARD_FIELDS))
            for s in spelled["shards"]
        )
        return 1, self._shape, self._dtype, self._itemsize, "numpy" if self._numpy else "torch", shards, spelled["view"]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, itemsize, library, shards, view = unpack_state(state, 6)
        if not (handle := getattr(self, "_handle", b"")):
            spelled = {"shape": shape, "dtype": dtype, "itemsize": itemsize, "numpy": library == "numpy", "view": view}
            spelled["shards"] = [dict(zip(_SHARD_FIELDS, s[1:], strict=True), buffer=s[0].to_bytes()) for s in shards]
            handle = from_base64(_native.load().AssembleTensor(spelled))
        self._set(handle)

    def __repr__(self) -> str:
        return f"<TensorBuffer {self._dtype}{list(self._shape)} on {self.owner}>"


_SHARD_FIELDS = ("origin", "shape", "offset", "strides")  # as they follow the buffer in a pickle


def _as_tuple(field: int | list[int] | None) -> int | tuple[int, ...]:
    return field if isinstance(field, int) else tuple(field or ())
