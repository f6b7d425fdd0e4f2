"""The second process, which owns the buffers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import warnings
from multiprocessing.connection import Connection
from typing import Any

from .. import RDMABuffer, RDMAError, RDMATcpFallbackWarning, _native, configure
from .._errors import checked
from . import arrays, usage


class Commands:
    """What the owner does on request. Each set of arrays has a name."""

    def __init__(self) -> None:
        self._sets: dict[str, tuple[list[Any], list[Any]]] = {}
        self._kept: list[Any] = []

    def expose(self, name: str, sizes: list[int], seed: int) -> tuple[list[RDMABuffer], list[int]]:
        made = arrays.filled(sizes, seed)
        buffers = [RDMABuffer(array) for array in made]
        self._sets[name] = made, buffers
        return buffers, [arrays.address(array) for array in made]

    def checksum(self, name: str) -> int:
        return arrays.checksum(self._sets[name][0])

    def clear(self) -> None:
        while self._sets:
            for buffer in self._sets.popitem()[1][1]:
                buffer.drop().get()

    def serve_plainly(self, size: int) -> tuple[int, int]:
        """Makes memory for the ceilings, and returns its address and a plain socket's port."""
        self._kept = arrays.filled([size], 0)
        core, address = _native.load(), arrays.address(self._kept[0])
        return address, checked(core, core.CeilingServe(address, size))

    def use_nic(self, name: str | None) -> None:
        configure(rdma_ibverbs_target=name and f"nic:{name}")

    reset_peak = staticmethod(usage.reset_peak)
    peak = staticmethod(usage.peak)
    cpu_time = staticmethod(usage.cpu_time)


def _obey(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of the pipe ends this process
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    configure(rdma_host="127.0.0.1")
    commands = Commands()
    try:
        pipe.send(os.getpid())
        while True:
            name, arguments = pipe.recv()
            pipe.send(getattr(commands, name)(*arguments))
    except (EOFError, ConnectionError):
        pass


class Owner:
    """Spawned and not forked, because pages shared by a fork copy far more slowly at first."""

    def __enter__(self) -> Owner:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_obey, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self.pid: int = self._receive()
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(10)

    def call(self, name: str, *arguments: object) -> Any:
        """Runs a method of `Commands` there."""
        self._pipe.send((name, arguments))
        return self._receive()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise RDMAError("the benchmark's second process has ended") from None
