"""torch.distributed's broadcast of the same number of bytes, over the same links."""

from __future__ import annotations

import importlib
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from monarch_rdma._bench import arrays
from monarch_rdma._bench.results import Result

from . import network
from .process import on_each
from .run import Run, time_in_t
from .trainer import digest_of, random_bits

SERIES = "gloo's broadcast"


_kept: dict[str, Any] = {}


def _import_torch() -> None:
    importlib.import_module("torch.distributed")


def _join(rendezvous: str, rank: int, ranks: int, size: int) -> None:
    import torch
    import torch.distributed as distributed

    os.environ["GLOO_SOCKET_IFNAME"] = network.DEVICE
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    _kept["tensor"] = torch.from_numpy(random_bits(size // 2).view("uint8"))
    if rank:
        _kept["tensor"].zero_()
    distributed.broadcast(torch.zeros(1), 0)  # so that connecting is not timed


def _broadcast() -> float:
    import torch.distributed as distributed

    distributed.broadcast(_kept["tensor"], 0)
    return time.monotonic()


def _leave() -> bytes:
    import torch.distributed as distributed

    distributed.destroy_process_group()
    return digest_of([_kept.pop("tensor").numpy()])


def broadcast(run: Run) -> Iterator[Result]:
    with run.hosts(run.several) as (hosts, link, t), tempfile.TemporaryDirectory() as folder:
        on_each(hosts, _import_torch)
        for count in [count for count in run.counts if count <= run.several]:
            group = hosts[: count + 1]
            for rank, host in enumerate(group):
                host.start(_join, f"{folder}/{count}", rank, len(group), link.size)
            for host in group:
                host.finish()
            before, start = hosts[0].traffic(), time.monotonic()
            seconds = max(on_each(group, _broadcast)) - start
            note = f"the trainer sent {hosts[0].traffic().since(before).sent / link.size:.2f} copies"
            arrays.require_same(len(set(on_each(group, _leave))) == 1)
            run.points[SERIES][count] = seconds / t
            yield time_in_t(f"{SERIES} to {count}", link, seconds, t, note=note)
