"""Prefill workers hand requests to a decoder, which pulls their pages into its own KV cache.

Only the decoder writes to its cache, and a read that has ended touches it no more. So it can use the pages of
an aborted request again at once, which it could not if a worker's write might still be on its way to them.
A worker keeps a request's pages until the decoder's message frees them.
"""

import asyncio
import itertools
import json
import multiprocessing
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from monarch_rdma import PeerUnreachableError, RDMAAction, RDMAError, RDMAInbox, RDMASignal, TensorBuffer, configure

SHAPE = (2, 2, 12, 8, 32)  # layers, key or value, pages, tokens in a page, width
PAGES = 2  # that dimension
PER_REQUEST, PROMPT, OUTPUT, VOCABULARY = 3, 16, 8, 1000  # pages; tokens
AT_ONCE = SHAPE[PAGES] // PER_REQUEST
REQUESTS, KILLED_AT = 40, 22

random = np.random.default_rng(0)
EMBEDDING, WEIGHTS = random.normal(size=(VOCABULARY, 32)), random.normal(size=(2, 3, 32, 32)) / 6
PROMPTS = random.integers(VOCABULARY, size=(REQUESTS, PROMPT)).tolist()


def forward(cache: Any, pages: list[int], position: int, token: int) -> int:
    """A toy transformer with paged attention. Stores one token's keys and values, and returns the next token."""
    x, (page, slot) = EMBEDDING[token], divmod(position, SHAPE[3])
    for layer, weights in zip(cache, WEIGHTS, strict=True):
        query, layer[0, pages[page], slot], layer[1, pages[page], slot] = x @ weights
        keys, values = layer[:, pages].reshape(2, -1, len(x))[:, : position + 1]
        scores = np.exp(keys @ query / len(x))
        x = np.tanh(scores @ values / scores.sum() * 4)
    return int((EMBEDDING @ x).argmax())


def prefill(cache: Any, pages: list[int], prompt: list[int]) -> int:
    return [forward(cache, pages, position, token) for position, token in enumerate(prompt)][-1]


def decode(cache: Any, pages: list[int], first: int) -> list[int]:
    tokens = [first]
    for position in range(PROMPT, PROMPT + OUTPUT - 1):
        tokens.append(forward(cache, pages, position, tokens[-1]))
    return tokens


def in_one_process(prompt: list[int]) -> list[int]:
    cache, pages = np.zeros(SHAPE), list(range(PER_REQUEST))
    return decode(cache, pages, prefill(cache, pages, prompt))


def tell(inbox: RDMAInbox, **message: object) -> RDMAAction:
    return RDMAAction().notify(inbox, json.dumps(message).encode())


def work(decoder: RDMAInbox, pipe: Connection) -> None:
    """A prefill worker."""
    configure(rdma_host="127.0.0.1")  # all the processes are on this host
    cache, free, held = np.zeros(SHAPE), list(range(SHAPE[PAGES])), {}
    with TensorBuffer(cache, readonly=True) as remote, RDMAInbox() as inbox, RDMASignal() as alive:
        pipe.send((remote, inbox, alive))
        while message := json.loads(inbox.receive().get()):
            job = message["job"]
            if "prompt" in message:
                held[job] = pages = [free.pop() for _ in range(PER_REQUEST)]
                tell(decoder, job=job, pages=pages, first=prefill(cache, pages, message["prompt"])).submit().get()
            else:  # the decoder's messages keep their order, so this never overtakes the prompt
                free += held.pop(job)


class Worker:
    """The decoder's side of one."""

    def __init__(self, decoder: RDMAInbox) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(decoder, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def connect(self) -> None:
        self.cache, self.inbox, alive = self.pipe.recv()
        # Nobody adds to this signal, so the wait ends only as the worker does: at once, and with no heartbeat.
        self.gone: asyncio.Future[int] = alive.wait(1, timeout=None).as_asyncio()
        self.gone.add_done_callback(lambda wait: wait.cancelled() or wait.exception())


class Decoder:
    def __init__(self, inbox: RDMAInbox) -> None:
        self.inbox, self.workers = inbox, [Worker(inbox), Worker(inbox)]
        for worker in self.workers:
            worker.connect()
        self.cache, self.free = np.zeros(SHAPE), list(range(SHAPE[PAGES]))
        self.room, self.jobs, self.retried = asyncio.Semaphore(AT_ONCE), itertools.count(), 0
        self.replies: dict[int, asyncio.Future[Any]] = {}

    async def listen(self) -> None:
        while True:
            message = json.loads(await self.inbox.receive(timeout=None))
            if reply := self.replies.pop(message["job"], None):  # or else it has been aborted
                reply.set_result(message)

    async def generate(self, request: int) -> list[int]:
        """May be cancelled at any point."""
        async with self.room:
            pages = [self.free.pop() for _ in range(PER_REQUEST)]
            try:
                while True:
                    living = [worker for worker in self.workers if not worker.gone.done()]
                    try:
                        first = await self.fetch(living[request % len(living)], request, pages)
                    except PeerUnreachableError:
                        self.retried += 1
                    else:
                        return decode(self.cache, pages, first)
            finally:
                self.free += pages

    async def fetch(self, worker: Worker, request: int, pages: list[int]) -> int:
        """Has a worker prefill a request, and pulls it into those pages. Returns its first token."""
        job, reading = next(self.jobs), None
        reply = self.replies[job] = asyncio.get_running_loop().create_future()
        try:
            await tell(worker.inbox, job=job, prompt=PROMPTS[request]).submit()
            await self.disturb(request, "prefill", worker)
            await asyncio.wait([reply, worker.gone], return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                worker.gone.result()  # raises
            theirs = reply.result()["pages"]
            pull = RDMAAction().read_remote(self.cache, worker.cache, dim=PAGES, dst_index=pages, src_index=theirs)
            reading = pull.submit()
            await self.disturb(request, "pull", worker)
            await reading
            return int(reply.result()["first"])
        finally:
            # A read goes on after a cancel, and until it has ended neither side's pages are free.
            while reading and not reading.done():
                with suppress(asyncio.CancelledError, RDMAError):
                    await reading
            self.replies.pop(job, None)
            tell(worker.inbox, job=job).submit()

    async def disturb(self, request: int, stage: str, worker: Worker) -> None:
        """Stands in for users who hang up, and for a host that fails."""
        if (request % 5, stage) in ((1, "prefill"), (3, "pull")) and (task := asyncio.current_task()):
            task.cancel()
            await asyncio.sleep(0)
        if (request, stage, self.retried) == (KILLED_AT, "prefill", 0):
            worker.process.kill()
            worker.process.join()


async def main() -> None:
    configure(rdma_host="127.0.0.1")
    with RDMAInbox() as inbox:
        decoder = Decoder(inbox)
        listening = asyncio.create_task(decoder.listen())
        results = await asyncio.gather(*map(decoder.generate, range(REQUESTS)), return_exceptions=True)
        listening.cancel()
        for worker in decoder.workers:
            with suppress(PeerUnreachableError):
                await tell(worker.inbox).submit()  # an empty message stops it
            worker.process.join()

    served = {n: tokens for n, tokens in enumerate(results) if not isinstance(tokens, asyncio.CancelledError)}
    assert served == {n: in_one_process(PROMPTS[n]) for n in served}, served
    assert decoder.retried
    print(f"{len(served)} requests gave one process's tokens, through {SHAPE[PAGES]} pages and a worker's death")
    print(f"{REQUESTS - len(served)} were aborted, and {decoder.retried} started again on the other worker")


if __name__ == "__main__":
    asyncio.run(main())
