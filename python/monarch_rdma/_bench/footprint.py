"""The cases about what the library costs besides moving bytes."""

from __future__ import annotations

import pickle
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from statistics import median

from .. import RDMAAction, RDMABuffer, RDMATcpFallbackWarning
from . import arrays, usage
from .overhead import beside_copy
from .results import Result, Run, timed
from .transfers import SMALL_CEILING, whole


def add(run: Run) -> Iterator[Result]:
    count = run.scaled(60_000)
    pair = run.pair("", [64] * count)
    operations = [(pair.local[i], pair.buffers[i]) for i in random.Random(0).sample(range(count), count)]
    action = RDMAAction()

    def build() -> float:
        nonlocal action
        action = RDMAAction()
        start = time.perf_counter()
        for tensor, buffer in operations:
            action.read_remote(tensor, buffer)
        return (time.perf_counter() - start) * 1e6 / count

    yield beside_copy(run, "add to an action of 60,000", "", 2, build)
    run.check(pair, lambda: action.submit().get())


def lifecycle(run: Run) -> Iterator[Result]:
    (tensor,), count = arrays.filled([4096], 0), run.scaled(2000)

    def once() -> None:
        pickle.loads(pickle.dumps(RDMABuffer(tensor))).drop().get()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RDMATcpFallbackWarning)
        once()
    yield run.compare(
        Result("create, pickle, unpickle, drop", "", "us", 0, "<=", 1.5, SMALL_CEILING["tcp"]),
        lambda: median(timed(once) for _ in range(count)) * 1e6,
        lambda: run.ceilings.small("tcp", count) * 1e6,
    )


def huge(run: Run, route: str) -> Iterator[Result]:
    pair = run.pair(route, [run.scaled(4 << 30)])
    before = usage.reset_peak(), run.owner.call(usage.reset_peak)
    whole(pair)()
    whole(pair, write=True)()
    added = max(usage.peak() - before[0], run.owner.call(usage.peak) - before[1])
    yield Result("memory added by 4 GiB each way", route, "MiB", added / 2**20, "<", 64)
    for write in (False, True):
        run.check(pair, whole(pair, write))


def idle(run: Run, route: str) -> Iterator[Result]:
    pairs = [run.pair(route, [size]) for size in (8, 1 << 24)]
    for pair in pairs:
        whole(pair)()
    seconds = 0.1 if run.quick else 3
    time.sleep(seconds)  # until the streams that are no longer needed have been closed
    theirs, ours = run.owner.call(usage.cpu_time), usage.cpu_time()
    time.sleep(seconds)
    used = max(usage.cpu_time() - ours, run.owner.call(usage.cpu_time) - theirs)
    yield Result("CPU while idle, connected", route, "%", 100 * used / seconds, "<", 0.05)
    for pair in pairs:
        run.check(pair, whole(pair))


_IMPORT = """
import os, time
start = time.perf_counter()
import monarch_rdma
print(time.perf_counter() - start, len(os.listdir("/proc/self/task")) - 1)
"""


def importing(run: Run) -> Iterator[Result]:
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORT]).split() for _ in range(run.scaled(9))]
    yield Result("import", "", "ms", median(float(took) for took, _ in runs) * 1e3, "<", 50)
    yield Result("threads started by import", "", "threads", max(int(count) for _, count in runs), "<=", 0)


ON_EACH_ROUTE = {"huge": huge, "idle": idle}
ONCE = {"add": add, "lifecycle": lifecycle, "import": importing}
