"""One rank of a torchft replica, which heals from another whenever it is started again.

Run it under torchrun, with TORCHFT_LIGHTHOUSE set. A replica of several ranks is sharded by FSDP2.
After each step it prints a hash of its part of the model, the optimizer and the schedule.
"""

import hashlib
import sys
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from monarch_rdma import stats
from monarch_rdma.torchft import RDMATransport


def local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train(name: str, steps: int) -> None:
    dist.init_process_group("gloo")
    torch.seed()  # so only a heal can make two replicas equal
    model = torch.nn.Sequential(torch.nn.Linear(64, 257), torch.nn.Tanh(), torch.nn.Linear(257, 8))
    if dist.get_world_size() > 1:
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "schedule": schedule}

    def state_dict() -> dict[str, Any]:
        return {key: part.state_dict() for key, part in parts.items()}

    def load_state_dict(state: dict[str, Any]) -> None:
        for key, part in parts.items():
            part.load_state_dict(state[key])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        state_dict=state_dict,
        load_state_dict=load_state_dict,
        min_replica_size=1,
        replica_id=name,
        checkpoint_transport=RDMATransport(),
    )

    while manager.current_step() < steps:
        manager.start_quorum()
        optimizer.zero_grad()
        model(torch.randn(16, 64)).square().mean().backward()
        for parameter in model.parameters():
            manager.allreduce(local(parameter.grad)).wait()
        if manager.should_commit():
            optimizer.step()
            schedule.step()
            digest = hashlib.sha256(repr(schedule.state_dict()).encode())
            for parameter in model.parameters():
                for tensor in (parameter, *optimizer.state[parameter].values()):
                    digest.update(local(tensor).detach().numpy().tobytes())
            read = sum(stats()["bytes"].values())
            print(f"step {manager.current_step()} hash {digest.hexdigest()} read {read}", flush=True)
    manager.shutdown()


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
