"""Three FSDP2 ranks keep training, while two tensor-parallel ranks and one unsharded process pull the weights.

torchrun --nproc-per-node 6 examples/fsdp_to_tp.py
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from monarch_rdma import StateDictBuffer, stats

TRAINERS, TENSOR_PARALLEL, STEPS = [0, 1, 2], [3, 4], 20
Weights = dict[str, Any]


def train(model: nn.Module, weights: StateDictBuffer) -> list[Weights]:
    """Returns every version whole, for the readers to check theirs against."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(STEPS + 1):
        history.append({key: shard.full_tensor() for key, shard in model.state_dict().items()})
        if step < STEPS:
            optimizer.zero_grad()
            model(torch.randn(8, 64)).square().mean().backward()
            with weights.updating():
                optimizer.step()
    return history


def pull(model: nn.Module, weights: StateDictBuffer) -> dict[int, Weights]:
    pulled, version = {}, -1
    while version < STEPS:
        weights.wait(version + 1).get()
        version = weights.read_into(model).get()
        pulled[version] = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    return pulled


def check(pulled: dict[int, Weights], history: list[Weights]) -> int:
    """Returns how many bytes are this rank's own, over all its pulls."""
    size = 0
    for version, tensors in pulled.items():
        for key, got in tensors.items():
            wanted = history[version][key]
            if isinstance(got, DTensor):
                wanted = distribute_tensor(wanted, got.device_mesh, got.placements, src_data_rank=None).to_local()
                got = got.to_local()
            assert got.equal(wanted), f"{key} is not version {version}"
            size += got.nbytes
    return size


def main() -> None:
    dist.init_process_group("gloo")
    rank, trainers, parallel = dist.get_rank(), DeviceMesh("cpu", TRAINERS), DeviceMesh("cpu", TENSOR_PARALLEL)
    model, mine = nn.Sequential(nn.Linear(64, 101), nn.ReLU(), nn.Linear(101, 2)), None  # no size divides evenly
    if rank in TRAINERS:
        fully_shard(model, mesh=trainers)
        mine = StateDictBuffer(model, readonly=True)
    elif rank in TENSOR_PARALLEL:
        parallelize_module(model, parallel, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    handles: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(handles, mine)

    weights = StateDictBuffer.merge(handles[trainer] for trainer in TRAINERS)
    outcome: Any = pull(model, weights) if mine is None else train(model, mine)
    history = [outcome]
    dist.broadcast_object_list(history, src=0)
    if mine is None:
        own, moved = check(outcome, history[0]), sum(stats()["bytes"].values())
        assert moved == own, f"moved {moved} bytes for {own}"
        line = f"rank {rank} pulled {len(outcome)} whole versions over {weights.transport}, moving only its own bytes\n"
        os.write(1, line.encode())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
