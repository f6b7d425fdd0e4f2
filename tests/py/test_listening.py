"""Where an owner listens and what it advertises, as its settings say and as its host changes."""

import re

import pytest

from monarch_rdma import PeerUnreachableError
from support import pattern, run_script

pytestmark = pytest.mark.host_only

INTERFACES = {"eth0": "192.0.2.1", "eth1": "192.0.2.2", "eth10": "192.0.2.3", "ib0": "192.0.2.4"}
INTERFACES |= {"docker0": "192.0.2.5", "docker1": "192.0.2.6"}


@pytest.fixture
def on(spawn):
    return lambda host, **settings: spawn(wrapper=host.wrapper, **{"rdma_host": None} | settings)


def add_interface(host, name, address):
    host.run(f"ip link add {name} type bridge; ip address add {address}/32 dev {name}; ip link set {name} up")


@pytest.fixture
def crowded(new_host):
    host = new_host()
    for name, address in INTERFACES.items():
        add_interface(host, name, address)
    return host


def advertised(buffer):
    return {found.decode() for found in re.findall(rb"192\.0\.2\.\d+(?=:)", buffer.to_bytes())}


# Which of the host's addresses accept a connection, tried while a forked child owns a buffer.
SURVEY = """
import socket
def accepts(address):
    with socket.socket() as s:
        return s.connect_ex((address, 7000)) == 0
ours, theirs = socket.socketpair()
if not (child := os.fork()):
    try:
        configure(rdma_host=value, rdma_port=7000)
        theirs.send(RDMABuffer(bytearray(8)).to_bytes()); theirs.recv(1)
    finally:
        os._exit(0)
theirs.close()
result = ours.recv(4096), {address for address in addresses if accepts(address)}
ours.send(b"."); os.waitpid(child, 0)
RDMABuffer.from_bytes(result[0]), result[1]
"""


def test_what_a_list_leaves_out_is_neither_listened_on_nor_advertised(crowded, on):
    surveyor = on(crowded)
    for value, names in [
        ("eth0,ib0", "eth0 ib0"),
        (" eth0, ib0 ", "eth0 ib0"),
        ("eth0 ib0", "eth0 ib0"),
        (["eth0", "ib0"], "eth0 ib0"),
        ("eth0,bond0", "eth0"),
        ("eth", "eth0 eth1 eth10"),
        ("eth1", "eth1"),
        ("eth1,ib", "eth1 ib0"),
        ("=eth,ib0", "ib0"),
        ("ib0,192.0.2.2,192.0.2.6/31", "ib0 eth1 docker1"),
        ("^docker", "eth0 eth1 eth10 ib0"),
        ("^lo,docker,eth1", "eth0 ib0"),
        ("^=docker0,eth1", "eth0 eth10 ib0 docker1"),
        ("^192.0.2.0/30", "ib0 docker0 docker1"),
    ]:
        buffer, accepting = surveyor(SURVEY, value=value, addresses=list(INTERFACES.values()))
        assert advertised(buffer) == accepting == {INTERFACES[name] for name in names.split()}, value


def test_setting_that_this_host_cannot_honour_is_refused_by_name(crowded, on):
    owner = on(crowded)
    for name, value in [("rdma_host", "=eth"), ("rdma_host", "^lo,eth,ib,docker"), ("rdma_advertise_host", "eth0")]:
        with pytest.raises(ValueError, match=name):
            owner("with configured(**settings): RDMABuffer(bytearray(8))", settings={name: value})


def await_handle(owner, address, present=True):
    """A buffer made once the owner's handles have that address, or no longer have it."""
    source = "eventually(lambda: (text in RDMABuffer(bytearray(1)).to_bytes()) == present)"
    owner(source, text=address.encode(), present=present)
    return owner.expose(8)


@pytest.mark.parametrize(("setting", "cidr"), [(None, "192.0.2.{}/24"), ("^docker", "2001:db8::{}/64")])
def test_interface_that_comes_up_later_is_used(new_host, on, setting, cidr):
    near, far = new_host(), new_host()
    holder, owner = on(near), on(far, rdma_host=setting)
    early = owner.expose(8)
    with pytest.raises(PeerUnreachableError):
        holder("read(b)", b=early)
    add_interface(far, "docker0", "192.0.2.99")
    near.wire(far, "eth0", cidr.format(1), cidr.format(2))
    late = await_handle(owner, cidr.format(2).split("/")[0])
    assert ("192.0.2.99" in advertised(late)) == (setting is None)
    assert holder("read(late), read(early)", late=late, early=early) == (pattern(8), pattern(8))


def test_holder_follows_an_owner_to_its_new_address(new_host, on):
    near, far = new_host(), new_host()
    near.wire(far, "eth0", "192.0.2.1/24", "192.0.2.2/24")
    holder, owner = on(near), on(far, rdma_host="eth0")
    assert holder("read(b)", b=owner.expose(8)) == pattern(8)
    far.run("ip address del 192.0.2.2/24 dev eth0; ip address add 192.0.2.3/24 dev eth0")
    near.run("ip address add 192.0.2.2/32 dev lo")  # so the old address now gives resets
    moved = await_handle(owner, "192.0.2.3")
    assert advertised(moved) == {"192.0.2.3"}
    assert holder("data = read(b); b.drop().get(); data", b=moved) == pattern(8)


def test_handle_made_while_a_link_is_down_keeps_its_address(crowded, on):
    owner = on(crowded, rdma_host="eth1,ib")
    owner.expose(8)
    crowded.run("ip link set ib0 down; ip link delete eth1")
    assert advertised(await_handle(owner, INTERFACES["eth1"], present=False)) == {INTERFACES["ib0"]}  # and not eth10


def test_unknown_variable_warns_once_with_the_nearest():
    source = """
        os.environ["MONARCH_RDMA_ENCRYPTION"] = "1"
        warnings.simplefilter("always")
        get_rdma_backend(), configure(rdma_port=None), in_fork(get_rdma_backend)
    """
    lines = [line for line in run_script(source, rdma_qps_per_cq=1).stderr.splitlines() if "MONARCH_RDMA" in line]
    assert len(lines) == 1
    assert re.search(r"UserWarning: MONARCH_RDMA_ENCRYPTION .* did you mean MONARCH_RDMA_ENCRYPT\?", lines[0])


def test_variable_that_python_has_removed_is_not_obeyed():
    source = "del os.environ['MONARCH_RDMA_PORT']; print(bytes(read(RDMABuffer(bytearray(b'ok')))))"
    assert run_script(source, rdma_port="nonsense").stdout == "b'ok'\n"


def test_address_whose_port_is_taken_is_left_out_with_a_warning(crowded, on):
    owner = on(crowded, rdma_host="eth0,ib0", rdma_port=7000)
    owner("""
        import logging, socket
        lines, handler, taken = [], logging.Handler(), socket.create_server(("192.0.2.4", 7000))
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("monarch_rdma").addHandler(handler)
    """)
    assert advertised(owner.expose(8)) == {INTERFACES["eth0"]}
    assert "cannot listen on 192.0.2.4, port 7000" in owner("eventually(lambda: lines); lines[0]")
