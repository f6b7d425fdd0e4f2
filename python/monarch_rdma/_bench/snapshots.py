"""The case about a trainer with snapshots, beside busy readers and a frozen one. It needs numpy."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import Any, NamedTuple

from .. import RDMAError, Replica, StateDictBuffer, _native, configured
from . import arrays
from .owner import Owner, clear, kept, until_cleared
from .results import Result, Run, settings_for

_TENSORS = 16  # of each rank
_MOST_PULLS = 50  # once updates have stopped
_SCRIBBLED = -1


class _Pull(NamedTuple):
    ended: float
    version: int
    published: bool
    """Whether its copy had been made by the time that `updating()` returned."""


def _checksum(tensors: Any) -> int:
    return arrays.checksum(memoryview(tensor).cast("B") for tensor in tensors)


def _serve(rank: int, length: int) -> StateDictBuffer:
    import numpy

    rows = kept["rows"] = numpy.arange(_TENSORS * length, dtype="int32").reshape(_TENSORS, length) + rank
    kept["spare"] = rows.copy()
    state = {f"{rank}.{number}": row for number, row in enumerate(rows)}
    weights = kept["weights"] = until_cleared(StateDictBuffer(state, snapshots=2))
    return weights


def _update() -> float:
    """How long the trainer is held up, in milliseconds."""
    start = time.perf_counter()
    with kept["weights"].updating():
        entered = time.perf_counter()
        kept["rows"][:, 1:] += 1
        kept["rows"][:, 0] = 0
        changed = time.perf_counter()
    return (entered - start + time.perf_counter() - changed) * 1e3


def _train(count: int, pause: float) -> list[tuple[float, float]]:
    """In turn, a local copy on all cores and an update, in milliseconds.

    An update that finds no copy free returns at once, and its version is copied later. To tell
    those from the ones that have published, each tensor is scribbled on as soon as one returns.
    """
    rows, spare, times = kept["rows"], kept["spare"], []
    for _ in range(count):
        time.sleep(pause)
        copy = _native.load().CeilingMemcpy(spare.ctypes.data, rows.ctypes.data, rows.nbytes) / 1e6
        time.sleep(pause)
        times.append((copy, _update()))
        rows[:, 0] = _SCRIBBLED
    return times


def _update_once_more() -> float:
    _update()
    return time.monotonic()


def _owners_checksum() -> int:
    return _checksum(kept["rows"])


def _read(weights: StateDictBuffer, route: str, stays: bool, frozen: bool) -> list[_Pull]:
    """Pulls without a pause, as a replica or by `read_into`, until it has the version that `_stop` names."""
    state, left, pulls = kept["state"], _MOST_PULLS, list[_Pull]()
    with configured(**settings_for(route)), Replica(weights, state) as replica:
        while left and not (pulls and pulls[-1].version == kept["last"]):
            left -= kept["last"] is not None
            try:
                version = (replica.pull() if stays else weights.read_into(state)).get()
            except RDMAError:
                if not frozen:
                    raise
            else:
                pulls.append(_Pull(time.monotonic(), version, all(row[0] != _SCRIBBLED for row in state.values())))
            kept["begun"] = True
    return pulls


def _start(weights: StateDictBuffer, length: int, route: str, stays: bool, frozen: bool) -> None:
    import numpy

    kept.update(state={key: numpy.zeros(length, "int32") for key in weights}, last=None, begun=False)
    pool = ThreadPoolExecutor(1)
    reading = kept["reading"] = pool.submit(_read, weights, route, stays, frozen)
    pool.shutdown(wait=False)
    while not kept["begun"] and not reading.done():
        time.sleep(0.01)


def _stop(last: int, ranks: int) -> tuple[list[_Pull], list[int]]:
    """Returns its pulls, and the checksum of each rank's tensors."""
    kept["last"] = last
    pulls, state = kept["reading"].result(), kept["state"]
    return pulls, [_checksum(state[f"{rank}.{number}"] for number in range(_TENSORS)) for rank in range(ranks)]


def _all(owners: Sequence[Owner], function: Any, *arguments: object) -> list[Any]:
    for owner in owners:
        owner.start(function, *arguments)
    return [owner.finish() for owner in owners]


def _measure(run: Run, route: str, ranks: list[Owner], live: list[Owner], frozen: Owner) -> Iterator[Result]:
    length, count = run.scaled(128 << 20) // 4 // _TENSORS // len(ranks), 3 if run.quick else 30 // len(ranks)
    handles = [owner.call(_serve, rank, length) for rank, owner in enumerate(ranks)]
    weights = StateDictBuffer.merge(handles) if len(ranks) > 1 else handles[0]
    for number, reader in enumerate([frozen, *live]):
        reader.call(_start, weights, length, route, number % 2 == 1, reader is frozen)
    os.kill(frozen.pid, signal.SIGSTOP)  # almost certainly inside a read, since it never pauses
    try:
        times = _all(ranks, _train, count, 0.01 if run.quick else 0.2)[0]
        stopped, last = max(_all(ranks, _update_once_more)), count + 1
        logs = _all(live, _stop, last, len(ranks))
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    wanted = _all(ranks, _owners_checksum)
    arrays.require_same(all(checksums == wanted for _, checksums in [*logs, frozen.call(_stop, last, len(ranks))]))
    _all(ranks, clear)

    crowd = f"{len(live)} busy readers and a frozen one"
    needed = [1 + sum(pull.ended > stopped and pull.version != last for pull in pulls) for pulls, _ in logs]
    name = f"pulls to the newest version of {len(ranks)} rank{'s' * (len(ranks) > 1)}, {crowd}"
    yield Result(name, route, "pulls", max(needed), "<=", 2, note="with the one under way")
    if len(ranks) == 1:
        seen = {pull.version for pulls, _ in logs for pull in pulls if pull.published}
        yield from _updates(route, crowd, [pair for version, pair in enumerate(times, 1) if version in seen], count)


def _updates(route: str, crowd: str, published: list[tuple[float, float]], count: int) -> Iterator[Result]:
    yield Result(f"updates seen to publish, {crowd}", route, "updates", len(published), ">=", 1, note=f"of {count}")
    if published:
        theirs, ours = map(median, zip(*published, strict=True))
        ratio = median(update / copy for copy, update in published)
        yield Result(f"an updating() that publishes, {crowd}", route, "ms", ours, "<=", 1.3, "memcpy", theirs, ratio)


def snapshots(run: Run, route: str) -> Iterator[Result]:
    with ExitStack() as stack:
        frozen, *live = (stack.enter_context(Owner()) for _ in range(3 if run.quick else 9))
        yield from _measure(run, route, [run.owner], live, frozen)
        others = [stack.enter_context(Owner()) for _ in range(1 if run.quick else 2)]
        yield from _measure(run, route, [run.owner, *others], live, frozen)


ON_EACH_ROUTE = {"snapshots": snapshots}
