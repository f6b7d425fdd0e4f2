"""CUDA tensors, on real GPUs or on the stand-ins: scripts/test-gpu runs the same cases on either."""

import os
import random
import struct
import zlib

import pytest
import torch

import monarch_rdma
from engines import ANYWHERE, CONTAINED, needs
from gpus import LAST, Sleeper, capturing, contents, fill_slowly, moved, on, stall
from layouts import random_view
from monarch_rdma import (
    BufferDroppedError,
    PeerUnreachableError,
    RDMAAction,
    RDMABuffer,
    RDMAError,
    RDMATimeoutError,
    RDMAUnavailableError,
    Replica,
    StateDictBuffer,
    TensorBuffer,
    _native,
)
from support import MIB, in_fork, pattern, read, run

SET_UP = "import random, torch; from gpus import *; from layouts import *; quietly()"
EXPOSE = "data = on(device, size, seed); buffer = RDMABuffer(data, **options); buffer"
PLACES = [("cuda:0", LAST), ("cpu", "cuda:0"), (LAST, "cpu")]
everywhere = pytest.mark.parametrize(("here", "there"), PLACES)


@pytest.fixture
def owner(owner):
    owner(SET_UP)
    return owner


def expose(owner, device, size, seed=1, **options):
    return owner(EXPOSE, device=device, size=size, seed=seed, options=options)


def holds(owner, expected):
    return owner("zlib.crc32(contents(data))") == zlib.crc32(expected)


@everywhere
def test_every_size_moves_whole_both_ways(owner, route, here, there):
    before = monarch_rdma.stats()["bytes"][route]
    sizes = 1, 8, 4097, 2 * MIB + 1, 45 * MIB + 3
    for size in sizes:
        buffer, local = expose(owner, there, size), on(here, size + 20, 2)
        buffer.read_into(local[7:]).get()
        assert contents(local) == pattern(size + 20, 2)[:7] + pattern(size) + pattern(size + 20, 2)[-13:]
        buffer.write_from(on(here, size, 3)).get()
        assert holds(owner, pattern(size, 3))
        assert buffer.transport == route
        buffer.drop().get()
    assert monarch_rdma.stats()["bytes"][route] - before == 2 * sum(sizes)


@everywhere
def test_slices_permissions_and_drops(owner, here, there):
    buffer, local = expose(owner, there, 1000), on(here, 10, 2)
    buffer[500:510].write_from(local).get()
    buffer.write_from(local[:0]).get()
    assert holds(owner, pattern(1000)[:500] + pattern(10, 2) + pattern(1000)[510:])
    buffer.drop().get()
    for transfer in (buffer[:10].read_into, buffer.write_from, lambda t: buffer.write_from(t[:0])):
        assert isinstance(transfer(local).exception(), BufferDroppedError)
    assert contents(local) == pattern(10, 2)
    with pytest.raises(ValueError, match="read-only"):
        expose(owner, there, 10, readonly=True).write_from(local)


def test_one_action_mixes_places_and_one_failure_stays_one(owner):
    sizes = [random.Random(i).choice([1, 100, 4096, 70_000]) for i in range(1500)]
    source = "[RDMABuffer(on(devices[i % 3], size, i)) for i, size in enumerate(sizes)]"
    buffers = owner(source, devices=[there for _, there in PLACES], sizes=sizes)
    local, action = [on(PLACES[i // 3 % 3][0], size, 0) for i, size in enumerate(sizes)], RDMAAction()
    for tensor, buffer in zip(local, buffers, strict=True):
        action.read_remote(tensor, buffer)
    action.submit().get()
    for dropped in (0, 1, 4, 6):
        buffers[dropped].drop().get()
    for tensor in local:
        tensor.copy_(on("cpu", len(tensor), 0))
    error = action.submit().exception()
    assert isinstance(error, BufferDroppedError)
    assert [index for index, _ in error.failures] == [0, 1, 4, 6]
    assert all(contents(local[i]) == pattern(sizes[i], i) for i in range(7, len(sizes)))
    with pytest.raises(ValueError, match="data race"):
        action.write_remote(buffers[9], local[9])
    for dropping in [buffer.drop() for buffer in buffers]:
        dropping.get()


@everywhere
def test_any_strides_match_torch(owner, here, there):
    make = "base, view = moved(there, *random_view(torch, random.Random(seed))); TensorBuffer(view)"
    for seed in range(40):
        base, view = random_view(torch, random.Random(seed))
        local_base, local_view = random_view(torch, random.Random(~seed), like=view)
        mine, mine_view = moved(here, local_base, local_view)
        with owner(make, there=there, seed=seed) as remote:
            remote.read_into(mine_view).get()
            local_view.copy_(view)
            assert contents(mine) == contents(local_base), seed
            if 0 not in view.stride():
                mine.copy_(local_base.add_(1))
                remote.write_from(mine_view).get()
                view.copy_(local_view)
                assert owner("contents(base)") == contents(base), seed


@everywhere
def test_large_transposes_and_index_lists(owner, here, there):
    whole = torch.arange(1100 * 900, dtype=torch.float32).view(1100, 900)
    remote = owner(
        "data = torch.arange(1100 * 900, dtype=torch.float32).view(1100, 900).to(there); TensorBuffer(data)",
        there=there,
    )
    mine = torch.zeros(900, 1100).to(here)
    remote.read_into(mine.T).get()
    assert torch.equal(mine.cpu(), whole.T)
    assert torch.equal(remote[:, ::2].read().get(), whole[:, ::2])

    columns = random.Random(1).sample(range(900), 300)
    picked = torch.zeros(1100, 300).to(here)
    RDMAAction().read_remote(picked, remote, dim=1, src_index=columns).submit().get()
    assert torch.equal(picked.cpu(), whole[:, columns])
    RDMAAction().write_remote(remote, picked, dim=1, dst_index=range(1, 900, 3)).submit().get()
    whole[:, 1::3] = whole[:, columns]
    assert holds(owner, contents(whole))


@everywhere
def test_atomics_and_signals(owner, here, there):
    counter, old = owner("data = torch.tensor([5]).to(there); RDMABuffer(data)", there=there), on(here, 16)
    signal = owner("RDMASignal()")
    RDMAAction().fetch_add(counter, old[:8], 2).signal(signal).submit().get()
    RDMAAction().compare_and_swap(counter, old[8:], 7, -1).submit().get()
    assert struct.unpack("2q", contents(old)) == (5, 7)
    assert (owner("data.cpu().item()"), signal.wait(1).get()) == (-1, 1)


@everywhere
def test_state_dict_has_the_update_that_was_only_queued(owner, here, there):
    weights = owner(
        "state = {'a': on(there, 5000), 'b': on('cpu', 7)}; weights = StateDictBuffer(state); weights", there=there
    )
    update = "fill_slowly(state['a'], 2)" if there != "cpu" else "state['a'].copy_(on('cpu', 5000, 2))"
    owner(
        f"with torch.cuda.stream(torch.cuda.Stream(device)), weights.updating(): {update}",
        device=there if there != "cpu" else 0,
    )
    mine = {"a": on(here, 5000, 9), "b": on(LAST, 7, 9)}
    assert weights.read_into(mine).get() == 1
    assert (contents(mine["a"]), contents(mine["b"])) == (pattern(5000, 2), pattern(7))
    with torch.cuda.stream(torch.cuda.Stream(LAST)):
        fill_slowly(mine["b"], 3)
        assert weights.write_from(mine).get() == 2
    assert owner("contents(state['b'])") == pattern(7, 3)


TRAINER = """
host = {"a": on("cpu", 300_000), "f": torch.randn(40, 50)}
state = {key: tensor.to(there, copy=True) for key, tensor in host.items()}
weights = StateDictBuffer(state, snapshots=snapshots)
def step():
    host["a"][::100] += 1
    host["f"][::7, ::7] += 1
    with weights.updating():
        for key, tensor in host.items():
            state[key].copy_(tensor)
weights
"""


def replica_state(device):
    return {"a": on(device, 300_000, 9), "f": torch.zeros(50, 40, dtype=torch.bfloat16).to(device).t()}


def is_current(owner, mine):
    return [contents(mine["a"]), contents(mine["f"])] == owner("[contents(host['a']), contents(host['f'].bfloat16())]")


@everywhere
@pytest.mark.parametrize("snapshots", [0, 2])
def test_replica_casts_and_writes_after_the_callers_queued_work(owner, here, there, snapshots):
    mine = replica_state(here)
    with Replica(owner(TRAINER, there=there, snapshots=snapshots), mine) as replica:
        for version, sync in enumerate([lambda: replica.pull().get(), replica.apply, lambda: replica.pull().get()]):
            if sync == replica.apply:
                replica.fetch().get()
            with torch.cuda.stream(torch.cuda.Stream(here if here != "cpu" else 0)):
                if here != "cpu":
                    fill_slowly(mine["a"], 3, 0.05)
                assert sync() == version
                torch.cuda.current_stream().synchronize()
            assert is_current(owner, mine)
            owner("step()")
        replica.pull().get()
        storage = mine["a"].untyped_storage()
        storage.resize_(0), storage.resize_(300_000)  # torch's cache gives it the same address
        mine["a"].data.copy_(on("cpu", 300_000, 4))
        assert replica.pull().get() == 3 and is_current(owner, mine)


def test_replicas_on_gpus_share_and_take_deltas(owner, route):
    def pull(replica):
        before = monarch_rdma.stats()["replicas"]
        replica.pull().get()
        return {name: count - before[name] for name, count in monarch_rdma.stats()["replicas"].items()}

    weights, states = owner(TRAINER, there="cuda:0", snapshots=2), [replica_state("cuda:0"), replica_state(LAST)]
    with Replica(weights, states[0]) as first, Replica(weights, states[1]) as second:
        counts = [pull(first), pull(second)]
        owner("step()")
        counts += [pull(first), pull(second)]
    assert is_current(owner, states[0]) and is_current(owner, states[1])
    assert counts[1]["from_replicas"] == (0 if route == "memory" else 304_000)  # on one host each maps the snapshot
    if route == "tcp":
        assert all(count["saved_by_deltas"] > 280_000 for count in counts[2:])


def test_loader_fills_a_gpu_from_slices_and_from_what_it_computes(route):
    def loader(weights):
        given = dict(weights)
        mine["fused"][:4].copy_(given["q"][2:6]), mine["fused"][4:].copy_(given["k"][:, :4].t())
        mine["norm"].copy_(given["norm"] + 1)

    theirs = {"q": torch.randn(8, 6), "k": torch.randn(6, 8), "norm": torch.randn(6)}
    mine = {"fused": torch.zeros(8, 6, dtype=torch.float16).to(LAST), "norm": torch.zeros(6).to(LAST)}
    with StateDictBuffer(theirs) as weights, Replica(weights, mine, loader=loader) as replica:
        replica.pull().get()
    assert contents(mine["fused"]) == contents(torch.cat([theirs["q"][2:6], theirs["k"][:, :4].t()]).half())
    assert contents(mine["norm"]) == contents(theirs["norm"] + 1)


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("there", ["cpu", "cuda:0"])
def test_operations_come_after_the_work_on_the_current_stream(owner, there, side_stream):
    buffer, local = expose(owner, there, MIB), on("cuda:0", MIB, 2)
    action = RDMAAction().read_remote(local, buffer)
    with torch.cuda.stream(torch.cuda.Stream(0) if side_stream else torch.cuda.default_stream(0)):
        fill_slowly(local, 3)
        buffer.write_from(local).get()
        assert holds(owner, pattern(MIB, 3))
        fill_slowly(local, 4)  # which must not land on top of the read
        action.submit().get()
    with torch.cuda.stream(torch.cuda.Stream(0)):
        assert contents(local) == pattern(MIB, 3)
    torch.cuda.synchronize(0)
    assert contents(local) == pattern(MIB, 3)


def test_new_buffer_has_the_work_on_the_current_stream(owner):
    source = """data = on("cuda:0", 1000)
with torch.cuda.stream(torch.cuda.Stream(0)):
    fill_slowly(data, 2)
    buffer = RDMABuffer(data)
buffer"""
    assert read(owner(source)) == pattern(1000, 2)


def test_stream_that_is_capturing_is_refused_and_its_graph_stays_whole():
    local = on("cuda:0", 100, 2)
    with RDMABuffer(pattern(100)) as buffer, StateDictBuffer({"a": on("cpu", 100)}) as weights:
        action = RDMAAction().read_remote(local, buffer)
        with Replica(weights, {"a": local}) as replica, capturing():
            for use in (
                lambda: buffer.read_into(local).get(),
                lambda: action.submit().get(),
                lambda: weights.read_into({"a": local}).get(),
                lambda: replica.pull().get(),
                lambda: RDMABuffer(local),
                lambda: TensorBuffer(local),
                lambda: StateDictBuffer({"a": local}, snapshots=1),
            ):
                with pytest.raises(ValueError, match="capturing a CUDA graph"):
                    use()
    assert contents(local) == pattern(100, 2)


def test_busy_stream_holds_up_neither_the_call_nor_its_timeout(owner):
    buffer, local = expose(owner, "cuda:0", 100), on("cuda:0", 100, 2)
    with torch.cuda.stream(stream := torch.cuda.Stream(0)):
        stall(2)
        assert isinstance(buffer.read_into(local, timeout=0.05).exception(), RDMATimeoutError)
    assert not stream.query()
    stream.synchronize()
    assert contents(local) == pattern(100, 2)


def test_thousands_of_operations_behind_a_busy_stream_take_few_threads(owner):
    buffer, local = expose(owner, "cuda:0", 8), on("cuda:0", 8 * 2000, 2)
    before = len(os.listdir("/proc/self/task"))
    with torch.cuda.stream(torch.cuda.Stream(0)):
        stall(0.5)
        for future in [buffer.read_into(local[at : at + 8]) for at in range(0, len(local), 8)]:
            future.get()
    assert contents(local) == pattern(8) * 2000
    assert len(os.listdir("/proc/self/task")) - before < 200  # Go keeps every thread that it has made


def test_freed_segments_are_never_used_again_on_either_side(owner):
    places = set()
    for seed in range(4):
        buffer, local = expose(owner, "cuda:0", 30 * MIB, seed), on("cuda:0", 30 * MIB, 9)
        places.add(local.data_ptr())
        buffer.read_into(local).get()
        assert contents(local) == pattern(30 * MIB, seed)
        owner("buffer.drop().get(); del data; torch.cuda.empty_cache()")
        del local
        torch.cuda.empty_cache()
    assert len(places) < 4, "no address came back, so this showed nothing"


@pytest.mark.filterwarnings("ignore:.*staged through")
def test_transfers_follow_memory_that_sleeps_and_wakes_on_either_side(owner):
    buffer, mine = owner("theirs = Sleeper(3 * MIB); data = theirs.tensor; RDMABuffer(data)"), Sleeper(3 * MIB, 9)
    for seed in (1, 2):
        buffer.read_into(mine.tensor).get()
        assert contents(mine.tensor) == pattern(3 * MIB, seed)
        buffer.write_from(on("cuda:0", 3 * MIB, 7)).get()
        assert holds(owner, pattern(3 * MIB, 7))
        owner("theirs.sleep()")
        with pytest.raises(RDMAError, match="asleep"):
            buffer.read_into(mine.tensor).get()
        owner("theirs.wake(seed)", seed=seed + 1)
        mine.sleep(), mine.wake(9)
    buffer.drop().get()


def test_replica_fills_again_what_has_slept(owner):
    weights, mine = owner("StateDictBuffer({'a': on('cpu', 5000)})"), Sleeper(5000, 9)
    with Replica(weights, {"a": mine.tensor}) as replica:
        replica.pull().get()
        mine.sleep(), mine.wake(9)
        assert replica.pull().get() == 0 and contents(mine.tensor) == pattern(5000)
        mine.sleep()
        with pytest.raises(ValueError, match="wake its allocator"):
            replica.pull().get()
        replica.fetch().get()
        mine.wake(9)
        assert replica.apply() == 0 and contents(mine.tensor) == pattern(5000)


def test_tensors_of_one_segment_share_a_registration(owner, route):
    buffer = expose(owner, "cpu", 512)
    local = [on("cuda:0", 512, 2) for _ in range(200)]
    buffer.read_into(local[0]).get()
    before = _native.load().Registrations()
    for tensor in local:
        buffer.read_into(tensor).get()
    assert all(contents(tensor) == pattern(512) for tensor in local)
    assert _native.load().Registrations() - before <= 3 * (route == "ibverbs")


def test_exposed_tensor_cannot_lose_its_storage_and_an_action_follows_one_that_has_moved(owner):
    local, buffer = on("cuda:0", 1000, 2), expose(owner, "cuda:0", 1000)
    with RDMABuffer(local), pytest.raises(RuntimeError, match="cannot resize"):
        local.untyped_storage().resize_(0)
    action = RDMAAction().read_remote(local, buffer)
    action.submit().get()
    local.untyped_storage().resize_(0)
    squatter = on("cuda:0", 1000, 3)
    local.untyped_storage().resize_(1000)
    action.submit().get()
    assert (contents(local), contents(squatter)) == (pattern(1000), pattern(1000, 3))


def test_owner_is_a_holder_too(route):
    source, local = on("cuda:0", 3 * MIB), on(LAST, 3 * MIB, 2)
    with TensorBuffer(source) as remote:
        remote.read_into(local).get()
        assert contents(local) == pattern(3 * MIB)
        remote.write_from(on(LAST, 3 * MIB, 3)).get()
    assert contents(source) == pattern(3 * MIB, 3)


def test_dead_owner_is_unreachable_and_a_dead_holder_holds_up_no_drop(route, spawn):
    other, mine, local = spawn(route), on("cuda:0", MIB), on("cuda:0", MIB, 2)
    other(SET_UP)
    theirs, ours = expose(other, "cuda:0", MIB), RDMABuffer(mine)
    theirs.read_into(local).get()
    other("ours.read_into(data).get()", ours=ours)
    other.kill()
    assert isinstance(theirs.read_into(local).exception(), PeerUnreachableError)
    ours.drop().get()


def test_holder_with_no_cuda_tensor_never_loads_the_driver(owner, route, spawn):
    holder = spawn(route, wrapper=("env", "-u", "LD_PRELOAD"))
    source = """warnings.simplefilter("ignore"); data = read(buffer); buffer.write_from(b"new").get()
data, buffer.transport, "libcuda" in open("/proc/self/maps").read()"""
    assert holder(source, buffer=expose(owner, "cuda:0", 5000)) == (pattern(5000), route, False)
    assert holds(owner, b"new" + pattern(5000)[3:])


def test_forked_child_reads_its_parents_gpu_and_is_told_that_it_has_none(route):
    local = on("cuda:0", 1000)

    def child():
        with pytest.raises(RDMAUnavailableError, match="cannot use GPU 0"):
            buffer.read_into(local)
        return read(buffer) == pattern(1000)

    with RDMABuffer(local) as buffer:
        assert in_fork(child)


RAY = """
import ray, torch, monarch_rdma.ray
from gpus import contents, fill_slowly, on
from support import pattern

monarch_rdma.ray.register()
ray.init(num_cpus=2, num_gpus=1, include_dashboard=False)

@ray.remote(num_gpus=0.5)
class Actor:
    @ray.method(tensor_transport="monarch_rdma")
    def make(self):
        made = on("cuda:0", 5000, 2)
        with torch.cuda.stream(torch.cuda.Stream(0)):
            fill_slowly(made, 1, 0.5)
        return made
    def check(self, got): return got.device.type, contents(got) == pattern(5000)

source, sink = Actor.remote(), Actor.remote()
print(ray.get(sink.check.remote(source.make.remote())))
"""


@needs("ray")
def test_ray_keeps_a_tensor_on_the_gpu_and_waits_for_every_stream(two_hosts):
    assert "('cuda', True)" in run(*two_hosts[0].wrapper, *CONTAINED, "-c", RAY, env=ANYWHERE).stdout


def test_staging_warns_once_each_way_and_the_direct_paths_never(owner, route, spawn):
    holder, buffer = spawn(route), expose(owner, "cuda:0", 1000)
    source = """from gpus import *
heard, local = Heard(), on("cuda:0", 1000)
for _ in range(3):
    buffer.read_into(local).get(), buffer.write_from(local).get()
monarch_rdma._runtime._flush()
eventually(lambda: heard.has("using", "GPU 0 of") and (route != "tcp" or heard.has("RDMAWrite")))
[warning.partition(":")[0] for warning in heard.warnings], pt_cuda_allocator_compatibility()"""
    expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    expected = {
        "memory": [],
        "ibverbs": [] if expandable else ["UserWarning"],
        "tcp": ["RDMAReadTransferWarning", "RDMAWriteTransferWarning"],
    }
    assert holder(source, buffer=buffer, route=route) == (expected[route], expandable)


@pytest.mark.parametrize("here", ["cpu", "cuda:0"])
def test_snapshots_are_copied_and_cast_from_a_gpu_after_its_queued_work(owner, here):
    source = """
        data = on(LAST, 4 * MIB)
        fill_slowly(data, 2)
        floats = torch.arange(24.0).reshape(4, 6).to(LAST).t()
        weights = StateDictBuffer({"data": data, "floats": floats}, dtype=torch.bfloat16, snapshots=2)
        weights
    """
    weights = owner(source)
    state = {"data": on(here, 4 * MIB), "floats": torch.empty(6, 4, dtype=torch.bfloat16, device=here)}
    for version in range(3):
        if version:
            owner("with weights.updating(): fill_slowly(data, seed)", seed=2 + version)
        assert weights.read_into(state).get() == version
        assert contents(state["data"]) == pattern(4 * MIB, 2 + version)
    assert contents(state["floats"]) == contents(torch.arange(24.0).reshape(4, 6).t().bfloat16())
    owner("weights.drop().get()")
