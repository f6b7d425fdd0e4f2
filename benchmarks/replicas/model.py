"""A trainer's model and its readers, as the process that times them sees them."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from monarch_rdma import StateDictBuffer
from monarch_rdma._bench import arrays

from . import reader, trainer
from .network import Host, Traffic
from .process import Process, on_each

_names = map(str, itertools.count())


class Pull(NamedTuple):
    seconds: float
    """Until the last replica had finished."""
    traffic: Traffic
    """The trainer's, if it has a link."""
    sources: Counter[str]
    """What the replicas added to `stats()["replicas"]`."""


class Model:
    """Every transfer ends with a check of each reader's bytes, which differed from the trainer's before it."""

    def __init__(
        self,
        processes: Sequence[Process],
        size: int,
        snapshots: int = 2,
        serve: Callable[[str, int, int], tuple[StateDictBuffer, trainer.Layout, bytes]] = trainer.serve,
    ) -> None:
        self.trainer, *self.readers = processes
        self.name, self.version = next(_names), 0
        weights, layout, self._digest = self.trainer.call(serve, self.name, size, snapshots)
        on_each(self.readers, reader.allocate, self.name, weights, layout)

    def step(self, share: float) -> None:
        self.published(self.trainer.call(trainer.step, self.name, share))

    def published(self, digest: bytes) -> None:
        assert digest != self._digest, "a step that changes nothing checks nothing"
        self._digest, self.version = digest, self.version + 1

    def read(self, count: int) -> float:
        """How long that many plain reads take at once. It has to come before any pull."""
        readers, start = self.readers[:count], time.monotonic()
        seconds = max(on_each(readers, reader.read, self.name)) - start
        self.check(readers)
        on_each(readers, reader.scramble, self.name)
        return seconds

    def pull(self, harm: Callable[[], Process] | None = None) -> Pull:
        """`harm` is called once all have begun. The process that it gives is neither waited for nor checked."""
        before = dict(zip(self.readers, on_each(self.readers, reader.sources), strict=True))
        traffic, start = self._traffic(), time.monotonic()
        for process in self.readers:
            process.start(reader.pull, self.name, self.version)
        victim = harm() if harm else None
        rest = [process for process in self.readers if process is not victim]
        seconds = max(process.finish() for process in rest) - start
        traffic = self._traffic().since(traffic)
        self.check(rest)
        sources = Counter[str]()
        for process in rest:
            sources.update(process.call(reader.sources))
            sources.subtract(before[process])
        return Pull(seconds, traffic, sources)

    def check(self, readers: Sequence[Process]) -> None:
        arrays.require_same(set(on_each(readers, reader.digest, self.name)) == {self._digest})

    def _traffic(self) -> Traffic:
        return self.trainer.traffic() if isinstance(self.trainer, Host) else Traffic(0, 0)
