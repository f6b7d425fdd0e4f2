"""The cases. Every one ends by making the two sides differ, moving once more, and comparing the bytes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from functools import partial
from statistics import median, quantiles
from typing import Any

from monarch_rdma._bench import arrays
from monarch_rdma._bench.arrays import gpt2_sizes
from monarch_rdma._bench.sweep import name_of

from .nodes import Start, launcher

SECONDS = 0.7  # for each case, or three times through it
SIZES = (8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20, 1 << 30)
READERS, SHARE = 8, 128 << 20
_seeds = itertools.count()


class Cluster:
    def __init__(self, name: str, route: str) -> None:
        self._name, self._launch = name, launcher(name, route)
        self.owner, self._holders = self._launch(), list[Start]()

    def measure(self, case: str) -> float:
        took = CASES[case][1](self)
        for wait in [node("allocate", [], 0) for node in (*self._holders, self.owner)]:  # for the next library's sake
            wait()
        return took

    def holders(self, count: int) -> list[Start]:
        while len(self._holders) < count:
            self._holders.append(holder := self._launch())
            if self._name == "gloo":
                holder("library", "join", self.owner("library", "admit")())()
        return self._holders[:count]

    def ready(self, sizes: list[int], write: bool = False, count: int = 1) -> tuple[Any, list[Start]]:
        holders = self.holders(count)
        for wait in [node("allocate", sizes, next(_seeds)) for node in (*holders, self.owner)]:
            wait()
        token = self.owner("expose")()
        for holder in holders:
            holder("prepare", token, write)()
        return token, holders

    def check(self, holders: list[Start], expected: int | None = None) -> None:
        """`expected` is the checksum of the owner's side, if that is not its latest tensors."""
        for holder in holders:
            holder("refill", next(_seeds))()
            holder("repeat", 0, 1)()
        if expected is None:
            expected = self.owner("checksum")()
        for holder in holders:
            arrays.require_same(holder("checksum")() == expected)


def plain(sizes: list[int], write: bool, cluster: Cluster, method: str = "repeat") -> float:
    _, (holder,) = cluster.ready(sizes, write)
    took: list[float] = holder(method, SECONDS)()
    cluster.check([holder])
    return median(took)


def fresh(cluster: Cluster) -> float:
    token, (holder,) = cluster.ready(gpt2_sizes())
    took: list[float] = [holder("read_into_fresh", token)() for _ in range(5)]
    cluster.check([holder])
    return median(took)


def new_buffers(cluster: Cluster) -> float:
    _, (holder,), took = *cluster.ready(gpt2_sizes()), []
    for _ in range(5):
        start = time.perf_counter()
        cluster.owner("library", "withdraw")()
        holder("prepare", cluster.owner("expose")(), False)()
        took.append(time.perf_counter() - start)
    cluster.check([holder])
    return median(took)


def readers(cluster: Cluster) -> float:
    _, holders = cluster.ready([SHARE], count=READERS)
    start, rounds = time.perf_counter(), 4
    for wait in [holder("repeat", 0, rounds) for holder in holders]:
        wait()
    took = time.perf_counter() - start
    cluster.check(holders)
    return took / rounds


def beside_bulk(cluster: Cluster) -> float:
    (small, bulk), checksums = cluster.holders(2), []
    for node, size in ((bulk, SHARE), (small, 8)):
        cluster.owner("add", [size], next(_seeds))()
        node("allocate", [size], next(_seeds))()
        node("prepare", cluster.owner("expose")(), False)()
        checksums.append(cluster.owner("checksum")())
    loading = bulk("repeat", 2.5)
    time.sleep(0.2)
    took: list[float] = small("repeat", 2)()
    loading()
    for node, expected in zip((bulk, small), checksums, strict=True):
        cluster.check([node], expected)
    return quantiles(took, n=100, method="inclusive")[-1]


_GPT2 = sum(gpt2_sizes())
CASES: dict[str, tuple[int, Callable[[Cluster], float]]] = {}
"""By name: the bytes moved, or zero to report time; and what measures the seconds that takes."""
for _operation, _write in (("read", False), ("write", True)):
    for _size in SIZES:
        CASES[f"{name_of(_size)} {_operation}"] = _size * (_size >= 1 << 20), partial(plain, [_size], _write)
    CASES[f"10,000 x 4 KiB {_operation}"] = 10_000 * 4096, partial(plain, [4096] * 10_000, _write)
    CASES[f"GPT-2 {_operation}"] = _GPT2, partial(plain, gpt2_sizes(), _write)
CASES |= {
    "GPT-2 into fresh tensors": (_GPT2, fresh),
    "GPT-2 with new buffers": (_GPT2, new_buffers),
    "8 B read beside busy Python": (0, partial(plain, [8], False, method="repeat_beside_python")),
    "256 MiB read beside busy Python": (256 << 20, partial(plain, [256 << 20], False, method="repeat_beside_python")),
    "8 B read beside bulk, 99th percentile": (0, beside_bulk),
    "8 readers together": (READERS * SHARE, readers),  # last, since its idle processes would slow the rest
}
