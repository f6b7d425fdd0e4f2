"""How the cost of a model grows with its tensors. It uses numpy, since 64 copies of torch are a lot."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from typing import Any

from .. import StateDictBuffer
from . import arrays, usage
from .owner import Owner, clear, kept, until_cleared
from .results import Result, Run


def _state(numbers: range) -> dict[str, Any]:
    import numpy

    return {f"layers.{n // 100}.experts.{n % 100}.weight": numpy.full(16, n, "f4") for n in numbers}


def _expose(numbers: range) -> tuple[bytes, float]:
    kept["state"] = state = _state(numbers)
    began = time.perf_counter()
    return until_cleared(StateDictBuffer(state)).to_bytes(), time.perf_counter() - began


def _read(handles: list[bytes], count: int) -> tuple[float, int, bool]:
    """From the handles' bytes to the end of the first read: seconds, memory added, and whether the bytes are right."""
    state = _state(range(count))
    before, began = usage.reset_peak(), time.perf_counter()
    weights = StateDictBuffer.merge(map(StateDictBuffer.from_bytes, handles))
    weights.read_into(state).get()
    took, added = time.perf_counter() - began, usage.peak() - before
    for array in state.values():
        array.fill(-1)
    weights.read_into(state).get()
    return took, added, all((array == n).all() for n, array in enumerate(state.values()))


def _cost(ranks: list[Owner], count: int) -> tuple[float, float]:
    """Seconds in all the ranks and one reader, and MiB in the reader."""
    with Owner() as reader:
        # What does not grow with the tensors, such as loading Go and connecting, comes first and is left out.
        for tensors in (len(ranks), count):
            exposed = [rank.call(_expose, range(at, tensors, len(ranks))) for at, rank in enumerate(ranks)]
            took, added, right = reader.call(_read, [handle for handle, _ in exposed], tensors)
            arrays.require_same(right)
            for rank in ranks:
                rank.call(clear)
    return took + sum(seconds for _, seconds in exposed), added / 2**20


def scale(run: Run) -> Iterator[Result]:
    with ExitStack() as stack:
        ranks = [stack.enter_context(Owner()) for _ in range(2 if run.quick else 64)]
        counts = run.scaled(10_000), run.scaled(100_000)
        rounds = [[_cost(ranks, count) for count in counts] for _ in range(1 if run.quick else 5)]
    for at, (what, unit) in enumerate((("expose, merge and read", "s"), ("the reader's memory", "MiB"))):
        few, many = (median(costs[size][at] for costs in rounds) for size in (0, 1))
        name = f"100,000 tensors over 64 ranks: {what}"
        yield Result(name, "", unit, many, "<=", 12, "for 10,000", few, many / few if few else None)


ONCE = {"scale": scale}
