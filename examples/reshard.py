"""A layer held as 2 column shards becomes 4 row shards. Each reader moves only its own bytes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from monarch_rdma import RDMAAction, TensorBuffer, configure, stats

LAYER = np.arange(1024 * 2048, dtype=np.float32).reshape(1024, 2048)


def expose_columns(rank: int) -> TensorBuffer:
    configure(rdma_host="127.0.0.1")  # every process is on this host
    return TensorBuffer(np.hsplit(LAYER, 2)[rank].copy(), readonly=True)


def read_rows(rank: int, shards: list[TensorBuffer]) -> str:
    rows, mine, action = slice(256 * rank, 256 * (rank + 1)), np.empty((256, 2048), np.float32), RDMAAction()
    for half, shard in zip(np.hsplit(mine, 2), shards, strict=True):
        action.read_remote(half, shard[rows])
    action.submit().get()
    assert (mine == LAYER[rows]).all()
    return f"reader {rank} has its {mine.nbytes} bytes, and moved {sum(stats()['bytes'].values())}"


if __name__ == "__main__":
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(6)]
    shards = [owner.submit(expose_columns, rank).result() for rank, owner in enumerate(processes[:2])]
    for reading in [reader.submit(read_rows, rank, shards) for rank, reader in enumerate(processes[2:])]:
        print(reading.result())
