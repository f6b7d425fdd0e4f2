"""The cases about strides. They need torch."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import RDMAAction, TensorBuffer
from . import arrays
from .owner import until_cleared
from .results import Result, Run, timed
from .transfers import own_bulk_rate, rate

Shape = tuple[int, ...]

_SCRAMBLED = -1  # which `random_tensor` never gives


def random_tensor(shape: Shape, seed: int) -> Any:
    """Equal in any process for one seed."""
    import torch

    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _expose(shape: Shape, seed: int, transposed: bool = False) -> TensorBuffer:
    tensor = random_tensor(shape, seed)
    return until_cleared(TensorBuffer(tensor.T if transposed else tensor))


def check(destinations: Iterable[Any], move: Callable[[], object], expected: Iterable[Any]) -> None:
    """Scrambles the destinations, moves once more, and compares them."""
    pairs = list(zip(destinations, expected, strict=True))
    for destination, _ in pairs:
        destination.fill_(_SCRAMBLED)
    move()
    arrays.require_same(all(destination.equal(wanted) for destination, wanted in pairs))


def against_bulk(
    run: Run,
    route: str,
    name: str,
    target: float,
    size: int,
    move: Callable[[], object],
    before: Callable[[], object] = lambda: None,
) -> Result:
    """`before` comes before each move, and is not timed."""

    def ours() -> float:
        before()
        return rate(size, move)()

    return run.compare(Result(name, route, "GB/s", 0, ">=", target, "our bulk read"), ours, own_bulk_rate(run, route))


def columns(run: Run, route: str) -> Iterator[Result]:
    shape = (run.scaled(8192), 8192)
    remote, half = run.owner.call(_expose, shape, 1), random_tensor((shape[0], 4096), 2)

    def read() -> None:
        remote[:, :4096].read_into(half).get()

    yield against_bulk(run, route, "half the columns of 8192 x 8192", 0.7, half.nbytes, read)
    check([half], read, [random_tensor(shape, 1)[:, :4096]])


def pages(run: Run, route: str) -> Iterator[Result]:
    shape, count, choose = (run.scaled(8000), 8192), run.scaled(2000), random.Random(0)
    remote, cache = run.owner.call(_expose, shape, 1), random_tensor(shape, 2)
    theirs, ours = (choose.sample(range(shape[0]), count) for _ in range(2))

    def gather() -> None:
        RDMAAction().read_remote(cache, remote, dst_index=ours, src_index=theirs).submit().get()

    yield against_bulk(run, route, "2,000 scattered pages of 32 KiB", 0.7, count * cache[0].nbytes, gather)
    expected = cache.new_full(shape, _SCRAMBLED)
    expected[ours] = random_tensor(shape, 1)[theirs]
    check([cache], gather, [expected])


def strided(run: Run, route: str) -> Iterator[Result]:
    shape = (run.scaled(8192), 8192)
    local = random_tensor(shape, 1)
    yield _strided(run, route, "transposed 8192 x 8192", run.owner.call(_expose, shape, 1, True), local.T)
    yield _strided(run, route, "every other element of that", run.owner.call(_expose, shape, 1)[:, ::2], local[:, ::2])


def _strided(run: Run, route: str, name: str, remote: TensorBuffer, same_here: Any) -> Result:
    dense, packed = (random_tensor(remote.shape, seed) for seed in (2, 3))
    contiguous = run.owner.call(_expose, remote.shape, 4)
    result = run.compare(
        Result(name, route, "ms", 0, "<=", 1.5, "torch's copy_, then a contiguous read"),
        lambda: timed(lambda: remote.read_into(dense).get()) * 1e3,
        lambda: timed(lambda: contiguous.read_into(packed.copy_(same_here)).get()) * 1e3,
        rounds=7,
    )
    check([dense], lambda: remote.read_into(dense).get(), [same_here])
    return result


ON_EACH_ROUTE = {"columns": columns, "pages": pages, "strided": strided}
