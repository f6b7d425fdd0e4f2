"""How a case is run and reported."""

from __future__ import annotations

import dataclasses
import operator
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from .. import RDMABuffer, RDMAError
from . import arrays
from .ceilings import Ceilings
from .owner import Owner

_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


@dataclasses.dataclass
class Result:
    case: str
    route: str
    unit: str
    value: float
    comparison: str
    target: float
    """What the ratio has to reach, or the value if there is no baseline."""
    baseline: str | None = None
    baseline_value: float | None = None
    ratio: float | None = None
    note: str = ""

    @property
    def met(self) -> bool:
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


@dataclasses.dataclass
class Run:
    owner: Owner
    ceilings: Ceilings
    quick: bool
    _seed: int = 1

    def scaled(self, amount: int) -> int:
        return max(amount // 64, 1) if self.quick else amount

    def seed(self) -> int:
        self._seed += 1
        return self._seed

    def pair(self, route: str, sizes: list[int]) -> Pair:
        name = str(self.seed())
        buffers, addresses = self.owner.call("expose", name, sizes, self.seed())
        if route and (taken := buffers[0].transport) != route:
            raise RDMAError(f"wanted the {route} route, but got {taken}: is a MONARCH_ variable set?")
        return Pair(name, arrays.filled(sizes, self.seed()), buffers, addresses)

    def check(self, pair: Pair, move: Callable[[], object]) -> None:
        """Makes the two sides differ, moves once more, and compares them."""
        arrays.fill(pair.local, self.seed())
        move()
        if arrays.checksum(pair.local) != self.owner.call("checksum", pair.name):
            raise RDMAError("WRONG BYTES: the two processes differ after a transfer")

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
        target = f"{r.comparison} {r.target:g}{unit}"
        rows.append(
            (
                r.case,
                r.route,
                f"{r.value:.3g} {r.unit}",
                beside,
                ratio,
                target,
                ("ok " if r.met else "MISSED ") + r.note,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
