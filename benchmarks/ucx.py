"""UCX's own benchmark, in C. It cannot check the bytes."""

import subprocess
import time

from monarch_rdma._bench.sweep import name_of

from . import network
from .cases import SIZES

ROUTES = {
    "host": {"UCX_TLS": "sm,self"},
    "tcp": {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
    "veth": {"UCX_TLS": "tcp", "UCX_NET_DEVICES": network.DEVICE},
}
CASES = {f"{name_of(size)} {operation}": size for operation in ("read", "write") for size in SIZES}


def seconds(case: str, route: str) -> float:
    """For one transfer at a time. Its writes do not wait for the owner to see them."""
    size, port = CASES[case], 13337 + list(CASES).index(case)
    count, test = min(max((1 << 29) // size, 3), 5000), "ucp_get" if case.endswith("read") else "ucp_put_bw"
    command = ["ucx_perftest", *f"-p {port} -t {test} -s {size} -n {count} -w {count // 3} -O 1 -f -v".split()]
    serve, host = (network.as_owner(*command), network.OWNER) if route == "veth" else (command, "127.0.0.1")
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(50):  # until the server listens
                time.sleep(0.1)
                client = subprocess.run([*command, host], capture_output=True, text=True)
                if client.returncode == 0:
                    return float(client.stdout.split()[-1].split(",")[3]) / 1e6
        finally:
            server.kill()
    raise RuntimeError(client.stdout + client.stderr)
