"""The simulator's figures: beside measured ones, and for more replicas than one machine can hold."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Iterator
from typing import Any

from monarch_rdma._bench.results import Result

from . import sharing
from .run import Run

SERIES = "simulated"

_CLUSTER = "140 GB, 400 Gbit/s"
_CLUSTER_FLAGS = ["-bytes=140e9", "-mbit=400e3", "-rtt=100us", "-hash=80e9"]


def _simulate(counts: list[int], *flags: str) -> Any:
    command = ["go", "run", "./tools/simulate", "-json", f"-replicas={','.join(map(str, counts))}", *flags]
    return json.loads(subprocess.check_output(command))


def predicted(run: Run) -> Iterator[Result]:
    for count in [run.several] if run.quick else [8, 32]:
        if count not in run.points[sharing.LATER]:
            sharing.measure(run, count)
        link = run.link(count)
        flags = [f"-bytes={link.size}", f"-mbit={link.size * 8 / run.t(link) / 1e6}"]
        for kind in (sharing.FIRST, sharing.LATER):
            (row,), measured = _simulate([count], *flags, f"-warm={kind == sharing.LATER}"), run.points[kind][count]
            case, ratio = f"simulated: {count} replicas, {kind}", row["time"] / measured
            yield Result(case, str(link), "T", row["time"], baseline="measured", baseline_value=measured, ratio=ratio)


def cluster(run: Run) -> Iterator[Result]:
    rows = _simulate([4, 8] if run.quick else [32, 128, 1000], *_CLUSTER_FLAGS)
    for row in rows:
        count, t = row["replicas"], row["t_seconds"]
        run.points[SERIES][count] = row["time"]
        note = f"given a round trip of {row['rtt_seconds'] * 1e3:g} ms, and hashing at "
        note += f"{row['hash_bytes_per_second'] / 1e9:g} GB/s; the trainer sent {row['copies']:.2f} copies"
        yield Result(
            f"simulated: {count:,} replicas", _CLUSTER, "s", row["time"] * t, "<=", 1.5, "T", t, row["time"], note
        )
    few, many = rows[0], rows[-1]
    for field, name in (("messages", "messages"), ("control_messages", "control messages")):
        case = f"simulated: the owner's {name} for each of {many['replicas']:,}"
        baseline, ratio = f"for each of {few['replicas']}", many[field] / few[field]
        yield Result(case, _CLUSTER, "messages", many[field], "<=", 2, baseline, few[field], ratio)
