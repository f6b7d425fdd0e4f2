"""The ways of real fabrics, as the stand-in for libibverbs has them. Its source lists the quirks."""

import json
import sys

import pytest

from monarch_rdma import RDMAUnavailableError
from support import MIB, environment, pattern, run

SIZE = MIB // 2


@pytest.fixture
def start(spawn):
    """Starts a peer that has only ibverbs, unless it allows TCP. Names in capitals are variables."""

    def start(quirks="", nics="rc", **settings):
        variables = [f"{name}={settings.pop(name)}" for name in list(settings) if name.isupper()]
        wrapper = ("env", f"STANDIN_NICS={nics}", f"STANDIN_QUIRKS={quirks}", *variables)
        peer = spawn("ibverbs", wrapper=wrapper, rdma_allow_tcp_fallback=None)
        source = "from fabrics import *; listen(); configure(**{'rdma_allow_tcp_fallback': False} | settings)"
        peer(source, settings=settings)
        return peer

    return start


def exchange(owner, holder, size=SIZE):
    """The two may be one process, which saves starting another."""
    holder("both_ways(buffer)", buffer=owner.expose(size))


def test_virtual_function_gets_a_global_route_header(start):
    peer = start("infiniband grh")
    exchange(peer, peer)


def test_payload_keeps_to_the_class_and_level_that_either_side_sets(start):
    quirks = "class=106 level=3"
    plain, tuned = start(quirks), start(quirks, NCCL_IB_TC="0x6a", NCCL_IB_SL=5, rdma_service_level=3)
    exchange(plain, tuned)
    exchange(tuned, plain)
    plain("hear('INFO the ibverbs rails', 'standin1 to standin1 in traffic class 106 at service level 3')")
    with pytest.raises(RDMAUnavailableError, match="does not answer"):
        exchange(plain, plain)


def test_partition_is_one_that_both_are_in_with_a_full_member(start):
    owner = start("infiniband key0=0x7fff key1=0x8001 key2=0x8002")
    holder = start("infiniband key0=0x7fff key1=0x8002 key2=0x8003", rdma_partition_key=0x8003)
    with pytest.raises(RDMAUnavailableError, match="0x8003 here and 0x8001 at the owner"):
        exchange(owner, holder)
    holder("configure(rdma_partition_key='0x8004')")
    with pytest.raises(RDMAUnavailableError, match=r"not in partition 0x8004 \(rdma_partition_key\)"):
        exchange(owner, holder)
    holder("configure(rdma_partition_key=None)")
    exchange(owner, holder)


def test_gid_is_one_that_this_process_can_send_from_in_the_subnet(start):
    owner, holder = start("pods"), start("pods", NCCL_IB_ADDR_RANGE="10.2.0.0/16", rdma_gid_subnet="10.9.0.0/16")
    with pytest.raises(RDMAUnavailableError, match=r"no GID in 10\.9\.0\.0/16"):
        exchange(owner, holder)
    holder("configure(rdma_gid_subnet=None)")
    exchange(owner, holder)
    assert [peer("count('gid_index')") for peer in (owner, holder)] == [1, 2]


def test_requests_outlast_congestion(start):
    owner = holder = start("congested=10")
    exchange(owner, holder)
    holder("configure(rdma_qp_retry_timeout='2s', rdma_allow_tcp_fallback=True)")
    exchange(owner, holder)
    holder("hear('WARNING using tcp', '2 tries ended with: the other device does not answer')")


def test_fast_port_gets_several_queue_pairs_that_share_their_registrations(start):
    owner, holder = start("ndr"), start("ndr", rdma_max_nics_per_buffer=1)
    source = "before = count('used_queue_pairs'); both_ways(buffer); count('used_queue_pairs') - before"
    assert holder(source, buffer=owner.expose(MIB)) == 2
    assert owner("count('regions')") == 2 + 1  # a page for each, and the buffer
    holder("configure(rdma_qps_per_peer=4)")
    assert holder(source) == 4
    holder("configure(rdma_max_nics_per_buffer=None, rdma_min_stripe_size_kb=1024)")
    assert holder(source) == 1


def test_nics_are_chosen_by_nccls_list_unless_we_have_one(start):
    owner = holder = start(NCCL_IB_HCA="^standin0")
    exchange(owner, holder)
    holder("hear('are standin1 to standin1'); configure(rdma_ibverbs_nics=['standin0:1', 'mlx5'])")
    exchange(owner, holder)
    holder("hear('are standin0 to standin0')")
    with pytest.raises(ValueError, match="rdma_ibverbs_nics leaves none of this host's NICs, which are standin0, "):
        holder("configure(rdma_ibverbs_nics='=standin')")


def test_efa_is_not_governed_by_nccls_variables_for_infiniband(start):
    holder = start(nics="efa", NCCL_IB_HCA="mlx5", NCCL_IB_GID_INDEX=3, NCCL_IB_QPS_PER_CONNECTION=4, NCCL_IB_SL="x")
    exchange(holder, holder)
    assert holder("count('queue_pairs')") == 4  # two NICs, and both ends
    holder("hear('WARNING NCCL_IB_SL=x is not followed')")


def test_doctor_says_what_it_makes_of_nccls_variables():
    variables = environment(rdma_service_level=1) | {"STANDIN_QUIRKS": "infiniband key1=0x8001"}
    variables |= {"NCCL_IB_HCA": "=standin1", "NCCL_IB_SL": "2", "NCCL_IB_PKEY": "1", "NCCL_IB_GID_INDEX": "3"}
    report = json.loads(run(sys.executable, "-m", "monarch_rdma", "doctor", "--json", env=variables).stdout)
    assert report["nccl"][:2] == [
        "NCCL_IB_HCA==standin1 is followed, since rdma_ibverbs_nics is not set",
        "NCCL_IB_SL=2 is not followed, since a setting of ours decides that",
    ]
    assert [line.rpartition("partition key ")[2] for line in report["ibverbs"]] == [
        "0x8001; left out by NCCL_IB_HCA",
        "0x8001",
    ]
    assert report["peers"][1]["route"] == "ibverbs"


def test_idle_queue_pairs_go_on_both_sides_and_come_back(start):
    peer = start(nics="efa", rdma_qp_idle_timeout="10ms")
    exchange(peer, peer, 8)
    peer("eventually(lambda: count('queue_pairs') == 0); both_ways(buffer)")


def test_holder_with_more_owners_than_queue_pairs_gives_up_the_idle_ones(start):
    holder = start("qps=1", "efa", rdma_qp_idle_timeout=0)
    for owner in [start(nics="efa"), start(nics="efa")] * 2:
        exchange(owner, holder)


def test_both_sides_register_many_buffers_with_all_nics_at_once(start):
    owner, holder = start("together=4"), start("together=4")
    source = """action, local = RDMAAction(), [bytearray(MIB) for _ in buffers]
for each, buffer in zip(local, buffers): action.read_remote(each, buffer)
action.submit().get()
assert local == [pattern(MIB)] * 2"""
    holder(source, buffers=[owner.expose(MIB) for _ in range(2)])
    assert [peer("count('together')") for peer in (owner, holder)] == [1, 1]


def test_buffer_registered_early_needs_no_more_for_its_first_transfer(start):
    owner, holder = start(rdma_register_early=True), start()
    buffer = owner.expose(MIB)
    owner("eventually(lambda: count('regions') == 2)")
    holder("both_ways(buffer)", buffer=buffer)
    assert owner("count('regions')") == 2 + 2  # and a page for each rail
    assert owner("buffer.drop().get(); count('regions')") == 2


def test_memory_longer_than_a_region_moves_by_windows(start):
    owner = holder = start(f"region={2 * MIB}")
    source = """local = bytearray(len(want) + 7)
action = RDMAAction().read_remote(memoryview(local)[7:], buffer[5:])
action.submit().get()
assert local[7:] == want"""
    buffer = owner.expose(3 * MIB)
    holder(source, buffer=buffer, want=pattern(3 * MIB)[5:])
    holder("both_ways(buffer); buffer[2 * MIB :].write_from(b'').get()")


def test_model_larger_than_one_efa_maps_is_shared_out_among_them(start):
    owner, holder = (start(f"region={4 * MIB}", "efa") for _ in range(2))
    source = """action, local = RDMAAction(), [bytearray(MIB) for _ in buffers]
for each, buffer in zip(local, buffers): action.read_remote(each, buffer)
for _ in range(2): action.submit().get()
assert local == [pattern(MIB, seed) for seed in range(6)]"""
    holder(source, buffers=[owner.expose(MIB, seed) for seed in range(6)])


def test_memory_that_one_nic_refuses_takes_the_other(start):
    owner, holder = start(f"region={3 * MIB}", "efa", rdma_ibverbs_nics="standin0"), start(nics="efa")
    exchange(owner, holder, 2 * MIB)  # which fills that NIC
    owner("configure(rdma_ibverbs_nics=None)")
    holder("configure(rdma_qp_idle_timeout=0)")  # so that it connects again
    exchange(owner, holder, 2 * MIB)


def test_peer_that_is_slow_to_resolve_is_tried_again(start):
    peer = start("unresolved=1", rdma_ibverbs_target="nic:standin0")
    exchange(peer, peer)


def test_rail_that_failed_the_first_dial_is_named_and_taken_back(start):
    owner = holder = start("dead=2")
    exchange(owner, holder)
    holder("hear('WARNING', 'are standin0 to standin0; but not standin1 to standin1: the other device does not')")
    owner("quirks('')")
    holder("eventually(lambda: both_ways(buffer) or 'standin0, standin1 to standin1' in lines[-1])")


def test_slow_probe_is_waited_for_without_a_fallback_and_soon_tried_again_with_one(start):
    owner = start(nics="efa", rdma_allow_tcp_fallback=True, rdma_ibverbs_nics="standin0")
    patient, hasty = (start("stalled", "efa", rdma_ibverbs_nics="standin0") for _ in range(2))
    buffer = owner.expose(8)
    patient("future = buffer.read_into(bytearray(8)); eventually(lambda: count('stalled'))", buffer=buffer)
    assert hasty("configure(rdma_allow_tcp_fallback=True); read(buffer); by_tcp()", buffer=buffer) == 8
    for holder in (patient, hasty):
        holder("quirks('')")
    patient("future.get()")
    hasty("eventually(lambda: buffer.transport == 'ibverbs')")


def test_small_writes_on_efa_do_not_wait_for_each_others_flushes(start):
    owner = holder = start(nics="efa")
    exchange(owner, holder, 8)
    source = """quirks("stalled")
futures = [buffer[at : at + 1].write_from(bytes([at])) for at in range(8)]
eventually(lambda: count("stalled") == 8)
assert not any(future.done() for future in futures)
quirks("")
for future in futures: future.get()"""
    holder(source)
    assert owner.holds(bytes(range(8)))


def test_port_that_goes_down_is_logged_and_left_at_once_on_either_side(start):
    owner, holder = start(), start()
    exchange(owner, holder)
    for peer, number in ((owner, 1), (holder, 2)):
        source = "quirks(f'off={number}'); library().standin_raise(number, PORT_ERROR)"
        peer(source + "; hear(f'WARNING port 1 of standin{number - 1} reports: port error')", number=number)
        holder("eventually(lambda: count('queue_pairs') == 0)")
        peer("quirks('off=1')")
        holder("both_ways(buffer)")


def test_probe_tries_an_iova_as_high_as_a_buffers(start):
    owner = holder = start("iova48")
    with pytest.raises(RDMAUnavailableError, match="remote access error"):
        holder("buffer.transport", buffer=owner.expose(8))


def test_pages_are_kept_from_children_though_the_library_is_too_late_to(start):
    owner, holder = start("late"), start()
    source = """memory = mmap.mmap(-1, 3 * mmap.PAGESIZE)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
kept = lambda: [kept_from_children(address + page * mmap.PAGESIZE) for page in range(3)]
buffers = [RDMABuffer(memoryview(memory)[page * mmap.PAGESIZE :][: mmap.PAGESIZE + 1]) for page in range(2)]
buffers"""
    holder("for buffer in buffers: read(buffer)", buffers=owner(source))
    assert owner("kept()") == [True, True, True]
    assert owner("buffers[0].drop().get(); kept()") == [False, True, True]
    assert owner("buffers[1].drop().get(); kept()") == [False, False, False]


def test_memory_is_paged_on_demand_where_that_works_and_pinned_elsewhere(start):
    able, unable = start("odp", rdma_host_odp=True), start(rdma_host_odp=True)
    exchange(able, unable)
    assert able("count('on_demand')") == 2 + 2  # the proof and the buffer, on each NIC
    unable("hear('WARNING standin0 cannot page on demand', 'not supported')")
