"""The cases about long jobs, dead peers and encryption."""

from __future__ import annotations

import dataclasses
import os
import signal
import time
from collections.abc import Iterator

from .. import PeerUnreachableError, RDMAAction, RDMABuffer, RDMAError
from . import arrays, usage
from .ceilings import BULK
from .owner import Owner, kept
from .results import Result, Run, timed
from .transfers import latency, own_bulk_rate, rate, whole

_MILLION = 1_000_000


def _growth(name: str, route: str, before: list[dict[str, float]], after: list[dict[str, float]]) -> Result:
    """The most that any process has gained."""
    gained = {key: max(late[key] - early[key] for early, late in zip(before, after, strict=True)) for key in before[0]}
    memory = gained.pop("MiB")
    note = "(" + ", ".join(f"{count:+g} {what}" for what, count in gained.items()) + ")"
    return Result(name, route, "MiB", memory, "<", 8, note=note)


def soak(run: Run, route: str) -> Iterator[Result]:
    pair, count = run.pair(route, [4096]), run.scaled(_MILLION)
    read, write = whole(pair), whole(pair, write=True)
    marks = []
    for rounds in (count // 20, count // 2):  # the first lets both heaps reach their working size
        for _ in range(rounds):
            read()
            write()
        marks.append([usage.holdings(), run.owner.call(usage.holdings)])
    yield _growth("growth over 1,000,000 operations", route, *marks)
    run.check(pair, read)
    run.check(pair, write)


def _churn(count: int) -> dict[str, float]:
    (array,) = arrays.filled([4096], 0)
    for _ in range(count):
        RDMABuffer(array).drop().get()
    return usage.holdings()


def churn(run: Run) -> Iterator[Result]:
    marks = [[run.owner.call(_churn, run.scaled(count))] for count in (_MILLION // 10, _MILLION)]
    yield _growth("growth over 1,000,000 creates and drops", "", *marks)


def _cost_of_buffers(count: int, apart: bool) -> float:
    """With their handles. A torch storage of its own is dearer, since each has to be guarded."""
    whole = arrays.filled([8 * count], 0)[0]
    made = [whole[at : at + 8] for at in range(0, len(whole), 8)]
    if apart:
        made = [part.clone() if arrays.TORCH else bytearray(part) for part in made]
    RDMABuffer(made[0]).drop().get()
    before = usage.resident()
    kept["buffers"] = [RDMABuffer(array) for array in made]
    return (usage.resident() - before) / count


def million(run: Run) -> Iterator[Result]:
    for apart, where in ((False, "in one tensor"), (True, "a tensor each")):
        with Owner() as owner:
            cost = owner.call(_cost_of_buffers, run.scaled(_MILLION), apart)
            os.kill(owner.pid, signal.SIGKILL)
        yield Result(f"each of 1,000,000 live buffers, {where}", "", "bytes", cost, "<", 1024)


def failures(run: Run, route: str) -> Iterator[Result]:
    with Owner() as victim:
        doomed = dataclasses.replace(run, owner=victim)
        theirs, ours = doomed.pair(route, [64 << 20]), run.pair(route, [8])
        again = RDMAAction().read_remote(theirs.local[0], theirs.buffers[0])
        again.submit().get()

        def beside_frozen() -> float:
            os.kill(victim.pid, signal.SIGSTOP)
            try:
                stuck = again.submit()
                time.sleep(0.03)  # its requests are sent, and its threads have gone to sleep
                return latency(ours, run.scaled(2000))
            finally:
                os.kill(victim.pid, signal.SIGCONT)
                stuck.get()

        if route != "memory":  # where a frozen owner holds nothing up, so both sides would time the same reads
            result = Result("8 B read beside a frozen owner", route, "us", 0, "<=", 1.25, "with none frozen")
            yield run.compare(result, beside_frozen, lambda: latency(ours, run.scaled(2000)))
            run.check(ours, whole(ours))
        doomed.check(theirs, lambda: again.submit().get())

        def until_error() -> None:
            os.kill(victim.pid, signal.SIGKILL)
            for _ in range(1000):
                if isinstance(again.submit().exception(), PeerUnreachableError):
                    return
            raise RDMAError("a killed owner gave no PeerUnreachableError")

        yield Result("from a kill to the error", route, "ms", timed(until_error) * 1e3, "<", 1000)


def encrypted(run: Run) -> Iterator[Result]:
    with Owner(rdma_encrypt=True, rdma_disable_memory_transport=True) as owner:
        secure, size = dataclasses.replace(run, owner=owner), run.scaled(BULK)
        pair = secure.pair("tcp", [size])
        with run.on("tcp"):
            result = Result("256 MiB read, encrypted", "tcp", "GB/s", 0, baseline="our plain TCP")
            plain = own_bulk_rate(run, "tcp")
            yield run.compare(result, rate(size, whole(pair)), plain, rounds=7)

            def allowed() -> float:
                return 1 / (1 / plain() + run.ceilings.cipher(size) * 1e9 / size)

            result = Result(
                "256 MiB read, encrypted, beside its ceiling", "tcp", "GB/s", 0, ">=", 0.85, "plain TCP and the cipher"
            )
            yield run.compare(result, rate(size, whole(pair)), allowed)
        secure.check(pair, whole(pair))


ON_EACH_ROUTE = {"soak": soak, "failures": failures}
ONCE = {"churn": churn, "million": million, "encrypted": encrypted}
