"""Actors fill a learner's replay buffer with no lock: each claims its slots with fetch_add."""

import multiprocessing

import numpy as np

from monarch_rdma import RDMAAction, RDMASignal, TensorBuffer, configure

ACTORS, STEPS, WIDTH = 4, 250, 128


def act(actor: int, rows: TensorBuffer, cursor: TensorBuffer, written: RDMASignal) -> None:
    slot = np.zeros(1, np.int64)
    claim = RDMAAction().fetch_add(cursor, slot, 1)
    for step in range(STEPS):
        claim.submit().get()
        experience = np.full(WIDTH, actor * STEPS + step, np.float32)
        RDMAAction().write_remote(rows[slot[0]], experience).signal(written).submit().get()


if __name__ == "__main__":
    configure(rdma_host="127.0.0.1")  # every process is on this host
    replay, context = np.zeros((ACTORS * STEPS, WIDTH), np.float32), multiprocessing.get_context("spawn")
    with TensorBuffer(replay) as rows, TensorBuffer(np.zeros(1, np.int64)) as cursor, RDMASignal() as written:
        actors = [context.Process(target=act, args=(i, rows, cursor, written)) for i in range(ACTORS)]
        for process in actors:
            process.start()
        count = written.wait(len(replay)).get()
        assert (np.arange(count) == np.sort(replay, axis=0).T).all()
        print(f"the learner has {count} experiences from {ACTORS} actors, each exactly once")
        for process in actors:
            process.join()
