"""TensorBuffer and StateDictBuffer on numpy arrays, which the emulated guest can afford."""

import pickle
import random
import time

import pytest

from layouts import random_key, random_view
from monarch_rdma import (
    BufferDroppedError,
    RDMAAction,
    RDMABuffer,
    RDMAError,
    RDMASignal,
    RDMATimeoutError,
    StateDictBuffer,
    TensorBuffer,
    stats,
)
from support import eventually
from test_buffer import GOLDEN

np = pytest.importorskip("numpy", reason="numpy is not installed")


@pytest.fixture
def owner(owner):
    owner("import numpy as np, random; from layouts import *")
    return owner


def test_random_layouts_agree_with_numpy(route, owner):
    for seed in range(40 if route == "ibverbs" else 200):
        remote = owner("base, view = random_view(np, random.Random(seed)); TensorBuffer(view)", seed=seed)
        base, view = random_view(np, rng := random.Random(seed))
        key = random_key(rng, view.shape, backwards=True)
        local_base, local = random_view(np, rng, like=view[key])
        expected = local_base.copy()
        remote[key].read_into(local).get()
        assert np.array_equal(local, view[key]), seed
        assert (local_base != expected).sum() <= local.size, seed
        if view.flags.writeable:
            local += 1
            remote[key].write_from(local).get()
            view[key] = local
            assert np.array_equal(owner("base"), base), seed


@pytest.mark.parametrize("view", ["base.T", "base[:, ::2]", "base[::-1, 1::3].T", "base[:, :300]"])
def test_tensors_larger_than_a_stage(owner, view):
    base = np.arange(1100 * 1300, dtype="f4").reshape(1100, 1300)
    remote = owner(f"base = np.arange(1100 * 1300, dtype='f4').reshape(1100, 1300); TensorBuffer({view})")
    part = eval(view)
    assert np.array_equal(remote.read().get(), part)
    part *= -1
    remote.write_from(np.asfortranarray(part)).get()
    assert np.array_equal(owner("base"), base)


def test_only_the_bytes_of_a_view_move(route, owner):
    remote = owner("TensorBuffer(np.ones((512, 1024), 'f4'))")
    for view in (remote[:, :512], remote[::2, ::4], remote[3]):
        before = stats()["bytes"][route]
        assert view.read().get().sum() * 4 == view.nbytes == stats()["bytes"][route] - before


@pytest.mark.parametrize("row", [2, 512])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_index_lists_gather_and_scatter(owner, row, dim):
    base = np.arange(60 * 50 * row, dtype="i4").reshape(60, 50, row)
    remote, local = owner("base = given; TensorBuffer(base)", given=base), np.zeros_like(base)
    rng, n = np.random.default_rng(0), base.shape[dim]
    to, source = rng.permutation(n)[: n - 1], rng.integers(-n, n, n - 1)
    RDMAAction().read_remote(local, remote, dim=dim, dst_index=to, src_index=source.tolist()).submit().get()
    expected = np.zeros_like(base)
    np.moveaxis(expected, dim, 0)[to] = np.moveaxis(base, dim, 0)[source]
    assert np.array_equal(local, expected)

    packed = -np.take(base, source, dim)
    RDMAAction().write_remote(remote, packed, dim=dim, dst_index=to).submit().get()
    np.moveaxis(base, dim, 0)[to] = np.moveaxis(packed, dim, 0)
    assert np.array_equal(owner("base"), base)


def test_destinations_that_share_no_byte_are_no_race(owner):
    remote, local = owner("TensorBuffer(np.ones((64, 32)))"), np.zeros((64, 128))
    action = RDMAAction().read_remote(local[:, :32], remote).read_remote(local[:, 32:64], remote)
    action.read_remote(local[:, 64::2], remote).read_remote(local[:, 65::2], remote)
    for racing in (
        lambda: action.read_remote(local[:, 16:48], remote),
        lambda: action.write_remote(remote, local[:, 96:]),
        lambda: action.read_remote(local[63], owner.expose(8)),
    ):
        with pytest.raises(ValueError, match="data race"):
            racing()
    action.submit().get()
    assert local.all()


def test_mistakes_are_found_at_the_call(owner):
    remote, local = owner("TensorBuffer(np.ones((4, 3)))"), np.zeros((4, 3))
    expanded = np.lib.stride_tricks.as_strided(local, strides=(0, 8))
    for call, message in [
        (lambda: remote.read_into(local.T), r"shapes differ: \(3, 4\) here, and \(4, 3\)"),
        (lambda: remote.read_into(local.astype("f4")), "dtypes differ: float32 here, and float64"),
        (lambda: remote.read_into(local.astype(">f8")), "dtypes differ"),
        (lambda: remote.read_into(expanded), "expanded"),
        (lambda: remote.read_into(np.broadcast_to(local, (4, 3))), "read-only"),
        (lambda: remote.read_into(bytearray(96)), "bytearray"),
        (lambda: owner("TensorBuffer(np.ones((4, 3)), readonly=True)").write_from(local), "read-only"),
        (lambda: RDMAAction().read_remote(local, remote, src_index=[0, 1, 2, 4]), "index 4 is out of range"),
        (lambda: RDMAAction().read_remote(local, remote, dst_index=[0, 1, 2, -5]), "index -5 is out of range"),
        (lambda: RDMAAction().read_remote(local[:, :0], remote[:, :0], src_index=[0, 1, 2, 4]), "4 is out of range"),
        (lambda: RDMAAction().read_remote(local, remote, src_index=[0, 1, 2, 2**63]), "64-bit integers"),
        (lambda: RDMAAction().read_remote(local, remote, src_index=[0, 1, 2, 3.0]), "64-bit integers"),
        (lambda: RDMAAction().read_remote(local, remote, src_index=list(np.ones(4, bool))), "mask"),
        (lambda: RDMAAction().read_remote(local, remote, dst_index=[0, 1, 1, 2]), "1 twice"),
        (lambda: RDMAAction().read_remote(np.zeros((10**5, 3)), remote, dst_index=[9, 1, 9, 2]), "9 twice"),
        (lambda: RDMAAction().write_remote(remote, local, dst_index=[0, 3, -1, 2]), "3 twice"),
        (lambda: RDMAAction().read_remote(local, remote, src_index=[0]), "shapes differ"),
        (lambda: RDMAAction().read_remote(local, remote, src_index=[True] * 4), "mask"),
        (lambda: RDMAAction().read_remote(local, remote, dim=2, src_index=[0]), "dim 2"),
        (lambda: RDMAAction().read_remote(local, owner.expose(8), src_index=[0]), "TensorBuffer"),
        (lambda: RDMAAction().fetch_add(remote, local[0], 1), "one element"),
        (lambda: TensorBuffer(np.zeros(2, object)), "dtype object"),
        (lambda: remote[4], "out of range"),
        (lambda: remote[0, 0, 0], "too many"),
        (lambda: remote[[0, 1]], "src_index"),
        (lambda: remote[1].drop(), "view"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_own_tensor_cannot_be_read_across_itself(route):
    square = np.arange(10_000).reshape(100, 100)
    with TensorBuffer(square) as remote:
        with pytest.raises(ValueError, match="data race"):
            remote.read_into(square.T)
        remote[:, ::2].read_into(square[:, 1::2]).get()
    assert np.array_equal(square[:, ::2], square[:, 1::2])


def test_element_of_a_tensor_takes_atomics(owner):
    remote, old = owner("base = np.full((3, 3), 5); TensorBuffer(base.T)"), np.zeros((), "i8")
    RDMAAction().fetch_add(remote[2, 1], old, 2).submit().get()
    assert (old, owner("base[1, 2]")) == (5, 7)


@pytest.mark.parametrize("source", ["np.ones((0, 3))", "np.ones((100, 100))[:, ::2]"])
def test_dropped_tensor_fails_however_it_would_have_moved(route, owner, source):
    with owner(f"TensorBuffer({source})") as remote:
        assert (remote.transport, remote.dtype, remote.read().get().shape) == (route, np.float64, remote.shape)
    error = remote.read().exception()
    assert (type(error), len(error.failures)) == (BufferDroppedError, 1)


MODEL = """
state = {f"layer{i}": np.zeros(size, "i8") for i, size in enumerate([1, 300, 200_000, 50_000])}
state["tied"] = state["layer1"][:]
weights = StateDictBuffer(state, **options)
def step():
    with weights.updating(timeout=patience):
        for name in state.keys() - {"tied"}: state[name] += 1
weights
"""


def model(peer, patience=60, **options):
    weights = peer("import numpy as np\n" + MODEL, options=options, patience=patience)
    return weights, {key: np.zeros(remote.shape, remote.dtype) for key, remote in weights.items()}


def values(state):
    return {int(value) for array in state.values() for value in (array.min(), array.max())}


def test_reads_never_mix_versions_and_neither_side_starves(owner):
    weights, local = model(owner)
    owner("stop = []; trainer = threading.Thread(target=lambda: [step() for _ in iter(lambda: len(stop), 1)])")
    owner("trainer.start()")
    seen = []
    while len(set(seen)) < 20 and len(seen) < 5000:  # a trainer that has no core for a while misses many reads
        seen.append(weights.read_into(local).get())
        assert values(local) == {seen[-1]}
    owner("stop.append(0); trainer.join()")
    assert seen == sorted(seen) and len(set(seen)) == 20
    assert weights.version >= seen[-1]


def test_tied_tensors_move_once(route, owner):
    weights, local = model(owner)
    owner("step()")
    local["tied"], before = local["layer1"], stats()["bytes"][route]
    assert (weights.read_into(local).get(), values(local)) == (1, {1})
    assert stats()["bytes"][route] - before == 8 * 250_301


def test_update_from_afar_and_wait(owner):
    weights, local = model(owner)
    waiting = weights.wait(2)
    for version in (1, 2):
        assert not waiting.done()
        assert weights.write_from({key: array + 7 * version for key, array in local.items()}).get() == version
    assert (waiting.get(), weights.version, values(owner("state"))) == (2, 2, {14})
    with pytest.raises(ValueError, match="for the owner"), weights.updating():
        pass
    with pytest.raises(ValueError, match="read-only"):
        model(owner, readonly=True)[0].write_from(local)


def test_reads_wait_after_a_failed_update_for_the_next_good_one(owner):
    weights, local = model(owner)
    with pytest.raises(ZeroDivisionError):
        owner("with weights.updating(): state['layer2'] += 1; 1 / 0")
    with pytest.raises(RDMATimeoutError, match="no version to read"):
        weights.read_into(local, timeout=0.5).get()
    reading = weights.read_into(local)
    owner("state['layer2'] -= 1; step()")
    assert (reading.get(), values(local)) == (1, {1})


READ_FOR_EVER = """
import numpy as np
local, seen = {key: np.zeros(r.shape, r.dtype) for key, r in weights.items()}, set()
def pull():
    for _ in range(100_000):
        version = weights.read_into(local).get()
        seen.add((version, *{int(v) for a in local.values() for v in (a.min(), a.max())}))
threading.Thread(target=pull, daemon=True).start()
eventually(lambda: seen)
"""


@pytest.mark.parametrize("fate", ["frozen", "killed"])
def test_reader_that_is_stuck_or_dead_does_not_hold_the_owner_up(route, owner, spawn, fate):
    weights, _ = model(owner, patience=0.02 if fate == "frozen" else 1000)
    reader = spawn(route)
    reader(READ_FOR_EVER, weights=weights)
    if fate == "killed":
        reader.kill()
        assert owner("step(); weights.version") == 1
        return
    for _ in range(15):
        time.sleep(0.003)
        reader.freeze()
        owner("step()")
        reader.resume()
    eventually(lambda: (15, 15) in reader("set(seen)"))
    assert all(entry == (entry[0], entry[0]) for entry in reader("set(seen)"))


def test_mismatch_lists_everything_at_once_before_a_byte_moves(owner):
    weights, local = model(owner)
    owner("step()")
    local |= {"extra": np.zeros(1), "layer0": np.zeros(2, "i8"), "layer1": np.zeros(300, "f4"), "tied": 3}
    del local["layer2"]
    with pytest.raises(ValueError) as caught:
        weights.read_into(local)
    assert sorted(str(caught.value).split("\n  ")[1:]) == [
        "extra: missing in the owner",
        "layer0: shape (2,) here, (1,) in the owner",
        "layer1: dtype float32 here, int64 in the owner",
        "layer2: missing here",
        "tied: not a tensor but int",
    ]
    assert not local["layer3"].any()
    assert weights.read_into({"layer3": local["layer3"], "extra": None}, strict=False).get() == 1
    assert local["layer3"].all()


def test_what_a_copy_cannot_restore_is_refused_by_name():
    before = stats()["buffers"]
    with pytest.raises(ValueError, match=r"(?s)a\._extra_state.*seen: not a tensor"):
        StateDictBuffer({"w": np.ones(2), "a._extra_state": np.ones(1), "seen": {3}})
    assert stats()["buffers"] == before


def test_drop_revokes_every_tensor_and_ends_the_waits(owner):
    before = owner("stats()['buffers']")
    weights, local = model(owner)
    waiting = weights.wait(1)
    weights.drop().get()
    for future in (waiting, weights.read_into(local), weights["layer0"].read()):
        assert isinstance(future.exception(), BufferDroppedError)
    assert owner("stats()['buffers']") == before
    with pytest.raises(BufferDroppedError):
        owner("step()")


def test_updating_is_not_reentrant():
    with StateDictBuffer({}) as weights, weights.updating(), pytest.raises(RDMAError, match="reentrant"):
        weights.updating().__enter__()


def stored(name, state):
    """What pickle writes for an instance of one of our classes, given what it writes for the state."""
    return b"cmonarch_rdma\n" + name + b"\n)\x81" + state + b"b"


def test_pickles_of_version_1_open():
    # Protocol 3's opcodes. These bytes never change.
    buffer = stored(b"RDMABuffer", b"C\x8a" + GOLDEN)
    shard = b"(" + buffer + b"(K\0K\0t(K\2K\3tK\x08(K\4K\x08tt"
    tensor = stored(b"TensorBuffer", b"(K\1(K\2K\3tVfloat32\nK\4Vnumpy\n(" + shard + b"t\x89t")
    weights = stored(b"StateDictBuffer", b"(K\1(" + buffer + b"t}Vw\n" + tensor + b"s\x88t")
    weights, signal = (
        pickle.loads(b"\x80\3" + x + b".") for x in (weights, stored(b"RDMASignal", b"(K\1" + buffer + b"t"))
    )
    assert (type(weights), list(weights), type(signal)) == (StateDictBuffer, ["w"], RDMASignal)
    assert (weights["w"].shape, weights["w"].dtype, signal.owner) == ((2, 3), np.float32, "trainer:4711:10111213")
    *_, ((held, *place),), is_view = pickle.loads(b"\x80\3" + tensor + b".").__getstate__()
    assert (type(held), place, is_view) == (RDMABuffer, [(0, 0), (2, 3), 8, (4, 8)], False)
    with pytest.raises(ValueError, match="format version 2: upgrade"):
        pickle.loads(b"\x80\3" + stored(b"RDMASignal", b"(K\2t") + b".")


def test_negative_indexes_reach_the_right_shard(owner):
    rank = "StateDictBuffer({'w': TensorShard(np.arange(12).reshape(6, 2)[at : at + 3], (6, 2), (at, 0))})"
    remote = StateDictBuffer.merge([owner(rank, at=at) for at in (0, 3)])["w"]
    local = np.zeros((3, 2), int)
    RDMAAction().read_remote(local, remote, src_index=[-1, -6, 3], dst_index=[-1, 0, 1]).submit().get()
    assert local.tolist() == [[0, 1], [6, 7], [10, 11]]
    with pytest.raises(ValueError, match="index 6 is out of range"):
        RDMAAction().read_remote(local, remote, src_index=[0, 1, 6])
