"""The cases in which the replica that has sent the most is harmed halfway through a pull."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator

from monarch_rdma._bench.results import Result

from .model import Model
from .network import Host
from .run import Run, time_in_t
from .sharing import FIRST, LATER

_KILLED, _FROZEN, _SLOWED = "killed", "frozen", "cut to a tenth"


def _measure(run: Run, harm: str, kind: str) -> Result:
    with run.hosts(run.several) as (hosts, link, t):
        model = Model(hosts, link.size)
        if kind == LATER:
            model.pull()
            model.step(1)
        before = {host: host.traffic() for host in hosts[1:]}
        sent: dict[Host, int] = {}

        def busiest() -> Host:
            return max(sent, key=sent.__getitem__)

        def strike() -> Host:
            time.sleep(t / 2)
            sent.update({host: host.traffic().since(traffic).sent for host, traffic in before.items()})
            if harm == _SLOWED:
                busiest().limit(link.mbit / 10)
            else:
                os.kill(busiest().pid, signal.SIGKILL if harm == _KILLED else signal.SIGSTOP)
            return busiest()

        pull = model.pull(strike)
        victim = busiest()
        if harm != _KILLED:  # once it has recovered, it has to end with the right bytes too
            victim.limit(link.mbit)
            os.kill(victim.pid, signal.SIGCONT)
            victim.finish()
            model.check([victim])
    target = {_KILLED: 1.25, _FROZEN: round(1.15 + 1 / t, 2), _SLOWED: 1.4}[harm]
    note = f"it had sent {sent[victim] / link.size:.2f} copies; the trainer sent {pull.traffic.sent / link.size:.2f}"
    return time_in_t(f"{run.several} replicas, {kind}, the busiest {harm}", link, pull.seconds, t, target, note)


def _case(run: Run, harm: str) -> Iterator[Result]:
    for kind in [LATER] if run.quick else [FIRST, LATER]:
        yield _measure(run, harm, kind)


def killed(run: Run) -> Iterator[Result]:
    return _case(run, _KILLED)


def frozen(run: Run) -> Iterator[Result]:
    return _case(run, _FROZEN)


def slowed(run: Run) -> Iterator[Result]:
    return _case(run, _SLOWED)
