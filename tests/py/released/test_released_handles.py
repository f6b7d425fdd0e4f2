"""A release and today's code use each other's handles, in both directions and on every route.

Handles cross this process as bytes, so only the two peers interpret them. Each peer uses only the public API.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import monarch_rdma
from arrays import array, model, raw
from pickles import PROTOCOLS, format_version
from releases import COMMITS, RELEASES
from support import MIB, ROUTES, Peer, pattern

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]

WITHOUT_DIRECT_COPIES = [sys.executable, Path(__file__).with_name("relayed.py")]
# Each way to connect: its route, a wrapper for both peers, and their settings.
WAYS = {route: (route, [], {}) for route in ROUTES} | {
    "relay": ("memory", WITHOUT_DIRECT_COPIES, {}),
    "encrypted": ("tcp", [], {"rdma_encrypt": True}),
}
SET_UP = f"""
sys.path.append({str(Path(__file__).parent)!r})
import numpy as np
from arrays import *
monarch_rdma.__file__
"""


@pytest.fixture(scope="module", params=RELEASES, ids=COMMITS)
def release(request):
    return request.param


@pytest.fixture(scope="module", params=WAYS)
def peers(request, release):
    """A released process, two of today's, and the route between them."""
    route, wrapper, settings = WAYS[request.param]
    started = [Peer(route, wrapper=[*wrapper, *more], **settings) for more in (release.wrapper, (), ())]
    try:
        assert [Path(peer(SET_UP)).is_relative_to(release.site) for peer in started] == [True, False, False]
        yield *started, route
    finally:
        for peer in started:
            peer.kill()


class Pair:
    def __init__(self, owner, holder, route, newest_format=None):
        self.owner, self.holder, self.route, self._newest_format = owner, holder, route, newest_format

    def send(self, name, protocol=5):
        """Gives the holder the owner's variable, or checks that it asks for an upgrade and returns False."""
        pickled = self.owner(f"pickle.dumps({name}, {protocol})")
        if self._newest_format and format_version(pickled) > self._newest_format:
            assert not self.owner(f"isinstance({name}, RDMABuffer)"), "every release has to read an RDMABuffer"
            with pytest.raises(ValueError, match="upgrade monarch_rdma"):
                self.holder("pickle.loads(pickled)", pickled=pickled)
            return False
        assert self.holder(f"{name} = pickle.loads(pickled); {name}.transport", pickled=pickled) == self.route
        assert self.holder(f"{name}.owner") == self.owner(f"{name}.owner")
        return True


@pytest.fixture(params=["released_owner", "released_holder"])
def pair(request, peers):
    released, new, _, route = peers
    if request.param == "released_owner":
        return Pair(released, new, route)
    written = released("pickle.dumps([RDMASignal(), TensorBuffer(array(1, 1)), StateDictBuffer({'a': array(1, 1)})])")
    return Pair(new, released, route, format_version(written))


@pytest.mark.parametrize("size", [8, 70_001, 9 * MIB + 1])
@pytest.mark.parametrize("memory", ["bytearray", "shared_bytes"])
def test_buffer_is_read_written_and_dropped(pair, memory, size):
    pair.owner(f"data = {memory}(size); data[:] = pattern(size); buffer = RDMABuffer(data)", size=size)
    assert pair.send("buffer")
    assert pair.holder("read(buffer)") == pattern(size)
    pair.holder("buffer.write_from(pattern(buffer.size(), 2)).get()")
    assert pair.owner("bytes(data)") == pattern(size, 2)
    pair.holder("buffer.drop().get()")
    for peer in (pair.holder, pair.owner):
        with pytest.raises(monarch_rdma.BufferDroppedError):
            peer("read(buffer)")


@pytest.mark.parametrize("memory", ["bytearray", "shared_bytes"])
def test_owners_drop_revokes_a_buffer_in_use(pair, memory):
    pair.owner(f"data = {memory}(100); buffer = RDMABuffer(data)")
    assert pair.send("buffer")
    pair.holder("buffer.write_from(pattern(100)).get()")
    pair.owner("buffer.drop().get()")
    with pytest.raises(monarch_rdma.BufferDroppedError):
        pair.holder("buffer.write_from(pattern(100, 2)).get()")
    assert pair.owner("bytes(data)") == pattern(100)


def test_buffer_travels_as_bytes_and_by_every_pickle_protocol(pair):
    handle = pair.owner("buffer = RDMABuffer(pattern(1000)); buffer.to_bytes()")
    assert pair.holder("read(RDMABuffer.from_bytes(handle))", handle=handle) == pattern(1000)
    for protocol in PROTOCOLS:
        assert pair.send("buffer", protocol)
        assert pair.holder("read(buffer), buffer.to_bytes()") == (pattern(1000), handle)


def test_slices_made_on_either_side_move_only_their_bytes(pair):
    pair.owner("data = pattern(1000); part = RDMABuffer(data)[101:901]")
    assert pair.send("part")
    expected = pattern(1000)
    assert pair.holder("read(part)") == expected[101:901]
    pair.holder("part[10:-10].write_from(pattern(780, 2)).get()")
    expected[111:891] = pattern(780, 2)
    assert pair.owner("data") == expected
    assert (
        pair.owner("read(RDMABuffer.from_bytes(back))", back=pair.holder("part[5:20].to_bytes()")) == expected[106:121]
    )
    with pytest.raises(ValueError, match="drop"):
        pair.holder("part.drop().get()")


def test_read_only_buffer_refuses_writes_and_drops(pair):
    pair.owner("data = pattern(100); buffer = RDMABuffer(data, readonly=True)")
    assert pair.send("buffer")
    for forbidden in ("buffer.write_from(bytes(100)).get()", "buffer.drop().get()"):
        with pytest.raises(ValueError, match=r"read-?only"):
            pair.holder(forbidden)
    assert pair.holder("read(buffer)") == pair.owner("data") == pattern(100)


def test_batch_of_many_ranges_lands_and_names_the_one_that_failed(pair):
    pair.owner("buffer, gone = RDMABuffer(pattern(30_000)), RDMABuffer(pattern(8)); gone.drop().get()")
    assert pair.send("buffer")
    batch = """
        got, action = bytearray(30_000), RDMAAction().read_remote(bytearray(8), RDMABuffer.from_bytes(gone))
        for at in range(0, 30_000, 10):
            action.read_remote(memoryview(got)[at : at + 10], buffer[at : at + 10])
        [(index, type(error).__name__) for index, error in action.submit().exception().failures]
    """
    assert pair.holder(batch, gone=pair.owner("gone.to_bytes()")) == [(0, "BufferDroppedError")]
    assert pair.holder("got") == pattern(30_000)


@pytest.mark.parametrize("memory", ["bytearray", "shared_bytes"])
def test_atomics_add_and_swap(pair, memory):
    pair.owner(f"words = np.frombuffer({memory}(16), np.int64); words[:] = 40, 7; buffer = RDMABuffer(words)")
    assert pair.send("buffer")
    atomics = """
        old = np.zeros(3, np.int64)
        RDMAAction().fetch_add(buffer, old[:1], -2).compare_and_swap(buffer[8:], old[1:2], 7, 9).submit().get()
        RDMAAction().compare_and_swap(buffer[8:], old[2:], 7, 11).submit().get()
        old.tolist()
    """
    assert pair.holder(atomics) == [40, 7, 9]
    assert pair.owner("words.tolist()") == [38, 9]


def test_signal_follows_a_write_and_wakes_both_sides(pair):
    pair.owner("data = bytearray(MIB); buffer, landed = RDMABuffer(data), RDMASignal()")
    if pair.send("buffer") and pair.send("landed"):
        pair.holder("later = landed.wait(5)")
        pair.holder("RDMAAction().write_remote(buffer, pattern(MIB)).signal(landed, 3).submit().get()")
        assert pair.owner("landed.wait(3).get(), data") == (3, pattern(MIB))
        pair.owner("RDMAAction().signal(landed, 2).submit().get()")
        assert pair.holder("later.get()") == 5


@pytest.mark.parametrize("layout", ["", ".T", "[::-1, 1::3]"])
@pytest.mark.parametrize("view", ["[...]", "[7]", "[10:200:3, None, ::-2]"])
def test_tensor_and_its_views_are_read_and_written(pair, layout, view):
    pair.owner(f"base = array(1, 900, 700); whole = TensorBuffer(base{layout}); part = whole{view}")
    if pair.send("whole") and pair.send("part"):
        base = array(1, 900, 700)
        expected = eval(f"base{layout}{view}")
        for remote in ("part", f"whole{view}"):
            assert np.array_equal(pair.holder(f"{remote}.read().get()"), expected)
        pair.holder("part.write_from(array(2, *part.shape[::-1]).T).get()")
        expected[...] = array(2, *expected.shape[::-1]).T
        assert np.array_equal(pair.owner("base"), base)
        pair.holder("whole.drop().get()")
        with pytest.raises(monarch_rdma.BufferDroppedError):
            pair.owner("part.read().get()")


def test_tensor_is_gathered_scattered_and_added_to(pair):
    pair.owner("base, word = array(1, 50, 8, 3), np.array([5]); whole, count = TensorBuffer(base), TensorBuffer(word)")
    if pair.send("whole") and pair.send("count"):
        indexed = """
            got, old = array(3, 50, 2, 3), np.zeros(1, np.int64)
            RDMAAction().read_remote(got, whole, dim=1, src_index=[6, 1]).fetch_add(count, old, 2).submit().get()
            RDMAAction().write_remote(whole, array(2, 50, 2, 3), dim=1, dst_index=[7, 0]).submit().get()
            got
        """
        base = array(1, 50, 8, 3)
        assert np.array_equal(pair.holder(indexed), base[:, [6, 1]])
        base[:, [7, 0]] = array(2, 50, 2, 3)
        assert np.array_equal(pair.owner("base"), base)
        assert (pair.holder("old[0]"), pair.owner("word[0]")) == (5, 7)


READ = "mine = model(0); weights.read_into(mine).get(), raw(mine)"


def test_state_dict_is_read_at_each_version_and_written_from_afar(pair):
    pair.owner("state = model(1); weights = StateDictBuffer(state)")
    if all(pair.send("weights", protocol) for protocol in PROTOCOLS):
        assert pair.holder(READ) == (0, raw(model(1)))
        pair.holder("next_version = weights.wait(1)")
        pair.owner("with weights.updating(): fill(state, 2)")
        assert pair.holder("next_version.get(), weights.version") == (1, 1)
        assert pair.holder(READ) == (1, raw(model(2)))
        assert pair.holder("weights.write_from(model(3)).get()") == 2
        assert pair.owner("weights.version, raw(state)") == (2, raw(model(3)))
        assert np.array_equal(pair.holder("weights['turned'][3:].read().get()"), model(3)["turned"][3:])
        pair.holder("weights.drop().get()")
        with pytest.raises(monarch_rdma.BufferDroppedError):
            pair.owner(READ)


def test_reader_never_sees_half_of_an_update(pair):
    pair.owner("state = model(1); weights = StateDictBuffer(state, readonly=True)")
    if pair.send("weights"):
        with pytest.raises(ValueError, match="read-only"):
            pair.holder("weights.write_from(model(3)).get()")
        pair.owner("update = weights.updating(); update.__enter__(); state['weight'][:] = 0")
        with pytest.raises(monarch_rdma.RDMATimeoutError):
            pair.holder("weights.read_into(model(0), timeout=0.1).get()")
        pair.holder("mine = model(0); reading = weights.read_into(mine)")
        pair.owner("fill(state, 2); update.__exit__(None, None, None)")
        assert pair.holder("reading.get(), raw(mine)") == (1, raw(model(2)))


def test_state_dicts_merged_by_their_owner_are_one_model(pair):
    pair.owner("ranks = [StateDictBuffer({key: value}) for key, value in model(1).items()]")
    pair.owner("weights = StateDictBuffer.merge(ranks)")
    if pair.send("weights"):
        assert pair.holder(READ) == (0, raw(model(1)))


@pytest.mark.parametrize("order", [1, -1])
def test_new_holder_merges_a_released_rank_with_a_new_one(peers, order):
    *ranks, holder, route = peers
    expose = "state = {key: model(1)[key] for key in keys}; weights = StateDictBuffer(state); pickle.dumps(weights)"
    keys = ["weight", "steps"], ["turned", "steps"]  # both have a replica of the last
    pickled = [rank(expose, keys=own) for rank, own in zip(ranks, keys, strict=True)][::order]
    holder("weights = StateDictBuffer.merge(map(pickle.loads, pickled))", pickled=pickled)
    assert holder("weights = pickle.loads(pickle.dumps(weights)); weights.transport") == route
    assert holder(READ) == (0, raw(model(1)))

    ranks[0]("with weights.updating(): fill(state, 2)")
    assert holder("weights.version") == 0
    ranks[1]("with weights.updating(): fill(state, 2)")
    assert holder(READ) == (1, raw(model(2)))

    assert holder("weights.write_from(model(3)).get()") == 2
    for rank, own in zip(ranks, keys, strict=True):
        assert rank("weights.version, raw(state)") == (2, {key: raw(model(3))[key] for key in own})


FOLLOWED = """
class Module(dict):
    def state_dict(self): return dict(self)
    def load_state_dict(self, state): self.update(state)
weights = StateDictBuffer(state := Module(model(1)), version=10)
pickle.dumps(weights)
"""


def test_released_holder_follows_an_object_until_it_moves_and_never_gets_the_old_bytes(peers):
    released, owner, new, _ = peers
    released("weights = pickle.loads(pickled)", pickled=owner(FOLLOWED))
    owner("with weights.updating(version=20): fill(state, 2)")
    assert released(READ) == (20, raw(model(2)))
    owner("with weights.updating(): old, state['weight'] = state['weight'], model(3)['weight']")
    for source in (READ, "weights['weight'].read().get()"):
        with pytest.raises(monarch_rdma.BufferDroppedError):
            released(source)
    assert released("weights['steps'].read().get().tobytes()") == raw(model(2))["steps"]
    new("weights = pickle.loads(pickled)", pickled=released("pickle.dumps(weights)"))  # which it can still pass on
    assert new(READ) == (21, raw(model(2) | {"weight": model(3)["weight"]}))


def test_released_holder_asks_for_an_upgrade_for_a_state_with_plain_values(peers):
    released, owner, *_ = peers
    pickled = owner("pickle.dumps(StateDictBuffer({'w': array(1, 2), 'step': 3}))")
    with pytest.raises(ValueError, match="upgrade monarch_rdma"):
        released("pickle.loads(pickled)", pickled=pickled)


def test_released_holder_asks_for_an_upgrade_for_an_inbox(peers):
    released, owner, *_ = peers
    handle = owner("inbox = RDMAInbox(); inbox.to_bytes()")
    with pytest.raises(ValueError, match="upgrade monarch_rdma"):
        released("RDMABuffer.from_bytes(handle)", handle=handle)
    for protocol in PROTOCOLS:
        with pytest.raises(ValueError, match="upgrade monarch_rdma"):
            released("pickle.loads(pickled)", pickled=owner(f"pickle.dumps(inbox, {protocol})"))


def test_message_follows_a_write_to_a_released_owner(peers):
    released, receiver, sender, _ = peers
    buffer, inbox = released.expose(1000), receiver("inbox = RDMAInbox(); inbox")
    for seed in (2, 3):
        source = "RDMAAction().write_remote(buffer, pattern(1000, seed)).notify(inbox, b'landed').submit().get()"
        sender(source, buffer=buffer, inbox=inbox, seed=seed)
        assert (receiver("inbox.receive().get()"), released.holds(pattern(1000, seed))) == (b"landed", True)


# Importing torch takes seconds, and changes nothing on the wire, so these run on the plain routes alone.
plain_routes = pytest.mark.parametrize("peers", ROUTES, indirect=True)


@plain_routes
def test_torch_tensors_keep_their_dtype_ties_and_conversion(pair):
    for peer in (pair.owner, pair.holder):
        peer("import torch; values = torch.arange(600.0).view(20, 30) / 7")
    pair.owner("shared = shared_empty(30, 20, dtype=torch.bfloat16).copy_(values.T); tensor = TensorBuffer(shared.T)")
    if pair.send("tensor"):
        assert pair.holder("got = tensor.read().get(); got.dtype == torch.bfloat16 and got.equal(values.bfloat16())")
    pair.owner("weights = StateDictBuffer({'a': values, 'b': values, 'none': values[:0]}, dtype=torch.float16)")
    if pair.send("weights"):
        pair.owner("with weights.updating(): values += 1")
        pair.holder("mine = {key: torch.zeros(remote.shape, dtype=remote.dtype) for key, remote in weights.items()}")
        assert pair.holder("weights.read_into(mine).get(), list(mine)") == (1, ["a", "b", "none"])
        assert pair.holder("[mine[key].equal((values + 1).half()) for key in 'ab']") == [True, True]


if os.environ.get("RDMA_TEST_GPU"):  # as scripts/test-gpu sets it

    @plain_routes
    def test_cuda_tensor_is_read_written_and_dropped(pair):
        for peer in (pair.owner, pair.holder):
            peer("from gpus import contents, on, quietly; quietly()")
        pair.owner("data = on('cuda:0', 3 * MIB); buffer = RDMABuffer(data)")
        assert pair.send("buffer")
        pair.holder("got = on('cuda:0', 3 * MIB, 2); buffer.read_into(got).get()")
        assert pair.holder("contents(got)") == pattern(3 * MIB)
        pair.holder("buffer.write_from(on('cuda:0', 3 * MIB, 3)).get()")
        assert pair.owner("buffer.drop().get(); contents(data)") == pattern(3 * MIB, 3)
        with pytest.raises(monarch_rdma.BufferDroppedError):
            pair.holder("buffer.read_into(got).get()")


SHARD = """
import torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())  # no collective is needed
columns = torch.from_numpy(array(1, 6, 8)).chunk(2, 1)[rank].clone()
pickle.dumps(StateDictBuffer({"w": DTensor.from_local(columns, init_device_mesh("cpu", (2,)), [Shard(1)])}))
"""


@plain_routes
def test_new_holder_joins_a_released_shard_to_a_new_one(peers):
    *ranks, holder, _ = peers
    pickled = [peer(SHARD, rank=rank) for rank, peer in enumerate(ranks)]
    holder("weights, mine = StateDictBuffer.merge(map(pickle.loads, pickled)), array(0, 6, 8)", pickled=pickled)
    assert holder("weights.read_into({'w': mine}).get(), mine.tobytes()") == (0, array(1, 6, 8).tobytes())
    holder("weights['w'][:, 3:5].write_from(array(2, 6, 2)).get()")
    for peer, (here, there) in zip(ranks, [(3, 0), (0, 1)], strict=True):
        assert peer(f"columns[:, {here}].tolist()") == array(2, 6, 2)[:, there].tolist()
