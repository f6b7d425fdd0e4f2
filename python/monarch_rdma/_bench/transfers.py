"""The cases that move bytes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from statistics import median

from .. import RDMAAction
from . import arrays
from .ceilings import BULK
from .overhead import beside_copy, per_read
from .results import Pair, Result, Run, timed

BULK_CEILING = {"memory": "process_vm_readv/writev, all cores", "tcp": "plain sockets, all cores"}
SMALL_CEILING = {"memory": "bare process_vm_readv", "tcp": "plain round trip"}


def rate(size: int, move: Callable[[], object]) -> Callable[[], float]:
    return lambda: size / timed(move) / 1e9


def ceiling_rate(run: Run, route: str, write: bool = False) -> Callable[[], float]:
    size = run.scaled(BULK)
    return lambda: size / run.ceilings.bulk(route, size, write) / 1e9


def whole(pair: Pair, write: bool = False) -> Callable[[], None]:
    """Moves a pair's first array."""
    start = pair.buffers[0].write_from if write else pair.buffers[0].read_into
    return lambda: start(pair.local[0]).get()


def own_bulk_rate(run: Run, route: str) -> Callable[[], float]:
    size = run.scaled(BULK)
    return rate(size, whole(run.pair(route, [size])))


def bulk(run: Run, route: str) -> Iterator[Result]:
    size = run.scaled(BULK)
    pair = run.pair(route, [size])
    for name, write in (("read", False), ("write", True)):
        target = 1.2 if route == "tcp" and not write else 0.9
        result = Result(f"256 MiB {name}", route, "GB/s", 0, ">=", target, BULK_CEILING[route])
        yield run.compare(result, rate(size, whole(pair, write)), ceiling_rate(run, route, write), rounds=21)
        run.check(pair, whole(pair, write))


def latency(pair: Pair, count: int) -> float:
    """The median of that many reads, in microseconds."""
    (buffer,), (tensor,) = pair.buffers, pair.local
    took, clock = [], time.perf_counter
    for _ in range(count):
        start = clock()
        buffer.read_into(tensor).get()
        took.append(clock() - start)
    return median(took) * 1e6


def small(run: Run, route: str) -> Iterator[Result]:
    pair, count = run.pair(route, [8]), run.scaled(2000)

    def bare() -> float:
        return run.ceilings.small(route, count) * 1e6

    if route == "memory":
        name = "8 B read, less a bare process_vm_readv"
        result = beside_copy(run, name, route, 1.5, lambda: per_read(pair, count) - bare())
        result.note = f"(which takes {bare():.3g} us)"
        yield result
    else:
        result = Result("8 B read", route, "us", 0, "<=", 2, SMALL_CEILING[route])
        yield run.compare(result, lambda: latency(pair, count), bare)
    run.check(pair, whole(pair))


def pieces(run: Run, route: str) -> Iterator[Result]:
    count, size = run.scaled(10_000), 4096
    pair, action = run.pair(route, [size] * count), RDMAAction()
    for tensor, buffer in zip(pair.local, pair.buffers, strict=True):
        action.read_remote(tensor, buffer)

    def submit() -> None:
        action.submit().get()

    name = "10,000 x 4 KiB, submitted again"
    if route == "memory":
        yield run.compare(
            Result(name, route, "us/piece", 0, "<=", 1.5, "batched process_vm_readv"),
            lambda: timed(submit) * 1e6 / count,
            lambda: run.ceilings.gather(pair.local, pair.addresses, size) * 1e6 / count,
        )
    else:
        result = Result(name, route, "GB/s", 0, ">=", 0.4, BULK_CEILING[route])
        yield run.compare(result, rate(count * size, submit), ceiling_rate(run, route))
    run.check(pair, submit)


def gpt2(run: Run, route: str) -> Iterator[Result]:
    sizes = [run.scaled(size) for size in arrays.gpt2_sizes()]
    pair, loop = run.pair(route, sizes), asyncio.new_event_loop()

    async def gather() -> None:
        await asyncio.gather(*(b.read_into(t) for b, t in zip(pair.buffers, pair.local, strict=True)))

    def pull() -> None:
        loop.run_until_complete(gather())

    result = Result("GPT-2, asyncio.gather", route, "GB/s", 0, ">=", 0.8, "our bulk read")
    yield run.compare(result, rate(sum(sizes), pull), own_bulk_rate(run, route))
    run.check(pair, pull)
    loop.close()


CASES = {"bulk": bulk, "small": small, "pieces": pieces, "gpt2": gpt2}
