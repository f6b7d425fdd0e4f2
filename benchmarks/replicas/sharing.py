"""The cases about time against the number of readers."""

from __future__ import annotations

from collections.abc import Iterator

from monarch_rdma._bench.results import Result

from .model import Model
from .run import Run, copies, origins, time_in_t

FIRST, LATER, PLAIN = "first pull", "later pull", "plain read_into"

_TIME_TARGETS, _COPY_TARGETS = {8: 1.15, 32: 1.2}, {8: 1.05}


def measure(run: Run, count: int) -> list[Result]:
    """A first pull, which also connects and plans, and then one of a version in which every weight has changed."""
    results = []
    with run.hosts(count) as (hosts, link, t):
        model = Model(hosts, link.size)
        for kind in (FIRST, LATER):
            if kind == LATER:
                model.step(1)
            pull, case = model.pull(), f"{count} replica{'s' * (count > 1)}, {kind}"
            run.points[kind][count] = pull.seconds / t
            results.append(time_in_t(case, link, pull.seconds, t, _TIME_TARGETS.get(count), origins(pull)))
            results.append(copies(case, link, pull, _COPY_TARGETS.get(count)))
    return results


def replicas(run: Run) -> Iterator[Result]:
    for count in run.counts:
        yield from measure(run, count)


def plain(run: Run) -> Iterator[Result]:
    with run.hosts(run.several) as (hosts, link, t):
        model = Model(hosts, link.size, snapshots=0)
        for count in [count for count in run.counts if count <= run.several]:
            seconds = model.read(count)
            run.points[PLAIN][count] = seconds / t
            yield time_in_t(f"{PLAIN} by {count}", link, seconds, t)
