"""Weights pass between Ray actors: as a handle that is pulled again and again, and by Ray Direct Transport."""

from typing import Any

import ray
import torch

import monarch_rdma.ray
from monarch_rdma import StateDictBuffer

monarch_rdma.ray.register()


class Trainer:
    def __init__(self) -> None:
        self.model = torch.nn.Linear(1024, 1024)
        self.weights = StateDictBuffer(self.model, readonly=True)

    def handle(self) -> StateDictBuffer:
        return self.weights

    def step(self, value: float) -> None:
        with self.weights.updating():
            torch.nn.init.constant_(self.model.weight, value)

    @ray.method(tensor_transport="monarch_rdma")
    def snapshot(self) -> torch.Tensor:
        return self.model.weight.detach().clone()


class Generator:
    def __init__(self) -> None:
        self.model = torch.nn.Linear(1024, 1024)

    def pull(self, weights: StateDictBuffer) -> str:
        version = weights.read_into(self.model).get()
        return f"pulled version {version} over {weights.transport}: all {set(self.model.weight.flatten().tolist())}"

    def take(self, weight: torch.Tensor) -> str:
        return f"took a tensor from Ray Direct Transport: all {set(weight.flatten().tolist())}"


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False)
    trainer: Any = ray.remote(Trainer).remote()
    generator: Any = ray.remote(enable_tensor_transport=True)(Generator).remote()  # type: ignore[call-overload]
    handle = trainer.handle.remote()
    for value in (1.0, 2.0):
        ray.get(trainer.step.remote(value))
        print(ray.get(generator.pull.remote(handle)))
    print(ray.get(generator.take.remote(trainer.snapshot.remote())))
