import array
import pickle

import pytest

from monarch_rdma import BufferDroppedError, RDMAAction, RDMABuffer, RDMASignal, RDMATimeoutError, stats
from support import MIB, ROUTES, in_fork, pattern, read


def words(*values):
    return array.array("q", values)


@pytest.fixture(params=["bytearray(64)", "shared_bytes(64)"])
def counters(request, owner):
    return owner(f"data = {request.param}; RDMABuffer(data)")


def test_atomics_leave_the_old_value_and_wrap(counters):
    old = words(0, 77)
    for add, before in [(5, 0), (-7, 5), (2**64 - 1, -2), (2**63, -3), (0, 2**63 - 3)]:
        RDMAAction().fetch_add(counters[8:], old, add).submit().get()
        assert old == words(before, 77)
    for compare, swap, before in [(1, 9, 0), (0, 2**64 - 1, 0), (-1, 4, -1), (0, 0, 4)]:
        RDMAAction().compare_and_swap(counters, old, compare, swap).submit().get()
        assert old[0] == before
    assert read(counters) == bytes(words(4, 2**63 - 3, 0, 0, 0, 0, 0, 0))


def test_thousands_of_atomics_in_one_action(counters):
    old, action = memoryview(words(*[0] * 2500)), RDMAAction()
    for i in range(len(old)):
        action.fetch_add(counters, old[i : i + 1], 1)
    action.submit().get()
    assert sorted(old) == list(range(2500))


def test_atomics_are_checked_at_the_call(owner, counters):
    old, action = words(0), RDMAAction()
    odd = owner("RDMABuffer(memoryview(bytearray(64))[3:])")
    for add, message in [
        (lambda: action.fetch_add(counters[4:], old, 1), "aligned"),
        (lambda: action.fetch_add(odd, old, 1), "aligned"),
        (lambda: action.fetch_add(counters[:4], old, 1), "8 bytes"),
        (lambda: action.fetch_add(counters, bytearray(4), 1), "8 bytes"),
        (lambda: action.fetch_add(counters, bytes(8), 1), "read-only"),
        (lambda: action.fetch_add(owner.expose(8, readonly=True), old, 1), "read-only"),
        (lambda: action.fetch_add(counters, old, 2**64), "64-bit"),
        (lambda: action.compare_and_swap(counters, old, 0, 1.5), "64-bit"),
        (lambda: action.fetch_add(odd[5:], old, 1).fetch_add(counters, old, 1), "data race"),
        (lambda: action.signal(counters), "RDMASignal"),
    ]:
        with pytest.raises(ValueError, match=message):
            add()


def test_atomic_on_a_dropped_buffer_fails(counters):
    action = RDMAAction().fetch_add(counters, words(0), 1)
    action.submit().get()
    counters.drop().get()
    with pytest.raises(BufferDroppedError, match="fetch_add"):
        action.submit().get()


@pytest.mark.host_only
@pytest.mark.parametrize("memory", ["bytearray(8)", "shared_bytes(8)"])
def test_eight_processes_on_mixed_routes_see_every_old_value_once(spawn, memory):
    owner, routes = spawn(rdma_disable_memory_transport=False), [*ROUTES, "memory", "tcp"]
    counter = owner(f"RDMABuffer({memory})")
    peers = [owner, *(spawn(routes[i % len(routes)]) for i in range(7))]
    for peer in peers:
        peer.start(
            """
            import array
            old = array.array("q", [0])
            action = RDMAAction().fetch_add(counter, old, 1)
            [action.submit().get() or old[0] for _ in range(10_000)]
            """,
            counter=counter,
        )
    assert sorted(old for peer in peers for old in peer.finish()) == list(range(80_000))


@pytest.mark.parametrize("waiter", ["owner", "holder"])
def test_waiter_that_wakes_sees_the_batch(owner, waiter):
    buffer, signal = owner.expose(2 * MIB), owner("signal = RDMASignal(); signal")
    src = bytearray(2 * MIB)
    action = RDMAAction().signal(signal, 2).write_remote(buffer, src)
    for step in range(1, 9):
        src[:] = pattern(2 * MIB, step)
        if waiter == "owner":
            owner.start("signal.wait(2 * step - 1, timeout=None).get(), data == pattern(len(data), step)", step=step)
            action.submit().get()
            assert owner.finish() == (2 * step, True)
        else:
            waiting, submitted = signal.wait(2 * step - 1), action.submit()
            assert (waiting.get(), owner.holds(src), submitted.get()) == (2 * step, True, None)


def test_failed_batch_does_not_signal(owner):
    dropped = owner.expose(8)
    dropped.drop().get()
    with RDMASignal() as signal:
        with pytest.raises(BufferDroppedError) as caught:
            RDMAAction().signal(signal).write_remote(dropped, b"x").submit().get()
        assert [index for index, _ in caught.value.failures] == [1]
        with pytest.raises(RDMATimeoutError):
            signal.wait(1, timeout=0.05).get()
        assert in_fork(lambda: RDMAAction().signal(signal).submit().get() is None)
        assert signal.wait(0).get() == 1


def test_signal_is_a_handle_and_its_drop_wakes_the_waiters(route, owner):
    signal = pickle.loads(pickle.dumps(owner("signal = RDMASignal(); signal")))
    assert (signal.owner, signal.transport) == (owner.expose(1).owner, route)
    with pytest.raises(RDMATimeoutError):
        signal.wait(1, timeout=0.05).get()
    owner.start("signal.wait(1).exception()")
    ours = signal.wait(1)
    signal.drop().get()
    assert (type(ours.exception()), type(owner.finish())) == (BufferDroppedError, BufferDroppedError)


def test_stats_count_buffers_operations_bytes_and_errors(route, owner):
    buffer, before = owner.expose(1000), stats()
    with RDMABuffer(bytearray(8)):
        assert stats()["buffers"] == before["buffers"] + 1
    RDMAAction().read_remote(bytearray(1000), buffer).write_remote(buffer, b"abc").submit().get()
    buffer.drop().get()
    assert buffer.write_from(b"abc").exception()
    after = stats()
    assert [after[name][route] - before[name][route] for name in ("operations", "bytes", "errors")] == [2, 1003, 1]
    assert after["buffers"] == before["buffers"]
