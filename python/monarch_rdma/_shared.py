"""Memory that holders on the same host map."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, cast

from . import _native, _runtime, _stdlib

if TYPE_CHECKING:
    import torch


class _Mapping:
    """Frees shared memory when the last view of it goes."""

    def __init__(self, size: int) -> None:
        core, ctypes = _runtime.core or _runtime.start(), _stdlib.ctypes
        self._free, self._size, self._munmap = core.Free, size, ctypes.CDLL(None).munmap
        self._munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self._id, self.address = core.NewShared(size)

    def __del__(self) -> None:
        if not hasattr(self, "address"):  # it was never made
            return
        try:
            self._free(self._id)
        except RuntimeError:  # the Go that made it did not survive a fork
            self._munmap(self.address, self._size)


def shared_bytes(nbytes: int) -> memoryview:
    """Zeroed memory that, once exposed, holders on this host copy at the speed of memcpy.

    It does not count against /dev/shm, and is freed when its last user goes. Forks share it.
    """
    if not 0 <= (nbytes := operator.index(nbytes)) < 2**62:
        raise ValueError(f"cannot share {nbytes} bytes")
    if not nbytes:
        return memoryview(bytearray())
    mapping = _Mapping(nbytes)
    memory: Any = (_stdlib.ctypes.c_ubyte * nbytes).from_address(mapping.address)
    memory.mapping = mapping
    return memoryview(memory).cast("B")


def shared_empty(*shape: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`torch.empty` in the memory of `shared_bytes`."""
    library = _native.import_late("torch")
    try:
        like = library.empty(*shape or [()], dtype=dtype, device="meta")
    except RuntimeError as error:
        raise ValueError(f"cannot make a tensor of shape {shape}: {error}") from None
    if like.numel():
        made = library.frombuffer(shared_bytes(like.nbytes), dtype=like.dtype).view(like.shape).detach()
    else:
        made = library.empty_like(like, device="cpu")
    return cast("torch.Tensor", made)
