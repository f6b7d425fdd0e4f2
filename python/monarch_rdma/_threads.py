"""The package's threads, and how they stop at exit.

Python ends a daemon thread wherever it next takes the GIL. Inside torch that aborts the process, and
freeing a tensor is enough to be there. So an exit waits until each of our threads is at rest, and keeps it so.
"""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from . import _stdlib

T = TypeVar("T")

_EXIT_PATIENCE = 60  # seconds
_busy: set[int] = set()  # our threads that are not at rest
_stopped = _registered = False


def start(name: str, function: Callable[..., None], *arguments: object) -> bool:
    """Returns False if the process is exiting, or out of threads."""
    global _registered
    if _stopped or sys.is_finalizing():  # the thread would never run, and starting it would wait for ever
        return False
    if not _registered:
        _registered = True
        _stdlib.atexit.register(id, _Stopper())
    try:
        _stdlib.threading.Thread(target=_run, args=([partial(function, *arguments)],), name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


def rest(wait: Callable[..., T], *arguments: object) -> T:
    """Calls a function that no exit waits for. In one of our threads, it never returns once they have stopped."""
    if get_ident() not in _busy:
        return wait(*arguments)
    _busy.discard(get_ident())
    try:
        return wait(*arguments)
    finally:
        _resume()


def _run(work: list[Callable[[], None]]) -> None:
    """The work is taken out of its list, so that all that it holds is freed while this thread is busy."""
    _resume()
    try:
        work.pop()()
    finally:
        _busy.discard(get_ident())


def _resume() -> None:
    _busy.add(get_ident())
    while _stopped:
        _busy.discard(get_ident())
        time.sleep(3600)


class _Stopper:
    """atexit frees its handlers' arguments when all of them have run. Until then, any may need our threads."""

    def __del__(self) -> None:
        global _stopped
        if _stdlib.threading.main_thread().is_alive():  # the handlers were only cleared, as multiprocessing does
            return
        deadline = time.monotonic() + _EXIT_PATIENCE
        _await_rest(deadline)  # while one may still be waiting for another
        _stopped = True
        _await_rest(deadline)


def _await_rest(deadline: float) -> None:
    while _busy and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_fork() -> None:
    global _stopped, _registered
    _busy.clear()
    _stopped = _registered = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
