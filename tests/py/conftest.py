import logging
import os

import pytest

import monarch_rdma
from hosts import Host
from support import ROUTES, Peer, settings_for

# These need the emulated guest, a GPU, or the stand-ins: scripts/test-ibverbs and scripts/test-gpu run them.
NEEDS = {"test_verbs.py": "RDMA_TEST_GUEST", "test_gpu.py": "RDMA_TEST_GPU", "test_standins.py": "RDMA_TEST_STANDINS"}
NEEDS["test_fabrics.py"] = "RDMA_TEST_STANDINS"
collect_ignore = [name for name, variable in NEEDS.items() if not os.environ.get(variable)]

# pytest goes through all loggers with no lock, and fails if our thread makes this one meanwhile, for its first line.
logging.getLogger("monarch_rdma")


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    monarch_rdma.configure(rdma_host="127.0.0.1")


@pytest.fixture(params=ROUTES)
def route(request):
    with monarch_rdma.configured(**settings_for(request.param)):
        yield request.param


@pytest.fixture
def spawn():
    """Starts peers, which end with the test."""
    peers = []

    def start(*arguments, **options):
        peers.append(Peer(*arguments, **options))
        return peers[-1]

    yield start
    for peer in peers:
        peer.kill()


@pytest.fixture(scope="session")
def _owners():
    owners = {}
    yield owners
    for peer in owners.values():
        peer.kill()


@pytest.fixture
def owner(route, _owners):
    """A peer shared between tests, which has been reached by the route under test. Do not kill it."""
    if route not in _owners:
        _owners[route] = Peer(route)
    assert _owners[route].expose(1).transport == route
    yield _owners[route]
    _owners[route].resume()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("RDMA_TEST_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture
def new_host():
    hosts = []

    def make():
        hosts.append(Host())
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()


@pytest.fixture
def two_hosts(new_host):
    near, far = new_host(), new_host()
    near.wire(far, "eth0", "198.51.100.1/24", "198.51.100.2/24")
    return near, far
