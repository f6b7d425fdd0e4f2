"""A prefill worker writes a request's pages into a decoder's KV cache, and a signal says that they have landed."""

import multiprocessing
from typing import Any

import numpy as np

from monarch_rdma import RDMAAction, RDMASignal, TensorBuffer, configure

SHAPE = (4, 2, 64, 16, 8, 64)  # layers, key or value, pages, tokens, heads, head size
PAGES = 2  # that dimension
FILLED = [5, 17, 40]  # where the prefill worker has the request


def prefilled() -> Any:
    return np.random.default_rng(0).random(SHAPE).astype(np.float16)


def prefill(cache: TensorBuffer, free_pages: list[int], landed: RDMASignal) -> None:
    handoff = RDMAAction().write_remote(cache, prefilled(), dim=PAGES, dst_index=free_pages, src_index=FILLED)
    handoff.signal(landed).submit().get()


if __name__ == "__main__":
    configure(rdma_host="127.0.0.1")  # both processes are on this host
    cache, free_pages = np.zeros(SHAPE, np.float16), [63, 0, 31]
    with TensorBuffer(cache) as remote, RDMASignal() as landed:
        worker = multiprocessing.get_context("spawn").Process(target=prefill, args=(remote, free_pages, landed))
        worker.start()
        landed.wait(1).get()
        assert (cache[:, :, free_pages] == prefilled()[:, :, FILLED]).all()
        assert not np.delete(cache, free_pages, PAGES).any()
        print(f"the decoder has the request in pages {free_pages}, and no other page has changed")
        worker.join()
