"""vLLM's own models, pulled from FSDP2 ranks, hold what `load_weights` gives them."""

import pytest
from groups import Group
from models import MODELS

from monarch_rdma import StateDictBuffer

TRAINERS = 3

PUBLISH = """
from torch.distributed.fsdp import fully_shard
model = trained(name, 0)
for module in [*model.model.layers, model]:
    fully_shard(module, mesh=mesh)
weights = StateDictBuffer(model)
weights
"""

UPDATE = """
from torch.distributed.tensor import distribute_tensor
with weights.updating(version=version), torch.no_grad():
    for ours, new in zip(model.parameters(), trained(name, version).parameters()):
        ours.copy_(distribute_tensor(new.data, mesh, ours.placements, src_data_rank=None))
"""

SERVE = """
config = engine_config(name, directory, tp, enable_expert_parallel=expert_parallel)
join_engine(config, store, rank)
model, expected = served(config), served(config)
given = []

def load_weights(weights):
    given.extend(key for key, tensor in weights if type(tensor) is torch.Tensor)
    return model.load_weights(weights)

replica = Replica(merged, dict(model.named_parameters()), rename=renamer(name), loader=load_weights)
"""

PULL = """
before = sum(stats()["bytes"].values())
assert replica.pull(version, timeout=100).get() == version
moved = sum(stats()["bytes"].values()) - before
expected.load_weights((renamer(name)(key), w) for key, w in trained(name, version).state_dict().items())
pairs = list(zip(model.named_parameters(), expected.parameters()))
SimpleNamespace(
    differ=[key for (key, ours), theirs in pairs if not same_bits(ours, theirs) or ours.isnan().any()],
    whole=given,
    moved=moved,
    elements=sum(int(theirs.count_nonzero()) for _, theirs in pairs),  # which leaves out the padding
)
"""


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    group = Group(TRAINERS)
    group("import torch.distributed as dist; from models import *")
    join = "dist.init_process_group('gloo', f'file://{store}', rank=rank, world_size=size)"
    group(join, store=tmp_path_factory.mktemp("trainers") / "store", size=TRAINERS)
    group("mesh = dist.init_device_mesh('cpu', (size,))")
    yield group
    group.kill()


@pytest.fixture(scope="module")
def engines(request):
    group = Group(request.param)
    group("from types import SimpleNamespace; from loaders import same_bits; from models import *")
    group("import vllm.engine.arg_utils")
    yield group
    group.kill()


@pytest.mark.parametrize("name", [*MODELS, "qwen3-moe by experts"])
@pytest.mark.parametrize("engines", [1, 2], ids=["tp1", "tp2"], indirect=True)
def test_each_rank_pulls_its_own_bytes_and_holds_what_load_weights_gives(trainers, engines, name, tmp_path):
    name, _, expert_parallel = name.partition(" ")
    merged = StateDictBuffer.merge(trainers(PUBLISH, name=name))
    options = {"tp": len(engines), "expert_parallel": bool(expert_parallel), "store": tmp_path / "store"}
    engines("directory = f'{tmp_path}/{rank}'", tmp_path=tmp_path)
    engines(SERVE, name=name, merged=merged, **options)
    for version in (1, 2):
        trainers(UPDATE, version=version)
        for pulled in engines(PULL, version=version):
            assert pulled.differ == []
            assert pulled.whole == []
            assert pulled.moved == pytest.approx(pulled.elements * 4, rel=0.001)
    engines("replica.close()")
    trainers("weights.drop().get()")
