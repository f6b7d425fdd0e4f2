"""The cases about sending only what has changed."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing
from statistics import median

from monarch_rdma import configure
from monarch_rdma._bench.results import Result

from . import reader
from .model import Model, Pull
from .process import Process, on_each
from .run import MIB, Link, Run, origins, time_in_t


def savings(case: str, link: Link, t: float, pulls: list[Pull], targets: bool) -> Iterator[Result]:
    """The bytes and the time of the median pull by each."""
    by_bytes, by_time = sorted(pulls, key=lambda pull: pull.traffic), sorted(pulls, key=lambda pull: pull.seconds)
    sent, received = by_bytes[len(pulls) // 2].traffic
    note = f"the trainer sent {sent / MIB:.3g} MiB and received {received / MIB:.3g}"
    fewer = link.size / sent
    yield Result(f"{case}: fewer bytes than a copy", str(link), "x", fewer, ">=", 50 if targets else None, note=note)
    pull = by_time[len(pulls) // 2]
    note = f"the slowest took {by_time[-1].seconds / t:.2f} T; {origins(pull)}"
    yield time_in_t(case, link, pull.seconds, t, 0.1 if targets else None, note)


def sparse(run: Run) -> Iterator[Result]:
    with run.hosts(run.several) as (hosts, link, t):
        model, pulls = Model(hosts, link.size), []
        model.pull()
        for _ in range(1 if run.quick else 7):
            model.step(0.01)
            pulls.append(model.pull())
    return savings(f"{run.several} replicas, 1% changed", link, t, pulls, targets=True)


def unchanged(run: Run) -> Iterator[Result]:
    with run.hosts(1) as (hosts, link, _):
        model = Model(hosts, link.size)
        model.pull()
        segments, received = hosts[1].call(reader.pull_again, model.name, 200)
        model.check(hosts[1:])
    assert segments, "no request was counted"
    note = f"{received:.0f} B of replies"
    yield Result("a pull when nothing is new", str(link), "requests", segments, "<=", 1, note=note)


def finding(run: Run) -> Iterator[Result]:
    """Go times this, since Python cannot call it alone."""
    command = "go test ./internal/delta -run ^$ -bench Append/width=2/changed=0.01$ -benchtime"
    printed = subprocess.check_output([*command.split(), "1x" if run.quick else "10x"], text=True)
    ((rate, ratio),) = [map(float, found) for found in re.findall(r"(\S+) GB/s\s+(\S+) x-memcpy", printed)]
    yield Result("finding a delta of 1%", "", "GB/s", rate, ">=", 0.5, "memcpy", rate / ratio, ratio)


def _beside_no_deltas(
    case: str, route: str, processes: Sequence[Process], size: int, share: float, rounds: int
) -> Result:
    """Pulls two models in turn. One has a single snapshot, and so no older version to make a delta from."""
    ours, theirs = Model(processes, size), Model(processes, size, snapshots=1)
    pulls: dict[Model, list[Pull]] = {ours: [], theirs: []}
    for model in pulls:
        model.pull()
    for turn in range(rounds):
        for model in (ours, theirs) if turn % 2 else (theirs, ours):
            model.step(share)
            pulls[model].append(model.pull())
    assert not any(pull.sources["saved_by_deltas"] for pull in pulls[theirs]), "the baseline got deltas"
    mine, others = ([pull.seconds for pull in pulls[model]] for model in (ours, theirs))
    ratio = median(a / b for a, b in zip(mine, others, strict=True))
    patched = sum(pull.sources["saved_by_deltas"] > 0 for pull in pulls[ours])
    note = f"{patched} of {rounds} pulls got deltas; all of them together took {sum(mine) / sum(others):.2f}x"
    return Result(case, route, "s", median(mine), "<=", 1.05, "without deltas", median(others), ratio, note)


def dense(run: Run) -> Iterator[Result]:
    with run.hosts(run.several) as (hosts, link, _):
        case = f"{run.several} replicas, everything changed"
        yield _beside_no_deltas(case, str(link), hosts, link.size, 1, 1 if run.quick else 3)


def fast(run: Run) -> Iterator[Result]:
    size, rounds = (4 * MIB, 2) if run.quick else (256 * MIB, 21)
    for route in ("memory", "tcp"):
        with closing(Process()) as trainer, closing(Process()) as replica:
            both, tcp = [trainer, replica], route == "tcp"
            on_each(
                both, configure, rdma_host="127.0.0.1", rdma_disable_memory_transport=tcp, rdma_disable_ibverbs=True
            )
            where = f"{size // MIB} MiB, {'loopback' if tcp else route}"
            result = _beside_no_deltas("1 replica, 1% changed", where, both, size, 0.01, rounds)
            assert replica.call(reader.routes) == [route], f"the replica did not take the {route} route"
            yield result
