"""The future that every operation returns."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Generator
from sys import modules
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _native, _runtime, _threads
from ._errors import RDMAError, from_report
from ._native import hot
from ._runtime import pending

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

T = TypeVar("T")

_SUCCEEDED, _PENDING, _ENDED = range(3)  # the states of a ticket: see bindings/tickets.go
_STATES = 4  # the call that starts an operation adds this many times its size to its state
_SLICE = 0.05  # seconds between looks for Ctrl-C
_TIMES = (int, float)  # the types of timeout that need no closer look
_tickets = itertools.count(1)


class Future(hot.Future, Generic[T]):
    """An operation that has been started. It goes on even if this object is thrown away.

    Wait with `get()` in a thread, or with `await` on any asyncio loop.
    """

    # The defaults spare the usual future most of its assignments.
    _transports: list[str] | None = None
    _counts: tuple[int, int] | None = None  # its last progress, unless that is all of its size
    _callbacks: list[Callable[[Future[T]], object]] | None = None

    if TYPE_CHECKING:

        def get(self, timeout: float | None = None) -> T:
            """Waits for the result. If `timeout` runs out, raises TimeoutError and the operation goes on."""

    def _get(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        if self._error is None:
            return self._value  # type: ignore[no-any-return]
        try:
            raise self._error.with_traceback(None)
        finally:
            del self  # or the traceback would make a cycle

    def result(self, timeout: float | None = None) -> T:
        """The same as `get`."""
        return self.get(timeout)

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Waits like `get`, and returns what it would raise, or None."""
        self._wait(timeout)
        return self._error

    def done(self) -> bool:
        """Whether the operation has ended, well or badly."""
        if ticket := self._ticket:
            self._settle(ticket, hot.wait_for_ticket(ticket, 0))
        return not self._ticket

    def cancel(self) -> None:
        """Ends the operation as a timeout would, but with RDMACancelledError, unless it has ended.

        Its local memory is free when this returns. Bytes that it had sent may still land.
        """
        self._interrupt()
        self._wait(None)

    def progress(self) -> tuple[int, int]:
        """How many bytes have arrived, and of how many. It is (0, 0) for a wait, and while the size is not known."""
        return self._progress_in_go() or self._counts or (self._size, self._size)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Calls `fn(self)` once the operation has ended: now, or in the thread that sees the end."""
        if not callable(fn):
            raise TypeError(f"the callback must be callable, not {type(fn).__name__}")
        if getattr(fn, "__module__", None) == "asyncio.tasks":  # which has to be called on its loop
            raise TypeError("asyncio.wait takes only asyncio's own futures: give it future.as_asyncio()")
        self.__dict__.setdefault("_callbacks", []).append(fn)
        if self.done():
            self._call_back()

    def as_asyncio(self) -> asyncio.Future[T]:
        """An asyncio future on the running loop. Cancelling it leaves the operation going."""
        loop = _native.import_late("asyncio").get_running_loop()
        mirror: asyncio.Future[T] = loop.create_future()

        def copy() -> None:
            if not mirror.done():
                self._copy_to(mirror)

        def wake(_: object) -> None:
            try:
                loop.call_soon_threadsafe(copy)
            except RuntimeError:
                if not loop.is_closed():
                    raise

        if self.done():
            copy()
        else:
            self.add_done_callback(wake)
        return mirror

    def as_concurrent(self) -> concurrent.futures.Future[T]:
        """A future for `concurrent.futures.wait` and `as_completed`. It is running, so only this one can cancel."""
        mirror: concurrent.futures.Future[T] = _native.import_late("concurrent.futures").Future()
        mirror.set_running_or_notify_cancel()
        self.add_done_callback(lambda ended: ended._copy_to(mirror))
        return mirror

    def __await__(self) -> Generator[Any, None, T]:
        if self._ticket:
            yield  # other tasks run first, and may start transfers of their own
            if ticket := self._ticket:
                self._collect(hot.poll_briefly, ticket)
        if not self.done():
            yield from self.as_asyncio()
        return self.get()

    def __repr__(self) -> str:
        state = "pending" if not self.done() else "succeeded" if self._error is None else repr(self._error)
        return f"<monarch_rdma.Future {state}>"

    def __reduce__(self) -> str:
        raise TypeError("a Future belongs to its process, and cannot be pickled or copied")

    def _copy_to(self, mirror: asyncio.Future[T] | concurrent.futures.Future[T]) -> None:
        if self._error is None:
            mirror.set_result(self._value)
        else:
            mirror.set_exception(self._error.with_traceback(None))

    def _interrupt(self) -> None:
        """A cancel that does not wait."""
        if ticket := self._ticket:
            _native.load().Cancel(ticket)

    def _progress_in_go(self) -> tuple[int, int] | None:
        counts = _native.load().Progress(ticket) if (ticket := self._ticket) else None
        return counts and (counts[0], counts[1])

    def _wait(self, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + seconds(timeout, allow_zero=True)
        while ticket := self._ticket:
            wait = _SLICE if deadline is None else max(0.0, min(_SLICE, deadline - time.monotonic()))
            self._collect(hot.wait_for_ticket, ticket, wait)
            if self._ticket and not wait:
                done, total = self.progress()
                how_far = f", at {done} of {total} bytes" if total else ""
                raise TimeoutError(f"no result after {timeout} s{how_far}; the operation goes on")

    def _wait_at_rest(self) -> None:
        """For one of our threads, so that an exit does not wait with it."""
        while ticket := self._ticket:
            self._collect(lambda *arguments: _threads.rest(hot.wait_for_ticket, *arguments), ticket, _SLICE)

    def _collect(self, wait: Callable[..., int], ticket: int, *arguments: float) -> None:
        try:
            self._settle(ticket, wait(ticket, *arguments))
        except BaseException:  # Ctrl-C. An end that this thread has seen is reported to no other.
            self._settle(ticket, hot.wait_for_ticket(ticket, 0))
            raise

    def _settle(self, ticket: int, state: int) -> None:
        """Publishes an end. Threads may race here: all but the first change nothing."""
        if state == _PENDING:
            return
        value = error = None
        if state == _ENDED and (outcome := _native.load().Outcome(ticket)):
            value, self._transports = outcome["value"], outcome["transports"]
            error = from_report(outcome["error"]) if outcome["error"] else None
            if outcome["progress"][1]:
                self._counts = tuple(outcome["progress"])
        if error is None and (then := self._then) and self._ticket:
            try:
                value = then(value)
            except Exception as raised:
                value, error = None, raised
        self._memory = None
        self._end(value, error)
        self._memory = self._then = None  # again, in case of a `keep` since
        pending.pop(ticket, None)
        if state == _ENDED:
            _native.load().Forget(ticket)
        if self._callbacks:
            self._call_back()

    def _call_back(self) -> None:
        while callbacks := self._callbacks:
            try:
                callback = callbacks.pop(0)
            except IndexError:  # another thread took it
                return
            try:
                callback(self)
            except KeyboardInterrupt:
                raise
            except BaseException:
                _runtime.log(40, f"the callback {callback!r} raised an exception", exc_info=True)


def seconds(timeout: Any, *, allow_zero: bool = False) -> float:
    """Checks a timeout."""
    is_number = type(timeout) in _TIMES or (
        isinstance(timeout, _native.import_late("numbers").Real) and not isinstance(timeout, bool)
    )
    if is_number and (timeout > 0 or (allow_zero and timeout == 0)):
        return float(min(timeout, 10**10))
    raise ValueError(f"timeout must be a number of seconds above zero, not {timeout!r}")


def may_skip_ticket(timeout: Any) -> bool:
    """Whether an operation that can be done at once needs neither its timeout checked nor a span."""
    return type(timeout) in _TIMES and timeout > 0 and "opentelemetry.sdk" not in modules


def begin(
    start: Callable[..., int],
    timeout: float,
    arguments: tuple[Any, ...],
    memory: object = None,
    then: Callable[[Any], T] | None = None,
    span: str = "",
    kind: type[Future[Any]] = Future,
) -> Future[T]:
    """Calls one of the core's functions that take a ticket, keeping `memory` until the end.

    `then` makes the result from Go's value, in whichever thread sees the end, and may run twice.
    `span` is the operation's name for OpenTelemetry, if it moves bytes.
    """
    if type(timeout) not in _TIMES or not 0 < timeout < 1_000_000_000:
        timeout = seconds(timeout)
    future: Future[T] = kind()
    future._ticket = ticket = next(_tickets)
    future._memory, future._then = memory, then
    try:
        pending[ticket] = future  # before the call, so that neither the event thread nor Ctrl-C can come between
        if span and "opentelemetry.sdk" in modules:
            end = _native.import_late("monarch_rdma._telemetry").watch(span)
            future._callbacks = [lambda ended: end(ended._error, ended._transports or [])]
            _native.load().Watch(ticket)
        future._size, state = divmod(start(ticket, timeout, *arguments), _STATES)
        if state == _SUCCEEDED and then is None:  # as `_settle` would, but sooner
            future._ticket, future._memory = 0, None
            del pending[ticket]
        elif state != _PENDING:
            future._settle(ticket, state)
    except BaseException:
        future._then = future._callbacks = None  # it may never have started
        if future.done():
            pending.pop(ticket, None)
            _native.load().Forget(ticket)
        raise
    return future


def keep(future: Future[Any], make: Callable[..., object], *arguments: object) -> None:
    """Unless an operation has ended already, replaces what it holds by `make(*arguments)`."""
    if future._ticket:
        future._memory = make(*arguments)
        if not future._ticket:
            future._memory = None


def promise(result: Callable[[Any], T], kind: type[Future[Any]] = Future) -> tuple[Future[T], Callable[[], object]]:
    """A future that Python ends itself, and the function that ends it with what `result` returns or raises."""
    core = _runtime.core or _runtime.start()
    future = begin(core.Promise, 1, (), None, result, kind=kind)
    ticket = future._ticket
    return future, lambda: core.Resolve(ticket)


def _orphan_all() -> None:
    """Ends a forked child's copies of the futures."""
    while pending:
        future = pending.popitem()[1]
        future._end(None, RDMAError("this operation was started before a fork, and only the parent sees its end"))
        future._memory = future._then = future._callbacks = None
        future._counts = future._counts or (0, future._size)


hot.use_futures(Future, _tickets, pending)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_orphan_all)
