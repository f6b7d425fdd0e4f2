"""Owners and holders on different hosts, with default settings unless a test says otherwise."""

import time

import pytest

from monarch_rdma import PeerUnreachableError
from support import MIB, pattern

pytestmark = pytest.mark.host_only


@pytest.fixture
def on(spawn):
    return lambda host, **settings: spawn(wrapper=host.wrapper, **{"rdma_host": None} | settings)


def exchanges(holder, owner, size=MIB, route="tcp"):
    source = "data = read(b); b.write_from(pattern(b.size(), 2)).get(); b.drop().get(); b.transport, data"
    return holder(source, b=owner.expose(size)) == (route, pattern(size)) and owner.holds(pattern(size, 2))


def test_several_interfaces_the_same_docker0_and_an_address_that_swallows_packets(two_hosts, on):
    near, far = two_hosts
    near.wire(far, "a0", "192.0.2.1/24", "192.0.2.2/24")
    far.filter('iifname "a0" drop')
    for host in two_hosts:
        host.run("ip link add docker0 type bridge; ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up")
    holder, owner = on(near, rdma_port=7000), on(far, rdma_port=7000)
    holder.expose(8)  # so that 172.17.0.1:7000 answers, as the wrong process
    assert exchanges(holder, owner)

    far.filter('iifname "eth0" drop')
    with pytest.raises(PeerUnreachableError) as caught:
        on(near)("b.drop().get()", b=owner.expose(8))
    for tried in ("172.17.0.1:7000 is another process", "192.0.2.2:7000 did not answer", "198.51.100.2:7000"):
        assert tried in str(caught.value)


def test_hostname_that_resolves_to_loopback(two_hosts, on, spawn):
    near, far = two_hosts
    rename = ["unshare", "--uts", "sh", "-c", 'hostname localhost; exec "$@"', "sh"]
    owner = spawn(wrapper=far.wrapper + rename, rdma_host=None)
    assert owner.expose(1).owner.startswith("localhost:")
    assert exchanges(on(near), owner)


@pytest.mark.parametrize("encrypt", [False, True])
def test_ipv6_only(new_host, on, encrypt):
    near, far = new_host(), new_host()
    near.wire(far, "eth0", "2001:db8::1/64", "2001:db8::2/64")
    far.run("ip address del 127.0.0.1/8 dev lo")
    owner = on(far, rdma_encrypt=encrypt)
    assert exchanges(on(near), owner)
    assert exchanges(on(far, rdma_disable_memory_transport=True), owner)


def test_owner_behind_nat(two_hosts, new_host, on):
    (near, router), inside = two_hosts, new_host()
    router.wire(inside, "lan", "192.0.2.1/24", "192.0.2.2/24")
    router.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
    router.filter("tcp dport 8000 dnat ip to 192.0.2.2:7000", "prerouting", "nat", -100)
    router.filter('oifname "eth0" masquerade', "postrouting", "nat", 100)
    inside.run("ip route add 198.51.100.0/24 via 192.0.2.1")
    holder = on(near)
    with pytest.raises(PeerUnreachableError, match="rdma_advertise_host"):
        exchanges(holder, on(inside))
    behind = on(inside, rdma_port=7000, rdma_advertise_host="198.51.100.2:8000")
    assert exchanges(holder, behind)
    assert exchanges(behind, holder)


@pytest.mark.parametrize("outage", [1, 7], ids=["brief", "longer than a connection lasts"])
def test_transfers_resume_when_the_link_comes_back(two_hosts, on, outage):
    near, far = two_hosts
    holder, owner = on(near), on(far)
    source, sink = owner.expose(64 * MIB, 1), owner.expose(64 * MIB, 2)
    holder("got, new = read(source), pattern(sink.size(), 3); got[:] = bytes(len(got))", source=source, sink=sink)
    holder("futures = [source.read_into(got), sink.write_from(new)]")
    near.run("ip link set eth0 down")
    holder("futures.append(source[:8].read_into(small := bytearray(8)))")
    time.sleep(outage)
    near.run("ip link set eth0 up")
    assert holder("[f.get() for f in futures]; got == pattern(len(got)), small") == (True, pattern(8))
    holder("sink.write_from(pattern(sink.size(), 4)).get()")
    time.sleep(0.5)
    assert owner.holds(pattern(64 * MIB, 4))


def test_idle_connection_that_a_firewall_has_forgotten(two_hosts, on):
    near, far = two_hosts
    holder, owner = on(near), on(far)
    assert exchanges(holder, owner, 8)
    # From now on, only connections whose start the firewall has seen may pass.
    far.filter("tcp flags & (syn | ack) == syn ct mark set 1")
    far.filter("meta l4proto tcp ct mark != 1 drop")
    assert exchanges(holder, owner, 8)


def test_killed_owner_on_another_host_is_unreachable_and_its_drop_succeeds(two_hosts, on):
    near, far = two_hosts
    holder, owner = on(near), on(far)
    holder("read(b)", b=owner.expose(8))
    owner.kill()
    with pytest.raises(PeerUnreachableError, match="exited"):
        holder("read(b)")
    holder("b.drop().get()")
    on(near)("b.drop().get()", b=holder("b"))


LISTEN = """
import logging
lines = []
handler = logging.Handler(); handler.emit = lambda record: lines.append(record.getMessage())
logging.getLogger("monarch_rdma").addHandler(handler)
"""


@pytest.mark.parametrize(
    ("wrapper", "first", "reason"),
    [
        (["unshare", "--pid", "--fork", "--kill-child"], "", "another pid namespace"),
        (["unshare", "--user", "--map-root-user"], "", "the kernel refused"),
        ([], "get_rdma_backend(); os.setuid(65534)", "the kernel refused"),
    ],
    ids=["pid namespace", "user namespace", "uid"],
)
def test_holder_fenced_off_on_the_same_host_falls_back_and_says_why(new_host, on, spawn, wrapper, first, reason):
    host = new_host()
    holder = spawn(wrapper=host.wrapper + wrapper)
    holder(LISTEN + first)
    assert exchanges(holder, on(host), route="memory")
    holder("eventually(lambda: lines)")
    (line,) = holder("lines")
    assert reason in line and "by a relay" in line


def test_another_network_namespace_says_why(two_hosts, on):
    holder = on(two_hosts[0])
    holder(LISTEN)
    assert exchanges(holder, on(two_hosts[1]))
    assert "another network namespace" in holder("eventually(lambda: lines); lines[0]")


def test_tiny_dev_shm_and_no_loopback_still_give_the_memory_route(new_host, spawn):
    host = new_host()
    host.run("ip link set lo down")
    tiny = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4k none /dev/shm; exec "$@"', "sh"]
    holder, owner = (spawn(wrapper=host.wrapper + tiny, rdma_host=None) for _ in range(2))
    source = "data = read(b); b.drop().get(); b.transport, data"
    assert holder(source, b=owner.expose(8 * MIB)) == ("memory", pattern(8 * MIB))


def test_new_process_with_the_owners_pid_is_never_written(new_host, spawn):
    # In a pid namespace of its own, a process can choose the next pid. Both owners are forks
    # of one parent, so the buffer's address is valid in each.
    holder = spawn(wrapper=[*new_host().wrapper, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"])
    outcome = holder("""
        import ctypes, socket, subprocess
        data, (ours, theirs) = bytearray(b"original"), socket.socketpair()
        if not (owner := os.fork()):
            handle = RDMABuffer(data).to_bytes()
            theirs.send(handle); theirs.recv(1)
            # A fork that runs no handlers keeps the sockets open, so the holder hears of no death.
            number = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
            if not ctypes.PyDLL(None).syscall(number, signal.SIGCHLD, 0, 0, 0, 0): ctypes.PyDLL(None).sleep(60)
            os._exit(0)
        buffer = RDMABuffer.from_bytes(ours.recv(1000))
        assert (read(buffer), buffer.transport) == (b"original", "memory")
        ours.send(b"."); os.waitpid(owner, 0)
        with open("/proc/sys/kernel/ns_last_pid", "w") as last: last.write(str(owner - 1))
        if not (successor := os.fork()):
            theirs.recv(1); theirs.send(data); os._exit(0)
        error = buffer.write_from(b"mistaken").exception()
        ours.send(b".")
        successor == owner, type(error), ours.recv(100)
    """)
    assert outcome == (True, PeerUnreachableError, b"original")
