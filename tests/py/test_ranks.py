"""Sharded models on real ranks, as owners and as readers, against what torch itself gathers."""

import random

import numpy as np
import pytest

from engines import needs
from monarch_rdma import StateDictBuffer
from ranks import LAYOUTS, SIZE, Ranks, random_arrays, random_shapes

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(600), needs("torch")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    group("from torch.distributed.tensor import *; warnings.filterwarnings('error', module='monarch_rdma')")
    yield group
    group.kill()


def expose(ranks, source, **variables):
    """Each rank knows its own part as `own`, and the whole as `weights`."""
    weights = StateDictBuffer.merge(ranks(f"own = StateDictBuffer({source}); own", **variables))
    ranks("None", weights=weights)
    return weights


def raw(arrays):
    return {key: (array.shape, array.tobytes()) for key, array in arrays.items()}


def whole(weights):
    arrays = {key: np.zeros(tensor.shape, np.float32) for key, tensor in weights.items()}
    weights.read_into(arrays).get()
    return raw(arrays)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_as_full_tensor_gives_it_and_into_others(ranks, layout):
    compared = 0
    for n, other in enumerate(random.Random(layout).sample(list(LAYOUTS), 3)):
        seed = 100 * list(LAYOUTS).index(layout) + 2 * n
        new, old = (random_arrays(random_shapes(seed), seed + k) for k in range(2))
        ranks(
            "ours, expected = (random_dtensors(other, x, seed) for x in arrays)",
            other=other,
            arrays=(old, new),
            seed=seed,
        )
        ranks("theirs = random_dtensors(layout, arrays[1], seed + 1)", layout=layout)
        with expose(ranks, "theirs") as weights:
            full = ranks("gathered({key: tensor for key, tensor in theirs.items() if can_gather(tensor)})")[0]
            assert full.items() <= whole(weights).items() == raw(new).items(), seed
            assert ranks("weights.read_into(ours).get(); shards(ours)") == ranks("shards(expected)"), seed
            compared += len(full)
    assert compared > 6


@pytest.mark.parametrize(("layout", "other"), list(zip(LAYOUTS, reversed(LAYOUTS), strict=True)))
def test_modules_that_fsdp2_has_sharded_unevenly_are_read_and_written(ranks, layout, other):
    first, second = (random_arrays([(38, 2), (9,), (3, 5, 2)], seed) for seed in range(2))
    ranks("theirs = sharded_module(layout, first)", layout=layout, first=first)
    ranks("ours, source = (sharded_module(other, second) for _ in range(2))", other=other, second=second)
    with expose(ranks, "theirs") as weights:
        assert whole(weights) == raw(first)
        assert all(ranks("weights.read_into(ours).get(); shards(ours) == shards(sharded_module(other, first))"))
        assert sorted(ranks("weights.write_from(source).get()")) == list(range(1, SIZE + 1))  # each writes its shards
        assert all(ranks("shards(theirs) == shards(sharded_module(layout, second))"))


def test_vocabulary_that_divides_neither_mesh_dimension(ranks):
    arrays = random_arrays([(50_257, 1)], 0)
    with expose(ranks, "sharded_module('fsdp over tp', arrays).state_dict()", arrays=arrays) as weights:
        assert whole(weights) == raw(arrays)


def test_dtensors_of_any_placements_on_a_mesh_that_leaves_ranks_out(ranks):
    ranks("""
        mesh, full = dist.DeviceMesh("cpu", [[5, 1], [0, 3], [6, 2]]), torch.arange(28.0).view(4, 7)
        kinds = [Shard(0), Shard(1), Replicate()]
        def spread(tensor, pairs):
            return {str(n): distribute_tensor(tensor + 0, mesh, p, src_data_rank=None) for n, p in enumerate(pairs)}
        pairs = [(a, b) for a in kinds for b in kinds]
        ours, expected = spread(0 * full, pairs[::-1]), spread(full, pairs[::-1])
    """)
    with expose(ranks, "spread(full, pairs)") as weights:
        assert set(whole(weights).values()) == {((4, 7), np.arange(28, dtype=np.float32).tobytes())}
        ranks("weights.read_into(ours).get()")
    assert all(ranks("all(ours[key].to_local().equal(expected[key].to_local()) for key in ours)"))


@pytest.mark.parametrize("layout", ["hsdp", "fsdp over tp"])
def test_fresh_sharded_model_and_optimizer_are_healed_and_train_alike(ranks, layout):
    ranks("healthy, healed = network(layout, 0), network(layout, 1)", layout=layout)
    with expose(ranks, "healthy"):  # before the optimizer has any state
        for step in (10, 20):  # into an optimizer that has none, and then in place
            ranks("with own.updating(version=step): train(healthy)", step=step)
            assert ranks("weights.read_into(healed).get()") == [step] * SIZE
            ranks("with own.updating(version=step + 1): train(healthy)\ntrain(healed)")
            assert ranks("gathered(healed)") == ranks("gathered(healthy)")


def test_model_and_optimizer_change_layout(ranks):
    ranks("trainer, other, alone = network('fsdp over tp', 0), network('hsdp', 1), network(None, 2)")
    with expose(ranks, "trainer"):
        ranks("with own.updating(): train(trainer)")
        expected = ranks("gathered(trainer)")
        assert ranks("weights.read_into(other).get(); gathered(other)") == expected
        assert ranks("weights.read_into(alone).get(); gathered(alone)") == expected
        assert ranks[0]("gathered(weights.read().get()[1])") == expected[0]


def test_module_that_is_unsharded_after_a_forward_computes_with_the_new_weights(ranks):
    ranks("theirs, ours = network('hsdp', 0), network('hsdp', 1); output(theirs), output(ours); None")
    with expose(ranks, "theirs['model']"):
        ranks("with own.updating(): train(theirs); expected = output(theirs)")
        assert all(ranks("weights.read_into(ours['model']).get(); output(ours).equal(expected)"))


GATHER = """
    full = torch.arange(32.0).view(8, 4) + seed
    sharded = distribute_tensor(full, mesh_of("fsdp"), [Shard(0)], src_data_rank=None)
    time.sleep(0.3 if rank else 0)  # so that the first rank's result is still to come
    pending = sharded.redistribute(placements=[Replicate()], async_op=True)
"""


@pytest.mark.parametrize(
    "use",
    [
        "TensorBuffer(pending).read().get()",
        "TensorBuffer(pending.to_local()).read().get()",
        "StateDictBuffer({'w': TensorShard(pending.to_local(), (8, 4), (0, 0))}).read().get()[1]['w']",
        "StateDictBuffer({'w': (got := torch.zeros(8, 4))}).write_from({'w': pending}).get() and got",
    ],
)
def test_pending_collective_is_waited_for(ranks, use):
    assert all(ranks(f"{GATHER}    ({use}).equal(full)", seed=len(use)))


def test_read_into_a_pending_collective_lands_after_it(ranks):
    read = "    TensorBuffer(-full).read_into(pending).get(); dist.barrier(); pending.to_local().equal(-full)"
    assert all(ranks(GATHER + read, seed=1))


def test_shards_that_are_not_a_box_of_the_values_are_refused_by_key(ranks):
    ranks("mesh = mesh_of('fsdp'); sums = DTensor.from_local(torch.ones(2), mesh, [Partial()])")
    ranks("short = DTensor.from_local(torch.ones(1), mesh, [Shard(0)], shape=(16,), stride=(1,))")
    for call in ("StateDictBuffer", "StateDictBuffer({'sums': torch.ones(2), 'short': torch.ones(16)}).read_into"):
        with pytest.raises(ValueError, match=r"sums: .* not its values\n  short: .* placements say \(2,\)"):
            ranks(call + "({'sums': sums, 'short': short})")
