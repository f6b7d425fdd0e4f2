"""What one small call costs, in units of torch's own `a.copy_(b)` of one element."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median

from . import arrays
from .results import Pair, Result, Run

# Calls are timed in batches, since reading the clock takes a tenth as long as one of them.
_BATCH = 50


def per_read(pair: Pair, count: int) -> float:
    """In microseconds, for about that many reads."""
    (buffer,), (tensor,) = pair.buffers, pair.local
    took = []
    for _ in range(count // _BATCH + 1):
        start = time.perf_counter()
        for _ in range(_BATCH):
            buffer.read_into(tensor).get()
        took.append(time.perf_counter() - start)
    return median(took) * 1e6 / _BATCH


def _per_copy(count: int) -> float:
    import torch

    a, b = torch.zeros(1), torch.ones(1)
    took = []
    for _ in range(count // _BATCH + 1):
        start = time.perf_counter()
        for _ in range(_BATCH):
            a.copy_(b)
        took.append(time.perf_counter() - start)
    return median(took) * 1e6 / _BATCH


def beside_copy(run: Run, name: str, route: str, target: float, microseconds: Callable[[], float]) -> Result:
    """Without torch there is no unit, and so no target."""
    if not arrays.TORCH:
        return Result(name, route, "us", median(microseconds() for _ in range(3)))
    result = Result(name, route, "us", 0, "<=", target, "torch's copy_ of one element")
    return run.compare(result, microseconds, lambda: _per_copy(run.scaled(2000)))
