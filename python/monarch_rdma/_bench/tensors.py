"""The cases about strides and whole models. They need torch."""

from __future__ import annotations

import os
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from .. import RDMAAction, StateDictBuffer, TensorBuffer
from . import arrays
from .owner import Owner, until_cleared
from .results import Result, Run, timed
from .transfers import own_bulk_rate, rate

Shape = tuple[int, ...]

_SCRAMBLED = -1  # which `_tensor` never gives


def _tensor(shape: Shape, seed: int) -> Any:
    """Equal in any process for one seed."""
    import torch

    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _expose(shape: Shape, seed: int, transposed: bool = False) -> TensorBuffer:
    tensor = _tensor(shape, seed)
    return until_cleared(TensorBuffer(tensor.T if transposed else tensor))


def _check(destinations: Iterable[Any], move: Callable[[], object], expected: Iterable[Any]) -> None:
    """Scrambles the destinations, moves once more, and compares them."""
    pairs = list(zip(destinations, expected, strict=True))
    for destination, _ in pairs:
        destination.fill_(_SCRAMBLED)
    move()
    arrays.require_same(all(destination.equal(wanted) for destination, wanted in pairs))


def _against_bulk(run: Run, route: str, name: str, target: float, size: int, move: Callable[[], object]) -> Result:
    result = Result(name, route, "GB/s", 0, ">=", target, "our bulk read")
    return run.compare(result, rate(size, move), own_bulk_rate(run, route))


def columns(run: Run, route: str) -> Iterator[Result]:
    shape = (run.scaled(8192), 8192)
    remote, half = run.owner.call(_expose, shape, 1), _tensor((shape[0], 4096), 2)

    def read() -> None:
        remote[:, :4096].read_into(half).get()

    yield _against_bulk(run, route, "half the columns of 8192 x 8192", 0.7, half.nbytes, read)
    _check([half], read, [_tensor(shape, 1)[:, :4096]])


def pages(run: Run, route: str) -> Iterator[Result]:
    shape, count, choose = (run.scaled(8000), 8192), run.scaled(2000), random.Random(0)
    remote, cache = run.owner.call(_expose, shape, 1), _tensor(shape, 2)
    theirs, ours = (choose.sample(range(shape[0]), count) for _ in range(2))

    def gather() -> None:
        RDMAAction().read_remote(cache, remote, dst_index=ours, src_index=theirs).submit().get()

    yield _against_bulk(run, route, "2,000 scattered pages of 32 KiB", 0.7, count * cache[0].nbytes, gather)
    expected = cache.new_full(shape, _SCRAMBLED)
    expected[ours] = _tensor(shape, 1)[theirs]
    _check([cache], gather, [expected])


def strided(run: Run, route: str) -> Iterator[Result]:
    shape = (run.scaled(8192), 8192)
    local = _tensor(shape, 1)
    yield _strided(run, route, "transposed 8192 x 8192", run.owner.call(_expose, shape, 1, True), local.T)
    yield _strided(run, route, "every other element of that", run.owner.call(_expose, shape, 1)[:, ::2], local[:, ::2])


def _strided(run: Run, route: str, name: str, remote: TensorBuffer, same_here: Any) -> Result:
    dense, packed = (_tensor(remote.shape, seed) for seed in (2, 3))
    contiguous = run.owner.call(_expose, remote.shape, 4)
    result = run.compare(
        Result(name, route, "ms", 0, "<=", 1.5, "torch's copy_, then a contiguous read"),
        lambda: timed(lambda: remote.read_into(dense).get()) * 1e3,
        lambda: timed(lambda: contiguous.read_into(packed.copy_(same_here)).get()) * 1e3,
        rounds=7,
    )
    _check([dense], lambda: remote.read_into(dense).get(), [same_here])
    return result


def _model(shapes: list[Shape], seed: int) -> dict[str, Any]:
    return {f"weight{i}": _tensor(shape, seed + i) for i, shape in enumerate(shapes)}


def _expose_model(shapes: list[Shape]) -> StateDictBuffer:
    return until_cleared(StateDictBuffer(_model(shapes, 0)))


def _expose_shards(shapes: list[Shape], rendezvous: str, rank: int, ranks: int) -> StateDictBuffer:
    import torch.distributed as distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    shards = {key: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for key, t in _model(shapes, 0).items()}
    weights = StateDictBuffer(shards)
    distributed.barrier()
    distributed.destroy_process_group()
    return weights


def _pull(run: Run, route: str, name: str, target: float, weights: StateDictBuffer) -> Result:
    shapes = [remote.shape for remote in weights.values()]
    model, size = _model(shapes, 1000), sum(remote.nbytes for remote in weights.values())
    result = _against_bulk(run, route, name, target, size, lambda: weights.read_into(model).get())
    _check(model.values(), lambda: weights.read_into(model).get(), _model(shapes, 0).values())
    return result


def _gpt2(run: Run) -> list[Shape]:
    return [(run.scaled(rows), *rest) for rows, *rest in arrays.gpt2_shapes()]


def state_dict(run: Run, route: str) -> Iterator[Result]:
    yield _pull(run, route, "GPT-2, StateDictBuffer", 0.85, run.owner.call(_expose_model, _gpt2(run)))


def small_tensors(run: Run, route: str) -> Iterator[Result]:
    """What a model costs for each tensor, beyond the reads themselves."""
    shapes: list[Shape] = [(64,)] * run.scaled(10_000)
    weights, model, action = run.owner.call(_expose_model, shapes), _model(shapes, len(shapes)), RDMAAction()
    for key, tensor in model.items():
        action.read_remote(tensor, weights[key])

    def read() -> None:
        weights.read_into(model).get()

    def submit() -> None:
        action.submit().get()

    name = "10,000 small tensors, StateDictBuffer, read again"
    result = Result(name, route, "us/tensor", 0, "<=", 3, "an action of the same reads, submitted again")
    yield run.compare(result, lambda: timed(read) * 1e6 / len(shapes), lambda: timed(submit) * 1e6 / len(shapes), 7)
    for move in (read, submit):
        _check(model.values(), move, _model(shapes, 0).values())


def merged(run: Run, route: str) -> Iterator[Result]:
    with ExitStack() as stack:
        rendezvous = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "rendezvous")
        ranks = [stack.enter_context(Owner()) for _ in range(3)]
        for rank, owner in enumerate(ranks):
            owner.start(_expose_shards, _gpt2(run), rendezvous, rank, len(ranks))
        weights = StateDictBuffer.merge(owner.finish() for owner in ranks)
        yield _pull(run, route, "GPT-2, merged from 3 ranks", 0.7, weights)


ON_EACH_ROUTE = {
    "state_dict": state_dict,
    "small_tensors": small_tensors,
    "merged": merged,
    "columns": columns,
    "pages": pages,
    "strided": strided,
}
