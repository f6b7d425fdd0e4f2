"""The cases about whole models. They need torch."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

from .. import RDMAAction, StateDictBuffer
from . import arrays
from .owner import Owner, until_cleared
from .results import Result, Run, timed
from .tensors import Shape, against_bulk, check, random_tensor


def _model(shapes: list[Shape], seed: int) -> dict[str, Any]:
    return {f"weight{i}": random_tensor(shape, seed + i) for i, shape in enumerate(shapes)}


def _expose_model(shapes: list[Shape]) -> StateDictBuffer:
    return until_cleared(StateDictBuffer(_model(shapes, 0)))


def _gpt2(width: int, seed: int) -> Any:
    """The modules and tensors of transformers' GPT-2, which are equal in any process for one seed."""
    import torch
    from torch.nn import GELU, Dropout, Embedding, LayerNorm, Linear, ModuleDict, ModuleList

    def block() -> Any:
        attention = {"c_attn": Linear(width, 3 * width), "c_proj": Linear(width, width)}
        mlp = {"c_fc": Linear(width, 4 * width), "c_proj": Linear(4 * width, width)}
        return ModuleDict(
            {
                "ln_1": LayerNorm(width),
                "attn": ModuleDict({**attention, "attn_dropout": Dropout(), "resid_dropout": Dropout()}),
                "ln_2": LayerNorm(width),
                "mlp": ModuleDict({**mlp, "act": GELU(), "dropout": Dropout()}),
            }
        )

    torch.manual_seed(seed)
    embeddings = {"wte": Embedding(50257, width), "wpe": Embedding(1024, width), "drop": Dropout()}
    body = ModuleDict({**embeddings, "h": ModuleList(block() for _ in range(12)), "ln_f": LayerNorm(width)})
    head = Linear(width, 1, bias=False)
    head.weight = body["wte"].weight  # type: ignore[assignment]
    model = torch.nn.Module()
    model.transformer, model.lm_head = body, head
    return model


def _expose_gpt2(width: int) -> StateDictBuffer:
    return until_cleared(StateDictBuffer(_gpt2(width, 0)))


@contextmanager
def _sharded_gpt2(width: int, rendezvous: str, rank: int, ranks: int) -> Iterator[Any]:
    import torch.distributed as distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    yield fully_shard(_gpt2(width, 0), mesh=init_device_mesh("cpu", (ranks,)))
    distributed.barrier()
    distributed.destroy_process_group()


def _expose_shards(width: int, rendezvous: str, rank: int, ranks: int) -> StateDictBuffer:
    with _sharded_gpt2(width, rendezvous, rank, ranks) as model:
        return StateDictBuffer(model)


def _pull(run: Run, route: str, name: str, target: float, weights: StateDictBuffer) -> Result:
    model = _gpt2(run.scaled(768), 1)
    size = sum(parameter.nbytes for parameter in model.parameters())
    result = against_bulk(run, route, name, target, size, lambda: weights.read_into(model).get())
    expected = _gpt2(run.scaled(768), 0).state_dict()
    check(model.state_dict().values(), lambda: weights.read_into(model).get(), expected.values())
    return result


def state_dict(run: Run, route: str) -> Iterator[Result]:
    shapes: list[Shape] = [(run.scaled(rows), *rest) for rows, *rest in arrays.gpt2_shapes()]
    weights, model = run.owner.call(_expose_model, shapes), _model(shapes, 1000)
    size = sum(tensor.nbytes for tensor in model.values())
    yield against_bulk(run, route, "GPT-2, StateDictBuffer", 0.85, size, lambda: weights.read_into(model).get())
    check(model.values(), lambda: weights.read_into(model).get(), _model(shapes, 0).values())


def module(run: Run, route: str) -> Iterator[Result]:
    yield _pull(run, route, "GPT-2, from a module into a module", 0.85, run.owner.call(_expose_gpt2, run.scaled(768)))


def merged(run: Run, route: str) -> Iterator[Result]:
    with ExitStack() as stack:
        rendezvous = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "rendezvous")
        ranks = [stack.enter_context(Owner()) for _ in range(3)]
        for rank, owner in enumerate(ranks):
            owner.start(_expose_shards, run.scaled(768), rendezvous, rank, len(ranks))
        weights = StateDictBuffer.merge(owner.finish() for owner in ranks)
        yield _pull(run, route, "GPT-2, merged from 3 ranks", 0.8, weights)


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
        check(model.values(), move, _model(shapes, 0).values())


def _time_updates(model: Any, training: bool, count: int) -> list[tuple[float, float]]:
    """In turn, the objects' own `state_dict()` and an empty update, in microseconds."""
    import torch

    state: dict[str, Any] = {"model": model}
    if training:
        optimizer = state["optimizer"] = torch.optim.AdamW(model.parameters())
        state["scheduler"] = torch.optim.lr_scheduler.LinearLR(optimizer)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()

    def ask() -> None:
        for each in state.values():
            each.state_dict()

    def update() -> None:
        with weights.updating():
            pass

    with StateDictBuffer(state if training else model) as weights:
        return [(timed(ask) * 1e6, timed(update) * 1e6) for _ in range(count)]


def _time_each_kind(width: int, count: int) -> dict[str, list[tuple[float, float]]]:
    with tempfile.TemporaryDirectory() as folder, _sharded_gpt2(width, f"{folder}/rendezvous", 0, 1) as sharded:
        return {
            "GPT-2": _time_updates(_gpt2(width, 0), False, count),
            "GPT-2, AdamW and a scheduler": _time_updates(_gpt2(width, 0), True, count),
            "those under FSDP2": _time_updates(sharded, True, count),
        }


def updating(run: Run) -> Iterator[Result]:
    for name, pairs in run.owner.call(_time_each_kind, run.scaled(768), run.scaled(300)).items():
        theirs, ours = map(median, zip(*pairs, strict=True))
        ratio = median(update / ask for ask, update in pairs)
        yield Result(f"an empty updating(): {name}", "", "us", ours, "<=", 1.5, "their state_dict()", theirs, ratio)


ON_EACH_ROUTE = {"state_dict": state_dict, "module": module, "small_tensors": small_tensors, "merged": merged}
ONCE = {"updating": updating}
