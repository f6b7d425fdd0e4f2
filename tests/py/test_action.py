import gc
import pickle
import re

import pytest

from monarch_rdma import (
    BufferDroppedError,
    PeerUnreachableError,
    RDMAAction,
    RDMABuffer,
    RDMAError,
    UnsupportedTypeError,
)
from support import MIB, eventually, pattern


def test_action_mixes_reads_writes_and_owners_and_runs_again(route, owner, spawn):
    other = spawn(route)
    source, sink = owner.expose(2 * MIB), other.expose(100)
    dst, src = memoryview(bytearray(2 * MIB)), bytearray(100)
    action = RDMAAction().write_remote(sink, src)
    for at in range(0, 2 * MIB, 1024):
        assert action.read_remote(dst[at : at + 1024], source[at : at + 1024]) is action
    for seed in (2, 3):
        owner("data[:] = pattern(len(data), seed)", seed=seed)
        src[:] = pattern(100, seed)
        assert action.submit().get() is None
        assert dst == pattern(2 * MIB, seed)
        assert other.holds(src)


def test_one_action_mixes_routes(spawn):
    buffers = [spawn(route).expose(64, seed) for seed, route in enumerate(["memory", "tcp"])]
    local = [bytearray(64), bytearray(64)]
    RDMAAction().read_remote(local[0], buffers[0]).read_remote(local[1], buffers[1]).submit().get()
    assert [buffer.transport for buffer in buffers] == ["memory", "tcp"]
    assert local == [pattern(64, 0), pattern(64, 1)]


def test_empty_action_succeeds():
    assert RDMAAction().submit().get() is None


def test_race_is_refused_with_both_ranges_and_the_action_is_as_it_was(owner):
    buffer, local = owner.expose(8), memoryview(bytearray(32))
    action = RDMAAction().read_remote(local[:12], buffer)
    for racing in (
        lambda: action.read_remote(local[11:19], buffer),
        lambda: action.write_remote(buffer, local[4:12]),
    ):
        with pytest.raises(ValueError, match="data race") as caught:
            racing()
        ranges = re.findall(r"\[(0x\w+), (0x\w+)\)", str(caught.value))
        assert [int(end, 16) - int(start, 16) for start, end in ranges] == [8, 12]
    action.read_remote(local[12:20], buffer).submit().get()  # ranges that only touch
    assert local == pattern(8) + bytes(4) + pattern(8) + bytes(12)


def test_sources_may_overlap(owner):
    buffer, src = owner.expose(8), memoryview(b"abcdef")
    RDMAAction().write_remote(buffer[:4], src[:4]).write_remote(buffer[4:], src[2:]).submit().get()
    assert owner.holds(b"abcdcdef")


def test_arguments_are_checked_as_each_is_added():
    with RDMABuffer(bytearray(8)) as buffer:
        with pytest.raises(ValueError, match="too small"):
            RDMAAction().read_remote(bytearray(7), buffer)
        with pytest.raises(ValueError, match="too large"):
            RDMAAction().write_remote(buffer, bytearray(9))
        with pytest.raises(UnsupportedTypeError, match="RDMABuffer"):
            RDMAAction().read_remote(buffer, bytearray(8))


def test_one_exception_lists_every_failure_and_the_rest_run(route, owner, spawn):
    good, dropped, doomed = owner.expose(8), owner.expose(8), spawn(route)
    dropped.drop().get()
    local = bytearray(8)
    action = RDMAAction().write_remote(dropped, b"x").read_remote(local, good).read_remote(bytearray(8), dropped)
    with pytest.raises(BufferDroppedError) as caught:
        action.submit().get()
    assert local == pattern(8)
    assert f"operation 0, write on {dropped.owner} over {route}" in str(caught.value)
    assert f"operation 2, read on {dropped.owner} over {route}" in str(caught.value)

    action.read_remote(bytearray(8), doomed.expose(8))
    doomed.kill()
    error = pickle.loads(pickle.dumps(action.submit().exception()))
    assert type(error) is RDMAError
    kinds = [(index, type(failure)) for index, failure in error.failures]
    assert kinds == [(0, BufferDroppedError), (2, BufferDroppedError), (3, PeerUnreachableError)]


def test_action_thrown_away_in_flight_still_lands(route, spawn):
    peer = spawn(route)
    buffer = peer.expose(MIB)
    peer.freeze()
    RDMAAction().write_remote(buffer, pattern(MIB, 2)).submit()
    gc.collect()
    litter = [bytearray(MIB) for _ in range(4)]
    peer.resume()
    eventually(lambda: peer.holds(pattern(MIB, 2)))
    del litter


def test_action_of_one_small_operation_runs_again_and_reports_its_failure(owner):
    buffer, local = owner.expose(100), bytearray(100)
    action = RDMAAction().read_remote(local, buffer)
    for seed in (2, 3):
        owner("data[:] = pattern(100, seed)", seed=seed)
        action.submit().get()
        assert local == pattern(100, seed)
    with pytest.raises(ValueError, match="timeout"):
        action.submit(timeout=0)
    buffer.drop().get()
    assert isinstance(action.submit().exception(), BufferDroppedError)
