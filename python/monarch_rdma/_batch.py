"""Python's side of an action: the memory that its operations use, and whether that is still there."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from . import _runtime
from ._future import Future, begin, keep, may_skip_ticket
from ._indexing import index_list
from ._local.flat import Location, mark_written
from ._local.gpu import HOST, current_stream, open_gpu, ordinal_of, ordinals_of
from ._local.guard import backing_of, guard, worth_guarding
from ._local.strided import as_document, describe, written_by
from ._native import hot

T = TypeVar("T")

How: TypeAlias = "bool | tuple[Any, ...]"
"""Whether a flat operation reads; or else the name of the core's function that adds it, and its last arguments."""


class Batch(hot.Action):
    __slots__ = ("__weakref__", "_running", "_summary")

    def __init__(self) -> None:
        _runtime.core or _runtime.start()
        self._summary: _Summary | None = None
        self._running: deque[Future[Any]] | None = None  # the submits that may not have ended


def add(batch: Batch, how: How, handle: bytes, location: Location, written: Any = None) -> None:
    """`written` is a torch tensor, or a list of them, whose version counters each submit bumps."""
    core = _runtime.core or _runtime.start()
    if not batch._id:
        _rebuild(batch)
    name, *details = how if isinstance(how, tuple) else ("AddRead" if how else "AddWrite",)
    address, size, keeper, _ = location
    arguments = batch._id, handle, address, size, backing_of(keeper), *details
    batch._add(how, handle, written, location, getattr(core, name), arguments)


def add_tensor(
    batch: Batch, read: bool, handle: bytes, tensor: Any, indexes: tuple[Any, Any, Any] | None = None
) -> None:
    """Adds a copy between a local tensor and a remote one. `indexes` is a dimension, our list, and the owner's."""
    local = describe(tensor, read)
    layout = as_document(local.layout)
    how: How = "AddArray", read, layout
    if indexes:
        dim = min(max(operator.index(indexes[0]), -(2**31)), 2**31)
        how = "AddIndexed", read, layout, dim, index_list(indexes[1]), index_list(indexes[2])
    add(batch, how, handle, local.span, written_by(tensor, local) if read else None)


def submit(batch: Batch, timeout: float, then: Callable[[Any], T] | None = None) -> Future[T]:
    core, summary = _runtime.core or _runtime.start(), batch._summary
    if summary is None or summary.count != batch._count:
        summary = batch._summary = _Summary(batch)
    if not (action := batch._id) or summary.has_moved():
        _rebuild(batch)
        action, summary = batch._id, _Summary(batch)
        batch._summary = summary
    for gpu in summary.gpus:
        core.After(action, gpu, current_stream(gpu).cuda_stream)
    if summary.count == 1 and then is None and may_skip_ticket(timeout) and (moved := core.TrySubmit(action)):
        mark_written(summary.written)
        future: Future[T] = Future()
        future._size = moved - 1
        return future
    future = begin(core.Submit, timeout, (action,), batch, then, "submit")
    mark_written(summary.written)
    if future._ticket:
        keep(future, _guard_while_running, batch, summary, future)
    return future


def _guard_while_running(batch: Batch, summary: _Summary, future: Future[Any]) -> object:
    running = batch._running = batch._running or deque()
    running.append(future)
    try:
        while len(running) > 1 and not running[0]._ticket:
            if (first := running.popleft())._ticket:  # another thread took the one that had ended
                running.appendleft(first)
    except IndexError:
        pass
    return batch, list(map(guard, summary.worth_guarding))


def _rebuild(batch: Batch) -> None:
    """Adds every operation to a new action in Go, at the address that its memory has now."""
    fresh = Batch()
    for index, (how, handle, written, address, size, keeper, base) in enumerate(batch._operations()):
        offset = address - base
        if type(keeper) is not memoryview:
            base = keeper.data_ptr()
            if (gpu := ordinal_of(keeper)) != HOST:
                open_gpu(gpu)  # which fails in a forked child
            if size and offset + size > keeper.nbytes():
                raise ValueError(f"the tensor of operation {index} has lost its memory to a resize")
        add(fresh, how, handle, (base + offset, size, keeper, base), written)
    for earlier in tuple(batch._running or ()):  # Go keeps only the submits of one action apart
        earlier.exception()
    batch._summary = None
    batch._swap(fresh)


class _Summary:
    """The torch storages of an action, and where its operations take them to be."""

    def __init__(self, batch: Batch) -> None:
        operations = batch._operations()
        self.count = len(operations)
        self.written: list[Any] = []
        places: dict[tuple[int, int], list[Any]] = {}
        for _, _, written, address, size, keeper, base in operations:
            if written is not None:
                self.written += written if type(written) is list else (written,)
            if size and type(keeper) is not memoryview:
                place = places.setdefault((id(keeper), base), [keeper, base, 0])
                place[2] = max(place[2], address + size - base)
        self._places = list(places.values())
        storages = [storage for storage, _, _ in self._places]
        self.gpus = ordinals_of(storages)
        self.worth_guarding = [storages[at] for at in worth_guarding(storages)]

    def has_moved(self) -> bool:
        for storage, base, end in self._places:  # noqa: SIM110 (a generator would double the cost)
            if storage.data_ptr() != base or storage.nbytes() < end:
                return True
        return False
