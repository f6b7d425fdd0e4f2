"""The cache of local registrations, on the devices of the emulated guest."""

import gc
import subprocess
import weakref

import numpy
import pytest
import torch

import monarch_rdma
from monarch_rdma import RDMAAction, _native
from support import MIB, pattern, run_script

SIZE = MIB // 4


def registrations():
    return _native.load().Registrations()


def regions(size):
    return subprocess.check_output(["rdma", "resource", "show", "mr"]).count(b" mrlen %d " % size)


def test_backend_is_ibverbs_and_nothing_warns():
    source = """import monarch_rdma as m
print(m.is_ibverbs_available(), m.RDMABuffer(bytearray(1)).backend)
m.configure(rdma_disable_ibverbs=True)
print(m.is_ibverbs_available(), m.get_rdma_backend())"""
    done = run_script(source, prelude="")
    assert (done.stdout, done.stderr) == ("True ibverbs\nTrue tcp\n", "")


def test_debug_prints_each_devices_attributes():
    shown = run_script("get_rdma_backend()", debug_rdma="yes").stderr
    for expected in ("rxe0: firmware", "rxe1: firmware", "MTU 4096", "GID[1] ::ffff:192.0.2.2"):
        assert expected in shown


@pytest.mark.parametrize("library", [torch, numpy])
def test_views_register_once_and_the_cache_keeps_nothing_alive(owner, library):
    buffer, local = owner.expose(1000), library.zeros(10_000, dtype=library.uint8)
    buffer.read_into(bytearray(1000)).get()
    before, held = registrations(), regions(10_000)
    for at in range(0, 10_000, 1000):
        buffer.read_into(local[at : at + 1000]).get()
        buffer.write_from(local[at : at + 1000]).get()
    RDMAAction().read_remote(local[:1000], buffer).submit().get()
    assert bytes(local.tolist()) == pattern(1000) * 10
    assert (registrations(), regions(10_000)) == (before + 1, held + 1)

    alive = weakref.ref(local.untyped_storage() if library is torch else local)
    del local
    assert (alive(), regions(10_000)) == (None, held)


def contents(tensor):
    return bytes(tensor.clone().numpy())  # numpy() would forbid resizing the tensor itself


def test_new_pages_at_a_recycled_address_get_the_bytes(owner):
    buffer, addresses = owner.expose(SIZE), set()
    for _ in range(6):
        tensor = torch.zeros(40 * MIB, dtype=torch.uint8)  # too large for malloc to keep
        addresses.add(tensor.data_ptr())
        buffer.read_into(tensor[:SIZE]).get()
        assert contents(tensor[:SIZE]) == pattern(SIZE)
        del tensor
        gc.collect()
    assert len(addresses) < 6, "no address was recycled"


def test_storage_resized_to_nothing_and_back_gets_the_bytes(owner):
    buffer, tensor = owner.expose(SIZE), torch.zeros(40 * MIB, dtype=torch.uint8)
    action, addresses = RDMAAction().read_remote(tensor[:SIZE], buffer), set()
    for _ in range(4):
        addresses.add(tensor.data_ptr())
        action.submit().get()
        buffer.read_into(tensor[SIZE : 2 * SIZE]).get()
        assert contents(tensor[: 2 * SIZE]) == pattern(SIZE) * 2
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(40 * MIB)
    assert len(addresses) < 4, "no address was recycled"


def test_tensor_moved_to_shared_memory_gets_the_bytes(owner):
    tensor = torch.zeros(SIZE, dtype=torch.uint8)
    for seed in (1, 2):
        owner.expose(SIZE, seed).read_into(tensor).get()
        assert contents(tensor) == pattern(SIZE, seed)
        tensor.share_memory_()


def test_ibverbs_settings_are_accepted(owner):
    settings = {"rdma_qp_init_timeout": "20s", "rdma_cq_busy_poll_window": 0, "rdma_ibverbs_target": "cpu:0"}
    with monarch_rdma.configured(**settings, rdma_max_nics_per_buffer=1, rdma_gid_index=1):
        assert owner.expose(8).transport == "ibverbs"
