"""Golden conversations: a holder played byte by byte, against each release and today's code. They never change.

docs/formats.md explains the fields. internal/wire has the golden bytes of ibverbs and CUDA IPC, which need a device.
"""

import hashlib
import mmap
import socket
import struct
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from releases import COMMITS, RELEASES
from support import PATIENCE, ROOT, Peer, eventually

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]

HOLDER = "303132333435363738393a3b3c3d3e3f"
A_MINUTE = "005847f80d000000"  # in nanoseconds


@pytest.fixture(scope="module", params=[*RELEASES, None], ids=[*COMMITS, "today"])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def owner(release):
    peer = Peer("memory", wrapper=release.wrapper if release else ())
    yield peer
    peer.kill()


@pytest.fixture
def versions(release):
    """The handle of a version counter. Its owner is in Go, since Python keeps that handle to itself."""
    command = ["go", "run", "-trimpath", Path(__file__).parent / "testdata/gate_owner.go"]
    with Popen(command, cwd=release.source if release else ROOT, stdin=PIPE, stdout=PIPE, text=True) as process:
        yield bytes.fromhex(process.stdout.readline())


class Stream:
    """A connection to a handle's owner. In what it sends and expects, RANGE stands for the handle's range."""

    def __init__(self, handle, stack):
        self.handle, self.stack, self.instance = handle, stack, handle[50:66]
        self.alias = hashlib.sha256(self.instance).digest()[:16]
        self.socket = stack.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.settimeout(PATIENCE)
        self.socket.connect(f"\0monarch_rdma/{self.alias.hex()}")

    def _bytes(self, fields):
        names = {"RANGE": self.handle[8:48], "ALIAS": self.alias}
        return b"".join(names.get(field) or bytes.fromhex(field) for field in fields.split())

    def send(self, fields):
        self.socket.sendall(self._bytes(fields))

    def receive(self, size):
        data = b""
        while len(data) < size:
            data += (more := self.socket.recv(size - len(data)))
            assert more, f"the owner hung up after {data.hex()!r}"
        return data

    def expect(self, fields):
        assert self.receive(len(self._bytes(fields))).hex() == self._bytes(fields).hex()

    def ask(self, request, reply):
        self.send(request)
        self.expect(reply)

    def mapping(self, size):
        """The start of a file that the owner passes."""
        data, (descriptor,), _, _ = socket.recv_fds(self.socket, 1, 1)
        assert data == b"\0"
        with open(descriptor, "rb") as file:
            try:
                return self.stack.enter_context(mmap.mmap(file.fileno(), size))
            except PermissionError:
                return self.stack.enter_context(mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, mmap.PROT_READ))


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def greet(handle, service, verdict="00", versions="01 01"):
            stream = Stream(handle, stack)
            stream.send(f"4d52443f {versions} {service} 00 ALIAS {HOLDER} 0000000000000000")
            stream.expect(f"4d524421 01 {verdict} 0000")
            assert stream.receive(16) == stream.instance or verdict != "00"
            return stream

        yield greet


def expose(owner, memory="bytearray"):
    return owner(f"data = {memory}(8); data[:] = b'abcdefgh'; buffer = RDMABuffer(data); buffer.to_bytes()")


def test_handshake_refuses_an_unknown_service_and_settles_on_version_1(owner, connect):
    handle = expose(owner)
    connect(handle, "ee", verdict="03")
    connect(handle, "01", verdict="02", versions="f0 f1")
    connect(handle, "01", versions="01 f1")


def test_control_waits_and_drops(owner, connect):
    control = connect(expose(owner), "01")
    control.ask(
        f"05 000000 39000000 0100000000000000 RANGE 0100000000000000 {A_MINUTE} 00",
        "00 000000 08000000 0100000000000000 6162636465666768",
    )
    control.ask(
        "05 000000 39000000 0200000000000000 RANGE ffffffffffffff7f 0100000000000000 00",
        "00 000000 00000000 0200000000000000",
    )
    control.ask("ee 000000 00000000 0300000000000000", "06 000000 00000000 0300000000000000")
    control.ask("01 000000 28000000 0400000000000000 RANGE", "00 000000 00000000 0400000000000000")
    assert owner("type(buffer.read_into(bytearray(8)).exception()).__name__") == "BufferDroppedError"


def test_memory_service_shows_its_canary_and_lists_the_buffer(owner, connect):
    memory = connect(handle := expose(owner), "02")
    with open(f"/proc/{owner.pid}/mem", "rb", buffering=0) as theirs:
        theirs.seek(*struct.unpack("<Q", memory.receive(8)))
        memory.send(theirs.read(16).hex())
        (slot,) = struct.unpack_from("<I", handle, 8)
        memory.mapping(65 * 4096)
        entry = memory.mapping(64 * (slot + 1))[-64:]
        theirs.seek(*struct.unpack_from("<Q", entry, 8))
        assert theirs.read(8) == b"abcdefgh"
    assert (entry[:8], entry[16:24], entry[24:40], entry[40] & 3) == (handle[8:16], handle[40:48], handle[16:32], 3)


def test_atomics_answer_a_repeated_request_without_applying_it(owner, connect):
    atomics = connect(expose(owner), "05")
    for _ in range(2):
        atomics.ask(
            f"""06 000000 82000000 0100000000000000 {HOLDER}
            RANGE 00 0100000000000000 0000000000000000  RANGE 01 4142434445464748 6262636465666768""",
            "00 000000 12000000 0100000000000000  00 6162636465666768  00 6262636465666768",
        )
    assert owner("data") == b"ABCDEFGH"


@pytest.mark.parametrize("release", [None], ids=["today"], indirect=True)
def test_inbox_takes_a_repeated_message_once_and_says_when_it_has_room(owner, connect):
    handle = owner("inbox = RDMAInbox(); inbox.to_bytes()")
    messages, control = connect(handle, "0d"), connect(handle, "01")
    for number, data in [("01", "6162"), ("01", "6162"), ("03", "6364"), ("02", "6566")]:
        messages.ask(
            f"15 000000 3b000000 {number}00000000000000 {HOLDER} RANGE 00 {data}",
            f"00 000000 00000000 {number}00000000000000",
        )
    assert owner("[inbox.receive().get() for _ in range(2)], inbox.receive().done()") == ([b"ab", b"cd"], False)
    owner("for _ in range(1024): RDMAAction().notify(inbox, b'').submit().get()")
    messages.ask(f"15 000000 39000000 0400000000000000 {HOLDER} RANGE 00", "0b 000000 00000000 0400000000000000")
    control.send("14 000000 28000000 0100000000000000 RANGE")
    owner("inbox.receive().get()")
    control.expect("00 000000 00000000 0100000000000000")
    messages.ask(f"15 000000 39000000 0400000000000000 {HOLDER} RANGE 01", "00 000000 00000000 0400000000000000")


@pytest.mark.parametrize("release", [None], ids=["today"], indirect=True)
def test_notice_in_a_write_is_applied_once_and_only_if_that_has_landed(owner, connect):
    tcp, signal = connect(expose(owner), "03"), owner("signal = RDMASignal(); signal.to_bytes()")
    assert signal[-15:-4] == b"\x00\x07notices\x00\x00"
    key = tcp.handle[8:32].hex()
    writes = [("01", "07", "2121", "02 02"), ("02", "01", "5859", "00 00"), ("02", "01", "2121", "00 00")]
    for sequence, (number, offset, payload, statuses) in enumerate(writes):  # refused, new, and repeated
        header = f"02010000 01000000 0000000000000000 0{sequence}00000000000000"
        notice = f"16 000000 41000000 {number}00000000000000 {'5a' * 16} {signal[8:48].hex()} 00 0500000000000000"
        tcp.ask(f"{header} {key} {offset}00000000000000 0200000000000000 {notice} {payload}", f"{header} {statuses}")
    assert owner("data, signal.wait(0).get()") == (b"aXYdefgh", 5)


def test_stage_packs_and_unpacks_a_block_that_tcp_frames_move(owner, connect):
    stage, tcp = connect(handle := expose(owner), "06"), connect(handle, "03")
    stage.expect("00 000000 28000000")
    assert stage.receive(8)[0] & 4  # its routes include TCP
    four_bytes = f"{stage.receive(24).hex()} 0000000000000000 0400000000000000"
    stage.expect("0000000000000000 0000200000000000")
    every_other_byte = "RANGE 01000000 0100000000000000 01 00 04000000 0200000000000000"
    stage.ask(f"07 000000 42000000 0100000000000000 {every_other_byte}", "00 000000 00000000 0100000000000000")
    header = "01000000 01000000 0000000000000000 0000000000000000"
    tcp.ask(f"{header} {four_bytes}", f"{header} 00 62646668 00")
    header = "02000000 01000000 0000000000000000 0100000000000000"
    tcp.ask(f"{header} {four_bytes} 31323334", f"{header} 00")
    stage.ask(f"08 000000 42000000 0200000000000000 {every_other_byte}", "00 000000 00000000 0200000000000000")
    assert owner("data") == b"a1c2e3g4"


def test_gate_admits_a_writer_and_then_a_reader_of_its_version(versions, connect):
    gate = connect(versions, "07")
    standing = "00 000000 09000000"
    gate.ask(
        f"09 000000 39000000 0100000000000000 RANGE 0000000000000000 {A_MINUTE} 01",
        f"{standing} 0100000000000000 0000000000000000 01",
    )
    gate.ask("0a 000000 00000000 0200000000000000", f"{standing} 0200000000000000 0000000000000000 01")
    gate.ask("0b 000000 00000000 0300000000000000", f"{standing} 0300000000000000 0000000000000000 01")
    gate.ask("0c 000000 01000000 0400000000000000 01", f"{standing} 0400000000000000 0100000000000000 01")
    gate.ask(
        f"09 000000 39000000 0500000000000000 RANGE 0100000000000000 {A_MINUTE} 00",
        f"{standing} 0500000000000000 0100000000000000 01",
    )
    gate.ask("0c 000000 01000000 0600000000000000 00", f"{standing} 0600000000000000 0100000000000000 01")


def test_mapped_service_passes_a_segment_and_says_when_it_is_freed(owner, connect):
    mapped = connect(expose(owner, "shared_bytes"), "08")
    mapped.mapping(65 * 4096), mapped.mapping(64)
    mapped.ask("0d 000000 28000000 0100000000000000 RANGE", "00 000000 21000000 0100000000000000")
    segment, size = struct.unpack("<8sQ", mapped.receive(16))
    mapped.expect("0000000000000000 0800000000000000 03")
    assert mapped.mapping(size)[:8] == b"abcdefgh"
    owner("buffer.drop().get(); del data; gc.collect()")
    mapped.expect(f"ff 000000 00000000 {segment.hex()}")


def test_relay_carries_a_frame_through_its_rings(owner, connect):
    relay = connect(handle := expose(owner), "09")
    rings, theirs, ours = relay.mapping(4096 + (8 << 20)), 4096, 4096 + (4 << 20)
    header = bytes.fromhex("01000000 01000000 0000000000000000 0000000000000000")
    rings[ours : ours + 64] = header + handle[8:48]
    rings[256] = 64  # written to the second ring
    relay.send("00")
    eventually(lambda: rings[0] == 34 and rings[384] == 64)  # written to the first, and taken from the second
    assert rings[theirs : theirs + 34] == header + b"\0abcdefgh\0"
