"""The cases. Every one ends by making the two sides differ, moving once more, and comparing the bytes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from functools import partial
from statistics import median, quantiles
from typing import Any, NamedTuple

from monarch_rdma._bench import arrays
from monarch_rdma._bench.arrays import gpt2_sizes
from monarch_rdma._bench.sweep import name_of

from . import network
from .nodes import Start, launcher

SECONDS = 0.1  # of a turn, which is at least one move
WARM_MOVES, WARM_LIMIT = 5, 2.0  # the warm-up's moves, and the seconds after which no more of them start
WARM_BULK, WARM_SMALL = 1.0, 0.3  # the seconds that it lasts at least: from 16 MiB, and below
STALLED, TRIES = 10, 8  # a turn that is so many times slower than the library's best is taken again, so often at most
SIZES = (8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20, 1 << 30)
READERS, SHARE = 8, 128 << 20
_seeds = itertools.count()


class Prepared(NamedTuple):
    turn: Callable[[float], float]
    """Moves for that many seconds and at least once, and returns the case's figure."""
    check: Callable[[], None]


class Cluster:
    def __init__(self, name: str, route: str) -> None:
        self.name, self._route, self._launch = name, route, launcher(name, route)
        self.owner, self._holders = self._launch(True), list[Start]()
        self.holders(1)
        self._free()  # which waits until they have started

    def begin(self, case: str) -> None:
        """Prepares the case and warms it up."""
        self._size, prepare = CASES[case]
        self._prepared, start = prepare(self), time.perf_counter()
        self._best = float("inf")
        for _ in range(WARM_MOVES):
            self._take(0)
            if time.perf_counter() - start > WARM_LIMIT:
                break
        while (left := start + (WARM_BULK if self._size >= 16 << 20 else WARM_SMALL) - time.perf_counter()) > 0:
            self._take(min(left, SECONDS))

    def _take(self, seconds: float) -> float:
        took = self._prepared.turn(seconds)
        self._best = min(self._best, took)
        return took

    def turn(self) -> float:
        """Processes that spin can be thawed onto one core, and then wait whole time slices for each other."""
        for _ in range(TRIES):
            if (took := self._take(SECONDS)) <= STALLED * self._best:
                break
        return took

    def end(self) -> None:
        self._prepared.check()
        self._free()

    def _free(self) -> None:
        for wait in [node("allocate", [], 0) for node in (*self._holders, self.owner)]:
            wait()

    def holders(self, count: int) -> list[Start]:
        while len(self._holders) < count:
            self._holders.append(holder := self._launch(False))
            if self.name == "gloo":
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
        for wait in [holder("refill", next(_seeds)) for holder in holders]:
            wait()
        before = network.carried() if self._route == "veth" else None
        for wait in [holder("repeat", 0) for holder in holders]:
            wait()
        if before is not None and network.carried() - before < sum(holder("size")() for holder in holders):
            raise RuntimeError("the bytes did not cross the veth pair")
        checksums = [holder("checksum") for holder in holders]
        if expected is None:
            expected = self.owner("checksum")()
        for checksum in checksums:
            arrays.require_same(checksum() == expected)


def plain(sizes: list[int], write: bool, cluster: Cluster, method: str = "repeat") -> Prepared:
    # Monarch takes 7 to 19 s for a batch of 10,000, so it moves a tenth of that, and its time is multiplied.
    parts = 10 if cluster.name == "monarch" and len(sizes) == 10_000 else 1
    _, (holder,) = cluster.ready(sizes[::parts], write)
    return Prepared(lambda seconds: parts * median(holder(method, seconds)()), partial(cluster.check, [holder]))


def fresh(cluster: Cluster) -> Prepared:
    token, (holder,) = cluster.ready(gpt2_sizes())
    return Prepared(lambda _: holder("read_into_fresh", token)(), partial(cluster.check, [holder]))


def new_buffers(cluster: Cluster) -> Prepared:
    _, (holder,) = cluster.ready(gpt2_sizes())

    def turn(_: float) -> float:
        start = time.perf_counter()
        cluster.owner("library", "withdraw")()
        holder("prepare_and_read", cluster.owner("expose")())()
        return time.perf_counter() - start

    return Prepared(turn, partial(cluster.check, [holder]))


def readers(cluster: Cluster) -> Prepared:
    _, holders = cluster.ready([SHARE], count=READERS)

    def turn(_: float) -> float:
        start = time.perf_counter()
        for wait in [holder("repeat", 0) for holder in holders]:
            wait()
        return time.perf_counter() - start

    return Prepared(turn, partial(cluster.check, holders))


def beside_bulk(cluster: Cluster) -> Prepared:
    (small, bulk), checksums = cluster.holders(2), []
    for node, size in ((bulk, SHARE), (small, 8)):
        cluster.owner("add", [size], next(_seeds))()
        node("allocate", [size], next(_seeds))()
        node("prepare", cluster.owner("expose")(), False)()
        checksums.append(cluster.owner("checksum")())

    def turn(seconds: float) -> float:
        loading = bulk("repeat", 3.6 * seconds)
        time.sleep(0.3 * seconds)
        took: list[float] = small("repeat", 3 * seconds, 2)()  # a percentile needs a longer turn
        loading()
        return quantiles(took, n=100, method="inclusive")[-1]

    def check() -> None:
        for node, expected in zip((bulk, small), checksums, strict=True):
            cluster.check([node], expected)

    return Prepared(turn, check)


_GPT2 = sum(gpt2_sizes())
CASES: dict[str, tuple[int, Callable[[Cluster], Prepared]]] = {}
"""By name: the bytes moved, or zero to report time; and what prepares the case."""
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
