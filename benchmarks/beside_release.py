"""Today's code beside a release's: `python -m benchmarks.beside_release FOLDER`, which has that release's package.

A machine's speed drifts between two runs of the benchmark. Here both stay alive and take turns many times at
each case, so a ratio shows changes of a few percent. It uses only what every release has, and checks no bytes.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

import monarch_rdma as rdma
from monarch_rdma._bench.arrays import gpt2_sizes
from monarch_rdma._bench.owner import Owner

ROUNDS, SECONDS = 15, 0.02  # of each turn, at least
Case = tuple[str, Callable[[], object]]


def _ones(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.uint8)


def _buffers(sizes: list[int], shared: bool = False) -> list[rdma.RDMABuffer]:
    return [rdma.RDMABuffer(rdma.shared_empty(n, dtype=torch.uint8).fill_(1) if shared else _ones(n)) for n in sizes]


def _matrix(rows: int, transposed: bool = False) -> rdma.TensorBuffer:
    matrix = torch.ones(rows, 8192)
    return rdma.TensorBuffer(matrix.T if transposed else matrix)


def _gpt2() -> dict[str, torch.Tensor]:
    return {str(at): _ones(size) for at, size in enumerate(gpt2_sizes())}


def _model() -> rdma.StateDictBuffer:
    return rdma.StateDictBuffer(_gpt2())


def _reads(local: list[torch.Tensor], remote: list[rdma.RDMABuffer]) -> rdma.RDMAAction:
    action = rdma.RDMAAction()
    for tensor, buffer in zip(local, remote, strict=True):
        action.read_remote(tensor, buffer)
    return action


def _waited(start: Callable[..., Any], *arguments: object) -> Callable[[], object]:
    return lambda: start(*arguments).get()


def _on_a_route(owner: Owner) -> Iterator[Case]:
    for size in (8, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20, 256 << 20):
        (buffer,), local = owner.call(_buffers, [size]), _ones(size)
        yield f"{size:,} B read", _waited(buffer.read_into, local)
        yield f"{size:,} B write", _waited(buffer.write_from, local)
    sizes = [4096] * 10_000
    yield "10,000 x 4 KiB again", _waited(_reads(list(map(_ones, sizes)), owner.call(_buffers, sizes)).submit)
    state, buffers, loop = _gpt2(), owner.call(_buffers, gpt2_sizes()), asyncio.new_event_loop()

    async def gather() -> None:
        await asyncio.gather(*(b.read_into(t) for b, t in zip(buffers, state.values(), strict=True)))

    yield "GPT-2, asyncio.gather", lambda: loop.run_until_complete(gather())
    yield "GPT-2, StateDictBuffer", _waited(owner.call(_model).read_into, state)
    matrix, half, cache = owner.call(_matrix, 4096), torch.ones(4096, 4096), torch.ones(4096, 8192)
    yield "half the columns", _waited(matrix[:, :4096].read_into, half)
    yield "every other element", _waited(matrix[:, ::2].read_into, half)
    yield "transposed", _waited(owner.call(_matrix, 4096, True).read_into, cache.view(8192, 4096))
    ours, theirs = (random.Random(seed).sample(range(4096), 2000) for seed in (0, 1))
    yield "pages", lambda: rdma.RDMAAction().read_remote(cache, matrix, dst_index=ours, src_index=theirs).submit().get()
    action = rdma.RDMAAction().write_remote(owner.call(_buffers, [8])[0], _ones(8)).signal(owner.call(rdma.RDMASignal))
    yield "write and signal", _waited(action.submit)


def _cases(owner: Owner) -> Iterator[Case]:
    for route in ("memory", "tcp"):
        with rdma.configured(rdma_disable_memory_transport=route == "tcp"):
            yield from ((f"{route}: {name}", move) for name, move in _on_a_route(owner))
    (word, large), local = owner.call(_buffers, [8, 256 << 20], True), _ones(256 << 20)
    yield "shared: 256 MiB read", _waited(large.read_into, local)
    yield "shared: 8 B read", _waited(word.read_into, _ones(8))
    yield "shared: fetch_add", _waited(rdma.RDMAAction().fetch_add(word, _ones(8), 1).submit)
    pairs = list(zip(map(_ones, [64] * 60_000), owner.call(_buffers, [64] * 60_000), strict=True))
    random.Random(0).shuffle(pairs)
    yield "an action of 60,000", partial(_reads, *map(list, zip(*pairs, strict=True)))
    page = _ones(4096)
    yield "create, pickle, unpickle, drop", lambda: pickle.loads(pickle.dumps(rdma.RDMABuffer(page))).drop().get()
    yield "start Python and import", partial(subprocess.run, [sys.executable, "-c", "import monarch_rdma"], check=True)


def _take_turns() -> None:
    """Prints each case's name, and then its time for each line on standard input."""
    warnings.simplefilter("ignore", rdma.RDMATcpFallbackWarning)
    rdma.configure(rdma_host="127.0.0.1")
    with Owner() as owner:
        for name, move in _cases(owner):
            move()
            print(name, flush=True)
            for _ in range(ROUNDS):
                input()
                began, count = time.perf_counter(), 0
                while (took := time.perf_counter() - began) < SECONDS or not count:
                    move()
                    count += 1
                print(took / count, flush=True)


def _turn(side: Any) -> float:
    print(file=side.stdin, flush=True)
    return float(side.stdout.readline())


def main(release: str) -> None:
    command = [sys.executable, "-m", "benchmarks.beside_release"]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    old: Any
    new: Any
    with start(env=os.environ | {"PYTHONPATH": release}) as old, start() as new:
        print(f"{'':40}{'release, us':>12}{'today, us':>12}{'ratio':>7}")
        for name, _ in zip(old.stdout, new.stdout, strict=True):
            times = [(_turn(old), _turn(new)) for _ in range(ROUNDS)]
            before, now = (median(side) * 1e6 for side in zip(*times, strict=True))
            print(f"{name.strip():40}{before:12.1f}{now:12.1f}{median(b / a for a, b in times):7.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else _take_turns()
