"""Deltas of a real model under real AdamW steps, trained in float32 and served as bfloat16."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from monarch_rdma import StateDictBuffer
from monarch_rdma._bench.results import Result

from . import network
from .deltas import savings
from .model import Model
from .run import Link, Run
from .trainer import Layout, digest_of

_NAMES = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
_FILES = ["config.json", "tokenizer.json", "model.safetensors"]
_LEARNING_RATES = [1e-6, 3e-6, 1e-5]
_BATCH = (2, 128)  # sequences and tokens
_MBIT = 400

_kept: dict[str, Any] = {}


def download() -> str | None:
    """Returns the folder of the first model that can be had. This needs the machine's own network."""
    from huggingface_hub import hf_hub_download

    for name in _NAMES:
        try:
            paths = [hf_hub_download(name, file) for file in _FILES]
        except OSError as error:
            print(f"cannot download {name}: {error}", file=sys.stderr)
        else:
            print(f"the pretrained model is {name}", file=sys.stderr)
            return str(Path(paths[0]).parent)
    return None


def _load(folder: str) -> int:
    """Returns the size of the model as it is served."""
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        # Weights that were saved in bfloat16 lie in the middle of its steps, where small updates never show.
        for parameter in model.parameters():
            parameter.mul_(torch.empty_like(parameter).uniform_(1 - 2**-8, 1 + 2**-8))
    text = "\n".join(topics.values())[:100_000]  # Python's own manual
    tokens = torch.tensor(PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json").encode(text))
    batches = (batch.view(_BATCH) for batch in torch.split(tokens, _BATCH[0] * _BATCH[1]))
    _kept.update(model=model, optimizer=torch.optim.AdamW(model.parameters(), weight_decay=0), batches=batches)
    return 2 * sum(parameter.numel() for parameter in model.parameters())


def _served_bits() -> list[Any]:
    import torch

    return [parameter.detach().bfloat16().view(torch.int16).numpy() for parameter in _kept["model"].parameters()]


def _serve(name: str, size: int, snapshots: int) -> tuple[StateDictBuffer, Layout, bytes]:
    import ml_dtypes
    import torch

    state = dict(_kept["model"].named_parameters())
    weights = _kept["weights"] = StateDictBuffer(state, dtype=torch.bfloat16, snapshots=snapshots)
    layout: Layout = {key: (tuple(parameter.shape), ml_dtypes.bfloat16) for key, parameter in state.items()}
    return weights, layout, digest_of(_served_bits())


def _step(learning_rate: float) -> tuple[float, bytes]:
    """Returns the share of the served weights that have changed, and their digest."""
    optimizer, batch, before = _kept["optimizer"], next(_kept["batches"]), _served_bits()
    optimizer.param_groups[0]["lr"] = learning_rate
    optimizer.zero_grad()
    _kept["model"](batch, labels=batch).loss.backward()
    with _kept["weights"].updating():
        optimizer.step()
    after = _served_bits()
    changed = sum(int((old != new).sum()) for old, new in zip(before, after, strict=True))
    return changed / sum(bits.size for bits in after), digest_of(after)


def training(run: Run) -> Iterator[Result]:
    if run.pretrained is None:
        print("pretrained: skipped, as no model could be downloaded", file=sys.stderr)
        return
    with network.hosts(run.several + 1, _MBIT) as hosts:
        link = Link(_MBIT, hosts[0].call(_load, run.pretrained))
        model = Model(hosts, link.size, serve=_serve)
        t = model.read(1)
        model.pull()
        for rate in _LEARNING_RATES[: 1 if run.quick else None]:
            shares, pulls = [], []
            for _ in range(1 if run.quick else 3):
                share, digest = model.trainer.call(_step, rate)
                model.published(digest)
                shares.append(100 * share)
                pulls.append(model.pull())
            case = f"{run.several} replicas, pretrained, AdamW at {rate:g}"
            note = f"by step: {', '.join(f'{share:.2f}' for share in shares)}"
            yield Result(f"{case}: weights changed", str(link), "%", median(shares), note=note)
            yield from savings(case, link, t, pulls, targets=False)
