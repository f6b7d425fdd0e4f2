"""Each library, used as its documentation advises. Whatever can be prepared once is."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any, ClassVar

from . import network, sockets

Move = Callable[[], object]
Tensors = list[Any]


class Library:
    """One process's end. The owner exposes tensors, and a holder prepares to move them."""

    routes: ClassVar[dict[str, dict[str, str]]]
    """The routes that it has, with the variables that choose each."""
    distribution: ClassVar[str]

    def expose(self, tensors: Tensors) -> Any:
        raise NotImplementedError

    def withdraw(self) -> None:
        """Undoes every `expose` and `prepare`."""

    def prepare(self, token: Any, tensors: Tensors, write: bool) -> Move:
        raise NotImplementedError


class Ours(Library):
    distribution = "monarch_rdma"
    routes: ClassVar = {
        "host": {"MONARCH_RDMA_HOST": "127.0.0.1"},
        "tcp": {"MONARCH_RDMA_HOST": "127.0.0.1", "MONARCH_RDMA_DISABLE_MEMORY_TRANSPORT": "1"},
        "veth": {"MONARCH_RDMA_DISABLE_MEMORY_TRANSPORT": "1"},
    }
    module = "monarch_rdma"

    def __init__(self) -> None:
        self.api: Any = __import__(self.module, fromlist=["RDMABuffer"])
        self.buffers: list[Any] = []

    def expose(self, tensors: Tensors) -> Any:
        made = [self.api.RDMABuffer(tensor) for tensor in tensors]
        self.buffers += made
        return made

    def withdraw(self) -> None:
        while self.buffers:
            self.buffers.pop().drop().get()

    def prepare(self, token: Any, tensors: Tensors, write: bool) -> Move:
        if len(tensors) == 1:
            start, only = token[0].write_from if write else token[0].read_into, tensors[0]
            return lambda: start(only).get()
        action = self.api.RDMAAction()
        for buffer, tensor in zip(token, tensors, strict=True):
            action.write_remote(buffer, tensor) if write else action.read_remote(tensor, buffer)
        return lambda: action.submit().get()


class Monarch(Ours):
    distribution, module = "torchmonarch", "monarch.rdma"
    _fallback: ClassVar = {"MONARCH_RDMA_ALLOW_TCP_FALLBACK": "true", "MONARCH_RDMA_TCP_FALLBACK_PARALLELISM": "2"}
    routes: ClassVar = {"host": _fallback, "tcp": _fallback}  # nodes.py chooses its actors' transport


class Nixl(Library):
    distribution = "nixl"
    routes: ClassVar = {
        "host": {"UCX_TLS": "sm,self,tcp", "UCX_NET_DEVICES": "lo", "UCX_MM_ERROR_HANDLING": "y"},
        "tcp": {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
        "veth": {"UCX_TLS": "tcp", "UCX_NET_DEVICES": network.DEVICE},
    }

    def __init__(self) -> None:
        from nixl._api import nixl_agent

        self.agent: Any = nixl_agent(str(os.getpid()))
        self.undo: list[Move] = []

    def _register(self, tensors: Tensors) -> Any:
        self.undo.append(functools.partial(self.agent.deregister_memory, self.agent.register_memory(tensors)))
        return self.agent.get_xfer_descs(tensors)

    def expose(self, tensors: Tensors) -> Any:
        descriptors = self._register(tensors)
        return self.agent.get_agent_metadata(), self.agent.get_serialized_descs(descriptors)

    def withdraw(self) -> None:
        while self.undo:
            self.undo.pop()()

    def prepare(self, token: Any, tensors: Tensors, write: bool) -> Move:
        agent = self.agent
        owner, theirs = agent.add_remote_agent(token[0]), agent.deserialize_descs(token[1])
        handle = agent.initialize_xfer("WRITE" if write else "READ", self._register(tensors), theirs, owner)
        self.undo.append(handle.release)

        def move() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError(f"the transfer ended in {state}")

        return move


class Mooncake(Library):
    distribution = "mooncake-transfer-engine-non-cuda"
    routes: ClassVar = {
        "tcp": {
            "MC_FORCE_TCP": "1",
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "20000",  # or it refuses the batch of 10,000
        }
    }

    def __init__(self) -> None:
        from mooncake.engine import TransferEngine

        self.engine: Any = TransferEngine()
        self.host = network.own_address()
        self._check(self.engine.initialize(self.host, "P2PHANDSHAKE", "tcp", ""))
        self.registered: list[int] = []

    @staticmethod
    def _check(status: int) -> None:
        if status:
            raise RuntimeError(f"it returned {status}")

    def expose(self, tensors: Tensors) -> Any:
        addresses = [tensor.data_ptr() for tensor in tensors]
        self._check(self.engine.batch_register_memory(addresses, [tensor.nbytes for tensor in tensors]))
        self.registered += addresses
        return f"{self.host}:{self.engine.get_rpc_port()}", addresses

    def withdraw(self) -> None:
        self._check(self.engine.batch_unregister_memory(self.registered))
        self.registered = []

    def prepare(self, token: Any, tensors: Tensors, write: bool) -> Move:
        arguments = token[0], self.expose(tensors)[1], token[1], [tensor.nbytes for tensor in tensors]
        start = self.engine.batch_transfer_sync_write if write else self.engine.batch_transfer_sync_read
        return lambda: self._check(start(*arguments))


class Gloo(Library):
    """It is two-sided, so the owner runs a thread for each holder, which is asked for each transfer."""

    distribution = "torch"
    routes: ClassVar = {"tcp": {"GLOO_SOCKET_IFNAME": "lo"}, "veth": {"GLOO_SOCKET_IFNAME": network.DEVICE}}

    def __init__(self) -> None:
        self.exposed: dict[int, Tensors] = {}
        self.numbers = itertools.count()
        self.group: Any = None

    @staticmethod
    def _connect(path: str, rank: int) -> Any:
        import torch.distributed as distributed

        api: Any = distributed
        return api.ProcessGroupGloo(api.FileStore(path, 2), rank, 2)

    @staticmethod
    def _all(start: Any, tensors: Tensors, peer: int) -> None:
        for work in [start([tensor], peer, tag) for tag, tensor in enumerate(tensors, 1)]:
            work.wait()

    def _serve(self, path: str) -> None:
        import torch

        group, request = self._connect(path, 0), torch.zeros(2, dtype=torch.int64)
        while group.recv([request], 1, 0).wait():
            number, write = request.tolist()
            self._all(group.recv if write else group.send, self.exposed[number], 1)
            if write:
                group.send([request], 1, 0).wait()

    def expose(self, tensors: Tensors) -> Any:
        self.exposed[number := next(self.numbers)] = tensors
        return number

    def admit(self) -> str:
        path = os.path.join(tempfile.mkdtemp(), "store")
        threading.Thread(target=self._serve, args=(path,), daemon=True).start()
        return path

    def join(self, path: str) -> None:
        self.group = self._connect(path, 1)

    def withdraw(self) -> None:
        self.exposed.clear()

    def prepare(self, token: Any, tensors: Tensors, write: bool) -> Move:
        import torch

        group, request, done = self.group, torch.tensor([token, write]), torch.zeros(2, dtype=torch.int64)

        def move() -> None:
            group.send([request], 0, 0).wait()
            self._all(group.send if write else group.recv, tensors, 0)
            if write:
                group.recv([done], 0, 0).wait()

        return move


class Ray(Library):
    """Arrays go through the object store, and are copied out of it into the tensors."""

    distribution = "ray"
    routes: ClassVar = {route: {"RAY_USAGE_STATS_ENABLED": "0"} for route in ("host", "veth")}

    def __init__(self) -> None:
        self.exposed: list[Tensors] = []

    def expose(self, tensors: Tensors) -> Any:
        import ray

        self.exposed.append([tensor.numpy() for tensor in tensors])
        return ray.get_runtime_context().current_actor, len(self.exposed) - 1

    def withdraw(self) -> None:
        self.exposed.clear()

    def give(self, number: int) -> Tensors:
        return self.exposed[number]

    def take(self, number: int, arrays: Tensors) -> None:
        self._copy(self.exposed[number], arrays)

    @staticmethod
    def _copy(ours: Tensors, theirs: Tensors) -> None:
        for to, source in zip(ours, theirs, strict=True):
            to[:] = source

    def prepare(self, token: Any, tensors: Tensors, write: bool) -> Move:
        import ray

        (owner, number), arrays = token, [tensor.numpy() for tensor in tensors]
        if write:
            return lambda: ray.get(owner.call.remote("library", "take", number, arrays))
        return lambda: self._copy(arrays, ray.get(owner.call.remote("library", "give", number)))


class Sockets(Library):
    """No library, but the ceiling for the others."""

    routes: ClassVar = {"veth": {}}

    def __init__(self) -> None:
        self.clients: list[sockets.Client] = []

    def expose(self, tensors: Tensors) -> Any:
        return sockets.serve(tensors)

    def withdraw(self) -> None:
        while self.clients:
            self.clients.pop().close()

    def prepare(self, token: Any, tensors: Tensors, write: bool) -> Move:
        self.clients.append(client := sockets.Client(token, tensors, write))
        return client.move


LIBRARIES: dict[str, type[Library]] = {
    "monarch_rdma": Ours,
    "nixl": Nixl,
    "mooncake": Mooncake,
    "gloo": Gloo,
    "ray": Ray,
    "monarch": Monarch,
    "sockets": Sockets,
}
