"""What CUDA tensors need besides what others do: an open GPU, and the order of its streams."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import Any

from .. import _runtime
from .._future import begin
from .._native import imported

HOST = -1
"""The ordinal of memory that is on no GPU."""

_warned = False


def open_gpu(ordinal: int) -> None:
    """Comes before any use of a tensor there, and is the only way that the driver gets loaded."""
    global _warned
    if ordinal in _runtime.gpus:
        return
    has_dma_buf: bool = begin((_runtime.core or _runtime.start()).OpenGPU, 60, (ordinal,)).get()
    _runtime.registers = True  # before another thread can find the GPU open
    _runtime.gpus.add(ordinal)
    # Without dma-buf they are no gain: a buffer that spans their pieces has to be staged.
    if not _warned and _runtime.has_nic and has_dma_buf and not uses_expandable_segments():
        _warned = True
        warnings.warn(
            "torch's CUDA allocator is not using expandable segments. Transfers work, but each segment that it frees "
            "and allocates anew is registered with the RDMA device again: "
            "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to have fewer",
            stacklevel=1,
        )


def uses_expandable_segments() -> bool:
    options = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return "expandable_segments:True" in options.replace(" ", "").split(",")


def ordinal_of(keeper: Any) -> int:
    """The GPU of a location's keeper, or HOST."""
    if type(keeper) is memoryview or (device := keeper.device).type != "cuda":
        return HOST
    return int(device.index)


def ordinals_of(keepers: Iterable[Any]) -> set[int]:
    return set(map(ordinal_of, keepers)) - {HOST} if _runtime.gpus else set()


def current_stream(ordinal: int) -> Any:
    return imported("torch").cuda.current_stream(ordinal)


def await_stream(ordinal: int) -> None:
    """Blocks until the current stream's work has ended."""
    open_gpu(ordinal)  # which fails in a forked child
    stream = current_stream(ordinal)
    (_runtime.core or _runtime.start()).RefuseCapture(ordinal, stream.cuda_stream)
    stream.synchronize()
