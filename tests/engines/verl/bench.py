"""Times CheckpointEngineManager.update_weights from one trainer to two rollout workers, by each route in turn.

There is nothing to set beside it: none of verl's engines moves weights between processes without a GPU.
"""

import functools
import statistics
import time

import ray
import torch
from verl.checkpoint_engine import CheckpointEngineManager
from verl_update import Trainer, configure, fingerprint, start_replica, start_workers

import monarch_rdma

ROUNDS = 5
LAYER = [(896, 896)] * 2 + [(128, 896)] * 2 + [(4864, 896)] * 3 + [(896,)] * 3 + [(128,)] * 2
SHAPES = [(151936, 896), *LAYER * 24, (896,)]  # of Qwen2.5-0.5B


class Server:
    """Copies each weight to its place, as an inference engine would."""

    async def update_weights(self, weights, **_):
        async for name, weight in weights:
            self.model[name].copy_(weight)


def set_up(worker):
    worker.tensors = {str(number): torch.ones(shape, dtype=torch.bfloat16) for number, shape in enumerate(SHAPES)}
    if hasattr(worker, "server_adapter"):
        worker.server_adapter.model = worker.tensors
    else:
        worker.weights = worker.tensors.items


def choose(route, worker):
    monarch_rdma.configure(rdma_disable_memory_transport=route == "tcp")
    torch.seed()
    for tensor in worker.tensors.values():
        tensor.view(torch.int64).view(-1)[::512].random_()  # now no two workers agree


def main():
    ray.init(num_cpus=3, include_dashboard=False)
    config = configure("actor_rollout_ref.rollout.tensor_model_parallel_size=2")
    trainers, replica = start_workers(Trainer, 1, config.checkpoint_engine), start_replica(config, Server())
    manager = CheckpointEngineManager(config.checkpoint_engine, trainers, [replica])

    def call(function):
        return ray.get([worker.__ray_call__.remote(function) for worker in trainers.workers + replica.workers])

    call(set_up)
    seconds = {"memory": [], "tcp": []}
    for step in range(ROUNDS):
        for route, times in seconds.items():
            call(functools.partial(choose, route))
            started = time.monotonic()
            manager.update_weights(global_steps=step)
            times.append(time.monotonic() - started)
            if step == ROUNDS - 1:
                sent, *received = call(lambda worker: [*map(fingerprint, worker.tensors.values())])
                assert received == [sent, sent]
    print(f"{2 * sum(torch.Size(shape).numel() for shape in SHAPES) / 1e9:.2f} GB, medians of {ROUNDS} rounds")
    for route, times in seconds.items():
        print(f"{route:6} {statistics.median(times):6.3f} s ({min(times):.3f} to {max(times):.3f})", flush=True)


if __name__ == "__main__":
    main()
