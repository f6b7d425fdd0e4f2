"""How to start torchrun, Ray and Monarch, which listen on every interface, on a host of the test's own."""

import sys
from importlib.util import find_spec

import pytest

from support import environment

ANYWHERE = environment(rdma_host=None) | {
    "GLOO_SOCKET_IFNAME": "eth0",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# With this, no process outlives the test.
CONTAINED = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable]


def needs(*modules):
    missing = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(missing, reason=f"{', '.join(missing)} is not installed")
