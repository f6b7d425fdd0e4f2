"""The entry point, as pip has installed it, and the trainer's arithmetic."""

import itertools
import sys

import torch
from vllm.distributed.weight_transfer import ParamMeta, Replicate, Shard

from monarch_rdma._vllm.source import _origin
from support import run

FIND = """
import sys
from importlib.metadata import entry_points
(plugin,) = entry_points(group="vllm.general_plugins", name="monarch_rdma")
"""


def test_entry_point_registers_a_name_and_starts_nothing():
    program = """
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.plugins import load_general_plugins
assert "monarch_rdma" not in WeightTransferEngineFactory._registry
load_general_plugins()
assert "monarch_rdma" in WeightTransferEngineFactory._registry
plugin.load()()
assert "monarch_rdma._vllm.worker" not in sys.modules
assert "/monarch_rdma/_core" not in open("/proc/self/maps").read()  # which would start Go
"""
    run(sys.executable, "-c", FIND + program)


def test_entry_point_is_silent_where_vllm_has_no_factory(tmp_path):
    (tmp_path / "vllm.py").touch()
    done = run(sys.executable, "-c", FIND + "plugin.load()(); assert 'torch' not in sys.modules", cwd=tmp_path)
    assert done.stdout + done.stderr == ""


def test_shards_lie_where_torch_chunk_puts_them():
    whole, owners = torch.arange(35).view(5, 7), (9, 2, 4, 7, 1, 3, 0, 5)
    for placements in itertools.product([Shard(0), Shard(1), Replicate()], [Shard(0), Shard(1)]):
        meta = ParamMeta("w", whole.dtype, whole.shape, owners=owners, mesh_shape=(2, 4), placements=placements)
        for rank, place in zip(owners, itertools.product(range(2), range(4)), strict=True):
            part = whole
            for size, at, placement in zip((2, 4), place, placements, strict=True):
                if isinstance(placement, Shard):
                    chunks = part.chunk(size, placement.dim)
                    part = chunks[at] if at < len(chunks) else part.narrow(placement.dim, 0, 0)
            row, column = _origin(meta, rank)
            assert row + part.shape[0] <= 5 and column + part.shape[1] <= 7
            assert torch.equal(whole[row : row + part.shape[0], column : column + part.shape[1]], part)
