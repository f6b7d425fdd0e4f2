"""The cases where a transfer is not alone, or is not allowed its best way."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median, quantiles

from .. import RDMABuffer, RDMAError, configure
from . import arrays
from .ceilings import BULK
from .owner import Owner, kept
from .results import Result, Run, timed
from .seccomp import forbid_process_vm
from .transfers import BULK_CEILING, SMALL_CEILING, ceiling_rate, latency, rate, whole

_SEED = 5


@contextmanager
def meanwhile(step: Callable[[], object]) -> Iterator[None]:
    """Has another thread repeat `step`."""
    going = [True]

    def repeat() -> None:
        while going:
            step()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        going.clear()
        thread.join()


def awaited(run: Run, route: str) -> Iterator[Result]:
    if route == "memory":  # the read ends within its call, so this would time the case `small` again
        return
    pair, count = run.pair(route, [8]), run.scaled(2000)
    (buffer,), (tensor,) = pair.buffers, pair.local

    async def reads() -> float:
        took, clock = [], time.perf_counter
        for _ in range(count):
            start = clock()
            await buffer.read_into(tensor)
            took.append(clock() - start)
        return median(took) * 1e6

    result = Result("8 B read, awaited", route, "us", 0, "<=", 3, SMALL_CEILING[route])
    yield run.compare(result, lambda: asyncio.run(reads()), lambda: run.ceilings.small(route, count) * 1e6)
    run.check(pair, lambda: asyncio.run(reads()))


def beside(run: Run, route: str) -> Iterator[Result]:
    small, bulk = run.pair(route, [8]), run.pair(route, [run.scaled(BULK)])
    read, took = whole(small), []
    with meanwhile(whole(bulk)):
        for _ in range(run.scaled(3000)):
            time.sleep(0.0005)  # back to back, a stall would count once among thousands
            took.append(timed(read))
    yield Result("8 B read beside bulk, 99th percentile", route, "ms", quantiles(took, n=100)[-1] * 1e3, "<=", 2)

    def beside_python() -> float:
        with meanwhile(int):
            return latency(small, run.scaled(2000))

    result = Result("8 B read beside a busy Python thread", route, "us", 0, baseline="alone")
    yield run.compare(result, beside_python, lambda: latency(small, run.scaled(2000)), rounds=7)
    for pair in (small, bulk):
        run.check(pair, whole(pair))


def _hold(buffer: RDMABuffer, route: str) -> None:
    configure(rdma_disable_memory_transport=route == "tcp", rdma_disable_ibverbs=True)
    kept["buffer"], kept["local"] = buffer, arrays.filled([buffer.size()], 0)[0]
    if buffer.transport != route:
        raise RDMAError(f"wanted the {route} route, but got {buffer.transport}")


def _read(times: int) -> None:
    for _ in range(times):
        kept["buffer"].read_into(kept["local"]).get()


def _read_afresh() -> int:
    """Scrambles the destination, reads once more, and returns its checksum."""
    arrays.fill([kept["local"]], _SEED + 1)
    _read(1)
    return arrays.checksum([kept["local"]])


def _joint_rate(holders: list[Owner], size: int, times: int) -> Callable[[], float]:
    def read() -> None:
        for holder in holders:
            holder.start(_read, times)
        for holder in holders:
            holder.finish()

    return rate(len(holders) * times * size, read)


def _check(holders: list[Owner], size: int) -> None:
    expected = arrays.checksum(arrays.filled([size], _SEED))
    for holder in holders:
        arrays.require_same(holder.call(_read_afresh) == expected)


def readers(run: Run, route: str) -> Iterator[Result]:
    size = run.scaled(BULK)
    (buffer,) = run.expose([size], _SEED)[1]
    with ExitStack() as stack:
        holders = [stack.enter_context(Owner()) for _ in range(2 if run.quick else 8)]
        for holder in holders:
            holder.call(_hold, buffer, route)
        result = Result("8 readers together", route, "GB/s", 0, ">=", 0.8, "one reader")
        yield run.compare(result, _joint_rate(holders, size, 2), _joint_rate(holders[:1], size, 4), rounds=7)
        _check(holders, size)


def relay(run: Run) -> Iterator[Result]:
    size = run.scaled(BULK)
    (buffer,) = run.expose([size], _SEED)[1]
    with Owner() as holder:
        holder.call(forbid_process_vm)
        holder.call(_hold, buffer, "memory")
        name = "256 MiB read, process_vm_readv refused"
        result = Result(name, "memory", "GB/s", 0, ">=", 1.3, BULK_CEILING["tcp"])
        yield run.compare(result, _joint_rate([holder], size, 1), ceiling_rate(run, "tcp"), rounds=21)
        _check([holder], size)


ON_EACH_ROUTE = {"awaited": awaited, "beside": beside, "readers": readers}
ONCE = {"relay": relay}
