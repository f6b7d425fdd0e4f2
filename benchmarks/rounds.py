"""One row of the table: every library prepares the case, they take short turns at it, and each checks its bytes."""

from collections.abc import Mapping
from statistics import median
from typing import Protocol

from .plan import OURS, is_peer, yardstick

BEHIND = 3  # a peer that is this many times slower than the best peer leaves the row early
LONG = 0.5  # seconds: after a move as long as this, one round is enough to tell
Outcome = list[float] | str
"""Seconds for each round that the library took part in, or why there are none."""


class Contestant(Protocol):
    def ask(self, step: str, case: str) -> float | str:
        """Does one of `begin`, `turn` and `end`. Returns seconds, or why it failed."""


def _is_done(name: str, times: dict[str, list[float]], kept: str | None) -> bool:
    """Only those that no ratio depends on stop early."""
    if name == "ucx":  # each of its turns is a program of its own, with its own warm-up
        return True
    if name in (OURS, kept):
        return False
    best = min((median(took) for other, took in times.items() if is_peer(other)), default=float("inf"))
    return min(times[name]) > BEHIND * best and (len(times[name]) > 1 or times[name][0] > LONG)


def measure(contestants: Mapping[str, Contestant], route: str, case: str, rounds: int) -> dict[str, Outcome]:
    times: dict[str, list[float]] = {name: [] for name in contestants}
    failures: dict[str, str] = {}

    def ask(name: str, step: str) -> None:
        if isinstance(answer := contestants[name].ask(step, case), str):
            failures[name] = answer
            del times[name]
        elif step == "turn":
            times[name].append(answer)

    for name in contestants:
        ask(name, "begin")
    going = list(times)
    for _ in range(rounds):
        for name in going:
            ask(name, "turn")
        going = [name for name in going[1:] + going[:1] if name in times]
        going = [name for name in going if not _is_done(name, times, yardstick(route, case))]
    for name in list(times):
        ask(name, "end")
    return {name: failures[name] if name in failures else times[name] for name in contestants}
