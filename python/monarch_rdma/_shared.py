"""Memory that holders on the same host map."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from . import _runtime
from ._errors import checked

if TYPE_CHECKING:
    import torch


class _Mapping:
    """Frees shared memory when the last view of it goes."""

    def __init__(self, size: int) -> None:
        import ctypes

        self._core, self._size, self._munmap = _runtime.core or _runtime.start(), size, ctypes.CDLL(None).munmap
        self._munmap.argtypes, self._forks = (ctypes.c_void_p, ctypes.c_size_t), _runtime.forks
        self.address = checked(self._core, self._core.NewShared(size))

    def __del__(self, runtime: Any = _runtime) -> None:
        if not hasattr(self, "address") or runtime.forks is None:  # never made, or the interpreter is ending
            return
        if self._forks == runtime.forks:
            self._core.FreeShared(self.address)
        else:  # the Go that made it did not survive the fork
            self._munmap(self.address, self._size)


def shared_bytes(nbytes: int) -> memoryview:
    """Zeroed memory that, once exposed, holders on this host copy at the speed of memcpy.

    It does not count against /dev/shm, and is freed when its last user goes. Forks share it.
    """
    import ctypes

    if not 0 <= (nbytes := operator.index(nbytes)) < 2**62:
        raise ValueError(f"cannot share {nbytes} bytes")
    if not nbytes:
        return memoryview(bytearray())
    mapping = _Mapping(nbytes)
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(mapping.address)
    memory.mapping = mapping
    return memoryview(memory).cast("B")


def shared_empty(*shape: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`torch.empty` in the memory of `shared_bytes`."""
    import torch

    try:
        like = torch.empty(*shape or [()], dtype=dtype, device="meta")
    except RuntimeError as error:
        raise ValueError(f"cannot make a tensor of shape {shape}: {error}") from None
    if not math.prod(like.shape):
        return torch.empty_like(like, device="cpu")
    return torch.frombuffer(shared_bytes(like.nbytes), dtype=like.dtype).view(like.shape).detach()
