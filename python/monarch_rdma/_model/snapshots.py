"""Serves copies of a state, which Go makes as each update ends."""

from __future__ import annotations

import operator
from typing import Any

from .._future import Future, begin
from .._handle import drop
from .._local.guard import backing_of, guard
from .._native import from_base64
from .source import Source
from .state import Flat

_MOST = 8  # as rdma.MaxSnapshots
_NO_TIMEOUT = float("inf")  # a copy waits for nobody


def check_snapshots(count: Any) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 0 <= operator.index(count) <= _MOST:
        raise ValueError(f"snapshots is a number of copies from 0 to {_MOST}, not {count!r}")
    return operator.index(count)


class Snapshots(Source):
    """Go may copy from the state's tensors whenever no update is under way, so they stay guarded."""

    def __init__(self, state: Any, dtype: Any, count: int) -> None:
        super().__init__(state, dtype)
        self._count = count

    def _open(self, flat: Flat, text: str, version: int) -> tuple[int, str]:
        arguments = self._originals(flat), self._count, text, version, not self._fixed
        self._await_gpus()
        first: Future[tuple[int, str]] = begin(self.core.ExposeSnapshots, _NO_TIMEOUT, arguments, self)
        try:
            return first.get()
        except BaseException:  # after Ctrl-C the copy goes on, and nobody would ever free it
            first.add_done_callback(lambda made: made.exception() or drop(from_base64(made.get()[1])))
            raise

    def _replace(self, flat: Flat) -> None:
        self.core.SetOriginals(self.id, self._originals(flat))

    def _release(self, held: list[Any]) -> None:
        held.clear()

    def commit(self, update: int) -> None:
        copied: Future[None] = begin(self.core.CommitUpdate, _NO_TIMEOUT, (update,))
        copied.get()

    def _originals(self, flat: Flat) -> list[dict[str, Any]]:
        """Guards the state's tensors in place of the earlier ones, and describes them for Go."""
        casts: dict[str, str] = {}
        tensors, self._places = self._describe(flat, casts)
        originals, guards = [], dict[int, list[Any]]()
        for key, local in tensors.items():
            address, size, keeper, _ = local.span
            guards.setdefault(id(keeper), []).append(guard(keeper, address, size, local.tensor))
            memory = {"address": address, "size": size, "backing": backing_of(keeper)}
            originals.append(dict(local.layout._asdict(), key=key, castto=casts.get(key, ""), **memory))
        self._by_storage = guards
        return originals
