"""TensorShard, in owners and in holders."""

import itertools
import random

import numpy as np
import pytest

from monarch_rdma import StateDictBuffer, TensorShard, UnsupportedTypeError

FULL = np.arange(24).reshape(4, 6)


def cut(full, rng):
    """A random grid of boxes that cover an array. Some are empty, and some lie by columns."""
    edges = [itertools.pairwise([0, *sorted(rng.choices(range(n + 1), k=rng.randrange(3))), n]) for n in full.shape]
    return [
        TensorShard(
            full[(*(slice(*span) for span in box), ...)].copy(rng.choice("CF")), full.shape, [a for a, _ in box]
        )
        for box in itertools.product(*edges)
    ]


def box_of(full, shard):
    return full[(*(slice(at, at + n) for at, n in zip(shard.origin, shard.local.shape, strict=True)), ...)]


def test_any_grid_of_shards_is_read_and_written_by_any_other(owner):
    for seed in range(25):
        rng = random.Random(seed)
        full = np.random.default_rng(seed).integers(1, 1000, [rng.randint(1, 7) for _ in range(seed % 4)])
        parts = owner("[StateDictBuffer({'w': shard}) for shard in shards]", shards=cut(full, rng))
        with StateDictBuffer.merge(parts) as weights:
            assert np.array_equal(weights.read().get()[1]["w"], full), seed
            for shard in cut(np.zeros_like(full), rng):
                weights.read_into({"w": shard}).get()
                assert np.array_equal(shard.local, box_of(full, shard)), seed
            written = rng.choice(cut(np.negative(full, np.empty_like(full)), rng))
            weights.write_from({"w": written}).get()
            box_of(full, written)[...] = written.local
            assert all(np.array_equal(shard.local, box_of(full, shard)) for shard in owner("shards")), seed


def test_tensor_buffer_takes_shards_on_both_sides(owner):
    remote = owner("TensorBuffer(shard)", shard=TensorShard(FULL[2:].copy(), (4, 6), (2, 0)))
    assert (remote.shape, remote[3].read().get().tolist()) == ((4, 6), FULL[3].tolist())
    ours = TensorShard(np.zeros((1, 2), int), (4, 6), (2, 3))
    remote.read_into(ours).get()
    assert ours.local.tolist() == [[15, 16]]
    with pytest.raises(ValueError, match="only 12 of the 24"):
        remote.read()


def test_rank_that_is_left_out_is_an_error_by_key(owner):
    weights = owner("StateDictBuffer({'w': shard})", shard=TensorShard(FULL[2:].copy(), (4, 6), (2, 0)))
    with pytest.raises(ValueError, match=r"w: .*only 12 of the 24"):
        weights.read_into({"w": np.zeros_like(FULL)})
    with pytest.raises(ValueError, match=r"w: .*5"):
        weights.read_into({"w": TensorShard(np.zeros((2, 6), int), (5, 6), (2, 0))})


def test_shards_that_overlap_in_part_or_disagree_on_the_shape_do_not_merge():
    for shape, origin in ((4, 6), (1, 0)), ((5, 6), (2, 0)):
        shards = TensorShard(FULL[:2], (4, 6), (0, 0)), TensorShard(FULL[2:], shape, origin)
        with pytest.raises(ValueError, match="w: "):
            StateDictBuffer.merge(StateDictBuffer({"w": shard}) for shard in shards)


@pytest.mark.parametrize(
    ("shape", "origin", "problem"),
    [
        ((4, 6), (3, 0), "not within"),
        ((4, 6), (-1, 0), "not within"),
        ((4, 5), (0, 0), "not within"),
        ((24,), (0,), "not within"),
        ((4, 6), (0,), "not within"),
        ((2**62, 6), (0, 0), "too large"),
        ((4.0, 6), (0, 0), "integers"),
        (4, 0, "integers"),
        ((4, 6), None, "integers"),
    ],
)
def test_box_has_to_lie_within_the_tensor(shape, origin, problem):
    with pytest.raises(ValueError, match=problem):
        TensorShard(FULL[:2], shape, origin)


@pytest.mark.parametrize("local", [None, [1], b"a", TensorShard(np.zeros(1), (1,), (0,))])
def test_shard_is_made_of_a_plain_tensor(local):
    with pytest.raises(UnsupportedTypeError, match="plain tensor"):
        TensorShard(local, (1,), (0,))


def test_shard_that_has_outgrown_its_tensor_is_refused_by_key():
    grown = TensorShard(np.zeros(2), (4,), (2,))
    grown.local.resize(3, refcheck=False)
    for call in (StateDictBuffer, StateDictBuffer({"w": np.zeros(4)}).read_into):
        with pytest.raises(ValueError, match=r"w: .*not within"):
            call({"w": grown})
