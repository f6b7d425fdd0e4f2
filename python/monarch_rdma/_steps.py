"""Operations that have steps in Python between their transfers, such as a `load_state_dict`.

One is a generator, which yields each future that it has to wait for. Its first step runs in the
caller, so mistakes are raised at the call. The rest run in a thread of their own: they go on
with nobody waiting, and never hold up the thread that hears Go's events.
"""

from __future__ import annotations

import os
import time
from _thread import get_ident
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any, TypeAlias, TypeVar

from . import _runtime, _stdlib
from ._errors import RDMAError
from ._future import Future, promise
from ._native import imported

T = TypeVar("T")
Steps: TypeAlias = Generator[Future[Any], None, T]

_EXIT_PATIENCE = 60  # seconds
_in_a_step: set[int] = set()  # by thread
_exit_registered = _exiting = False


def run_steps(steps: Steps[T]) -> Future[T]:
    global _exit_registered
    awaited, modes = next(steps), _torch_modes()
    outcome: list[Any] = [None, None]

    def result(_: object) -> T:
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]  # type: ignore[no-any-return]

    def drive(in_caller: bool) -> None:
        try:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                outcome[0] = _finish(steps, awaited, in_caller)
        except BaseException as error:
            outcome[1] = error if isinstance(error, Exception) else RDMAError(f"a step was stopped by {error!r}")
        finally:
            steps.close()  # so that its memory is free before anyone hears of the end
            _in_a_step.discard(get_ident())
            resolve()

    future, resolve = promise(result)
    if not _exit_registered:
        _stdlib.atexit.register(_before_exit)
        _exit_registered = True
    if _exiting or not _runtime.start_thread("monarch_rdma steps", drive, False):
        drive(True)
    return future


def _finish(steps: Steps[T], awaited: Future[Any], in_caller: bool) -> T:
    while True:
        awaited.exception()
        _in_a_step.add(get_ident())
        if _exiting and not in_caller:
            raise RDMAError("the process began to exit before this operation had ended")
        try:
            awaited = next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        _in_a_step.discard(get_ident())


def _torch_modes() -> list[Any]:
    """What torch keeps for each thread and a step depends on, as context managers."""
    torch = imported("torch")
    if not hasattr(torch, "inference_mode") or torch is None:
        return []
    streams = [torch.cuda.stream(torch.cuda.current_stream(gpu)) for gpu in tuple(_runtime.gpus)]
    if torch.is_inference_mode_enabled():
        return [torch.inference_mode(), *streams]
    return streams if torch.is_grad_enabled() else [torch.no_grad(), *streams]


def _before_exit() -> None:
    """Lets the steps that have begun end, since a thread that Python stops inside torch aborts the process."""
    global _exiting
    _exiting, deadline = True, time.monotonic() + _EXIT_PATIENCE
    while _in_a_step and time.monotonic() < deadline:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_a_step.clear)
