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
from typing import Any, TypeAlias, TypeVar, cast

from . import _runtime, _threads
from ._errors import RDMACancelledError, RDMAError
from ._future import Future, promise
from ._native import imported

T = TypeVar("T")
Steps: TypeAlias = Generator[Future[Any], None, T]

_CANCEL_PATIENCE = 5  # seconds for a step, which may be a user's function that waits for whoever is cancelling
_in_a_step: dict[int, Stepped[Any]] = {}  # by thread


class Stepped(Future[T]):
    """A cancel goes to whatever the steps wait for, from then on. So they tidy up as after any other failure."""

    _subject: tuple[str, bytes, float] | None = None  # its name, the model's handle, and when it began
    _awaited: Future[Any] | None = None
    _cancelled = False

    def cancel(self) -> None:
        self._interrupt()
        if _in_a_step.get(get_ident()) is self:
            return
        try:
            if awaited := self._awaited:
                awaited.exception()
            self._wait(_CANCEL_PATIENCE)
        except TimeoutError:
            _runtime.log(30, "a cancelled operation uses its memory until its loader or load_state_dict has returned")

    def progress(self) -> tuple[int, int]:
        counts = awaited.progress() if (awaited := self._awaited) else (0, 0)
        return counts if counts[1] else self._counts or (0, 0)

    def _interrupt(self) -> None:
        self._cancelled = True
        if awaited := self._awaited:
            awaited._interrupt()

    def _follow(self, awaited: Future[Any] | None) -> None:
        self._counts, self._awaited = self.progress(), awaited
        if self._cancelled:
            self._interrupt()


def run_steps(steps: Steps[T], operation: str, handle: bytes) -> Future[T]:
    began, awaited, modes = time.monotonic(), next(steps), _torch_modes()
    outcome: list[Any] = [None, None]

    def result(_: object) -> T:
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]  # type: ignore[no-any-return]

    def drive(future: Stepped[T]) -> None:
        try:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                outcome[0] = _finish(future, steps, awaited)
        except BaseException as error:
            outcome[1] = error if isinstance(error, Exception) else RDMAError(f"a step was stopped by {error!r}")
        finally:
            steps.close()  # so that its memory is free before anyone hears of the end
            future._follow(None)
            if future._cancelled:
                outcome[:] = None, _as_cancelled(outcome[1], operation)
            _in_a_step.pop(get_ident(), None)
            resolve()

    promised, resolve = promise(result, Stepped)
    future = cast("Stepped[T]", promised)
    future._subject, future._awaited = (operation, handle, began), awaited
    if not _threads.start("monarch_rdma steps", drive, future):
        drive(future)
    return future


def within_step(future: Future[T]) -> Future[T]:
    """Lets a cancel reach a future that a step waits for without yielding it."""
    if stepped := _in_a_step.get(get_ident()):
        stepped._follow(future)
    return future


def _finish(future: Stepped[T], steps: Steps[T], awaited: Future[Any]) -> T:
    while True:
        future._follow(awaited)
        awaited._wait_at_rest()
        _in_a_step[get_ident()] = future
        try:
            awaited = next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        _in_a_step.pop(get_ident(), None)


def _as_cancelled(error: Exception | None, operation: str) -> Exception:
    if isinstance(error, RDMACancelledError) and error.failures:  # Go's, which says how far it got
        return error.with_traceback(None)  # whose frames would keep the memory
    return RDMACancelledError(f"the {operation} was cancelled")


def _torch_modes() -> list[Any]:
    """What torch keeps for each thread and a step depends on, as context managers."""
    torch = imported("torch")
    if not hasattr(torch, "inference_mode") or torch is None:
        return []
    streams = [torch.cuda.stream(torch.cuda.current_stream(gpu)) for gpu in tuple(_runtime.gpus)]
    if torch.is_inference_mode_enabled():
        return [torch.inference_mode(), *streams]
    return streams if torch.is_grad_enabled() else [torch.no_grad(), *streams]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_a_step.clear)
