"""What is under way in this process."""

import time
from collections.abc import Iterator
from typing import Any

from . import _native, _runtime
from ._steps import Stepped


def in_flight() -> list[dict[str, Any]]:
    """This process's operations, and whoever is inside its buffers or models, oldest first. It waits for no peer.

    Each has `incoming`, `operation`, `peer`, `route`, `bytes`, `done` and `age`, in seconds.
    """
    rows = [
        (a["Incoming"], a["Operation"], a["Peer"], a["Route"], a["Bytes"], a["Done"], a["Age"] / 1e9)
        for a in _native.load().InFlight()
    ]
    names = "incoming", "operation", "peer", "route", "bytes", "done", "age"
    return [dict(zip(names, row, strict=True)) for row in sorted([*rows, *_between_transfers()], key=lambda r: -r[-1])]


def _between_transfers() -> Iterator[tuple[bool, str, str, str, int, int, float]]:
    """Those that Go does not know: they are in a step, or wait for their turn or for a new owner."""
    for future in _runtime.pending.copy().values():
        if not isinstance(future, Stepped) or not future._subject or not future._ticket:
            continue
        if (awaited := future._awaited) and awaited._progress_in_go():
            continue
        (operation, handle, began), (done, total) = future._subject, future.progress()
        yield False, operation, ", ".join(_native.load().Owners(handle)), "none", total, done, time.monotonic() - began
