"""Keeps alive the memory that Go is using, and runs the thread that hears when it is not.

There are no locks here, so a finalizer or a signal handler can call in at any point.
"""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any

from . import _monarch, _native, _stdlib, _threads
from ._errors import RDMAReadTransferWarning, RDMATcpFallbackWarning, RDMAWriteTransferWarning
from ._native import hot

if TYPE_CHECKING:
    from ._core_type import Core

core: Core | None = None
"""The core once its events are heard. Use it as `_runtime.core or _runtime.start()`."""

has_nic = False
"""Whether an RDMA device is in use."""

registers = False
"""Whether that or a GPU is, which need to know allocations apart."""

gpus: set[int] = set()
"""The ordinals of those that are open."""

forks = 0
"""How many forks lie between the process that imported the package and this one."""

pending: dict[int, Any] = {}
"""By ticket, the futures whose end has not been seen."""

exposed: dict[int, object] = {}
"""By id, the memory of each live buffer."""

_listening: dict[int, object] = {}
_warned_of_tcp = False


class GoObject:
    """One of Go's objects, which is freed with this one."""

    __slots__ = ("core", "id")

    def __init__(self, maker: Core, number: int) -> None:
        self.core, self.id = maker, number

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, this module's imports may be gone)
            self.core.Free(self.id)
        except (AttributeError, RuntimeError):  # it was never made, or a fork has left its Go behind
            pass


def start() -> Core:
    global core
    loaded = _native.load()
    note_backend(loaded)
    # Go's threads outlive the interpreter's clean-up, so what they use must too.
    for table in (pending, exposed):
        _stdlib.ctypes.pythonapi.Py_IncRef(_stdlib.ctypes.py_object(table))
    _stdlib.atexit.register(_flush)
    if _threads.start("monarch_rdma", _listen, loaded):  # without it, waiting with get() still works
        core = loaded
        hot.note_listening()
    return loaded


def note_backend(loaded: Core) -> str:
    """Asks Go for the transport between hosts, which a setting or a new device can change."""
    global has_nic, registers
    _monarch.follow(loaded, _follow_monarch)
    backend = loaded.Backend()
    has_nic = backend == "ibverbs"
    registers = has_nic or bool(gpus)
    hot.name_allocations(has_nic)
    return backend


def _follow_monarch() -> None:
    if core is not None:  # otherwise `start` will
        note_backend(core)


def check_backend(loaded: Core) -> None:
    """For a public constructor to call, before it exposes anything. Warns once if the backend is TCP."""
    global _warned_of_tcp
    if _monarch.follow(loaded, _follow_monarch):
        note_backend(loaded)
    if not _warned_of_tcp and not has_nic and note_backend(loaded) == "tcp":
        warnings.warn(
            "no RDMA device is in use, so transfers to other hosts will go by TCP "
            "(those within this host do not need one)",
            RDMATcpFallbackWarning,
            stacklevel=3,
        )
        _warned_of_tcp = True


def forget_released(_: object = None) -> None:
    """Lets go of the memory of the buffers that nothing can touch any more."""
    hot.forget_released(exposed)


def _listen(loaded: Core) -> None:
    claim = object()
    if _listening.setdefault(forks, claim) is claim:  # threads that raced in `start` have each made one
        while True:
            _threads.rest(hot.wait_for_events)
            deliver_events(loaded)


def deliver_events(loaded: Core) -> None:
    events = loaded.TakeEvents()
    for level, message in events.get("logs", ()):
        log(level, message)
    for kind, message in events.get("staged", ()):
        _warn((RDMAReadTransferWarning if kind == "read" else RDMAWriteTransferWarning)(message))
    forget_released()
    for ticket in events.get("ended", ()):
        if future := pending.get(ticket):
            future.done()


def _flush() -> None:
    if core is not None:
        deliver_events(core)


def _warn(warning: Warning) -> None:
    try:
        warnings.warn(warning, stacklevel=1)
    except Warning:  # a filter has made it an error, which this thread has nobody to give to
        log(40, str(warning))


def log(level: int, message: str, *, exc_info: bool = False) -> None:
    _stdlib.logging.getLogger("monarch_rdma").log(level, "%s", message, exc_info=exc_info)


def _after_fork() -> None:
    global core, forks
    core = None
    forks += 1
    exposed.clear()
    gpus.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
