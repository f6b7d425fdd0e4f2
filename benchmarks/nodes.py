"""The processes of one library's run: plain ones, or its own actors where it needs them."""

from __future__ import annotations

import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from monarch_rdma._bench import arrays
from monarch_rdma._bench.crowds import meanwhile

from .libraries import LIBRARIES, Move, Tensors

Start = Callable[..., Callable[[], Any]]
"""Starts a method of a node, and returns what waits for its result."""


class Node:
    """What one process does. Times are in seconds."""

    def __init__(self, name: str) -> None:
        self._library = LIBRARIES[name]()
        self._tensors: Tensors = []
        self._kept: list[Tensors] = []
        self._move: Move = lambda: None

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def library(self, method: str, *arguments: Any) -> Any:
        return getattr(self._library, method)(*arguments)

    def allocate(self, sizes: list[int], seed: int) -> None:
        self._library.withdraw()
        self._kept.clear()
        self.add(sizes, seed)

    def add(self, sizes: list[int], seed: int) -> None:
        """Turns to new tensors, and leaves the old ones as they are."""
        self._tensors = arrays.filled(sizes, seed)
        self._kept.append(self._tensors)

    def refill(self, seed: int) -> None:
        arrays.fill(self._tensors, seed)

    def checksum(self) -> int:
        return arrays.checksum(self._tensors)

    def expose(self) -> Any:
        return self._library.expose(self._tensors)

    def prepare(self, token: Any, write: bool) -> None:
        self._library.withdraw()
        self._move = self._library.prepare(token, self._tensors, write)
        self._move()

    def repeat(self, seconds: float, least: int = 3) -> list[float]:
        took: list[float] = []
        clock, move, end = time.perf_counter, self._move, time.perf_counter() + seconds
        while len(took) < least or clock() < end:
            start = clock()
            move()
            took.append(clock() - start)
        return took

    def repeat_beside_python(self, seconds: float) -> list[float]:
        with meanwhile(int):
            return self.repeat(seconds)

    def read_into_fresh(self, token: Any) -> float:
        self._library.withdraw()
        sizes = [tensor.nbytes for tensor in self._tensors]
        start = time.perf_counter()
        fresh = [arrays.empty(size) for size in sizes]
        self._move = self._library.prepare(token, fresh, False)
        self._move()
        took, self._tensors = time.perf_counter() - start, fresh
        return took


_node: list[Node] = []


def _call(name: str, *arguments: Any) -> Any:
    _node[:] = _node or [Node(name)]
    return _node[0].call(*arguments)


def _process(name: str) -> Start:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return lambda *arguments: pool.submit(_call, name, *arguments).result


def _ray_actor(name: str) -> Start:
    import ray

    actor: Any = ray.remote(Node).remote(name)

    def start(*arguments: Any) -> Callable[[], Any]:
        result = actor.call.remote(*arguments)
        return lambda: ray.get(result)

    return start


def _monarch_actor(name: str) -> Start:
    from monarch.actor import this_host

    from .monarch_node import MonarchNode

    actor: Any = this_host().spawn_procs({"cpus": 1}).spawn("node", MonarchNode, name)

    def start(*arguments: Any) -> Callable[[], Any]:
        # Its futures may be lazy, so a thread waits from the start.
        results: list[Any] = []
        waiter = threading.Thread(target=lambda: results.append(actor.run.call_one(*arguments).get()))
        waiter.start()

        def wait() -> Any:
            waiter.join()
            return results[0]

        return wait

    return start


def launcher(name: str, route: str) -> Callable[[], Start]:
    if name == "ray":
        import ray

        ray.init(num_cpus=16, include_dashboard=False, object_store_memory=6 << 30)
    if name == "monarch" and route != "host":
        from monarch.actor import enable_transport

        enable_transport("tcp")
    make = {"ray": _ray_actor, "monarch": _monarch_actor}.get(name, _process)
    return lambda: make(name)
