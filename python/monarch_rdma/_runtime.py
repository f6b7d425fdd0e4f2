"""Keeps alive the memory that Go is using, and runs the thread that hears when it is not.

There are no locks here, so a finalizer or a signal handler can call in at any point.
"""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import RDMAReadTransferWarning, RDMAWriteTransferWarning

if TYPE_CHECKING:
    from ._core_type import Core
    from ._future import Future

core: Core | None = None
"""The native module once its events are heard. Use it as `_runtime.core or _runtime.start()`."""

has_nic = False
"""Whether an RDMA device is in use."""

registers = False
"""Whether that or a GPU is, which need to know allocations apart."""

gpus: set[int] = set()
"""The ordinals of those that are open."""

forks = 0
"""How many forks lie between the process that imported the package and this one."""

pending: dict[int, Future[Any]] = {}
"""By ticket, the futures whose end has not been seen."""

exposed: dict[str, object] = {}
"""By id, the memory of each live buffer."""

_listening: dict[int, object] = {}


def start() -> Core:
    global core
    module, claim = _native.load(), object()
    note_backend(module)
    if _listening.setdefault(forks, claim) is claim:
        import atexit
        import ctypes
        import threading

        # Go's threads outlive the interpreter's clean-up, so what they use must too.
        for table in (pending, exposed):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
        atexit.register(_flush)
        try:
            threading.Thread(target=_listen, args=(module,), name="monarch_rdma", daemon=True).start()
        except RuntimeError:  # exiting, or out of threads: waiting with get() still works
            del _listening[forks]
            return module
    core = module
    return module


def note_backend(module: Core) -> None:
    global has_nic, registers
    has_nic = module.Backend() == "ibverbs"
    registers = has_nic or bool(gpus)


def _listen(module: Core) -> None:
    while True:
        _deliver(module.WaitEvents())


def _flush() -> None:
    if core is not None:
        _deliver(core.PollEvents())


def _deliver(encoded: str) -> None:
    import json

    events = json.loads(encoded)
    for level, message in events.get("logs", ()):
        log(level, message)
    for kind, message in events.get("staged", ()):
        _warn((RDMAReadTransferWarning if kind == "read" else RDMAWriteTransferWarning)(message))
    for buffer_id in events.get("released", ()):
        exposed.pop(buffer_id, None)
    for ticket in events.get("ended", ()):
        if future := pending.get(ticket):
            future.done()


def _warn(warning: Warning) -> None:
    try:
        warnings.warn(warning, stacklevel=1)
    except Warning:  # a filter has made it an error, which this thread has nobody to give to
        log(40, str(warning))


def log(level: int, message: str, *, exc_info: bool = False) -> None:
    import logging

    logging.getLogger("monarch_rdma").log(level, "%s", message, exc_info=exc_info)


def _after_fork() -> None:
    global core, forks
    core = None
    forks += 1
    while pending:
        pending.popitem()[1]._orphan()
    exposed.clear()
    gpus.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
