import array
import copy
import ctypes
import mmap
import pickle
import subprocess

import pytest

from monarch_rdma import BufferDroppedError, RDMABuffer, RDMAError, UnsupportedTypeError, get_rdma_backend
from support import MIB, ROOT, environment, eventually, pattern, read


@pytest.mark.parametrize("size", [1, 4097, 64 * 1024 + 1, 9 * MIB + 5])
def test_bytes_move_whole_both_ways(owner, size):
    buffer = owner.expose(size)
    assert buffer.size() == size
    assert read(buffer) == pattern(size)
    assert buffer.write_from(bytes(pattern(size, 2))).get() is None
    assert owner.holds(pattern(size, 2))


def test_short_write_and_long_destination_touch_only_the_start(owner):
    buffer, dst = owner.expose(10), bytearray(b"." * 12)
    buffer.write_from(b"abc").get()
    buffer.write_from(b"").get()
    buffer.read_into(dst).get()
    assert dst == b"abc" + pattern(10)[3:] + b".."


@pytest.mark.parametrize(
    "make",
    [
        lambda: array.array("d", [0] * 8),
        lambda: mmap.mmap(-1, 64),
        lambda: memoryview(bytearray(72)).cast("i")[2:],
        lambda: (ctypes.c_uint16 * 32)(),
    ],
    ids=["array", "mmap", "memoryview", "ctypes"],
)
def test_any_flat_buffer_is_local_memory_and_sizes_are_bytes(owner, make):
    local = make()
    owner.expose(64).read_into(local).get()
    assert bytes(local) == pattern(64)
    with RDMABuffer(local) as ours:
        assert owner("read(theirs)", theirs=ours) == pattern(64)


def test_owner_runs_no_python(owner):
    buffer = owner.expose(MIB)
    # With no switches, the loop holds the GIL until the last byte has been written.
    owner.start("""
        sys.setswitchinterval(1000)
        data[0] = data[-1] = 1
        while data[-1] == 1: pass
        sys.setswitchinterval(0.005)
    """)
    eventually(lambda: read(buffer[:1]) + read(buffer[-1:]) == b"\1\1")
    buffer.write_from(bytes(MIB)).get()
    owner.finish()
    assert owner.holds(bytes(MIB))


def test_memory_lives_until_the_drop_and_no_longer(owner):
    buffer = owner("""
        import array
        kept = array.array("B", pattern(1000))
        alive, handle = weakref.ref(kept), RDMABuffer(kept).to_bytes()
        del kept
        gc.collect()
        RDMABuffer.from_bytes(handle)
    """)
    assert read(buffer) == pattern(1000)
    buffer.drop().get()
    eventually(lambda: owner("alive() is None"))


def test_owners_drop_releases_the_memory_at_once():
    mapped = mmap.mmap(-1, 4096)
    with memoryview(mapped) as view:
        buffer = RDMABuffer(view)
    with pytest.raises(BufferError):
        mapped.close()
    pickle.loads(pickle.dumps(buffer)).drop().get()
    mapped.close()


@pytest.mark.parametrize("dropper", ["owner", "holder"])
def test_every_copy_fails_after_a_drop(owner, dropper):
    buffer = owner.expose(16)
    copies = [buffer, copy.deepcopy(buffer), buffer[2:4]]
    assert read(buffer) == pattern(16)
    owner("buffer.drop().get()") if dropper == "owner" else buffer.drop().get()
    for handle in copies:
        with pytest.raises(BufferDroppedError):
            read(handle)
        with pytest.raises(BufferDroppedError):
            handle.write_from(b"x").get()
    assert buffer.drop().get() is None
    assert owner.holds(pattern(16))


def test_with_drops_on_exit(route):
    with pytest.raises(KeyError), RDMABuffer(bytearray(8)) as buffer:
        assert read(buffer) == bytes(8)
        raise KeyError
    with pytest.raises(BufferDroppedError):
        read(buffer)


def test_slices_are_byte_ranges(owner):
    buffer, data = owner.expose(100), pattern(100)
    for key in [slice(10, 20), slice(None, 1), slice(-8, None), slice(None), slice(3, -3, 1)]:
        assert read(pickle.loads(pickle.dumps(buffer[key]))) == data[key]
    buffer[50:][10:13].write_from(b"abc").get()
    data[60:63] = b"abc"
    assert owner.holds(data)


@pytest.mark.parametrize("key", [slice(0, 9), slice(-9, 4), slice(4, 4), slice(5, 2), slice(0, 8, 2), slice(2**70), 3])
def test_bad_slice_is_refused_and_not_clamped(key):
    with RDMABuffer(bytearray(8)) as buffer, pytest.raises(ValueError, match=r"range|slice"):
        buffer[key]


def test_slice_cannot_be_dropped():
    with RDMABuffer(bytearray(8)) as buffer, pytest.raises(ValueError, match="slice"):
        buffer[:].drop()


def test_holder_of_a_readonly_buffer_can_neither_write_nor_drop(owner):
    buffer = owner.expose(8, readonly=True)
    for forbidden in (lambda: buffer.write_from(b"x"), lambda: buffer[1:2].write_from(b"x"), buffer.drop):
        with pytest.raises(ValueError, match="read-only"):
            forbidden()
    assert read(buffer) == pattern(8)
    owner("buffer.drop().get()")


def test_buffer_over_readonly_memory_refuses_writes_but_can_be_dropped(owner):
    buffer = owner("RDMABuffer(b'constant')")
    assert read(buffer) == b"constant"
    with pytest.raises(ValueError, match="read-only"):
        buffer.write_from(b"x")
    buffer.drop().get()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: RDMABuffer(bytearray()), "size 0"),
        (lambda _: RDMABuffer(memoryview(bytearray(8))[::2]), "1-D contiguous"),
        (lambda _: RDMABuffer(memoryview(bytearray(8)).cast("B", (2, 4))), "1-D contiguous"),
        (lambda _: RDMABuffer((ctypes.py_object * 2)()), "Python objects"),
        (lambda b: b.read_into(bytearray(11)), r"11 bytes.* 12"),
        (lambda b: b.write_from(bytearray(13)), r"13 bytes.* 12"),
        (lambda b: b.read_into(bytes(12)), "read-only"),
        *[(lambda b, t=t: b.write_from(b"", timeout=t), "timeout") for t in (0, -1, float("nan"), None, "5", True)],
    ],
)
def test_bad_input_is_a_value_error_at_the_call(call, message):
    with RDMABuffer(bytearray(12)) as buffer, pytest.raises(ValueError, match=message):
        call(buffer)


@pytest.mark.parametrize("timeout", [0.5, 10**30, float("inf")])
def test_any_positive_timeout_is_good(timeout):
    with RDMABuffer(bytearray(b"x")) as buffer:
        buffer.transport  # noqa: B018 - connects
        assert read(buffer, timeout=timeout) == b"x"


@pytest.mark.parametrize("thing", ["text", [1, 2], 3, None])
def test_other_objects_are_unsupported(thing):
    with pytest.raises(UnsupportedTypeError, match=type(thing).__name__) as caught:
        RDMABuffer(thing)
    assert all(isinstance(caught.value, base) for base in (ValueError, TypeError, RDMAError))


def test_handle_is_small_and_shows_no_key(owner):
    buffer = owner.expose(8)
    assert len(pickle.dumps(buffer)) < 300
    assert buffer.owner.split(":")[1] == str(owner.pid)
    assert repr(buffer) == f"<RDMABuffer of 8 bytes on {buffer.owner}>"
    assert buffer.backend == get_rdma_backend()


# Version 1 of the handle, as in internal/wire, and its pickle. These bytes never change.
GOLDEN = bytes.fromhex(
    "4d524448010300050700000002000000a0a1a2a3a4a5a6a7a8a9aaabacadaeaf00100000000000000000000001000000"
    "5400101112131415161718191a1b1c1d1e1f08070605040302010100000000000000671200000007747261696e65720e"
    "3132372e302e302e313a37303030020b3132372e302e302e323a310a5b3a3a315d3a37303030419149f3"
)
GOLDEN_PICKLE = b"\x80\x03cmonarch_rdma\nRDMABuffer\nq\x00)\x81q\x01C\x8a" + GOLDEN + b"q\x02b."


def test_stored_handle_and_pickle_open():
    for buffer in (RDMABuffer.from_bytes(bytearray(GOLDEN)), pickle.loads(GOLDEN_PICKLE)):
        assert (buffer.size(), buffer.owner, buffer.to_bytes()) == (2**32, "trainer:4711:10111213", GOLDEN)
        assert pickle.dumps(buffer, 3) == GOLDEN_PICKLE


@pytest.mark.parametrize(
    ("handle", "message"),
    [
        (b"", "not a monarch_rdma handle"),
        (GOLDEN[:-1], "damaged"),
        (b"MRDH\2" + GOLDEN[5:], "upgrade"),
        ("MRDH", "str"),
    ],
)
def test_bad_handle_is_a_clear_error(handle, message):
    with pytest.raises(ValueError, match=message):
        RDMABuffer.from_bytes(handle)


@pytest.mark.host_only
def test_buffer_past_4_gib(owner):
    size, marks = 2**32 + 3 * MIB, [0, 2**31 - 4, 2**32 - 4, 2**32 + 3 * MIB - 8]
    buffer = owner(
        """
        huge = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # untouched pages cost nothing to read
        for at in marks: huge[at : at + 8] = (at + 1).to_bytes(8, "little")
        RDMABuffer(huge)
        """,
        size=size,
        marks=marks,
    )
    with buffer, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as local:
        local.madvise(mmap.MADV_HUGEPAGE)
        buffer.read_into(local, timeout=170).get()
        assert [int.from_bytes(local[at : at + 8], "little") - 1 for at in marks] == marks
        buffer[2**32 + 8 :].write_from(b"far").get()
        assert owner("huge[2**32 + 8 : 2**32 + 11], huge[8:11]") == (b"far", bytes(3))


@pytest.mark.host_only
def test_go_and_python_exchange_bytes(route, tmp_path):
    subprocess.run(["go", "build", "-o", tmp_path, "./tests/go/exchange"], cwd=ROOT, check=True)
    data, pipes = pattern(1000), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        RDMABuffer(data) as ours,
        subprocess.Popen([tmp_path / "exchange"], env=environment(route), **pipes) as go,
    ):
        print(ours.to_bytes().hex(), file=go.stdin, flush=True)
        their_route, handle = go.stdout.readline().split()
        with RDMABuffer.from_bytes(bytes.fromhex(handle)) as theirs:
            assert (their_route, theirs.transport) == (route, route)
            assert (data, read(theirs)) == (pattern(1000)[::-1], pattern(1000))
            theirs.write_from(pattern(1000, 2)).get()
        assert bytes.fromhex(go.stdout.readline()) == pattern(1000, 2)
