"""verl's own manager and workers send an FSDP2 model's weights to rollout workers, under Ray on the CPU.

A real job needs only OVERRIDES. The rest stands in for what needs GPUs: the training engine and the inference servers.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from types import SimpleNamespace
from typing import Any

import hydra
import ray
import torch
from torch.distributed.fsdp import fully_shard
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.import_utils import import_external_libs
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import RolloutReplica

OVERRIDES = [
    "actor_rollout_ref.rollout.checkpoint_engine.backend=monarch_rdma",
    "actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=monarch_rdma.verl",
]


def fingerprint(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return f"{tensor.dtype} {[*tensor.shape]} {digest.hexdigest()}"


class Trainer(ActorRolloutRefWorker):  # type: ignore[misc]
    """Keeps verl's `update_weights`, and makes the checkpoint engine as its `init_model` does."""

    def __init__(self, config: Any) -> None:
        Worker.__init__(self)
        torch.distributed.init_process_group("gloo")
        import_external_libs(config.custom_backend_module)
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs.get(config.backend, {}),
        )
        self.model = torch.nn.Sequential(torch.nn.Embedding(5001, 768), *(torch.nn.Linear(768, 768) for _ in range(9)))
        fully_shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.actor = SimpleNamespace(engine=SimpleNamespace(get_per_tensor_param=lambda: (self.weights(), None)))

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, sharded in self.model.state_dict().items():
            yield name, sharded.full_tensor().bfloat16()

    def train(self) -> dict[str, str]:
        self.optimizer.zero_grad()
        self.model(torch.randint(5001, (64,))).square().mean().backward()
        self.optimizer.step()
        return {name: fingerprint(weight) for name, weight in self.weights()}


class Server:
    async def update_weights(self, weights: AsyncIterator[tuple[str, torch.Tensor]], **_: Any) -> None:
        self.loaded = {name: fingerprint(weight) async for name, weight in weights}


class Rollout(CheckpointEngineWorker):  # type: ignore[misc]
    def loaded(self) -> Any:
        return self.server_adapter.loaded


class Replica(RolloutReplica):  # type: ignore[misc]
    async def launch_servers(self) -> None:
        pass


def configure(*overrides: str) -> Any:
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", [*OVERRIDES, "actor_rollout_ref.rollout.name=vllm", *overrides])
    return omega_conf_to_dataclass(config.actor_rollout_ref.rollout)


def start_workers(worker: type, ranks: int, *arguments: Any) -> Any:
    pool = RayResourcePool([ranks], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(worker), *arguments))


def start_replica(config: Any, server: Any, worker: type = Rollout) -> Any:
    replica = Replica(0, config, None)
    asyncio.run(replica.init_hybrid(start_workers(worker, replica.world_size, config, None, server)))
    return replica


if __name__ == "__main__":
    ray.init(num_cpus=4, include_dashboard=False)
    config = configure("actor_rollout_ref.rollout.tensor_model_parallel_size=2")
    trainers, replica = start_workers(Trainer, 2, config.checkpoint_engine), start_replica(config, Server())
    manager = CheckpointEngineManager(config.checkpoint_engine, trainers, [replica])
    for step in (1, 2):
        sent = trainers.execute_all_sync("train")[0]
        manager.update_weights(global_steps=step)
        for rank, worker in enumerate(replica.workers):
            same = ray.get(worker.loaded.remote()) == sent
            print(f"step {step}: rollout rank {rank} has {'the' if same else 'OTHER'} {len(sent)} weights")
