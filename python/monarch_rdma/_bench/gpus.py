"""The cases on a GPU."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import RDMABuffer, StateDictBuffer, TensorBuffer, _native, configure, configured, is_ibverbs_available
from . import arrays, perftest
from .ceilings import BULK
from .owner import until_cleared
from .results import Result, Run
from .transfers import own_bulk_rate, rate

_RUN = 1024  # the shortest that goes directly


def _expose(size: int) -> tuple[RDMABuffer, int]:
    source = arrays.filled([size], 1)
    return until_cleared(RDMABuffer(source[0].cuda())), arrays.checksum(source)


def _expose_runs(count: int) -> tuple[TensorBuffer, int]:
    rows = arrays.filled([2 * _RUN * count], 1)[0].view(count, 2 * _RUN)
    return until_cleared(TensorBuffer(rows.cuda()[:, :_RUN])), arrays.checksum([rows[:, :_RUN].contiguous().view(-1)])


def _copy(to: Any, source: Any) -> Callable[[], None]:
    def copy() -> None:
        to.copy_(source, non_blocking=True)
        sys.modules["torch"].cuda.synchronize()

    return copy


def bulk(run: Run, route: str) -> Iterator[Result]:
    """On one host, CUDA IPC and a snapshot. Otherwise staging over TCP, and GPUDirect."""
    if not (arrays.TORCH and __import__("torch").cuda.is_available()):
        print("skipped: it needs torch and a CUDA GPU", file=sys.stderr)
        return
    size = run.scaled(BULK)
    host = arrays.filled([size], 2)[0]
    if route == "memory":
        result = Result("256 MiB, GPU to GPU", route, "GB/s", 0, ">=", 0.8, "device-to-device copy")
        yield _read(run, result, host, rate(size, _copy(host.cuda(), host.cuda())))
        yield _short_runs(run, route, size // 16)
        yield _snapshot(run, host)
    else:
        pinned, plain = rate(size, _copy(host.cuda(), host.pin_memory())), own_bulk_rate(run, route)
        result = Result(
            "256 MiB, GPU to GPU, staged", route, "GB/s", 0, ">=", 0.8, "pinned copy or the route, if slower"
        )
        yield _read(run, result, host, lambda: min(pinned(), plain()))
        yield _short_runs(run, route, size // 16)
        yield from _gpu_direct(run, host)


def _read(run: Run, result: Result, host: Any, baseline: Callable[[], float], rounds: int = 15) -> Result:
    """Reads as many bytes as `host` has, and checks them."""
    (buffer, checksum), local = run.owner.call(_expose, len(host)), host.cuda()
    ours = rate(len(host), lambda: buffer.read_into(local).get())
    run.compare(result, ours, baseline, rounds)
    _copy(local, host)()
    ours()
    arrays.require_same(arrays.checksum([local.cpu()]) == checksum)
    return result


def _short_runs(run: Run, route: str, size: int) -> Result:
    remote, checksum = run.owner.call(_expose_runs, size // _RUN)
    (whole, _), local = run.owner.call(_expose, size), arrays.filled([size], 2)[0].cuda()
    result = Result("16 MiB in runs of 1 KiB, GPU to GPU", route, "GB/s", 0, baseline="in one run")
    ours = rate(size, lambda: remote.read_into(local.view(-1, _RUN)).get())
    run.compare(result, ours, rate(size, lambda: whole.read_into(local).get()))
    whole.read_into(local).get()
    ours()
    arrays.require_same(arrays.checksum([local.cpu()]) == checksum)
    return result


def _snapshot(run: Run, host: Any) -> Result:
    size, live = len(host), host.cuda()
    result = Result("256 MiB, a GPU's snapshot", "", "GB/s", 0, ">=", 0.8, "pinned copy")
    with StateDictBuffer({"live": live}, snapshots=2) as weights:

        def update() -> None:
            with weights.updating():
                pass

        update()  # so that both copies are pinned before any is timed
        run.compare(result, rate(size, update), rate(size, _copy(host.pin_memory(), live)))
        last, served = arrays.filled([size], 3)[0], arrays.empty(size)
        with weights.updating():
            live.copy_(last)
        weights.read_into({"live": served}).get()
    arrays.require_same(arrays.checksum([served]) == arrays.checksum([last]))
    return result


def _gpu_direct(run: Run, host: Any) -> Iterator[Result]:
    """Through the NIC that is nearest to the first GPU, as perftest is."""
    ports = [p for p in Path("/sys/class/infiniband").glob("*/ports/1") if "ACTIVE" in (p / "state").read_text()]
    if not (ports and is_ibverbs_available() and perftest.takes_cuda()):
        print("no row for GPUDirect: it needs an RDMA device, and an ib_read_bw built for CUDA", file=sys.stderr)
        return
    gpu = Path("/sys/bus/pci/devices", _native.load().GPUs()["devices"][0]["pci_address"]).resolve()
    device = max(
        sorted(p.parent.parent for p in ports), key=lambda d: len(os.path.commonpath([gpu, (d / "device").resolve()]))
    ).name
    result = Result("256 MiB, GPU to GPU", "ibverbs", "GB/s", 0, ">=", 0.9, "ib_read_bw --use_cuda")
    baseline = functools.partial(perftest.cuda_rate, device, len(host))
    run.owner.call(configure, rdma_ibverbs_target=f"nic:{device}")
    with configured(rdma_disable_ibverbs=False, rdma_ibverbs_target=f"nic:{device}"):
        yield _read(run, result, host, baseline, 5)
    run.owner.call(configure, rdma_ibverbs_target=None)
