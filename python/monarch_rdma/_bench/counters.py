"""The cases about shared memory, atomics, signals and messages."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from .. import RDMAAction, RDMAInbox, RDMASignal
from . import arrays
from .ceilings import BULK
from .overhead import beside_copy, per_read
from .owner import kept, until_cleared
from .results import Result, Run, timed
from .transfers import SMALL_CEILING, rate, whole


def shared(run: Run) -> Iterator[Result]:
    size, count = run.scaled(BULK), run.scaled(2000)
    pair = run.pair("memory", [size], shared=True)
    for name, write in (("read", False), ("write", True)):
        result = Result(f"shared 256 MiB {name}", "memory", "GB/s", 0, ">=", 0.9, "memcpy, all cores")
        yield run.compare(result, rate(size, whole(pair, write)), lambda: size / run.ceilings.memcpy(size) / 1e9, 21)
        run.check(pair, whole(pair, write))

    def bare() -> float:
        return run.ceilings.small("memory", count) * 1e6

    word = run.pair("memory", [8], shared=True)
    yield beside_copy(run, "shared 8 B read", "memory", 1.5, lambda: per_read(word, count))
    run.check(word, whole(word))

    old, adding, added = arrays.view(word.local[0]).cast("Q"), RDMAAction(), 0
    first = old[0]
    adding.fetch_add(word.buffers[0], word.local[0], 1)

    def atomic() -> float:
        nonlocal added
        took, clock, added = [], time.perf_counter, added + count
        for _ in range(count):
            start = clock()
            adding.submit().get()
            took.append(clock() - start)
        return median(took) * 1e6

    result = Result("shared fetch_add, submitted again", "memory", "us", 0, "<=", 2.5, SMALL_CEILING["memory"])
    yield run.compare(result, atomic, bare)
    old[0] = first
    adding.submit().get()
    arrays.require_same(old[0] == (first + added) % 2**64)


def _new_signal() -> RDMASignal:
    kept["signal"], kept["seen"] = (made := until_cleared(RDMASignal())), 0
    return made


def _wake(count: int) -> list[float]:
    """The clock is the host's, so the other process can compare these times with its own."""
    times = []
    for _ in range(count):
        kept["seen"] += 1
        kept["signal"].wait(kept["seen"]).get()
        times.append(time.monotonic())
    return times


def _new_inbox() -> RDMAInbox:
    inbox = kept["inbox"] = until_cleared(RDMAInbox())
    return inbox


def _receive(count: int) -> None:
    for _ in range(count):
        kept["inbox"].receive().get()


def signalled(run: Run) -> Iterator[Result]:
    with run.on("tcp"):
        pair, count = run.pair("tcp", [8]), run.scaled(1000)
        action = RDMAAction().write_remote(pair.buffers[0], pair.local[0]).signal(run.owner.call(_new_signal))

        def to_waiter() -> float:
            run.owner.start(_wake, count)
            sent = []
            for _ in range(count):
                time.sleep(0)  # lets the waiter wait again
                sent.append(time.monotonic())
                action.submit().get()
            woken: list[float] = run.owner.finish()
            return median(woke - at for at, woke in zip(sent, woken, strict=True)) * 1e6

        result = Result("write and signal, to the waiter", "tcp", "us", 0, "<=", 3, SMALL_CEILING["tcp"])
        yield run.compare(result, to_waiter, lambda: run.ceilings.small("tcp", count) * 1e6)
        run.check(pair, lambda: action.submit().get())

        def write() -> RDMAAction:
            return RDMAAction().write_remote(pair.buffers[0], pair.local[0])

        def per_submit(action: RDMAAction, messages: int = 0) -> float:
            took = median(timed(lambda: action.submit().get()) for _ in range(count))
            run.owner.call(_receive, messages)
            return took * 1e6

        inbox, alone = run.owner.call(_new_inbox), write()
        for name, ending, messages in (("signal", action, 0), ("message", write().notify(inbox, b"landed"), count)):
            result = Result(f"8 B write with a {name}", "tcp", "us", 0, "<=", 1.5, "the write alone")
            yield run.compare(result, partial(per_submit, ending, messages), partial(per_submit, alone))
            run.check(pair, partial(per_submit, ending, messages))


ONCE = {"shared": shared, "signal": signalled}
