"""Reads one version as plain bytes, so that no dtype needs torch or numpy."""

from __future__ import annotations

import ctypes
import mmap
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .._errors import ModelChangedError, RDMATimeoutError
from .._future import Future
from .._model import outline
from .._model.contents import Contents, Entry
from .._model.session import Memory, Plan, Session, run
from .._state_dict import StateDictBuffer
from .._terminal import complain, size
from .bar import REDRAW, bar

_GREETING = 5  # seconds in which the owners have to show that they are alive
_ALIGNMENT = 64


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    address: int
    size: int


class Version(NamedTuple):
    number: int
    tensors: dict[str, Tensor]
    outline: str
    memory: mmap.mmap
    """Has the tensors."""

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())


def read(weights: StateDictBuffer, timeout: float, check: Callable[[dict[str, Tensor]], None]) -> Version:
    """`check` may refuse the tensors, before a byte moves."""
    session, deadline = Session(weights.to_bytes()), time.monotonic() + timeout
    try:
        weights.wait(0, timeout=min(timeout, _GREETING)).get()
    except RDMATimeoutError as error:
        raise RDMATimeoutError(f"an owner is frozen or overloaded, or the network is down: {error}") from None
    while (left := round(deadline - time.monotonic(), 3)) > 0:
        session.refresh(left).get()
        with suppress(ModelChangedError):
            return _read_latest(session, left, check)
    raise RDMATimeoutError(f"timed out after {timeout} s: the owner's keys, shapes or dtypes kept changing")


def _read_latest(session: Session, timeout: float, check: Callable[[dict[str, Tensor]], None]) -> Version:
    generation, rows = session.core.LatestTensors(session.id)
    block, tensors = _allocate(rows)
    check(tensors)
    arrays = [_as_array(row, tensors[row["key"]]) for row in rows]
    plan, memory = Plan(session.core, session.core.PlanModel(session.id, True, True, generation, arrays)), Memory()
    plan.gpus, plan.guarded, memory.keepers = set(), [], [block]
    future = run(plan, memory, True, timeout, lambda number, outlines: (number, outlines))
    _watch(future, sum(tensor.size for tensor in tensors.values()))
    number, outlines = future.get()
    table = {key: Entry(tuple(tensor.shape), tensor.dtype, False) for key, tensor in tensors.items()}
    flat, disagreement = Contents(generation, table, outlines).parse()
    if disagreement:
        complain(disagreement)
    return Version(number, tensors, outline.write(flat.tree), block)


def _allocate(rows: list[dict[str, Any]]) -> tuple[mmap.mmap, dict[str, Tensor]]:
    """Keys that are tied get memory of their own, since the owner may untie them before the read is let in."""
    spans = [row["bytes"] + -row["bytes"] % _ALIGNMENT for row in rows]
    try:
        block = mmap.mmap(-1, max(sum(spans), 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot hold the model's {size(sum(spans))} in memory: {error}") from None
    tensors, address = {}, ctypes.addressof(ctypes.c_char.from_buffer(block))
    for row, span in zip(rows, spans, strict=True):
        tensors[row["key"]] = Tensor(row["dtype"], row["shape"], address, row["bytes"])
        address += span
    return block, tensors


def _as_array(row: dict[str, Any], tensor: Tensor) -> dict[str, Any]:
    """The fields are those of `array` in bindings/."""
    strides, step = list[int](), row["itemsize"]
    for n in reversed(tensor.shape):
        strides.insert(0, step)
        step *= max(n, 1)
    return dict(tensor._asdict(), key=row["key"], itemsize=row["itemsize"], strides=strides)


def _watch(future: Future[Any], total: int) -> None:
    try:
        with bar("reading", total) as shown:
            while not future.done():
                shown.update(min(future.progress()[0], total) - shown.n)
                with suppress(TimeoutError):
                    future.exception(REDRAW)
            if future.exception() is None:
                shown.update(total - shown.n)
    finally:
        future.cancel()  # after Ctrl-C, so that no update waits for it
