"""The cases with both sides on a GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from .. import RDMABuffer
from . import arrays
from .ceilings import BULK
from .owner import until_cleared
from .results import Result, Run
from .transfers import own_bulk_rate, rate


def _expose(size: int) -> tuple[RDMABuffer, int]:
    source = arrays.filled([size], 1)
    return until_cleared(RDMABuffer(source[0].cuda())), arrays.checksum(source)


def _copy(to: Any, source: Any) -> Callable[[], None]:
    def copy() -> None:
        to.copy_(source, non_blocking=True)
        sys.modules["torch"].cuda.synchronize()

    return copy


def bulk(run: Run, route: str) -> Iterator[Result]:
    """On one host by CUDA IPC, and over TCP staged."""
    if not (arrays.TORCH and __import__("torch").cuda.is_available()):
        print("skipped: it needs torch and a CUDA GPU", file=sys.stderr)
        return
    size = run.scaled(BULK)
    (buffer, checksum), host = run.owner.call(_expose, size), arrays.filled([size], 2)[0]
    local = host.cuda()
    ours = rate(size, lambda: buffer.read_into(local).get())
    if route == "memory":
        result = Result("256 MiB, GPU to GPU", route, "GB/s", 0, ">=", 0.8, "device-to-device copy")
        yield run.compare(result, ours, rate(size, _copy(host.cuda(), local)))
    else:
        pinned, plain = rate(size, _copy(host.cuda(), host.pin_memory())), own_bulk_rate(run, route)
        result = Result(
            "256 MiB, GPU to GPU, staged", route, "GB/s", 0, ">=", 0.8, "pinned copy or the route, if slower"
        )
        yield run.compare(result, ours, lambda: min(pinned(), plain()))
    _copy(local, host)()
    ours()
    arrays.require_same(arrays.checksum([local.cpu()]) == checksum)
