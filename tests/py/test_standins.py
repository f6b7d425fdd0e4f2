"""What only the stand-ins can show: devices that lack something, or give the wrong bytes."""

import ctypes
import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch

from gpus import Sleeper, contents, driver, on, stall
from monarch_rdma import RDMAAction, RDMABuffer, RDMATimeoutError, RDMAUnavailableError
from support import MIB, environment, eventually, pattern, read, run

SET_UP = "import ctypes; from gpus import *; heard = Heard()"
BOTH_WAYS = """local = on("cuda:0", buffer.size(), 2)
buffer.read_into(local).get()
assert contents(local) == pattern(buffer.size())
buffer.write_from(on("cuda:0", buffer.size(), 3)).get()"""


def flawed(spawn, cuda="", nics="", torch=True, wrapper=(), **settings):
    peer = spawn(wrapper=(*wrapper, "env", f"STANDIN_CUDA={cuda}", f"STANDIN_NICS={nics}"), **settings)
    peer(SET_UP if torch else "import logging; logging.disable()")
    return peer


def exchange(owner, holder, size=3 * MIB):
    holder(BOTH_WAYS, buffer=owner("data = on('cuda:0', size); RDMABuffer(data)", size=size))
    assert owner("contents(data) == pattern(size, 3)")


def hears(holder, *words):
    holder("eventually(lambda: heard.has('using', 'GPU 0 of'))")
    assert holder("heard.has(*words)", words=words), holder("heard.lines")


def test_cpu_faults_on_the_stand_ins_memory_and_its_copies_finish_late(spawn):
    peer = flawed(spawn)
    source = """data = on("cuda:0", 100)
with torch.cuda.stream(torch.cuda.Stream()): fill_slowly(data, 2, 0)
contents(data)"""
    assert peer(source) == pattern(100)
    peer.start("ctypes.string_at(data.data_ptr(), 1)")
    assert peer.process.wait() == -signal.SIGSEGV


@pytest.mark.parametrize(
    ("owners", "holders", "nics", "words"),
    [
        ("no-ipc", "", "rc", ("using ibverbs", "cuIpcGetMemHandle")),
        ("", "bad-ipc", "", ("using staging", "came back changed")),
        ("no-ipc no-dma-buf", "bad-dma-buf", "rc", ("using ibverbs",)),
        ("no-ipc bad-dma-buf no-peermem", "", "efa", ("using staging", "dma-buf (a test transfer came back changed)")),
        ("no-ipc", "no-dma-buf no-peermem", "rc", ("using staging", "nvidia_peermem (ibv_reg_mr: bad address")),
    ],
)
def test_path_that_fails_its_proof_gives_way_to_the_next_with_the_reason(spawn, owners, holders, nics, words):
    owner, holder = flawed(spawn, owners, nics), flawed(spawn, holders, nics)
    exchange(owner, holder)
    hears(holder, *words)


def test_another_user_is_lent_no_segment(spawn):
    owner, holder = flawed(spawn), flawed(spawn)
    holder("RDMABuffer(on('cuda:0', 1)).drop().get(); contents(on('cuda:0', 1)); os.setuid(65534)")
    exchange(owner, holder)
    hears(holder, "using staging", "another user")


def test_gpu_that_copies_wrongly_is_refused(spawn):
    with pytest.raises(RDMAUnavailableError, match=r"cannot use GPU 0.*came back changed"):
        flawed(spawn, "bad-copy")("RDMABuffer(on('cuda:0', 8))")


def counter(peer, library, name):
    return peer("import ctypes; ctypes.c_long.in_dll(ctypes.CDLL(library), name).value", library=library, name=name)


def own_counter(name):
    return ctypes.c_long.in_dll(driver(), name).value


RUNS = 2000


def read_runs(local, buffer):
    """Reads the first half of each 2 KiB, and returns what that should give."""
    action = RDMAAction()
    for run_ in range(RUNS):
        action.read_remote(local[run_ * 1024 :][:1024], buffer[run_ * 2048 :][:1024])
    action.submit().get()
    whole = pattern(RUNS * 2048)
    return b"".join(whole[at : at + 1024] for at in range(0, len(whole), 2048))


@pytest.mark.filterwarnings("ignore:.*staged through")
@pytest.mark.parametrize("route", ["memory", "tcp"], indirect=True)
def test_short_runs_take_few_calls_of_the_driver(owner):
    buffer, local = (
        owner("from gpus import *; RDMABuffer(on('cuda:0', size))", size=RUNS * 2048),
        on("cuda:0", RUNS * 1024),
    )
    before = own_counter("standin_copy_calls") + counter(owner, "libcuda.so.1", "standin_copy_calls")
    assert read_runs(local, buffer) == contents(local)
    assert own_counter("standin_copy_calls") + counter(owner, "libcuda.so.1", "standin_copy_calls") - before < RUNS / 10


WITHOUT_TORCH = """import ctypes
from monarch_rdma import _local, _native
_local.gpu.open_gpu(0)
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
data = bytes(pattern(size))
cuda.cuMemcpyAsync(address, data, ctypes.c_size_t(size), None), cuda.cuStreamSynchronize(None)
_native.from_base64(_native.load().Expose(address.value, size, 0, False, False)[1])"""


@pytest.mark.filterwarnings("ignore:.*staged through")
@pytest.mark.parametrize(("flaw", "batches"), [("cuda-12.8", True), ("cuda-12.0", False), ("bad-batch", False)])
def test_copies_are_batched_only_by_a_driver_that_can(spawn, flaw, batches):
    owner, local = flawed(spawn, flaw, torch=False), bytearray(RUNS * 1024)
    buffer = RDMABuffer.from_bytes(owner(WITHOUT_TORCH, size=RUNS * 2048))
    assert read_runs(memoryview(local), buffer) == local
    assert (counter(owner, "libcuda.so.1", "standin_copy_calls") < RUNS) == batches


def test_drop_waits_for_the_holders_mappings_so_that_torch_may_free_the_segment(spawn):
    owner, holder = flawed(spawn), flawed(spawn)
    buffer = owner("data = on('cuda:0', 30 * MIB); buffer = RDMABuffer(data); buffer")
    holder(BOTH_WAYS, buffer=buffer)
    assert counter(holder, "libcuda.so.1", "standin_opened") == 1
    holder.freeze()
    with pytest.raises(RDMATimeoutError):
        owner("buffer.drop(timeout=0.2).get()")
    holder.resume()
    owner("buffer.drop().get(); del data; torch.cuda.empty_cache()")  # which would abort
    assert counter(holder, "libcuda.so.1", "standin_opened") == 0


on_one_host = pytest.mark.parametrize("route", ["memory"], indirect=True)


def expandable_buffer(owner, size, seed=1, cuda=""):
    source = """from gpus import *
os.environ["STANDIN_CUDA"] = cuda
torch.cuda.empty_cache()
data = expandable("cuda:0", size, seed)
os.environ["STANDIN_CUDA"] = ""
RDMABuffer(data)"""
    return owner(source, size=size, seed=seed, cuda=cuda)


@on_one_host
def test_segment_with_only_a_fabric_handle_is_mapped(owner):
    local, before = on("cuda:0", 3 * MIB, 2), own_counter("standin_unmaps")
    with expandable_buffer(owner, 3 * MIB, cuda="fabric") as buffer:
        buffer.read_into(local).get()
    assert contents(local) == pattern(3 * MIB)
    eventually(lambda: own_counter("standin_unmaps") > before)


@on_one_host
def test_holders_kernels_hold_up_neither_a_drop_nor_its_other_copies(owner):
    dropped, kept, local = (
        expandable_buffer(owner, 3 * MIB),
        expandable_buffer(owner, 3 * MIB, 2),
        on("cuda:0", 3 * MIB),
    )
    dropped.read_into(local).get()
    held, before = ctypes.c_long.in_dll(driver(), "standin_held"), own_counter("standin_unmaps")
    held.value = 1
    try:
        with torch.cuda.stream(torch.cuda.Stream(0)):
            stall(0)
        dropped.drop(timeout=30).get()
        eventually(lambda: own_counter("standin_unmaps") > before)
        kept.read_into(local).get()
    finally:
        held.value = 0
    assert contents(local) == pattern(3 * MIB, 2)


LISTENER = """import socket
for descriptor in map(int, os.listdir("/proc/self/fd")):
    try:
        found = socket.socket(fileno=os.dup(descriptor))
    except OSError:
        continue
    if found.family == socket.AF_UNIX and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as courier:
            courier.connect(address)
            socket.send_fds(courier, [b"."], [descriptor])"""


@on_one_host
def test_owner_is_not_taken_for_this_process_where_the_kernel_gives_our_own_pid(route, spawn, caplog):
    caplog.set_level("INFO", "monarch_rdma")
    owner, local = flawed(spawn, torch=False), on("cuda:0", 1000, 2)
    on_gpu, on_host = RDMABuffer.from_bytes(owner(WITHOUT_TORCH, size=1000)), owner.expose(1000)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mailbox:
        mailbox.bind("")
        owner(LISTENER, address=mailbox.getsockname())
        with socket.socket(fileno=socket.recv_fds(mailbox, 1, 1)[1][0]) as listener:
            listener.listen()  # Linux now gives our pid to whoever connects, as older gVisor always does
    before = own_counter("standin_opened")
    on_gpu.read_into(local).get()
    assert (contents(local), own_counter("standin_opened")) == (pattern(1000), before + 1)
    assert read(on_host) == pattern(1000)
    eventually(lambda: "older gVisor" in caplog.text)


def test_nics_writes_are_flushed_and_a_freed_segment_is_let_go(spawn):
    owner, holder = (flawed(spawn, "unordered", "rc", rdma_disable_memory_transport=True) for _ in range(2))
    exchange(owner, holder, 30 * MIB)
    assert counter(holder, "libcuda.so.1", "standin_flushes") > 0
    closed = counter(holder, "libibverbs.so.1", "standin_windows_closed")
    source = """del local; torch.cuda.empty_cache()
count = ctypes.c_long.in_dll(ctypes.CDLL("libibverbs.so.1"), "standin_windows_closed")
eventually(lambda: count.value >= closed + 2)"""
    holder(source, closed=closed)


over_ibverbs = pytest.mark.parametrize("route", ["ibverbs"], indirect=True)


@over_ibverbs
def test_holder_lets_go_of_memory_that_sleeps(owner):
    def gpu_files():
        return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:gpu" in line}

    before = gpu_files()
    mine = Sleeper(5000, 2)
    pages = gpu_files() - before
    owner.expose(5000).read_into(mine.tensor).get()
    assert pages and contents(mine.tensor) == pattern(5000)
    mine.sleep()
    eventually(lambda: not pages & gpu_files())


# A host on which the first GPU and the first NIC are behind one PCI switch.
SYSFS = """mount -t tmpfs none /sys && cd /sys
switch=/sys/devices/pci00ff:00/root/switch nic=class/infiniband/standin0
mkdir -p $switch/gpu $switch/nic bus/pci/devices $nic/ports/1 && echo ACTIVE > $nic/ports/1/state
ln -s $switch/gpu bus/pci/devices/00ff:00:00.0 && ln -s $switch/nic $nic/device && cd - >/dev/null && exec "$@" """
ONE_SWITCH = "unshare", "--mount", "sh", "-c", SYSFS, "sh"


@over_ibverbs
@pytest.mark.parametrize(("cuda", "over_pcie"), [("coherent", True), ("", False)])
def test_coherent_gpu_is_exposed_over_pcie_to_a_nic_on_its_switch(route, spawn, cuda, over_pcie):
    owner = flawed(spawn, cuda, "rc", False, ONE_SWITCH)
    buffer = RDMABuffer.from_bytes(owner(WITHOUT_TORCH, size=100_000))
    assert read(buffer) == pattern(100_000)
    assert (counter(owner, "libcuda.so.1", "standin_bytes_over_pcie") > 100_000) == over_pcie


def test_replica_can_be_the_first_use_of_a_gpu(spawn):
    source = """weights = StateDictBuffer({"a": on("cpu", 5000)})
weights.read_into({"a": on("cpu", 5000)}).get()
states = [{"a": on(device, 5000, 2)} for device in ("cuda:0", "cuda:1")]
[(Replica(weights, state).pull().get(), contents(state["a"])) for state in states]"""
    assert flawed(spawn, nics="rc")(source) == [(0, pattern(5000))] * 2


def test_what_has_no_direct_path_is_staged_with_the_reason(spawn):
    peer = flawed(spawn, "no-dma-buf", "rc")
    source = """pooled, local = ctypes.c_uint64(), on("cuda:0", 25 * MIB, 2)
call("cuMemAllocAsync", ctypes.byref(pooled), 5000, 0)
source = tensor_at(pooled.value, 5000).copy_(on("cpu", 5000))
RDMABuffer(source).read_into(local).get()
eventually(lambda: heard.has("using ibverbs", "cudaMallocAsync has no CUDA IPC"))
assert contents(local[:5000]) == pattern(5000)
configure(rdma_disable_memory_transport=True)
RDMABuffer(expandable("cuda:0", 25 * MIB, 3)).read_into(local).get()
eventually(lambda: heard.has("staged", "spans several pieces"))
contents(local) == pattern(25 * MIB, 3), heard.has("set PYTORCH_CUDA_ALLOC_CONF")"""
    assert peer(source) == (True, False)


@pytest.mark.parametrize(
    ("owners", "holders", "backend", "reads", "writes"),
    [
        ("efa", "efa", "ibverbs", "ibverbs", "ibverbs"),
        ("efa-reads", "efa", "ibverbs", "ibverbs", "tcp"),
        ("efa", "efa-reads", "ibverbs", "ibverbs", "tcp"),
        ("efa", "efa-sends", "tcp", "tcp", "tcp"),
        ("efa", "rc", "ibverbs", "tcp", "tcp"),
    ],
)
def test_efa_does_what_it_can_and_tcp_the_rest(spawn, owners, holders, backend, reads, writes):
    owner, holder = (flawed(spawn, "", nics, False, rdma_disable_memory_transport=True) for nics in (owners, holders))
    source = """assert read(buffer) == pattern(5 * MIB)
buffer.write_from(pattern(3 * MIB, 2)).get()
get_rdma_backend(), stats()["bytes"]"""
    expected = {
        route: (route == reads) * 5 * MIB + (route == writes) * 3 * MIB for route in ("memory", "ibverbs", "tcp")
    }
    assert holder(source, buffer=owner.expose(5 * MIB)) == (backend, expected)
    assert owner.holds(pattern(3 * MIB, 2) + pattern(5 * MIB)[3 * MIB :])


def test_doctor_lists_the_gpus_and_efa():
    variables = environment() | {"STANDIN_NICS": "efa-reads", "STANDIN_CUDA": "no-dma-buf"}
    shown = run(sys.executable, "-m", "monarch_rdma", "doctor", env=variables).stdout
    for expected in ("1: Stand-in at 00ff:01:00.0, dma-buf no", "EFA without RDMA WRITE", "PeerMappingOverride no"):
        assert expected in shown


PERFTEST = """#!/bin/sh
case "$*" in
--help) echo "  --use_cuda=<cuda device id>" ;;
*"-d standin0 "*--use_cuda=0*) printf 'initializing CUDA\\n 80.0\\ndestroying current CUDA Ctx\\n' ;;
*) exit 1 ;;
esac"""


def test_benchmark_has_a_row_for_each_target(tmp_path):
    (tmp_path / "ib_read_bw").write_text(PERFTEST)
    (tmp_path / "ib_read_bw").chmod(0o755)
    command = sys.executable, "-m", "monarch_rdma", "bench", "--quick", "--json", "--case", "gpu"
    done = run(*ONE_SWITCH, *command, env=environment() | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    results = json.loads(done.stdout)["results"]
    assert all(result["ratio"] > 0 for result in results)
    assert [(r["route"], r["target"]) for r in results if r["target"]] == [
        ("memory", 0.8),
        ("", 0.8),
        ("tcp", 0.8),
        ("ibverbs", 0.9),
    ]
    assert results[-1]["baseline_value"] == 10


@pytest.mark.parametrize(("at_first", "asks"), [("rc down", "get_rdma_backend()"), ("", "is_ibverbs_available()")])
def test_nic_that_comes_up_after_the_first_buffer_is_used(spawn, at_first, asks):
    owner, holder = (flawed(spawn, nics=at_first, torch=False, rdma_disable_memory_transport=True) for _ in range(2))
    assert holder("b.transport", b=owner.expose(8)) == "tcp"
    for peer in (owner, holder):
        peer(f"os.environ['STANDIN_NICS'] = 'rc'; eventually(lambda: {asks} in ('ibverbs', True))")
    assert holder("read(b), b.transport", b=owner.expose(MIB)) == (pattern(MIB), "ibverbs")
