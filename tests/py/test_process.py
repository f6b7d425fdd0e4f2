"""What the process around the library may do."""

import asyncio
import concurrent.futures
import itertools
import mmap
import os
import subprocess
import sys
import time

import pytest

import monarch_rdma
from monarch_rdma import BufferDroppedError, PeerUnreachableError, RDMAAction, RDMABuffer, RDMAError
from support import MIB, PRELUDE, environment, eventually, pattern, read, run_script


def handle_of(buffer):
    return f"RDMABuffer.from_bytes({buffer.to_bytes()!r})"


def test_forks_from_another_thread_at_any_moment(route, owner):
    done = run_script(
        f"""
        import concurrent.futures
        def use():
            with RDMABuffer(pattern(300_000, 2)) as own:
                return read(own) == pattern(300_000, 2) and read({handle_of(owner.expose(300_000))}) == pattern(300_000)
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            # The first forks meet the main thread as it loads the library.
            children = [pool.submit(in_fork, use) for _ in range(8 if {route == "ibverbs"} else 40)]
            while not children[-1].done():
                assert use()
        print(all(child.result() for child in children))
        """,
        route,
    )
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize("ending", ["", "sys.exit()", "threading.Thread(target=stalled.get, daemon=True).start()"])
def test_exit_with_buffers_live_and_transfers_in_flight_is_silent(route, owner, spawn, ending):
    frozen = spawn(route)
    unmet = frozen.expose(8)
    frozen.freeze()
    done = run_script(
        f"""
        own, theirs = RDMABuffer(pattern(8 * MIB)), {handle_of(owner.expose(8 * MIB))}
        read(theirs), read(own)
        stalled = {handle_of(unmet)}.read_into(bytearray(8))
        action = RDMAAction().read_remote(bytearray(8 * MIB), theirs).read_remote(bytearray(8 * MIB), own)
        for _ in range(20):
            action.submit().add_done_callback(id)
            theirs.read_into(bytearray(8 * MIB))
        RDMABuffer(bytearray(8)).drop()
        {ending}
        """,
        route,
    )
    assert done.stderr == ""


def test_finalizers_call_in_while_the_collector_runs_at_every_chance(route, owner):
    done = run_script(
        f"""
        theirs, dropped = {handle_of(owner.expose(200_000))}, []
        class Litter:
            def __init__(self):
                self.cycle, self.buffer, self.action = self, RDMABuffer(bytearray(8)), RDMAAction()
            def __del__(self):
                dropped.append((self.buffer.drop().get(), read(theirs[:8]) == pattern(8)))
        gc.set_threshold(1, 1, 1)
        gc.freeze()
        for _ in range(60):
            Litter()
            theirs.read_into(bytearray(200_000)).add_done_callback(lambda _: [[] for _ in range(9)])
            with configured(rdma_max_chunk_size_mb=1):
                assert read(theirs) == pattern(200_000)
        eventually(lambda: gc.collect() >= 0 and len(dropped) == 60)  # another thread may be collecting
        print(len(dropped), set(dropped))
        """,
        route,
    )
    assert (done.stdout, done.stderr) == ("60 {(None, True)}\n", "")


def test_ctrl_c_at_any_moment_leaves_the_library_working(route, owner):
    done = run_script(
        f"""
        import random
        theirs, interruptions, armed = {handle_of(owner.expose(300_000))}, 0, False
        read(theirs)
        def interrupt(*_):
            if armed: raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(300):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-4))
                for _ in range(1000):
                    read(theirs[:8]), read(theirs), RDMAAction().read_remote(bytearray(8), theirs[:8]).submit().get()
            except KeyboardInterrupt:
                armed, interruptions = False, interruptions + 1
            assert read(theirs) == pattern(300_000)
        print(interruptions)
        """,
        route,
    )
    assert int(done.stdout) > 250


def test_drop_that_is_never_awaited_or_is_called_from_many_threads(owner):
    unawaited = owner.expose(8)
    unawaited.drop()
    eventually(lambda: isinstance(unawaited.read_into(bytearray(8)).exception(), BufferDroppedError))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            for buffer in (owner.expose(8), RDMABuffer(local := bytearray(8))):
                assert list(pool.map(lambda b: b.drop().get(), [buffer] * 4)) == [None] * 4
            local.append(0)  # a BufferError while it is exported


def test_event_loop_closed_early(route, spawn, caplog):
    peer, local = spawn(route), bytearray(8)
    buffer = peer.expose(8)
    peer.freeze()

    async def abandon():
        future = buffer.read_into(local)
        future.as_asyncio()
        return [future]

    (future,) = asyncio.run(abandon())
    peer.resume()
    future.get()
    assert (local, caplog.text) == (pattern(8), "")


EXHAUST = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
hoard = []
try:
    while True: hoard.append(os.dup(0))
except OSError:
    pass
"""


@pytest.mark.parametrize("spare", range(0, 12, 2))
def test_holder_out_of_descriptors_says_so_and_recovers(route, owner, spawn, spare):
    holder = spawn(route)
    holder("get_rdma_backend()" + EXHAUST + "for _ in range(spare): os.close(hoard.pop())", spare=spare)
    try:
        assert holder("read(b), read(RDMABuffer(b'own'), timeout=1)", b=owner.expose(MIB))[0] == pattern(MIB)
    except RDMAError as error:
        assert "too many open files" in str(error) or isinstance(error, TimeoutError)
    source = "while hoard: os.close(hoard.pop())\nread(b), read(RDMABuffer(b'own'))"
    assert holder(source) == (pattern(MIB), b"own")


def test_first_use_with_no_descriptors_is_an_import_error_and_not_for_good(spawn):
    peer = spawn("memory")
    peer("import json, logging, ctypes, importlib.util" + EXHAUST + "os.close(hoard.pop())")
    with pytest.raises(ImportError, match="Too many open files"):
        peer.expose(8)
    peer("while hoard: os.close(hoard.pop())")
    assert read(peer.expose(8)) == pattern(8)


def test_owner_out_of_descriptors_serves_once_it_has_some(route, spawn):
    peer, local = spawn(route), bytearray(8)
    buffer = peer.expose(8)
    peer(EXHAUST)
    future = buffer.read_into(local)
    time.sleep(0.1)
    peer("while hoard: os.close(hoard.pop())")
    future.get()
    assert (local, buffer.transport) == (pattern(8), route)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_buffers_are_dropped_in_any_order(owner, order):
    ranges = [slice(0, 100), slice(0, 100), slice(40, 60)]
    buffers = owner("data = pattern(100); [RDMABuffer(memoryview(data)[r]) for r in ranges]", ranges=ranges)
    for step, index in enumerate(order):
        for live in order[step:]:
            assert read(buffers[live]) == pattern(100)[ranges[live]]
        buffers[index].drop().get()
        with pytest.raises(BufferDroppedError):
            read(buffers[index])


def test_buffer_read_into_itself(route):
    data = memoryview(pattern(2 * MIB))
    with RDMABuffer(data) as buffer:
        buffer.read_into(data).get()
        buffer[:MIB].read_into(data[MIB:]).get()
        with pytest.raises(ValueError, match="data race"):
            buffer[1:].read_into(data)
    assert data == pattern(MIB) * 2


MAP = "file = open(path, 'r+b'); mapped = mmap.mmap(file.fileno(), 0, access=access); RDMABuffer(mapped)"


@pytest.fixture
def file_in_memory():
    """A path to a file that any device can pin, on any kernel."""
    with open(os.memfd_create("test"), "wb") as file:
        file.write(pattern(MIB))
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def test_file_backed_and_readonly_mappings(route, spawn, file_in_memory):
    # Before Linux 6.2 no device can pin a shared mapping that is read-only, so TCP has to be there for it.
    owner = spawn(route, rdma_allow_tcp_fallback=True)
    monarch_rdma.configure(rdma_allow_tcp_fallback=True)  # the route's fixture puts it back
    readonly = owner(MAP, path=file_in_memory, access=mmap.ACCESS_READ)
    owner(MAP, access=mmap.ACCESS_WRITE).write_from(b"changed").get()
    assert read(readonly) == b"changed" + pattern(MIB)[7:]
    with open(file_in_memory, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        owner.expose(MIB).write_from(mapped).get()
        assert owner.holds(mapped)


def test_mapping_truncated_while_exposed_is_an_error_for_that_buffer_alone(owner, file_in_memory):
    buffer, good, local = owner(MAP, path=file_in_memory, access=mmap.ACCESS_WRITE), owner.expose(99), bytearray(99)
    os.truncate(file_in_memory, 8192)
    action = RDMAAction().read_remote(bytearray(MIB), buffer).read_remote(local, good).write_remote(buffer, bytes(MIB))
    error = action.submit().exception()
    assert [index for index, _ in error.failures] == [0, 2]
    assert "owner's memory" in str(error)
    assert local == read(good) == pattern(99)


@pytest.mark.host_only
def test_drop_during_a_gigabyte_read_leaves_it_whole_or_failed(owner):
    size = 1 << 30
    source = "big = mmap.mmap(-1, size, mmap.MAP_PRIVATE); big.madvise(mmap.MADV_HUGEPAGE); buffer = RDMABuffer(big)"
    buffer = owner(source + "\nfor at in range(0, size, MIB): big[at] = 1\nbuffer", size=size)
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as local:
        local.madvise(mmap.MADV_HUGEPAGE)
        future = buffer.read_into(local)
        eventually(lambda: local[0] or future.done())
        owner("buffer.drop().get()\nfor at in range(0, size, MIB): big[at] = 2\nbig.close()")
        error, seen = future.exception(), set(local[::MIB])
    assert seen == {1} if error is None else isinstance(error, BufferDroppedError) and 2 not in seen


def test_encrypted_owner_and_holder(spawn):
    owner, holder = spawn("tcp", rdma_encrypt="on"), spawn("tcp")
    holder("configure(rdma_encrypt=True)")
    for peer in (holder, lambda _, b: read(b)):
        assert peer("read(b)", b=owner.expose(MIB)) == pattern(MIB)
    with pytest.raises(ValueError, match="rdma_encrypt can no longer take effect"):
        holder("configure(rdma_encrypt=False)")
    owner.kill()
    with pytest.raises(PeerUnreachableError):
        holder("read(b)")


SIGNAL_THE_SLACK_THREAD = """
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
read(RDMABuffer(pattern(4 * MIB)))
slacks = {int(tid): int(open(f"/proc/{tid}/timerslack_ns").read()) for tid in os.listdir("/proc/self/task")}
(slack,) = [tid for tid in slacks if slacks[tid] != slacks[os.getpid()]]
print(slacks[slack], flush=True)
ctypes.CDLL(None).tgkill(os.getpid(), slack, signal.SIGSEGV)
time.sleep(PATIENCE)
"""


@pytest.mark.host_only
def test_only_gos_monitor_thread_has_a_long_timer_slack():
    """Go answers the signal with the stack of the thread that got it, which shows what that thread is."""
    command = [sys.executable, "-c", PRELUDE + SIGNAL_THE_SLACK_THREAD]
    done = subprocess.run(command, env=environment("tcp"), capture_output=True, text=True)
    if "PermissionError" in done.stderr:
        pytest.skip("reading another thread's timer slack needs CAP_SYS_NICE")
    assert done.stdout == "4000000\n", done.stderr
    (signalled,) = [stack for stack in done.stderr.split("\n\n") if stack.startswith("goroutine 0 ")]
    assert "runtime.sysmon()" in signalled
