"""The cases about one replica with a traced loader. They need torch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from .. import Replica, StateDictBuffer, configured, stats
from . import arrays, usage
from .llama import RANKS, Engine, Llama, expected
from .owner import Owner, clear, kept, until_cleared
from .results import Result, Run, settings_for, timed
from .tensors import against_bulk, check

_PULL = f"a traced pull of 1 of {RANKS} ranks"


def _model(run: Run) -> Llama:
    return Llama(run.scaled(2048), 4)


def _serve(model: Llama, dtype: str, snapshots: int = 0) -> StateDictBuffer:
    clear()
    weights = kept["weights"] = until_cleared(StateDictBuffer(dict(model.weights(dtype)), snapshots=snapshots))
    return weights


def _update() -> None:
    with kept["weights"].updating():
        pass


def _replica(weights: StateDictBuffer, engine: Engine, share: bool = True) -> Replica:
    return Replica(weights, engine.state, loader=engine.load_weights, share=share)


def _moved(action: Callable[[], object]) -> int:
    """The payload that the library counts, or what has arrived on TCP sockets if that is more."""
    payload, sockets = sum(stats()["bytes"].values()), usage.Sockets()
    action()
    return max(int(sum(stats()["bytes"].values()) - payload), sockets.bytes_received())


def _bytes(name: str, route: str, moved: int, engine: Engine) -> Result:
    mib, own = moved / 2**20, engine.size / 2**20
    return Result(f"{name}: moved", route, "MiB", mib, "<=", 1.02, "its own", own, mib / own)


def traced(run: Run, route: str) -> Iterator[Result]:
    """A rank's columns are short runs of bytes, which cost more the narrower the model is."""
    for model in (_model(run), Llama(run.scaled(4096), 2)):
        yield from _traced(run, route, model)


def _traced(run: Run, route: str, model: Llama) -> Iterator[Result]:
    engine, wanted = Engine(model), expected(model, "bfloat16")
    ways = {"live tensors": (0, True), "a snapshot": (1, True)}  # a second snapshot would be a base for deltas
    if route == "tcp":  # where a replica that shares paces its batches
        ways["a snapshot, share=False"] = (1, False)
    for way, (snapshots, share) in ways.items():
        name = f"{_PULL}, {model.width} wide, from {way}"
        with _replica(run.owner.call(_serve, model, "bfloat16", snapshots), engine, share) as replica:
            version = 0

            def update() -> None:
                nonlocal version
                run.owner.call(_update)
                version += 1

            def pull() -> None:
                replica.pull(version).get()  # noqa: B023 (a snapshot that was still being read is copied later)

            yield against_bulk(run, route, name, 0.7, engine.size, pull, before=update)
            update()
            yield _bytes(name, route, _moved(pull), engine)
            check(engine.state.values(), pull, wanted)


def _pull_and_cast(weights: StateDictBuffer, model: Llama, route: str) -> tuple[int, int, bool]:
    """The anonymous memory that a replica and its first pull add, the bytes moved, and whether they are right."""
    engine, made = Engine(model), list[Any]()

    def begin() -> None:
        made.append(_replica(weights, engine))
        made.append(_moved(made[0].pull().get))

    with configured(**settings_for(route)):
        added = usage.anonymous_peak(begin)
        replica, moved = made
        with replica:
            for tensor in engine.state.values():
                tensor.fill_(-1)
            replica.pull().get()
    pairs = zip(engine.state.values(), expected(model, "float32"), strict=True)
    return added, moved, all(ours.equal(wanted) for ours, wanted in pairs)


def cast(run: Run, route: str) -> Iterator[Result]:
    model, name = _model(run), f"{_PULL}, float32 to bfloat16"
    weights = run.owner.call(_serve, model, "float32")
    if run.quick:
        added, moved, same = _pull_and_cast(weights, model, route)
    else:
        with Owner() as fresh:  # which has no freed memory to use again
            added, moved, same = fresh.call(_pull_and_cast, weights, model, route)
    arrays.require_same(same)
    yield Result(f"{name}: anonymous memory added", route, "MiB", added / 2**20, "<=", 64)
    if route == "tcp":  # on one host, the reader casts as it copies
        yield _bytes(name, route, moved, Engine(model))


def unchanged(run: Run, route: str) -> Iterator[Result]:
    model, count, name = _model(run), run.scaled(640), "a pull when nothing is new"
    engine = Engine(model)
    with _replica(run.owner.call(_serve, model, "bfloat16", 2), engine) as replica:
        replica.pull().get()
        replica.pull().get()
        payload = sum(stats()["bytes"].values())
        yield Result(name, route, "us", timed(lambda: [replica.pull().get() for _ in range(count)]) / count * 1e6)
        yield Result(f"{name}: payload", route, "B", (sum(stats()["bytes"].values()) - payload) / count, "<=", 0)
        check(engine.state.values(), lambda: replica.pull().get(), expected(model, "bfloat16"))


def applying(run: Run) -> Iterator[Result]:
    model = _model(run)
    engine, wanted = Engine(model), expected(model, "bfloat16")
    with _replica(run.owner.call(_serve, model, "bfloat16"), engine) as replica:

        def fetch_and_apply() -> float:
            run.owner.call(_update)
            replica.fetch().get()
            return timed(replica.apply) * 1e3

        def copy() -> None:
            for ours, spare in zip(engine.state.values(), wanted, strict=True):
                ours.copy_(spare)

        result = Result("apply()", "", "ms", 0, "<=", 1.2, "torch's copy_ of each tensor")
        yield run.compare(result, fetch_and_apply, lambda: timed(copy) * 1e3)
        check(engine.state.values(), fetch_and_apply, wanted)


def _plan(run: Run, model: Llama, name: str) -> Result:
    weights, engine = run.owner.call(_serve, model, "bfloat16"), Engine(model)
    local = list(model.weights("bfloat16"))

    def plan() -> float:
        start = time.perf_counter()
        with _replica(weights, engine):  # which traces and plans, and moves nothing
            return (time.perf_counter() - start) * 1e3

    result = Result(f"tracing and planning: {name}", "", "ms", 0, "<=", 3, "running the loader")
    run.compare(result, plan, lambda: timed(lambda: engine.load_weights(local)) * 1e3, rounds=5)
    with _replica(weights, engine) as replica:
        replica.pull().get()
        check(engine.state.values(), lambda: replica.pull().get(), expected(model, "bfloat16"))
    return result


def tracing(run: Run) -> Iterator[Result]:
    yield _plan(run, _model(run), "Llama's layers")
    per_key = {}
    for times in (1, 10, 40):
        model = Llama(64, times * run.scaled(100))
        keys = len(model.shapes())
        yield (result := _plan(run, model, f"{keys:,} small tensors"))
        per_key[keys] = result.value * 1e3 / keys
    for (few, less), (many, more) in pairwise(per_key.items()):
        name = f"tracing and planning: each of {many:,} keys"
        yield Result(name, "", "us", more, "<=", 1.3, f"each of {few:,}", less, more / less)


ON_EACH_ROUTE = {"traced": traced, "cast": cast, "unchanged": unchanged}
ONCE = {"apply": applying, "tracing": tracing}
