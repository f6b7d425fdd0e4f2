"""An outcome is true: a drop that succeeds has revoked, and what has failed or died sends no more."""

import time

import pytest

from monarch_rdma import PeerUnreachableError, RDMAAction, RDMATimeoutError
from support import pattern

pytestmark = pytest.mark.host_only

ICMP = {
    "ip": [f"icmp {kind}" for kind in ("port-unreachable", "net-unreachable", "prot-unreachable", "admin-prohibited")],
    "ip6": [f"icmpv6 {kind}" for kind in ("port-unreachable", "no-route", "addr-unreachable", "admin-prohibited")],
}
ADDRESSES = {"ip": ("198.51.100.1/24", "198.51.100.2/24"), "ip6": ("2001:db8::1/64", "2001:db8::2/64")}


@pytest.fixture
def on(spawn):
    return lambda host, **settings: spawn(wrapper=host.wrapper, **{"rdma_host": None} | settings)


def reject(host, match, how="icmpx port-unreachable", hook="input"):
    host.run("nft flush ruleset; sysctl -q net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratelimit=0")
    host.filter(f"{match} meta l4proto tcp reject with {how}", hook)


def try_drop(holder, buffer, timeout):
    return holder("b.drop(timeout=timeout).exception()", b=buffer, timeout=timeout)


@pytest.mark.parametrize(("family", "encrypt"), [("ip", False), ("ip6", True)])
def test_drop_fails_behind_a_firewall_and_succeeds_once_the_owner_is_gone(new_host, on, family, encrypt):
    near, far = new_host(), new_host()
    near.wire(far, "eth0", *ADDRESSES[family])
    acquainted, stranger, owner = on(near), on(near), on(far, rdma_encrypt=encrypt)
    buffer = owner.expose(8)
    assert acquainted("read(b)", b=buffer) == pattern(8)
    rules = [(far, 'iifname "eth0"', how, "input") for how in ICMP[family]]
    for rule in [*rules, (near, 'oifname "eth0"', ICMP[family][0], "output")]:
        reject(*rule)
        first_contact = try_drop(stranger, buffer, 30)
        assert isinstance(first_contact, PeerUnreachableError), rule
        assert "turned the connection away" in str(first_contact)
        assert isinstance(try_drop(acquainted, buffer, 0.2), RDMATimeoutError), rule
    assert owner("stats()['buffers']") == 1

    owner.kill()
    for host in (near, far):
        host.run("nft flush ruleset")
    assert try_drop(acquainted, buffer, 30) is try_drop(stranger, buffer, 30) is None


def test_reset_at_one_address_proves_nothing_while_another_is_rejected(two_hosts, new_host, on):
    (near, far), other = two_hosts, new_host()
    far.run("ip link add br0 type bridge; ip address add 192.0.2.2/24 dev br0; ip link set br0 up")
    near.wire(other, "lan", "192.0.2.1/24", "192.0.2.2/24")  # the same private address, on an unrelated host
    reject(far, 'iifname "eth0"', "icmp net-unreachable")
    error = try_drop(on(near), on(far).expose(8), 30)
    assert isinstance(error, PeerUnreachableError)
    assert "refused the connection" in str(error)


def test_missing_unix_socket_proves_nothing_about_an_owner_on_a_cloned_machine(two_hosts, spawn):
    # Without /proc, two namespaces with one host name look like one site, as clones do.
    no_proc = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc; exec "$@"', "sh"]
    holder, owner = (spawn(wrapper=host.wrapper + no_proc, rdma_host=None) for host in two_hosts)
    reject(two_hosts[1], 'iifname "eth0"')
    error = try_drop(holder, owner.expose(8), 30)
    assert isinstance(error, PeerUnreachableError)
    assert "its unix socket refused" in str(error)


def test_advertised_name_that_leads_back_to_the_holder_proves_nothing(two_hosts, on):
    near, far = two_hosts
    buffer = on(far, rdma_advertise_host="localhost").expose(8)
    assert isinstance(try_drop(on(near), buffer, 30), PeerUnreachableError)


TARGETS = """
import numpy as np
words, mapped, plain = np.zeros(2, "i8"), shared_bytes(8), bytearray(8)
grid = np.zeros((4096, 2), "u1")
[RDMABuffer(words), RDMABuffer(mapped), RDMABuffer(plain), TensorBuffer(grid[:, 0]), RDMASignal()]
"""
CONTENTS = "words.tolist(), bytes(mapped), bytes(plain), int(grid.sum()), signal_.wait(0).get()"


@pytest.mark.parametrize("place", ["another process", "this process"])
def test_submit_that_times_out_before_its_turn_sends_nothing(route, spawn, place):
    holder, frozen = spawn(route), spawn("tcp")
    owner = holder if place == "this process" else spawn(route)
    targets = owner(TARGETS)
    owner("signal_ = targets[-1]", targets=targets)
    holder(
        """
        import numpy as np
        word, shared, contiguous, strided, done = targets
        source, column, got = bytearray(8), np.zeros(4096, "u1"), bytearray(8)
        action = RDMAAction().read_remote(bytearray(8), slow).read_remote(got, word[:8])
        action.fetch_add(word[8:], bytearray(8), 1).fetch_add(shared, bytearray(8), 1)
        action.write_remote(contiguous, source).write_remote(strided, column).signal(done, 1)
        action.submit().get()
        """,
        targets=targets,
        slow=frozen.expose(8),
    )
    frozen.freeze()
    holder("source[:] = b'1' * 8; column[:] = 1; got[:] = b'?' * 8; first = action.submit(timeout=PATIENCE)")
    expected = ([0, 2], (2).to_bytes(8, "little"), b"1" * 8, 4096, 1)
    owner(f"eventually(lambda: ({CONTENTS}) == expected)", expected=expected)
    holder("eventually(lambda: got == bytes(8)); source[:] = b'2' * 8; column[:] = 2; got[:] = b'?' * 8")

    error = holder("action.submit(timeout=0.05).exception()")
    assert isinstance(error, RDMATimeoutError)
    assert [index for index, _ in error.failures] == list(range(6))
    time.sleep(0.2)  # for whatever was sent to land
    assert (owner(CONTENTS), holder("got")) == (expected, b"?" * 8)


@pytest.mark.parametrize("route", ["tcp"], indirect=True)
def test_signal_of_a_submit_that_timed_out_is_not_sent(route, spawn):
    frozen, awake = spawn(route), spawn(route)
    slow, signal = (owner("counter = RDMASignal(); counter") for owner in (frozen, awake))
    action = RDMAAction().signal(slow, 1).signal(signal, 1)
    action.submit().get()
    frozen.freeze()
    first = action.submit()
    assert signal.wait(2).get() == 2
    assert isinstance(action.submit(timeout=0.05).exception(), RDMATimeoutError)
    frozen.resume()
    first.get()
    action.submit().get()
    assert signal.wait(0).get() == 3


WRITES = """
import numpy as np
def start(value, timeout):
    return [
        small.write_from(bytes([value]) * small.size(), timeout=timeout),
        bulk.write_from(bytes([value]) * bulk.size(), timeout=timeout),
        strided.write_from(np.full(4096, value, "u1"), timeout=timeout),
        RDMAAction().fetch_add(word, bytearray(8), value).submit(timeout=timeout),
    ]
[future.get() for future in start(0, PATIENCE)]
"""


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize("end", ["killed", "timed out"])
def test_kernel_of_a_writer_that_has_ended_keeps_nothing_to_send(two_hosts, on, end, encrypt):
    near, far = two_hosts
    writer, owner = on(near), on(far, rdma_encrypt=encrypt)
    handles = owner("""
        import numpy as np
        memory = [np.zeros(size, "u1") for size in (8192, 2 * MIB, 8, (4096, 2))]
        dict(zip(("small", "bulk", "word"), map(RDMABuffer, memory)), strided=TensorBuffer(memory[3][:, 0]))
    """)
    writer(WRITES, **handles)
    # Bytes that this host's sockets have yet to get through. A handshake or a FIN counts as one.
    unsent = """sum(max(int(line.split()[4].split(":")[0], 16) - 1, 0) for line in list(open("/proc/net/tcp"))[1:])"""
    watcher = on(near)
    far.filter('iifname "eth0" meta l4proto tcp drop')
    if end == "killed":
        writer("futures = start(1, PATIENCE)")
        watcher(f"eventually(lambda: {unsent} > 8192)")
        writer.kill()
    else:
        assert writer("{type(future.exception()) for future in start(1, 0.3)}") == {RDMATimeoutError}
    assert watcher(unsent) == 0
    far.run("nft flush ruleset")
    time.sleep(0.5)  # past the first retransmissions
    assert owner("[int(array.sum()) for array in memory]") == [0, 0, 0, 0]
