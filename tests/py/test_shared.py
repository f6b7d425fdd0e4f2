import mmap
import os
from pathlib import Path

import pytest

from monarch_rdma import BufferDroppedError, RDMAAction, RDMABuffer, RDMAError, shared_bytes
from support import MIB, eventually, in_fork, pattern, read

SHARE = "data = shared_bytes(size); data[:] = pattern(size); buffer = RDMABuffer(data, **options); buffer"


def segments(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("monarch_rdma shared")


@pytest.mark.parametrize("size", [1, 5 * MIB + 1, 17 * MIB + 3])
def test_shared_memory_moves_on_every_route_until_it_is_dropped(route, owner, size):
    buffer = owner(SHARE, size=size, options={})
    assert (buffer.transport, read(buffer)) == (route, pattern(size))
    buffer.write_from(pattern(size, 2)).get()
    assert owner.holds(pattern(size, 2))
    assert read(buffer[size // 99 :]) == pattern(size, 2)[size // 99 :]
    assert read(owner("RDMABuffer(data[size // 2 :])")) == pattern(size, 2)[size // 2 :]
    buffer.drop().get()
    with pytest.raises(BufferDroppedError):
        buffer.write_from(b"x").get()


def test_it_is_mapped_where_process_vm_readv_is_refused_and_needs_no_owner(spawn):
    owner, holder = spawn("memory"), spawn("memory", rdma_allow_tcp_fallback=False)
    holder(
        "from monarch_rdma._bench.seccomp import *; forbid_process_vm(); read(b[:1])",
        b=owner(SHARE, size=MIB, options={}),
    )
    owner.freeze()
    source = "RDMAAction().fetch_add(b, old := bytearray(8), 0).submit().get(); b.transport, old, read(b)"
    assert holder(source) == ("memory", pattern(8), pattern(MIB))


def test_holder_of_a_readonly_buffer_gets_a_readonly_mapping(spawn):
    owner, holder = spawn("memory"), spawn("memory")
    assert holder("read(b)", b=owner(SHARE, size=8, options={"readonly": True})) == pattern(8)
    (line,) = (x for x in Path(f"/proc/{holder.pid}/maps").read_text().splitlines() if "monarch_rdma shared" in x)
    assert " r--s " in line


@pytest.mark.parametrize("ending", ["del data; buffer.drop().get()", "os._exit(0)"])
def test_it_is_freed_everywhere_when_its_last_user_goes(spawn, ending):
    owner, holder = spawn("memory"), spawn("memory")
    holder("read(b)", b=owner(SHARE, size=MIB, options={}))
    assert segments(holder.pid) == segments(owner.pid) == 1
    owner.start(ending)
    eventually(lambda: segments(holder.pid) == segments(owner.pid) == 0)


def test_fork_shares_it_and_frees_only_its_own_view():
    before, views = segments(), [shared_bytes(8)]

    def child():
        views[0][:] = b"by child"
        exposed = read(RDMABuffer(bytes(views[0])))
        inherited = segments()
        views.clear()
        return exposed == b"by child" and segments() == inherited - 1

    assert in_fork(child)
    assert views.pop() == b"by child"
    assert segments() == before


def test_bad_local_memory_is_an_error_though_the_cpu_copies(spawn):
    buffer = spawn("memory")(SHARE, size=8192, options={})
    with open(os.memfd_create("test"), "wb") as file:
        file.truncate(8192)
        with mmap.mmap(file.fileno(), 8192) as local:
            file.truncate(0)
            for future in (
                buffer.read_into(local),
                buffer.write_from(local),
                RDMAAction().fetch_add(buffer, local, 1).submit(),
            ):
                assert isinstance(future.exception(), RDMAError) and "local memory" in str(future.exception())
    assert read(buffer) == pattern(8192)


def test_sizes():
    assert shared_bytes(0).nbytes == 0
    assert (shared_bytes(5).format, bytes(shared_bytes(5))) == ("B", bytes(5))
    with pytest.raises(ValueError, match="-1 bytes"):
        shared_bytes(-1)
