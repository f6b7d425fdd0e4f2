"""The processes of one library's run: plain ones, or its own actors where it needs them."""

from __future__ import annotations

import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Final

from monarch_rdma._bench import arrays
from monarch_rdma._bench.crowds import meanwhile

from . import network
from .libraries import LIBRARIES, Move, Tensors

Start = Callable[..., Callable[[], Any]]
"""Starts a method of a node, and returns what waits for its result."""
_TRUST: Final = "trust_all_connections"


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
        self._move = lambda: None
        self.add(sizes, seed)

    def add(self, sizes: list[int], seed: int) -> None:
        """Turns to new tensors, and leaves the old ones as they are."""
        self._tensors = arrays.filled(sizes, seed)
        self._kept.append(self._tensors)

    def refill(self, seed: int) -> None:
        arrays.fill(self._tensors, seed)

    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def checksum(self) -> int:
        return arrays.checksum(self._tensors)

    def expose(self) -> Any:
        return self._library.expose(self._tensors)

    def prepare(self, token: Any, write: bool) -> None:
        self._library.withdraw()
        self._move = self._library.prepare(token, self._tensors, write)

    def prepare_and_read(self, token: Any) -> None:
        self.prepare(token, False)
        self._move()

    def repeat(self, seconds: float, least: int = 1) -> list[float]:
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
        self._kept[:] = [fresh]
        return took


_node: list[Node] = []


def _call(name: str, *arguments: Any) -> Any:
    _node[:] = _node or [Node(name)]
    return _node[0].call(*arguments)


def _process(name: str, far: bool) -> Start:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # imported once for all of them
    pool = ProcessPoolExecutor(1, context, network.become_owner if far else None)
    return lambda *arguments: pool.submit(_call, name, *arguments).result


def _ray_actor(name: str, far: bool) -> Start:
    import ray

    actor: Any = ray.remote(Node).options(num_cpus=0, resources={"far" if far else "near": 1}).remote(name)

    def start(*arguments: Any) -> Callable[[], Any]:
        result = actor.call.remote(*arguments)
        return lambda: ray.get(result)

    return start


def _far_monarch_host() -> Any:
    from monarch.actor import attach_to_workers

    address = f"tcp://{network.OWNER}:22222"
    loop = f"from monarch.actor import run_worker_loop_forever as run; run(address={address!r}, ca={_TRUST!r})"
    subprocess.Popen(network.as_owner(sys.executable, "-c", loop))  # it ends with the pid namespace
    return attach_to_workers(ca=_TRUST, workers=[address])


def _monarch_actor(name: str, far: bool) -> Start:
    from monarch.actor import this_host

    from .monarch_node import MonarchNode

    host = _far_monarch_host() if far else this_host()
    actor: Any = host.spawn_procs({"cpus": 1}).spawn("node", MonarchNode, name)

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


def _start_ray(two_hosts: bool) -> None:
    import ray

    store, address = 6 << 30, {"_node_ip_address": network.HOLDERS} if two_hosts else {}
    start: Any = ray.init
    head = start(resources={"near": 16}, include_dashboard=False, object_store_memory=store, **address)
    if two_hosts:
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--address={head['gcs_address']}"]
        options = [f"--node-ip-address={network.OWNER}", f"--object-store-memory={store}", '--resources={"far": 1}']
        subprocess.run(network.as_owner(*command, *options), check=True)


def launcher(name: str, route: str) -> Callable[[bool], Start]:
    """What it returns starts a node, and is told whether that is the owner."""
    if name == "ray":
        _start_ray(route == "veth")
    if name == "monarch" and route != "host":
        from monarch.actor import enable_transport

        enable_transport("tcp")
    make = {"ray": _ray_actor, "monarch": _monarch_actor}.get(name, _process)
    return lambda owner: make(name, owner and route == "veth")
