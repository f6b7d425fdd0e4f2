import asyncio
import concurrent.futures
import itertools
import mmap
import pickle
import queue

import pytest

import monarch_rdma
from monarch_rdma import BufferDroppedError, Future, PeerUnreachableError, RDMAError, RDMATimeoutError
from monarch_rdma._bench.crowds import meanwhile
from support import MIB, PATIENCE, eventually, pattern, read, run_script


@pytest.fixture
def stalled(route, spawn):
    """A buffer whose frozen owner has not been met, so that nothing moves until it resumes."""
    peer = spawn(route)
    buffer = peer.expose(64)
    peer.freeze()
    return peer, buffer


def test_result_can_be_asked_for_in_every_way_again_and_again(owner):
    buffer = owner.expose(8)
    good = buffer.read_into(bytearray(8))
    assert isinstance(good, Future)
    assert (good.get(), good.result(1), good.exception(), good.done(), good.get(0)) == (
        None,
        None,
        None,
        True,
        None,
    )
    buffer.drop().get()
    bad = buffer.read_into(bytearray(8))
    assert isinstance(bad.exception(), BufferDroppedError)
    for ask in (bad.get, bad.result, bad.get):
        with pytest.raises(BufferDroppedError) as caught:
            ask()
        assert caught.value is bad.exception()


@pytest.mark.parametrize("size", [8, MIB])
def test_work_goes_on_without_the_future_and_lets_go_of_its_memory(owner, size):
    local = mmap.mmap(-1, size)
    owner.expose(size).read_into(local)
    eventually(lambda: local[:] == pattern(size))

    def closes():
        try:
            local.close()
        except BufferError:
            return False
        return True

    eventually(closes)


def test_ended_future_has_let_go_of_its_memory(stalled):
    peer, buffer = stalled
    local = bytearray(64)
    future = buffer.read_into(local, timeout=0.05)
    with pytest.raises(RDMATimeoutError, match="timed out after 50ms at 0 of 64 bytes"):
        future.get()
    local.append(0)  # a BufferError while it is exported
    peer.resume()
    future = buffer.read_into(local)
    future.get()
    local.append(0)
    assert local == pattern(64) + bytes(2)


def test_running_out_of_patience_leaves_the_transfer_going(stalled):
    peer, buffer = stalled
    local = bytearray(64)
    future = buffer.read_into(local)
    for wait in (future.get, future.exception):
        with pytest.raises(TimeoutError, match="at 0 of 64 bytes") as caught:
            wait(0.01)
        assert type(caught.value) is TimeoutError
    assert not future.done()
    peer.resume()
    future.get()
    assert local == pattern(64)


def test_callbacks_run_once_each_whatever_another_raises(stalled, caplog):
    peer, buffer = stalled
    future, calls = buffer.read_into(bytearray(64)), queue.Queue()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(calls.put)
    assert calls.empty()
    peer.resume()
    assert calls.get(timeout=PATIENCE) is future
    future.add_done_callback(calls.put)
    assert (calls.get_nowait(), calls.empty()) == (future, True)
    assert "ZeroDivisionError" in caplog.text


def test_many_threads_wait_for_one_failure(stalled):
    peer, buffer = stalled
    future = buffer.read_into(bytearray(64))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        waits = [pool.submit(future.exception) for _ in range(8)]
        peer.kill()
        assert {type(wait.result()) for wait in waits} == {PeerUnreachableError}


def test_await_works_on_loops_in_several_threads(owner):
    sizes = [8, 70_000, MIB] * 5
    buffers = [owner.expose(size, size) for size in sizes]

    async def pull():
        local = [bytearray(size) for size in sizes]
        await asyncio.gather(*(buffer.read_into(dst) for buffer, dst in zip(buffers, local, strict=True)))
        assert await buffers[0].read_into(local[0]).as_asyncio() is None
        return local

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for pulled in pool.map(asyncio.run, [pull() for _ in range(3)]):
            assert pulled == [pattern(size, size) for size in sizes]


@pytest.mark.host_only
def test_task_that_awaits_small_reads_lets_others_run(spawn):
    buffer, order = spawn("tcp").expose(8), []

    async def pull():
        for _ in range(50):
            await buffer.read_into(bytearray(8))
            order.append("read")

    async def other():
        pulling = asyncio.create_task(pull())
        while not pulling.done():
            order.append("other")
            await asyncio.sleep(0)

    read(buffer)
    asyncio.run(other())
    turns = [name for name, _ in itertools.groupby(order)]
    assert turns.count("read") > 10  # one that ends within its call gives no turn


def test_waits_beside_a_busy_thread_give_the_right_bytes_and_still_time_out(owner, stalled):
    buffer = owner.expose(8)
    with meanwhile(int):
        assert all(read(buffer) == pattern(8) for _ in range(100))
        with pytest.raises(RDMATimeoutError):
            read(stalled[1], timeout=0.05)


def test_cancelling_the_task_leaves_the_transfer_going(stalled):
    peer, buffer = stalled
    local = bytearray(64)

    async def main():
        future = buffer.read_into(local)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.01)
        with pytest.raises(RDMATimeoutError):
            await buffer.write_from(b"", timeout=0.01)
        peer.resume()
        await future

    asyncio.run(main())
    assert local == pattern(64)


def test_ctrl_c_interrupts_get(route, stalled):
    done = run_script(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        future = RDMABuffer.from_bytes({stalled[1].to_bytes()!r}).read_into(bytearray(64), timeout=1000)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()  # needs the GIL
        try:
            future.get()
        except KeyboardInterrupt:
            print("interrupted", future.done())
        """,
        route,
    )
    assert (done.stdout, done.stderr) == ("interrupted False\n", "")


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("RDMAError", RuntimeError),
        ("RDMATimeoutError", TimeoutError),
        ("PeerUnreachableError", ConnectionError),
        ("BufferDroppedError", RuntimeError),
        ("RDMAUnavailableError", RuntimeError),
        ("RdmaInitError", monarch_rdma.RDMAUnavailableError),
        ("RDMACancelledError", RuntimeError),
        ("UnsupportedTypeError", TypeError),
    ],
)
def test_errors_have_their_bases_and_survive_pickling(name, builtin):
    error = getattr(monarch_rdma, name)("why")
    error.failures = [(3, RDMAError("inner"))]
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, builtin) and isinstance(copy, RDMAError)
    assert (type(copy), str(copy), str(copy.failures[0][1])) == (type(error), "why", "inner")


def test_asyncio_wait_works_or_says_what_to_give_it(owner):
    buffer, local = owner.expose(MIB), bytearray(MIB)

    async def main():
        try:
            await asyncio.wait([buffer.read_into(bytearray(MIB))])  # Python 3.10 wraps it
        except TypeError as error:
            assert "as_asyncio" in str(error)
        return await asyncio.wait([buffer.read_into(local).as_asyncio()])

    done, pending = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert (len(done), pending, local) == (1, set(), pattern(MIB))


@pytest.mark.host_only
def test_only_a_process_with_no_backend_raises_monarchs_error(spawn):
    buffer = spawn("tcp").expose(8)
    with monarch_rdma.configured(rdma_allow_tcp_fallback=False, rdma_disable_ibverbs=True):
        with pytest.raises(monarch_rdma.RdmaInitError, match="RDMA is not available"):
            monarch_rdma.RDMABuffer(bytearray(8))
        assert type(buffer.read_into(bytearray(8)).exception()) is monarch_rdma.RDMAUnavailableError


def test_concurrent_futures_end_with_ours(owner, stalled):
    local = bytearray(MIB)
    stuck = stalled[1].read_into(bytearray(64))
    good, bad = owner.expose(MIB).read_into(local).as_concurrent(), stuck.as_concurrent()
    assert concurrent.futures.wait([good, bad], PATIENCE, "FIRST_COMPLETED") == ({good}, {bad})
    assert (good.result(), local) == (None, pattern(MIB))
    assert (bad.running(), bad.cancel(), stuck.done()) == (True, False, False)
    stuck.cancel()
    assert bad.exception(PATIENCE) is stuck.exception() is stuck.as_concurrent().exception(0)
