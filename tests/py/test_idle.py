"""Idle is free: at rest, no thread of an owner or a holder wakes."""

import time
from contextlib import suppress
from pathlib import Path

import pytest

from support import PATIENCE, ROUTES

pytestmark = pytest.mark.host_only

REST = 3  # seconds of unbroken sleep. Whatever polls more often is caught


def activity(peers):
    """Each thread's context switches, which show a wake-up, and its CPU time, which shows a spin."""
    threads = {}
    for peer in peers:
        for task in Path(f"/proc/{peer.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                switches = [line for line in (task / "status").read_text().splitlines() if "ctxt_switches" in line]
                assert switches, "this kernel does not count context switches"
                threads[str(task)] = switches, (task / "stat").read_text().rpartition(")")[2].split()[11:13]
    return threads


def require_rest(peers):
    """Waits for the processes to settle, and then to stay asleep."""
    last, since = activity(peers), time.monotonic()
    deadline = since + PATIENCE / 2
    while time.monotonic() - since < REST:
        time.sleep(0.1)
        if (now := activity(peers)) != last:
            assert time.monotonic() < deadline, f"these keep waking: {[t for t in now if now[t] != last.get(t)]}"
            last, since = now, time.monotonic()


EXPOSE = """
data = [pattern(8), pattern(600_000), pattern(6 * MIB), shared_bytes(MIB)]
buffers, counter = [RDMABuffer(each) for each in data], RDMASignal()
buffers, counter
"""

USE = """
import asyncio
async def awaited(buffer):
    await buffer.read_into(bytearray(buffer.size()))
    await buffer.write_from(bytes(buffer.size())).as_asyncio()

for buffer in buffers:
    called = threading.Event()
    buffer.write_from(read(buffer)).add_done_callback(lambda _: called.set())
    assert called.wait(PATIENCE)
    asyncio.run(awaited(buffer))
    buffer.read_into(bytearray(buffer.size()))  # and nobody waits for it
    RDMAAction().fetch_add(buffer[:8], bytearray(8), 1).signal(counter).submit().get()
assert counter.wait(len(buffers)).get() == len(buffers)
assert isinstance(counter.wait(100, timeout=0.01).exception(), RDMATimeoutError)
buffers[0].drop().get()
assert isinstance(buffers[0].read_into(bytearray(8)).exception(), BufferDroppedError)
buffers[1].transport
"""

EXPOSE_MODEL = """
import torch
weights = StateDictBuffer({"dense": torch.ones(500, 500), "transposed": torch.ones(500, 500).T})
with weights.updating():
    pass
weights
"""

USE_MODEL = """
import torch
model = {key: torch.zeros(500, 500) for key in weights}
weights.read_into(model).get()
weights.write_from(model).get()
"""


def test_nothing_polls_at_rest(spawn):
    pytest.importorskip("torch", reason="torch is not installed")
    # All the routes rest at the same time.
    pairs = [(route, spawn(route), spawn(route)) for route in ROUTES]
    for _, owner, holder in pairs:
        holder.start("import torch")
        weights = owner(EXPOSE_MODEL)
        holder.finish()
        holder(USE_MODEL, weights=weights)
    pairs.append(("tcp", spawn("tcp", rdma_encrypt=True), spawn("tcp")))
    pairs.append(("memory", spawn("memory"), relayed := spawn("memory")))
    relayed("from monarch_rdma._bench.seccomp import forbid_process_vm; forbid_process_vm()")
    for route, owner, holder in pairs:
        buffers, counter = owner(EXPOSE)
        assert holder(USE, buffers=buffers, counter=counter) == route
    require_rest([peer for _, *peers in pairs for peer in peers])
