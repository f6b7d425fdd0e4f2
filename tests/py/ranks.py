"""A group of torch.distributed ranks on loopback, and the models that they shard."""

import functools
import os
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection

import numpy as np

from support import Peer, environment, obey

SIZE = 8
# The shape of each layout's mesh, with the names of its dimensions.
LAYOUTS = {
    "fsdp": {"shard": 8},
    "hsdp": {"replicate": 2, "shard": 4},
    "tp": {"tp": 8},
    "fsdp over tp": {"shard": 4, "tp": 2},
    "fsdp over wide tp": {"shard": 2, "tp": 4},
    "hsdp over tp": {"replicate": 2, "shard": 2, "tp": 2},
}


class Rank(Peer):
    def __init__(self, end):
        self._pipe = Connection(end.detach())


class Ranks(list):
    """They are forked from one parent, which imports torch for them all."""

    def __init__(self, store):
        ours, theirs = zip(*(socket.socketpair() for _ in range(SIZE)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        self._parent = subprocess.Popen(
            [sys.executable, "-c", f"import ranks; ranks.serve({descriptors}, {str(store)!r})"],
            env=environment() | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCH_LOGS": "-dtensor"},
            pass_fds=descriptors,
            start_new_session=True,
        )
        for end in theirs:
            end.close()
        super().__init__(map(Rank, ours))
        self("import torch, torch.distributed as dist; from ranks import *; rank = dist.get_rank()")

    def __call__(self, source, /, **variables):
        """Runs statements on every rank at once, and returns the list of their results."""
        for rank in self:
            rank.start(source, **variables)
        with ThreadPoolExecutor(SIZE) as pool:
            results = [pool.submit(rank.finish) for rank in self]
            for result in as_completed(results):  # the first to fail is the cause, if others wait for it
                result.result()
        return [result.result() for result in results]

    def kill(self):
        os.killpg(self._parent.pid, signal.SIGKILL)
        self._parent.wait()


def serve(descriptors, store):
    import torch._dynamo  # which an optimizer imports
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel

    for rank, descriptor in enumerate(descriptors):
        if not os.fork():
            torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SIZE)
            obey(descriptor)
            os._exit(0)
        os.close(descriptor)
    os.wait()


@functools.cache
def mesh_of(layout):
    from torch.distributed import init_device_mesh

    return init_device_mesh("cpu", tuple(LAYOUTS[layout].values()), mesh_dim_names=tuple(LAYOUTS[layout]))


def fully_shard(module, layout, **options):
    """Over the layout's data-parallel dimensions, if it has any."""
    from torch.distributed import fsdp

    if names := tuple(name for name in LAYOUTS[layout] if name != "tp"):
        fsdp.fully_shard(module, mesh=mesh_of(layout)[names], **options)
    return module


def random_shapes(seed):
    """Most of their lengths divide no mesh, and some are shorter than it."""
    rng = random.Random(seed)
    return [tuple(rng.choice([1, 2, 3, 5, 7, 8, 9, 16, 17, 38]) for _ in range(rng.randint(1, 3))) for _ in range(6)]


def random_arrays(shapes, seed):
    return {f"p{at}": np.random.default_rng([seed, at]).random(shape, np.float32) for at, shape in enumerate(shapes)}


def random_dtensors(layout, arrays, seed):
    """Placed as the layout would place them, with tensor parallelism along a random dimension."""
    import torch
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    rng, sizes, tensors = random.Random(seed), LAYOUTS[layout], {}
    for key, array in arrays.items():
        tp = rng.choice([Shard(0), Shard(rng.randrange(array.ndim)), Replicate()])
        rows = _StridedShard(0, split_factor=sizes["tp"]) if "tp" in sizes and tp == Shard(0) else Shard(0)
        placements = [{"replicate": Replicate(), "shard": rows, "tp": tp}[name] for name in sizes]
        # Not by distribute_tensor, whose uneven strided shards are neither FSDP2's nor what full_tensor takes.
        tensors[key] = DTensor.from_local(torch.tensor(array), mesh_of(layout)).redistribute(placements=placements)
    return tensors


def sharded_module(layout, arrays):
    """Has those parameters, split by tensor parallelism and then by FSDP2 itself. torch is slow at each new shape."""
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor

    module = torch.nn.Module()
    for key, array in arrays.items():
        tensor = torch.tensor(array)
        if "tp" in LAYOUTS[layout]:
            tensor = distribute_tensor(tensor, mesh_of(layout)["tp"], [Shard(array.ndim // 3)], src_data_rank=None)
        module.register_parameter(key, torch.nn.Parameter(tensor))
    return fully_shard(module, layout)


def shards(state):
    tensors = state if isinstance(state, dict) else dict(state.named_parameters())
    return {key: tensor.to_local().tolist() for key, tensor in tensors.items()}


def can_gather(tensor):
    """torch's `full_tensor` can hang where FSDP2 splits a shard that tensor parallelism has left empty."""
    mesh, placement = tensor.device_mesh, tensor.placements[-1]
    if mesh.ndim == 1 or mesh.mesh_dim_names[-1] != "tp" or placement.is_replicate():
        return True
    length = tensor.shape[placement.dim]
    return -(-length // mesh.size(-1)) * (mesh.size(-1) - 1) < length


def network(layout, seed):
    """A module that can be trained, and its optimizer. With no layout, it is not sharded."""
    import torch
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Linear(5, 12), torch.nn.ReLU(), torch.nn.Linear(12, 3))
    if layout and "tp" in LAYOUTS[layout]:
        parallelize_module(module, mesh_of(layout)["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if layout:
        fully_shard(module[0], layout)
        fully_shard(module, layout)
    return {"model": module, "optimizer": torch.optim.AdamW(module.parameters(), lr=0.01 * (seed + 1))}


def output(state):
    import torch

    return state["model"](torch.arange(10.0).view(2, 5))


def train(state):
    output(state).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def gathered(state):
    """A state with the bytes of each whole tensor in its place, as torch gathers them."""
    if hasattr(state, "state_dict"):
        return gathered(state.state_dict())
    if isinstance(state, dict):
        return {key: gathered(value) for key, value in state.items()}
    if hasattr(state, "full_tensor"):
        state = state.full_tensor()
    return (tuple(state.shape), state.detach().numpy().tobytes()) if hasattr(state, "numpy") else state
