import multiprocessing

import numpy as np
import pytest

from monarch_rdma import PeerUnreachableError, RDMAAction, RDMABuffer, RDMAError, Replica
from support import MIB, in_fork, pattern, read, run_script


def test_child_and_grandchildren_use_inherited_handles(route, owner):
    buffer = owner.expose(MIB)

    def descend(depth):
        works = read(buffer) == pattern(MIB) and buffer.transport == route
        return works and (depth == 0 or in_fork(lambda: descend(depth - 1))) and read(buffer[:8]) == pattern(MIB)[:8]

    assert descend(3)


def test_child_of_a_parent_that_never_used_the_library(route):
    source = """
        def child():
            buffer = RDMABuffer(pattern(8))
            return read(buffer) == pattern(8) and buffer.transport == ROUTE
        assert in_fork(child) and child()
    """
    run_script(source.replace("ROUTE", repr(route)), route)


def test_child_reaches_its_parents_memory_and_not_its_own_copy(route):
    data = bytearray(b"parent")

    def child():
        data[:] = b"copied"
        with buffer:  # must not drop
            seen = read(buffer)
            buffer.write_from(b"child!").get()
        return seen == b"parent" and data == b"copied"

    with RDMABuffer(data) as buffer:
        assert in_fork(child)
        assert data == read(buffer) == b"child!"


def _own_and_pull(buffer):
    return RDMABuffer(read(buffer)[::-1])


def test_forked_pool_owns_and_holds(route, owner):
    buffers = [owner.expose(100, seed) for seed in range(4)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        theirs = pool.map(_own_and_pull, buffers)
        assert [read(buffer) for buffer in theirs] == [pattern(100, seed)[::-1] for seed in range(4)]
        assert theirs[0].transport == route


def test_inherited_action_fills_the_childs_memory(owner):
    local = bytearray(8)
    action = RDMAAction().read_remote(local, owner.expose(8))
    assert in_fork(lambda: action.submit().get() is None and local == pattern(8))
    assert local == bytes(8)


def test_inherited_future_fails_in_the_child_alone(route, spawn):
    peer, local = spawn(route), bytearray(8)
    buffer = peer.expose(8)
    peer.freeze()
    future = buffer.read_into(local)
    assert in_fork(lambda: type(future.exception()) is RDMAError and "fork" in str(future.exception()))
    peer.resume()
    future.get()
    assert local == pattern(8)


@pytest.mark.host_only
def test_inherited_replica_starts_afresh_and_leaves_the_parents_alone(owner):
    source = "import numpy as np; w = np.ones(9); weights = StateDictBuffer({'w': w}, snapshots=2); weights"
    ours = np.zeros(9)

    def child():
        with replica:
            ours[:] = 7
            return (replica.version, replica.pull().get(), ours.tolist()) == (None, 0, [1] * 9)

    with Replica(owner(source), {"w": ours}) as replica:
        replica.pull().get()
        waiting = replica.pull(1)
        assert in_fork(child)
        owner("with weights.updating(): w += 1")
        assert (waiting.get(), ours.tolist()) == (1, [2] * 9)


def test_killed_owner_is_unreachable_though_its_child_lives(route, spawn):
    peer = spawn(route)
    buffer = peer.expose(8)
    assert read(buffer) == pattern(8)
    peer("if not os.fork(): time.sleep(5); os._exit(0)")
    peer.process.kill()
    peer.process.wait()
    with pytest.raises(PeerUnreachableError, match="exited"):
        read(buffer, timeout=4)
