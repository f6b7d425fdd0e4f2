"""Replicas of numpy arrays, with and without snapshots."""

import numpy as np
import pytest

from monarch_rdma import (
    BufferDroppedError,
    PeerUnreachableError,
    RDMATimeoutError,
    Replica,
    StateDictBuffer,
    TensorShard,
    lookup,
    stats,
)

TRAINER = """
import numpy as np
state = {"w": np.zeros((300, 700), "float32"), "b": np.zeros(700, "float32"), "steps": np.zeros((), "int64")}
def fill(seed):
    for key in "wb":
        state[key][...] = np.random.default_rng(seed).standard_normal(state[key].shape)
    state["steps"][...] = seed
def step(seed):
    with weights.updating():
        fill(seed)
fill(seed)
weights = StateDictBuffer(state, version=version, **({"snapshots": snapshots} if snapshots else {}))
if path:
    publish(weights, path)
weights
"""


def train(peer, snapshots=0, seed=1, version=0, path=None):
    return peer(TRAINER, snapshots=snapshots, seed=seed, version=version, path=path and str(path))


def expected(seed):
    shapes = {"w": (300, 700), "b": (700,)}
    floats = {
        key: np.random.default_rng(seed).standard_normal(shape).astype("float32") for key, shape in shapes.items()
    }
    return floats | {"steps": np.array(seed)}


def blank():
    return {key: np.zeros_like(array) for key, array in expected(0).items()}


def assert_same(state, wanted):
    assert {key: array.tobytes() for key, array in state.items()} == {key: wanted[key].tobytes() for key in state}


def moved():
    return sum(stats()["bytes"].values())


@pytest.fixture(params=[0, 2], ids=["live", "snapshots"])
def snapshots(request):
    return request.param


def test_pull_follows_versions_and_moves_nothing_twice(owner, snapshots):
    state = blank()
    with Replica(train(owner, snapshots), state) as replica:
        assert (replica.version, replica.unread, replica.unwritten) == (None, [], [])
        assert replica.pull().get() == replica.version == 0
        assert_same(state, expected(1))
        before = moved()
        assert replica.pull().get() == 0
        assert moved() == before

        waiting = replica.pull(2)
        owner("step(2)")
        assert not waiting.done()
        assert replica.version == 0
        owner("step(3)")
        assert waiting.get() == replica.version == 2
        assert_same(state, expected(3))


def test_slices_of_any_layout_are_renamed_and_cast(owner, snapshots):
    columns, half = np.zeros((200, 300), "float64").T, np.zeros(700, "float16")
    state = {"my.w": TensorShard(columns, (300, 700), (0, 100)), "my.b": half}
    with Replica(train(owner, snapshots), state, rename=lambda key: None if key == "steps" else f"my.{key}") as replica:
        assert replica.unread == ["steps"]
        for version, seed in enumerate([1, 2]):
            assert replica.pull(version).get() == version
            wanted = expected(seed)
            assert_same(
                {"w": columns, "b": half}, {"w": wanted["w"][:, 100:300].astype("f8"), "b": wanted["b"].astype("f2")}
            )
            owner("step(2)")


def test_fetch_leaves_the_state_alone_until_apply(owner, snapshots):
    state = blank()
    with Replica(train(owner, snapshots), state) as replica:
        with pytest.raises(ValueError, match="nothing to apply"):
            replica.apply()
        assert replica.pull().get() == 0
        for version, seed in [(1, 2), (2, 3)]:
            owner(f"step({seed})")
            assert replica.fetch(version).get() == version
            assert replica.version == version - 1
            assert_same(state, expected(seed - 1))
            assert replica.apply() == replica.version == version
            assert_same(state, expected(seed))
        before = moved()
        assert replica.fetch().get() == replica.apply() == 2
        assert moved() == before


@pytest.mark.host_only
def test_only_an_array_that_was_replaced_is_read_again(owner, snapshots):
    state = blank()
    with Replica(train(owner, snapshots), state) as replica:
        replica.pull().get()
        for _ in range(3):
            del state["b"]  # so that the new one is likely to get its address
            state["b"] = np.zeros(700, "float32")
            state["steps"] = state.pop("steps")
            before = moved()
            assert replica.pull().get() == 0
            assert moved() - before == state["b"].nbytes
            assert_same(state, expected(1))


@pytest.mark.host_only
def test_strict_refuses_what_would_be_left_stale(owner):
    weights, state = train(owner), blank() | {"extra": np.zeros(3), "note": "mine"}
    with pytest.raises(ValueError, match="note: missing in the owner"):
        Replica(weights, state)
    del state["note"]
    with pytest.raises(ValueError, match="extra: nothing in the owner fills it"):
        Replica(weights, state)
    with Replica(weights, state, strict=False) as replica:
        assert replica.unwritten == ["extra"]
    for wrong, problem in [
        ({"w": np.zeros((700, 300), "float32")}, r"w: shape \(700, 300\) here, \(300, 700\) in the owner"),
        ({"steps": np.zeros((), "int32")}, "steps: dtype int32 here, int64 in the owner"),
    ]:
        with pytest.raises(ValueError, match=problem):
            Replica(weights, wrong)
    with pytest.raises(ValueError, match="both w and b are renamed"):
        Replica(weights, blank(), rename=lambda key: "w" if key == "b" else key)


@pytest.mark.host_only
def test_replica_outlives_a_trainer_that_restarts_at_the_same_number(route, spawn, tmp_path, snapshots):
    path, state, first, second = tmp_path / "weights", blank(), spawn(route), spawn(route)
    handle = train(first, snapshots, seed=1, version=5, path=path)
    with Replica(lambda: lookup(path), state) as replica, Replica(handle, blank()) as fixed:
        assert replica.pull().get() == 5
        first.kill()
        with pytest.raises(PeerUnreachableError):
            fixed.pull().get()
        with pytest.raises(RDMATimeoutError, match="has not returned"):
            replica.pull(timeout=0.2).get()
        assert replica.version == 5
        train(second, snapshots, seed=9, version=5, path=path)
        assert replica.pull().get() == 5
        assert_same(state, expected(9))


@pytest.mark.host_only
def test_close_ends_a_pull_that_waits(owner):
    weights = train(owner)
    replica = Replica(weights, blank())
    waiting, queued = replica.pull(7), replica.pull()
    replica.close()
    for future in (waiting, queued):
        with pytest.raises(ValueError, match="closed"):
            future.get()
    with pytest.raises(ValueError, match="closed"):
        replica.pull()
    with Replica(weights, blank()) as other:
        owner("weights.drop().get()")
        with pytest.raises(BufferDroppedError):
            other.pull().get()


@pytest.mark.host_only
def test_plain_values_and_new_keys_follow_the_owner():
    theirs = {"nested": {"w": np.arange(4.0)}, "step": 1}
    weights, ours = StateDictBuffer(theirs), {"w": np.zeros(4), "step": 0}
    with Replica(weights, ours, rename=lambda key: key.removeprefix("nested.")) as replica:
        replica.pull().get()
        assert (ours["w"].tolist(), ours["step"]) == ([0, 1, 2, 3], 1)
        with weights.updating():
            theirs.update(step=2, more=np.ones(2), nested={"w": np.full(4, 7.0)})
        assert replica.pull().get() == 1
        assert (ours["w"].tolist(), ours["step"], replica.unread) == ([7] * 4, 2, ["more"])
