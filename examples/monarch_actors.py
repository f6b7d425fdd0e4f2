"""Monarch's actors, with this package's buffers in place of Monarch's own."""

from typing import Any

import torch
from monarch.actor import Actor, endpoint, this_host

from monarch_rdma import RDMABuffer  # was: from monarch.rdma import RDMABuffer


class ParameterServer(Actor):
    def __init__(self) -> None:
        self.weights = torch.arange(1_000_000, dtype=torch.float32)

    @endpoint
    def handle(self) -> RDMABuffer:
        return RDMABuffer(self.weights.view(torch.uint8))

    @endpoint
    def last(self) -> float:
        return self.weights[-1].item()


class Worker(Actor):
    @endpoint
    async def double(self, buffer: RDMABuffer) -> str:
        weights = torch.empty(buffer.size(), dtype=torch.uint8)
        await buffer.read_into(weights)
        weights.view(torch.float32).mul_(2)
        await buffer.write_from(weights)
        return buffer.transport


if __name__ == "__main__":
    meshes: list[Any] = [this_host().spawn_procs({"cpus": 1}) for _ in range(2)]
    server, worker = meshes[0].spawn("server", ParameterServer), meshes[1].spawn("worker", Worker)
    buffer = server.handle.call_one().get()
    route = worker.double.call_one(buffer).get()
    buffer.drop().get()
    print(f"the worker doubled the weights over {route}: the last is {server.last.call_one().get():.0f}")
    for mesh in meshes:
        mesh.stop().get()
