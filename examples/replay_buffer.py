"""Actors write into a learner's ring while it samples, with no lock. One is killed and one is frozen on the way.

Each experience takes a number with fetch_add, and its row carries a hash of that number and its bytes. The learner
checks the hash of its own copy. So it passes over a row that is half written, or that a late write has landed on.
"""

import hashlib
import itertools
import multiprocessing
import os
import random
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.context import SpawnProcess

import numpy as np

from monarch_rdma import (
    BufferDroppedError,
    PeerUnreachableError,
    RDMAAction,
    RDMATimeoutError,
    TensorBuffer,
    configure,
)

HASH, DRAWS = 16, 10  # bytes at the start of a row; the most that `sample` draws for each row wanted


def seal(number: int, experience: bytes) -> bytes:
    return hashlib.blake2b(experience, digest_size=HASH, salt=number.to_bytes(8, "little")).digest() + experience


@dataclass
class Writer:
    """An actor's side of the buffer. It pickles."""

    ring: TensorBuffer
    cursor: TensorBuffer

    def add(self, experience: bytes, timeout: float = 10) -> None:
        claimed = np.zeros(1, np.int64)
        RDMAAction().fetch_add(self.cursor, claimed, 1).submit(timeout=timeout).get()
        number = int(claimed[0])
        row = np.frombuffer(seal(number, experience), np.uint8)
        self.ring[number % self.ring.shape[0]].write_from(row, timeout=timeout).get()


class ReplayBuffer:
    """The learner's side: the newest `capacity` experiences, of `size` bytes each."""

    def __init__(self, capacity: int, size: int) -> None:
        self.ring, self.cursor = np.zeros((capacity, HASH + size), np.uint8), np.zeros(1, np.int64)
        self.writer = Writer(TensorBuffer(self.ring), TensorBuffer(self.cursor))

    def sample(self, count: int) -> list[bytes]:
        """Never waits. It gives fewer than `count` only while hardly any row is whole."""
        batch: list[bytes] = []
        for _ in range(count * DRAWS):
            if len(batch) == count or not (end := int(self.cursor[0])):
                break
            number = random.randrange(max(end - len(self.ring), 0), end)
            row = self.ring[number % len(self.ring)].tobytes()  # copy first: the ring may change after the check
            if row == seal(number, row[HASH:]):
                batch.append(row[HASH:])
        return batch

    def close(self) -> None:
        self.writer.cursor.drop().get()
        self.writer.ring.drop().get()


# The rest is a job that uses it. Each experience repeats one value, so that a torn one would show.
ACTORS, CAPACITY, WIDTH, LAPS = 4, 32, 1024, 10


def act(actor: int, writer: Writer) -> None:
    with suppress(BufferDroppedError, PeerUnreachableError):  # the learner has finished, or died
        for value in itertools.count(actor, ACTORS):
            with suppress(RDMATimeoutError):  # that experience may be lost
                writer.add(np.full(WIDTH, value, np.int64).tobytes())


def learn(buffer: ReplayBuffer, actors: dict[int, SpawnProcess]) -> None:
    """Samples until it has heard from each of these actors, and the ring has wrapped LAPS times since."""
    unheard, end, sampled = set(actors), 0, 0
    while unheard or buffer.cursor[0] < end:
        assert all(process.is_alive() for process in actors.values())
        if unheard:
            end = buffer.cursor[0] + LAPS * CAPACITY
        for experience in buffer.sample(16):
            values = np.frombuffer(experience, np.int64)
            assert values.min() == values.max(), "a torn row"
            unheard.discard(values[0] % ACTORS)
            sampled += 1
    print(f"sampled {sampled} whole rows while actors {list(actors)} wrote")


def main() -> None:
    configure(rdma_host="127.0.0.1")  # every process is on this host
    buffer, context = ReplayBuffer(CAPACITY, WIDTH * 8), multiprocessing.get_context("spawn")
    actors = {actor: context.Process(target=act, args=(actor, buffer.writer)) for actor in range(ACTORS)}
    with ExitStack() as stack:
        stack.callback(buffer.close)
        for process in actors.values():
            process.start()
            stack.callback(process.kill)
        learn(buffer, actors)

        print("actor 0 is killed, and actor 1 is frozen")
        killed, frozen = actors.pop(0), actors.pop(1)
        killed.kill()
        assert frozen.pid
        os.kill(frozen.pid, signal.SIGSTOP)
        learn(buffer, actors)

        print("actor 1 wakes, many laps late")
        os.kill(frozen.pid, signal.SIGCONT)
        learn(buffer, {1: frozen} | actors)
    print(f"{buffer.cursor[0]} experiences went through {CAPACITY} rows, and no sample was torn")


if __name__ == "__main__":
    main()
