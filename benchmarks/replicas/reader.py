"""What runs in the other hosts' processes. A transfer gives the time of its end, on the clock that all share."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from monarch_rdma import Replica, StateDictBuffer, stats
from monarch_rdma._bench.usage import Sockets

from .trainer import Layout, digest_of

_states: dict[str, dict[str, Any]] = {}
_handles: dict[str, StateDictBuffer] = {}
_replicas: dict[str, Replica] = {}


def allocate(name: str, weights: StateDictBuffer, layout: Layout) -> None:
    _handles[name] = weights
    _states[name] = {key: np.empty(shape, dtype) for key, (shape, dtype) in layout.items()}
    scramble(name)


def scramble(name: str) -> None:
    for array in _states[name].values():
        array.view(np.uint8).fill(0)


def read(name: str) -> float:
    _handles[name].read_into(_states[name], timeout=300).get()
    return time.monotonic()


def pull(name: str, version: int) -> float:
    if name not in _replicas:
        _replicas[name] = Replica(_handles[name], _states[name])
    _replicas[name].pull(version).get()
    return time.monotonic()


def pull_again(name: str, count: int) -> tuple[float, float]:
    """For each pull, the TCP segments with data that it has sent, and the bytes that it has received."""
    time.sleep(1)  # the pull before has yet to tell the owner, for `inspect`, what it got
    sockets = Sockets()
    for _ in range(count):
        _replicas[name].pull().get()
    return sockets.segments_sent() / count, sockets.bytes_received() / count


def digest(name: str) -> bytes:
    return digest_of(_states[name].values())


def sources() -> dict[str, int]:
    return dict(stats()["replicas"])


def routes() -> list[str]:
    """Those that have carried any bytes."""
    return [route for route, count in stats()["bytes"].items() if count]
