"""What the cases of one run have in common."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from monarch_rdma._bench.results import Result

from . import network
from .model import Model, Pull

MIB = 1 << 20


class Link(NamedTuple):
    """Each host's rate, and the size of a model that takes seconds at it."""

    mbit: int
    size: int

    def __str__(self) -> str:
        return f"{self.size / MIB:.0f} MiB, {self.mbit} Mbit/s"


@dataclasses.dataclass
class Run:
    quick: bool
    pretrained: str | None
    """The folder of the real model."""
    points: defaultdict[str, dict[int, float]] = dataclasses.field(default_factory=lambda: defaultdict(dict))
    """For the chart: by series and number of replicas, the time in T."""
    _one_read: dict[Link, float] = dataclasses.field(default_factory=dict)

    @property
    def counts(self) -> list[int]:
        return [1, 3] if self.quick else [1, 2, 4, 8, 16, 32]

    @property
    def several(self) -> int:
        """The number of replicas in most cases."""
        return 3 if self.quick else 8

    def link(self, replicas: int) -> Link:
        """The links of 16 hosts or more are slow enough for two cores to fill them all."""
        if self.quick:
            return Link(200, 4 * MIB)
        return Link(200 if replicas < 16 else 50, 48 * MIB)

    def t(self, link: Link) -> float:
        """T: the seconds of one reader's plain read of the whole model. It is the better of two."""
        if link not in self._one_read:
            with network.hosts(2, link.mbit) as hosts:
                model = Model(hosts, link.size, snapshots=0)
                self._one_read[link] = min(model.read(1), model.read(1))
        return self._one_read[link]

    @contextmanager
    def hosts(self, replicas: int) -> Iterator[tuple[list[network.Host], Link, float]]:
        """New ones, the first for the trainer, with their link and its T."""
        link = self.link(replicas)
        t = self.t(link)
        with network.hosts(replicas + 1, link.mbit) as hosts:
            yield hosts, link, t


def time_in_t(case: str, link: Link, seconds: float, t: float, target: float | None = None, note: str = "") -> Result:
    return Result(case, str(link), "s", seconds, "<=", target, "T", t, seconds / t, note)


def copies(case: str, link: Link, pull: Pull, target: float | None = None) -> Result:
    sent, received = (count / MIB for count in pull.traffic)
    size, note = link.size / MIB, f"it received {received:.3g} MiB"
    return Result(f"{case}: the trainer sent", str(link), "MiB", sent, "<=", target, "a copy", size, sent / size, note)


def origins(pull: Pull) -> str:
    owner, others = (pull.sources[name] / MIB for name in ("from_owners", "from_replicas"))
    return f"{owner:.3g} MiB from the trainer, {others:.3g} from replicas"
