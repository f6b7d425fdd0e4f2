"""Huge pages go where they are promised and nowhere else, and change no byte."""

import time

import pytest

from monarch_rdma import _doctor
from support import eventually, pattern

pytestmark = pytest.mark.host_only

MIB = 1 << 20
SIZE = 16 * MIB

MEMORY = """
import ctypes, mmap, re
def untouched(size):
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
def mapped(memory, *fields):
    "The sum of those fields of the mappings that overlap the memory."
    start, total = ctypes.addressof(ctypes.c_char.from_buffer(memory)), 0
    for low, high, text in re.findall(r"(?m)^(\\w+)-(\\w+) .*\\n((?:\\w+:.*\\n)+)", open("/proc/self/smaps").read()):
        if int(low, 16) < start + len(memory) and start < int(high, 16):
            total += sum(int(re.search(rf"(?m)^{field}: +(\\d+)", text)[1]) << 10 for field in fields)
    return total
def huge(memory):
    return mapped(memory, "AnonHugePages", "ShmemPmdMapped")
"""

# "always" gives them unasked, and "never" not at all. Only under "madvise" is it up to us.
MODE = _doctor.host.huge_pages() or "never"


def is_expected(count, wanted):
    return MODE == "always" or bool(count) == (wanted and MODE == "madvise")


def moves_soon(owner):
    """A move is given up if the kernel has no huge page free, or finds the small ones busy. So tests try afresh."""
    deadline = time.monotonic() + 2
    while not is_expected(owner("huge(data)"), wanted=True):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


@pytest.fixture
def start(spawn):
    def start(route="memory", **settings):
        peer = spawn(route, **settings)
        peer(MEMORY)
        return peer

    return start


@pytest.mark.parametrize("route", ["memory", "tcp"])
def test_untouched_destination_gets_them_only_where_it_is_filled(start, route):
    holder, buffer = start(route), start(route).expose(SIZE)
    for off in (False, True):
        holder("configure(rdma_disable_huge_pages=off); data = untouched(4 * size)", off=off, size=SIZE)
        holder("buffer.read_into(data).get()", buffer=buffer)
        assert holder.holds(pattern(SIZE) + bytes(3 * SIZE))
        assert is_expected(holder("huge(data)"), wanted=not off)
        assert MODE == "always" or holder("huge(data[size + (2 << 20) :])") == 0


def test_buffer_that_is_read_again_and_again_moves_to_them_and_does_not_grow(start):
    owner, holder = start(), start()

    def attempt():
        buffers = owner(
            """
            once, off, sparse, data = all = [untouched(size) for _ in range(4)]
            for memory, advice in zip(all, ("DONTDUMP", "RANDOM", "SEQUENTIAL", "DONTFORK")):
                memory.obj.madvise(getattr(mmap, f"MADV_{advice}"))  # so that no mappings are merged
            once[:] = off[:] = data[:] = pattern(size)
            sparse[:: 1 << 20] = bytes(size >> 20)
            resident = mapped(sparse, "Rss")
            with configured(rdma_disable_huge_pages=True):
                unwilling = RDMABuffer(off)
            RDMABuffer(once), unwilling, RDMABuffer(sparse), RDMABuffer(data)
            """,
            size=SIZE,
        )
        holder("data = bytearray(size)", size=SIZE)
        for buffer, reads in zip(buffers, (2, 4, 4, 4), strict=True):  # which is also the order of any moves
            holder("for _ in range(reads): buffer.read_into(data).get()", buffer=buffer, reads=reads)
        return moves_soon(owner)

    eventually(attempt)
    assert is_expected(owner("huge(once) + huge(off) + huge(sparse)"), wanted=False)
    assert owner('mapped(sparse, "Rss") == resident')
    holder("data[:] = bytes(size); buffer.read_into(data).get()")
    assert holder.holds(pattern(SIZE)) and owner.holds(pattern(SIZE))


def test_shared_memory_moves_to_them_where_it_is_in_use_and_loses_no_write(start):
    owner, holder = start(), start()

    def attempt():
        buffer = owner("data = shared_bytes(2 * size); data[size:] = pattern(size); RDMABuffer(data[size:])", size=SIZE)
        for seed in range(2, 8):  # while it is being moved
            holder("buffer.write_from(pattern(size, seed)).get()", buffer=buffer, size=SIZE, seed=seed)
            assert owner("data[size:] == pattern(size, seed)", seed=seed)
        return moves_soon(owner)

    eventually(attempt)
    assert owner("data[size:] == pattern(size, seed)")
    assert owner('mapped(data, "Rss")') <= SIZE + 2 * MIB
