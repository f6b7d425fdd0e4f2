"""Finds which loads and constant writes have to be left to the real loader, because their order matters."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from .boxes import reach
from .records import Event, Load, Write

_MAX_TRIES = 256  # for one pair of writes
_TESTS_PER_WRITE = 64


def spread(
    events: Sequence[Event], whole: Iterable[str], joined: Iterable[tuple[str, str]], starts: Mapping[int, int]
) -> tuple[set[str], set[int]]:
    """Returns the keys that have to be whole, and the indexes of the events that only the real loader can make.

    Those start as the given keys and every step that is not constant. They spread to whatever overlaps them.
    """
    keys, steps = set(whole), {at: event for at, event in enumerate(events) if not isinstance(event, Load)}
    if not keys and not steps:
        return keys, set()
    loads = {at: event for at, event in enumerate(events) if isinstance(event, Load)}
    constants = {at: step.writes[0] for at, step in steps.items() if step.constant is not None}
    related: dict[str, list[str | int]] = defaultdict(list)
    for at, load in loads.items():
        related[load.key].append(at)
    for one, other in joined:
        related[one].append(other)
        related[other].append(one)

    # Events are numbers and keys are strings.
    pending: list[str | int] = [*keys, *(steps.keys() - constants.keys())]
    of_loads, of_constants = _Index({at: load.to for at, load in loads.items()}, starts), _Index(constants, starts)
    for write in constants.values():
        pending += of_loads.take(write)
    real: set[str | int] = set()
    while pending:
        if (item := pending.pop()) in real:
            continue
        real.add(item)
        if isinstance(item, str):
            pending += related[item]
            continue
        if item in loads:
            pending.append(loads[item].key)
        for write in [loads[item].to] if item in loads else steps[item].reads + steps[item].writes:
            pending += of_loads.take(write) + of_constants.take(write)
    return {item for item in real if isinstance(item, str)}, {item for item in real if isinstance(item, int)}


class _Index:
    """Writes, in groups whose extents overlap."""

    def __init__(self, writes: Mapping[int, Write], starts: Mapping[int, int]) -> None:
        self._writes, self._starts = writes, starts
        self._lows: list[int] = []
        self._highs: list[int] = []
        self._groups: list[list[int]] = []
        for (low, high), at in sorted((self._extent(write), at) for at, write in writes.items()):
            if self._groups and low <= self._highs[-1]:
                self._highs[-1] = max(self._highs[-1], high)
                self._groups[-1].append(at)
            else:
                self._lows.append(low)
                self._highs.append(high)
                self._groups.append([at])
        self._tests = [_TESTS_PER_WRITE * (len(group) + _TESTS_PER_WRITE) for group in self._groups]

    def take(self, write: Write) -> list[int]:
        """Removes those that overlap a write. To stay linear, a group that has been searched too often goes whole."""
        low, high = self._extent(write)
        taken: list[int] = []
        for index in range(bisect_right(self._highs, low - 1), bisect_right(self._lows, high)):
            group, self._groups[index] = self._groups[index], []
            self._tests[index] -= len(group)
            for at in group:
                other = self._writes[at]
                hit = self._tests[index] < 0 or _meet(write, other, self._extent(other)[1] - low)
                (taken if hit else self._groups[index]).append(at)
        return taken

    def _extent(self, write: Write) -> tuple[int, int]:
        """The addresses of its first and last bytes."""
        low = self._starts[write.target] + write.offset
        return low, low + reach(write.shape, write.strides) + write.itemsize - 1


def _meet(one: Write, other: Write, distance: int) -> bool:
    """Whether steps forward from the first byte of one, and back from the last of the other, add up to `distance`.

    It is also true if that is too hard to decide.
    """
    counts: dict[int, int] = defaultdict(int)
    counts[1] = one.itemsize + other.itemsize - 2
    for n, stride in zip(one.shape + other.shape, one.strides + other.strides, strict=True):
        counts[stride] += n - 1
    terms = sorted(((stride, n) for stride, n in counts.items() if stride and n), reverse=True)
    pending = [(0, distance, sum(stride * n for stride, n in terms))]
    for _ in range(_MAX_TRIES):
        if not pending:
            return False
        at, left, most = pending.pop()
        if left == 0:
            return True
        if 0 < left <= most:
            stride, n = terms[at]
            most -= stride * n
            choices = range(max(0, -((most - left) // stride)), min(n, left // stride) + 1)
            pending += [(at + 1, left - stride * k, most) for k in choices[:_MAX_TRIES]]
    return True
