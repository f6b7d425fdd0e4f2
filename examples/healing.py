"""Data-parallel workers train one model. One is killed, starts again, and heals from a live one, bit for bit.

The first worker that it tries dies during the heal, so it goes on to the next. The main process stands in for what
a job already has: it knows who is alive, and averages their gradients.
"""

import hashlib
import multiprocessing
import os
import signal
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import nn

from monarch_rdma import RDMAError, RDMATcpFallbackWarning, StateDictBuffer, configure

State = dict[str, Any]


def build() -> State:
    torch.seed()  # no two workers start alike
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "step": 0}


def heal(state: State, sources: list[StateDictBuffer], step: int) -> None:
    for source in sources:
        try:
            source.wait(step).get()  # it may still be applying that step
            source.read_into(state).get()
            return
        except RDMAError as error:  # the state may be partly written, and the next read replaces all of it
            print(f"  gave up on a source: {type(error).__name__}", flush=True)
    raise RuntimeError("no worker is left to heal from")


def gradients(state: State) -> list[Any]:
    batch = torch.randn(16, 256)
    loss = (state["model"](batch) - batch[:, :1]).square().mean()
    return [gradient.numpy() for gradient in torch.autograd.grad(loss, list(state["model"].parameters()))]


def apply(state: State, weights: StateDictBuffer, mean: list[Any]) -> None:
    for parameter, gradient in zip(state["model"].parameters(), mean, strict=True):
        parameter.grad = torch.from_numpy(gradient)
    with weights.updating():
        state["optimizer"].step()
        state["step"] += 1


def fingerprint(state: State) -> str:
    """A hash of every bit of the state."""
    optimizer = state["optimizer"].state_dict()
    digest = hashlib.sha256(repr((state["step"], optimizer["param_groups"])).encode())
    for tensors in (state["model"].state_dict(), *optimizer["state"].values()):
        for key in sorted(tensors):
            digest.update(tensors[key].numpy().tobytes())
    return digest.hexdigest()


def work(sources: list[StateDictBuffer], step: int, pipe: Connection) -> None:
    configure(rdma_host="127.0.0.1")  # every process is on this host
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    torch.set_num_threads(1)
    state = build()
    pipe.send("started")
    if sources:
        heal(state, sources, step)
    with StateDictBuffer(state, readonly=True, version=state["step"]) as weights:
        pipe.send(weights)
        with suppress(EOFError, ConnectionError):  # the job has ended
            while True:
                pipe.send((fingerprint(state), gradients(state)))
                apply(state, weights, pipe.recv())


class Worker:
    """The main process's side of one."""

    weights: StateDictBuffer

    def __init__(self, sources: list[StateDictBuffer], step: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo"])  # which each worker's optimizer would import, slowly
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(sources, step, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.pipe.recv()


class Job:
    def __init__(self) -> None:
        self.workers: dict[int, Worker] = {}
        self.step = 0

    def join(self, rank: int, doomed: Worker | None = None) -> None:
        """Starts a worker between two steps. If a source is doomed, it stalls and then dies during the heal."""
        print(f"worker {rank} starts at step {self.step}", flush=True)
        if doomed and doomed.process.pid:
            os.kill(doomed.process.pid, signal.SIGSTOP)
        try:
            worker = Worker([source.weights for source in self.workers.values()], self.step)
        finally:
            if doomed:
                time.sleep(0.5)
                doomed.process.kill()
        worker.weights = worker.pipe.recv()
        self.workers[rank] = worker

    def train(self, steps: int) -> None:
        for _ in range(steps):
            reports = {}
            for rank, worker in self.workers.items():
                with suppress(EOFError, OSError):  # it has died
                    reports[rank] = worker.pipe.recv()
            self.workers = {rank: self.workers[rank] for rank in reports}
            fingerprints, everyones = zip(*reports.values(), strict=True)
            assert len(set(fingerprints)) == 1, f"the workers differ at step {self.step}"
            mean = [np.mean(parts, axis=0) for parts in zip(*everyones, strict=True)]
            for worker in self.workers.values():
                with suppress(OSError):
                    worker.pipe.send(mean)
            self.step += 1
        print(f"workers {sorted(self.workers)} were identical up to step {self.step}", flush=True)


def main() -> None:
    job = Job()
    for rank in range(3):
        job.join(rank)
    job.train(5)

    print("worker 2 is killed", flush=True)
    job.workers[2].process.kill()
    job.train(5)

    job.join(2, doomed=job.workers[0])
    job.train(5)
    job.join(0)
    job.train(5)


if __name__ == "__main__":
    main()
