"""The case about huge pages. Every other case has them off in its owner, as its ceiling has."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator

from .. import configured
from . import arrays, usage
from .ceilings import BULK
from .owner import Owner
from .results import Pair, Result, Run
from .transfers import ceiling_rate, rate, whole

_PATIENCE = 10  # seconds for the owner to move its buffer


def _read_until_moved(run: Run, pair: Pair, size: int) -> int:
    """Returns how many bytes the owner has got in huge pages."""
    before, moved, deadline = run.owner.call(usage.in_huge_pages), 0, time.monotonic() + _PATIENCE / (1 + 9 * run.quick)
    while moved < size - (4 << 20) and time.monotonic() < deadline:
        whole(pair)()
        time.sleep(0.05)
        moved = run.owner.call(usage.in_huge_pages) - before
    return int(moved)


def _repeated(run: Run) -> Iterator[Result]:
    size, name = run.scaled(BULK), "256 MiB read again and again"
    pair = run.pair("memory", [size])
    whole(pair)()
    before = run.owner.call(usage.resident)
    note = f"{_read_until_moved(run, pair, size) >> 20} MiB in huge pages"
    grown = 100 * (run.owner.call(usage.resident) / before - 1)
    result = Result(name, "memory", "GB/s", 0, ">=", 1.2, "process_vm_readv of small pages, all cores", note=note)
    yield run.compare(result, rate(size, whole(pair)), ceiling_rate(run, "memory"), rounds=21)
    result = Result(f"{name}, beside memcpy", "memory", "GB/s", 0, ">=", 0.85, "memcpy, all cores")
    yield run.compare(result, rate(size, whole(pair)), lambda: size / run.ceilings.memcpy(size) / 1e9, rounds=21)
    yield Result(f"{name}: the owner has grown", "memory", "%", grown, "<=", 2)
    run.check(pair, whole(pair))


def _untouched(run: Run, route: str) -> Result:
    size = run.scaled(BULK)
    pair = run.pair(route, [size])

    def into_new(off: bool) -> float:
        pair.local[0] = arrays.empty(size)
        with configured(rdma_disable_huge_pages=off):
            return rate(size, whole(pair))()

    target = 1.4 if route == "memory" else None
    result = Result("256 MiB read into untouched memory", route, "GB/s", 0, ">=", target, "without huge pages")
    run.compare(result, lambda: into_new(False), lambda: into_new(True))
    first = arrays.checksum(pair.local)
    run.check(pair, whole(pair))
    arrays.require_same(arrays.checksum(pair.local) == first)
    return result


def huge_pages(run: Run, route: str) -> Iterator[Result]:
    yield _untouched(run, route)
    if route == "memory":
        with Owner() as owner:
            yield from _repeated(dataclasses.replace(run, owner=owner))


ON_EACH_ROUTE = {"huge_pages": huge_pages}
