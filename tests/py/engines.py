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

# Arguments for Python that run torchrun. Nearly all of a short job's time goes on importing torch in each rank,
# so the second imports it once and forks them. Each still gets a seed of its own.
TORCHRUN = ["-m", "torch.distributed.run"]
_PRELOAD = """
import os, torch._dynamo, torch.distributed.fsdp, torch.distributed.run, torch.distributed.tensor.parallel
os.register_at_fork(after_in_child=torch.default_generator.seed)
torch.distributed.run.main()
"""
FORKING_TORCHRUN = ["-c", _PRELOAD, "--start-method=fork", "--run-path"]


def needs(*modules):
    missing = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(missing, reason=f"{', '.join(missing)} is not installed")
