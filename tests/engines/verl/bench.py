"""Times CheckpointEngineManager.update_weights from one trainer to two rollout workers, by each engine in turn.

None of verl's engines runs on a CPU as released. Its NIXL engine does once its three uses of CUDA are taken out.
"""

import functools
import os
import statistics
import sys
import time
import types
from unittest import mock

import ray
import torch
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry
from verl_update import Trainer, configure, fingerprint, start_replica, start_workers

import monarch_rdma

ROUNDS = 7
LAYER = [(896, 896)] * 2 + [(128, 896)] * 2 + [(4864, 896)] * 3 + [(896,)] * 3 + [(128,)] * 2
SHAPES = [(151936, 896), *LAYER * 24, (896,)]  # of Qwen2.5-0.5B
UCX = {
    "memory": {"UCX_TLS": "sm,self,tcp", "UCX_NET_DEVICES": "lo", "UCX_MM_ERROR_HANDLING": "y"},
    "tcp": {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
}
# NIXL gets buckets of our size. It allocates and zeroes two for each update, so verl's 2,048 MiB would slow it.
BUCKET = 32 << 20


def register_nixl():
    sys.modules.setdefault("cupy", types.ModuleType("cupy"))
    import verl.checkpoint_engine.nixl_checkpoint_engine as nixl

    def zeros(*arguments, pin_memory, **keywords):
        return torch.zeros(*arguments, **keywords)

    nixl.torch = types.SimpleNamespace(zeros=zeros, uint8=torch.uint8, cuda=mock.Mock())


class Server:
    """Copies each weight to its place, as an inference engine would."""

    async def update_weights(self, weights, **_):
        async for name, weight in weights:
            self.model[name].copy_(weight)


def set_up(worker):
    register_nixl()
    worker.engines = {("monarch_rdma", route): worker.checkpoint_engine for route in UCX}
    for route, variables in UCX.items():
        with mock.patch.dict(os.environ, variables):
            worker.engines["nixl", route] = CheckpointEngineRegistry.new("nixl", bucket_size=BUCKET, device="cpu")
    worker.tensors = {str(number): torch.empty(shape, dtype=torch.bfloat16) for number, shape in enumerate(SHAPES)}
    for tensor in worker.tensors.values():
        tensor.view(torch.int64).random_()
    if hasattr(worker, "server_adapter"):
        worker.server_adapter.model = worker.tensors
    else:
        worker.weights = worker.tensors.items


def choose(name, route, worker):
    worker.checkpoint_engine = worker.engines[name, route]
    monarch_rdma.configure(rdma_disable_memory_transport=route == "tcp")
    for tensor in worker.tensors.values():
        tensor.view(torch.int64).view(-1)[::512].random_()  # now no two workers agree


def main():
    ray.init(num_cpus=3, include_dashboard=False)
    config = configure("actor_rollout_ref.rollout.tensor_model_parallel_size=2")
    trainers, replica = start_workers(Trainer, 1, config.checkpoint_engine), start_replica(config, Server())
    manager = CheckpointEngineManager(config.checkpoint_engine, trainers, [replica])

    def call(function):
        return ray.get([worker.__ray_call__.remote(function) for worker in trainers.workers + replica.workers])

    register_nixl()
    call(set_up)
    seconds = {(name, route): [] for route in UCX for name in ("nixl", "monarch_rdma")}
    for step in range(ROUNDS):
        for (name, route), times in seconds.items():
            call(functools.partial(choose, name, route))
            manager.backend, manager.backend_cls = name, CheckpointEngineRegistry.get(name)
            started = time.monotonic()
            manager.update_weights(global_steps=step)
            times.append(time.monotonic() - started)
            if step == ROUNDS - 1:
                sent, *received = call(lambda worker: [*map(fingerprint, worker.tensors.values())])
                assert received == [sent, sent]
    print(f"{2 * sum(torch.Size(shape).numel() for shape in SHAPES) / 1e9:.2f} GB, medians of {ROUNDS} rounds")
    for (name, route), times in seconds.items():
        ratios = sorted(theirs / ours for theirs, ours in zip(seconds["nixl", route], times, strict=True))
        print(
            f"{name:12} {route:6} {statistics.median(times):6.3f} s  "
            f"{statistics.median(ratios):.2f}x nixl ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
