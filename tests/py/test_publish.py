"""publish and lookup, through a file, torch's TCPStore and Redis."""

import asyncio
import os
import shutil
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from handles import KINDS, contents, make
from monarch_rdma import RDMABuffer, RDMATimeoutError, StateDictBuffer, UnsupportedTypeError, lookup, publish
from support import MIB, PATIENCE, eventually, read

pytestmark = pytest.mark.host_only


@pytest.fixture(scope="module")
def redis_port(tmp_path_factory):
    redis = pytest.importorskip("redis", reason="redis is not installed")
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("redis"), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            yield redis, port
        finally:
            server.kill()


@pytest.fixture
def torch_stores():
    dist = pytest.importorskip("torch.distributed", reason="torch is not installed")
    listener = socket.create_server(("127.0.0.1", 0))  # torch's own would be on every interface
    address = listener.getsockname()
    server = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return server, dist.TCPStore(*address)


class Place:
    """A name, with one client of its store for those who publish and another for those who look."""

    def __init__(self, name, setter=None, getter=None):
        self.name, self.setter, self.getter = name, setter, getter

    def publish(self, handle):
        publish(handle, self.name, store=self.setter)

    def lookup(self, timeout=PATIENCE):
        return lookup(self.name, store=self.getter, timeout=timeout)

    def put(self, data):
        return self.name.write_bytes(data) if self.setter is None else self.setter.set(self.name, data)


@pytest.fixture(params=["file", "TCPStore", "Redis", "decoding Redis"])
def place(request, tmp_path):
    if request.param == "file":
        return Place(tmp_path / "handle")
    if request.param == "TCPStore":
        return Place(tmp_path.name, *request.getfixturevalue("torch_stores"))
    redis, port = request.getfixturevalue("redis_port")
    clients = [redis.Redis("127.0.0.1", port, decode_responses=request.param != "Redis") for _ in range(2)]
    return Place(str(tmp_path), *clients)


def test_every_kind_of_handle_is_found(owner, place):
    for kind in KINDS:
        handle, expected = make(owner, kind)
        place.publish(handle)
        found = place.lookup()
        assert (type(found), found.to_bytes(), contents(found)) == (type(handle), handle.to_bytes(), expected), kind


def test_handle_that_is_too_long_for_one_value_of_a_store_is_found(place):
    with StateDictBuffer({"notes": "x" * 7 * MIB, "w": np.ones(1)}) as weights:
        place.publish(weights)
        assert place.lookup().to_bytes() == weights.to_bytes()


def test_lookup_waits_past_nothing_garbage_and_an_earlier_runs_handle(spawn, place):
    def fails(why):
        with pytest.raises(RDMATimeoutError) as caught:
            place.lookup(0.2)
        return why in str(caught.value) and os.path.basename(place.name) in str(caught.value)

    with ThreadPoolExecutor() as pool:
        earlier = spawn()
        stale = earlier.expose(8)
        earlier.kill()
        assert fails("nothing is there")
        for garbage in (b"\xff\xfe", b"!?", b"parts:99999999999x", b"MRDH" + bytes(200)):
            place.put(garbage)
            assert fails("not a handle"), garbage
        place.publish(stale)
        eventually(lambda: fails("stale"))
        looking = pool.submit(lookup, place.name, store=place.getter, timeout=None)
        try:
            with pytest.raises(TimeoutError):
                looking.result(0.2)
        finally:
            place.publish(RDMABuffer(bytearray(b"new")))
        assert read(looking.result()) == b"new"


@pytest.mark.parametrize("kind", ["read-only buffer", "empty tensor", "signal", "tensor", "read-only model"])
def test_handle_that_was_dropped_is_not_returned(owner, tmp_path, kind):
    publish(make(owner, kind)[0], tmp_path / "handle")
    lookup(tmp_path / "handle")
    owner("handle.drop().get()")
    with pytest.raises(RDMATimeoutError):
        lookup(tmp_path / "handle", timeout=0.2)


def test_every_rank_has_to_answer(owner, tmp_path):
    ranks = [owner("import numpy as np; StateDictBuffer({key: np.ones(1)})", key=key) for key in "ab"]
    publish(StateDictBuffer.merge(ranks), tmp_path / "handle")
    ranks[1].drop().get()
    with pytest.raises(RDMATimeoutError):
        lookup(tmp_path / "handle", timeout=0.2)


def test_frozen_owner_is_named_at_the_timeout_and_holds_up_no_newer_handle(route, spawn, tmp_path):
    (frozen := spawn(route))("publish(RDMABuffer(bytearray(8)), path)", path=(path := tmp_path / "handle"))
    frozen.freeze()
    with pytest.raises(RDMATimeoutError, match="have not answered"):
        lookup(path, timeout=0.2)
    threading.Timer(0.2, publish, (RDMABuffer(bytearray(b"new")), path)).start()
    assert read(lookup(path, timeout=9)) == b"new"  # which is less than one wait for the frozen owner


def test_file_is_private_whole_and_alone(spawn, tmp_path):
    (path := tmp_path / "handle").write_bytes(b"")
    path.chmod(0o666)
    (publisher := spawn())(
        """
        import numpy as np
        os.umask(0), os.chdir(folder)
        handles = [StateDictBuffer({str(n): np.ones(1) for n in range(size)}) for size in (1, 300)]
        publish(handles[0], "handle")
    """,
        folder=tmp_path,
    )
    whole, seen = set(publisher("[handle.to_bytes() for handle in handles]")), set()
    publisher.start("for n in range(100_000):\n if os.path.exists('stop'): break\n publish(handles[n % 2], 'handle')")
    eventually(lambda: seen.update(path.read_bytes() for _ in range(200)) or len(seen) > 1)
    (tmp_path / "stop").touch()
    publisher.finish()
    assert seen == whole
    assert (stat.S_IMODE(path.stat().st_mode), sorted(os.listdir(tmp_path))) == (0o600, ["handle", "stop"])


def test_path_that_cannot_be_a_handles_is_an_error_at_once(tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        publish(handle := RDMABuffer(bytearray(8)), tmp_path / "folder")
    with pytest.raises(FileNotFoundError, match="absent/handle"):
        publish(handle, tmp_path / "absent/handle")
    for name, error in ("folder", IsADirectoryError), ("pipe", OSError), ("a\0", ValueError):
        with pytest.raises(error, match=r"directory|regular file|null"):
            lookup(tmp_path / name, timeout=5)
    assert sorted(os.listdir(tmp_path)) == ["folder", "pipe"]


def test_bad_arguments_are_refused(tmp_path):
    class AsyncStore:
        async def set(self, name, value):
            await asyncio.sleep(0)

        def get(self, name):
            return self.set(name, None)

    handle = StateDictBuffer({"w": np.ones(1)})
    with pytest.raises(UnsupportedTypeError, match="expected a handle"):
        publish(handle.to_bytes(), tmp_path / "handle")
    with pytest.raises(ValueError, match="timeout"):
        lookup(tmp_path / "handle", timeout=-1)
    mistakes = [(5, None, "a name"), ("", None, "empty"), ("a", {}, "set and get"), ("a", AsyncStore(), "await")]
    for name, store, problem in mistakes:
        with pytest.raises(ValueError, match=problem):
            publish(handle, name, store=store)
        with pytest.raises(ValueError, match=problem):
            lookup(name, store=store, timeout=5)
