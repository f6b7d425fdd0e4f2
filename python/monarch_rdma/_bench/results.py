"""How a case is run and reported."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from statistics import median
from typing import Any

from .. import RDMABuffer, RDMAError, configured
from . import arrays
from .ceilings import Ceilings
from .owner import Owner, kept, until_cleared

_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


@dataclasses.dataclass
class Result:
    case: str
    route: str
    unit: str
    value: float
    comparison: str = ""
    target: float | None = None
    """What the ratio has to reach, or the value if there is no baseline."""
    baseline: str | None = None
    baseline_value: float | None = None
    ratio: float | None = None
    note: str = ""
    size: int = 0
    """In bytes, for a point of the sweep."""

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return bool(_COMPARISONS[self.comparison](self.value if self.ratio is None else self.ratio, self.target))

    def as_json(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"met": self.met}


@dataclasses.dataclass
class Pair:
    """Arrays of the same sizes here and in the owner, with different bytes."""

    name: str
    local: list[Any]
    buffers: list[RDMABuffer]
    addresses: list[int]


def settings_for(route: str) -> dict[str, object]:
    return {"rdma_disable_memory_transport": route == "tcp", "rdma_disable_ibverbs": bool(route)}


_seeds = itertools.count(10)


def _expose(name: str, sizes: list[int], seed: int, shared: bool) -> tuple[list[RDMABuffer], list[int]]:
    kept[name] = made = arrays.filled(sizes, seed, shared)
    return [until_cleared(RDMABuffer(array)) for array in made], [arrays.address(array) for array in made]


def _checksum(name: str) -> int:
    return arrays.checksum(kept[name])


@dataclasses.dataclass
class Run:
    owner: Owner
    ceilings: Ceilings
    quick: bool

    def scaled(self, amount: int) -> int:
        return max(amount // 64, 1) if self.quick else amount

    def on(self, route: str) -> AbstractContextManager[None]:
        return configured(**settings_for(route))

    def expose(self, sizes: list[int], seed: int, shared: bool = False) -> tuple[str, list[RDMABuffer], list[int]]:
        name = str(next(_seeds))
        return name, *self.owner.call(_expose, name, sizes, seed, shared)

    def pair(self, route: str, sizes: list[int], shared: bool = False) -> Pair:
        name, buffers, addresses = self.expose(sizes, next(_seeds), shared)
        if route and (taken := buffers[0].transport) != route:
            raise RDMAError(f"wanted the {route} route, but got {taken}: is a MONARCH_ variable set?")
        return Pair(name, arrays.filled(sizes, next(_seeds)), buffers, addresses)

    def check(self, pair: Pair, move: Callable[[], object]) -> None:
        """Makes the two sides differ, moves once more, and compares them."""
        arrays.fill(pair.local, next(_seeds))
        move()
        arrays.require_same(arrays.checksum(pair.local) == self.owner.call(_checksum, pair.name))

    def compare(
        self, result: Result, ours: Callable[[], float], baseline: Callable[[], float], rounds: int = 15
    ) -> Result:
        """Fills in a result by running the two in turn. Its ratio is the median of the rounds' ratios."""
        ours(), baseline()
        pairs = [(baseline(), ours()) for _ in range(2 if self.quick else rounds)]
        result.baseline_value, result.value = map(median, zip(*pairs, strict=True))
        result.ratio = median(mine / theirs for theirs, mine in pairs)
        return result


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def table(results: list[Result]) -> str:
    rows = [("case", "route", "measured", "beside", "ratio", "target", "")]
    for r in results:
        beside = f"{r.baseline_value:.3g} {r.unit} {r.baseline}" if r.baseline else ""
        ratio, unit = ("", f" {r.unit}") if r.ratio is None else (f"{r.ratio:.2f}x", "x")
        target = "" if r.target is None else f"{r.comparison} {r.target:g}{unit}"
        verdict = {True: "ok ", False: "MISSED ", None: ""}[r.met] + r.note
        rows.append((r.case, r.route, f"{r.value:.3g} {r.unit}", beside, ratio, target, verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
