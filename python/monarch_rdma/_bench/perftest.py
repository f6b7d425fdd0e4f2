"""The ibverbs route beside perftest, both from one device to itself."""

from __future__ import annotations

import functools
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .. import RDMAError, configure, configured, is_ibverbs_available
from .ceilings import BULK
from .results import Result, Run, timed
from .transfers import rate, whole

_MESSAGE = 1 << 20


def bulk(run: Run) -> Iterator[Result]:
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/1"))
    port = next((p for p in ports if "ACTIVE" in (p / "state").read_text()), None)
    if not (port and is_ibverbs_available() and shutil.which("ib_read_bw")):
        print("skipped: it needs an RDMA device and perftest's ib_read_bw", file=sys.stderr)
        return
    device = port.parent.parent.name
    run.owner.call(configure, rdma_ibverbs_target=f"nic:{device}")
    with configured(rdma_disable_memory_transport=True, rdma_ibverbs_target=f"nic:{device}"):
        trial = whole(run.pair("ibverbs", [8 << 20]))
        size = run.scaled(BULK) if min(timed(trial), timed(trial)) < 0.02 else 32 << 20  # emulation is slow
        pair = run.pair("ibverbs", [size])
        for name, write in (("read", False), ("write", True)):
            tool = f"ib_{name}_bw"
            result = Result(f"{size >> 20} MiB {name}", "ibverbs", "GB/s", 0, ">=", 0.9, tool)
            run.compare(result, rate(size, whole(pair, write)), functools.partial(_rate, tool, device, size), 7)
            before = _packets(port)
            run.check(pair, whole(pair, write))
            time.sleep(0.05)  # the kernel caches counters
            if (sent := _packets(port) - before) < size // 4096:
                raise RDMAError(f"{device} sent {sent} packets, too few for {size} bytes")
            result.note = f"({device} sent {sent} packets for one)"
            yield result
    run.owner.call(configure, rdma_ibverbs_target=None)


def _packets(port: Path) -> int:
    counters = (port / "hw_counters/sent_pkts", port / "counters/unicast_xmit_packets")
    return int(next(counter for counter in counters if counter.exists()).read_text())


def takes_cuda() -> bool:
    tool = shutil.which("ib_read_bw")
    return bool(tool and "--use_cuda" in subprocess.run([tool, "--help"], capture_output=True, text=True).stdout)


def cuda_rate(device: str, size: int) -> float:
    """Of reads within the first GPU: by nvidia_peermem, or where that is not loaded by dma-buf."""
    dma_buf = [] if Path("/sys/module/nvidia_peermem").exists() else ["--use_cuda_dmabuf"]
    return _rate("ib_read_bw", device, size, "--use_cuda=0", *dma_buf)


def _rate(tool: str, device: str, size: int, *options: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [tool, "-F", "-d", device, "-p", str(port), "-s", str(_MESSAGE), "-n", str(max(size // _MESSAGE, 5))]
    command += ["--report_gbits", "--output=bandwidth", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):  # until the server listens
                client = subprocess.run([*command, "127.0.0.1"], capture_output=True, text=True, timeout=120)
                if client.returncode == 0:
                    return float(re.findall(r"^\s*([\d.]+)\s*$", client.stdout, re.M)[-1]) / 8  # amid CUDA's lines
                time.sleep(0.05)
        finally:
            server.kill()
    raise RDMAError(f"{tool} failed: {client.stderr.strip()}")
