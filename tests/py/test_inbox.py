"""Messages. The inbox is in this process unless a test says otherwise, and `owner` only sends."""

import asyncio
import gc
import pickle
import queue
import threading
import time

import pytest

from monarch_rdma import (
    BufferDroppedError,
    Future,
    RDMAAction,
    RDMABuffer,
    RDMAError,
    RDMAInbox,
    RDMASignal,
    RDMATimeoutError,
    UnsupportedTypeError,
    _runtime,
    stats,
)
from support import MIB, PATIENCE, eventually, in_fork, pattern

CAPACITY = 1024


@pytest.fixture
def inbox():
    with RDMAInbox() as made:
        yield made


def send(inbox, *messages, timeout=60):
    action = RDMAAction()
    for message in messages:
        action.notify(inbox, message)
    return action.submit(timeout=timeout)


def numbered(count):
    return [b"%d" % number for number in range(count)]


def test_receiver_that_wakes_sees_the_batch(owner, inbox):
    for seed, (size, length) in enumerate([(8, 0), (8, 1), (MIB, 65536), (3 * MIB, 100)]):
        with RDMABuffer(data := bytearray(size)) as buffer:
            receiving = inbox.receive(timeout=None)
            source = (
                "RDMAAction().notify(inbox, message).write_remote(buffer, pattern(buffer.size(), seed)).submit().get()"
            )
            owner.start(source, inbox=inbox, buffer=buffer, seed=seed, message=pattern(length))
            assert isinstance(receiving, Future)
            assert (type(receiving.get()), receiving.get(), data) == (bytes, pattern(length), pattern(size, seed))
            owner.finish()
    assert not inbox.receive().done()


def test_message_is_copied_when_it_is_added_and_sent_at_each_submit(route, owner):
    inbox, message = owner("inbox = RDMAInbox(); inbox"), bytearray(b"abcd")
    action, before = RDMAAction().notify(inbox, message).notify(inbox, memoryview(message)[::2]), stats()
    message[:] = b"changed"
    action.submit(), action.submit().get()
    assert [stats()[name][route] - before[name][route] for name in ("operations", "bytes")] == [4, 12]
    assert in_fork(lambda: action.submit().get() is None)
    assert owner("[inbox.receive().get() for _ in range(6)], inbox.receive().done()") == ([b"abcd", b"ac"] * 3, False)


def test_mistakes_are_raised_at_the_call(owner, inbox):
    action, theirs = RDMAAction(), owner("RDMAInbox()")
    for mistake, error, message in [
        (lambda: action.notify(RDMASignal(), b""), UnsupportedTypeError, "expected an RDMAInbox"),
        (lambda: action.notify(inbox, "text"), UnsupportedTypeError, "a message is bytes, not str"),
        (lambda: action.notify(inbox, 5), UnsupportedTypeError, "a message is bytes, not int"),
        (lambda: action.notify(inbox, bytes(65537)), ValueError, "65537 bytes, and the limit is 65536"),
        (lambda: action.signal(inbox), UnsupportedTypeError, "expected an RDMASignal"),
        (lambda: inbox.receive(timeout=0), ValueError, "timeout"),
        (lambda: inbox.receive().get(-1), ValueError, "timeout"),
        (theirs.receive, ValueError, "only the owner"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert repr(action) == "<RDMAAction of 0 operations>"
    assert repr(theirs) == f"<RDMAInbox on {theirs.owner}>"


def test_full_inbox_says_so_and_a_drop_ends_senders_and_receives(route, owner, inbox):
    full = owner("inbox = RDMAInbox(); inbox")
    assert full.transport == route
    send(full, *numbered(CAPACITY)).get()
    with pytest.raises(RDMATimeoutError, match="the inbox is full, with 1024 messages"):
        send(full, b"late", timeout=0.3).get()
    waiting = send(full, b"waits")
    with pytest.raises(RDMATimeoutError, match="an earlier message"):
        send(full, b"behind", timeout=0.01).get()
    owner("inbox.drop().get()")
    receiving = inbox.receive(timeout=None)
    assert not receiving.done()
    owner("ours.drop().get()", ours=inbox)
    for future in (waiting, receiving, inbox.receive(), send(inbox, b"")):
        assert isinstance(future.exception(), BufferDroppedError)


def test_receive_that_nobody_waits_for_any_more_takes_no_message(inbox):
    timed_out, given_up, never_asked = inbox.receive(timeout=0.01), inbox.receive(), inbox.receive()
    with pytest.raises(TimeoutError, match="no message after"):
        given_up.get(0.1)
    inbox.receive(timeout=None)
    send(inbox, b"a", b"b").get()
    assert "pending" in repr(never_asked)
    assert isinstance(timed_out.exception(), RDMATimeoutError)
    assert [inbox.receive().get(), given_up.get(), given_up.get(), never_asked.done()] == [b"a", b"b", b"b", False]


def test_waiting_receive_is_not_held_up_by_one_that_was_given_up(inbox):
    given_up, waiting, got = [inbox.receive() for _ in range(3)], inbox.receive(), queue.Queue()
    waiting.add_done_callback(lambda ended: got.put(ended.get()))
    send(inbox, b"a")
    assert got.get(timeout=PATIENCE) == b"a"
    assert not any(future.done() for future in given_up)


def test_cancelled_receives_lose_no_message(owner, inbox):
    async def receive_impatiently():
        got, cancelled = [], 0
        while len(got) < 300:
            try:
                got.append(await asyncio.wait_for(inbox.receive(), (len(got) + cancelled) % 4 * 0.0004))
            except asyncio.TimeoutError:
                cancelled += 1
        return got, cancelled

    source = "for n in range(300): RDMAAction().notify(inbox, b'%d' % n).submit().get(); time.sleep(n % 5 * 0.0004)"
    owner.start(source, inbox=inbox)
    got, cancelled = asyncio.run(asyncio.wait_for(receive_impatiently(), PATIENCE))
    owner.finish()
    assert got == numbered(300)
    assert cancelled > 0


def test_task_that_is_cancelled_as_its_message_comes_leaves_it(inbox):
    async def main():
        for turns in range(6):
            task = inbox.receive().as_asyncio()
            await asyncio.sleep(0)
            send(inbox, b"a").get()
            time.sleep(0.005)  # the loop has been told, and has yet to run
            for _ in range(turns):
                await asyncio.sleep(0)
            assert await (inbox.receive(timeout=5) if task.cancel() else task) == b"a"
            assert not inbox.receive().done()
        with pytest.raises(RDMATimeoutError):
            await inbox.receive(timeout=0.01)

    asyncio.run(main())


def test_many_receivers_each_get_one_message(inbox):
    async def gather():
        receiving = asyncio.gather(*(inbox.receive() for _ in range(200)))
        await asyncio.sleep(0)
        send(inbox, *numbered(204))
        return await receiving

    futures, got = [inbox.receive() for _ in range(4)], []
    threads = [threading.Thread(target=lambda f=f: got.append(f.get())) for f in futures * 2]  # two on each
    for thread in threads:
        thread.start()
    gathered = asyncio.run(gather())
    for thread in threads:
        thread.join()
    assert sorted(got) == sorted(future.get() for future in futures * 2)
    assert sorted([*gathered, *set(got)]) == sorted(numbered(204))


def test_receives_that_are_thrown_away_leave_nothing_behind(inbox):
    before, errors = set(_runtime.pending), stats()["errors"]
    for _ in range(20):
        with pytest.raises(TimeoutError):
            inbox.receive(timeout=None).get(0.001)
    gc.collect()
    eventually(lambda: set(_runtime.pending) <= before)
    assert stats()["errors"] == errors


def test_forked_child_sends_to_its_parent_and_cannot_receive(inbox):
    def child():
        with inbox:  # which it leaves to its parent
            send(pickle.loads(pickle.dumps(inbox)), b"from the child").get()
        with pytest.raises(ValueError, match="only the owner"):
            inbox.receive()
        with pytest.raises(RDMAError, match="before a fork"):
            receiving.get()
        with RDMAInbox() as own:
            send(own, b"own")
            return own.receive().get() == b"own"

    receiving = inbox.receive()
    assert in_fork(child)
    assert receiving.get() == b"from the child"
