"""The future that every operation returns."""

from __future__ import annotations

import array
import itertools
import time
from collections.abc import Callable, Generator
from sys import modules
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _runtime
from ._errors import RDMAError, checked, failure, refusal
from ._runtime import pending

if TYPE_CHECKING:
    import asyncio

    from ._core_type import Core

T = TypeVar("T")

_SUCCEEDED, _PENDING = 0, 1  # states of a ticket; the third is failure
_SLICE = 0.05  # seconds between looks for Ctrl-C
TIMES = (int, float)  # the types of timeout that need no closer look
_tickets = itertools.count(1)

# Beside a busy thread, the GIL takes 5 ms to get back. For a spell after that has been seen,
# a wait for a small transfer first keeps it for a moment.
_SLOW_RETURN, _CROWDED_SPELL = 0.002, 0.5
_crowded_until = 0.0


class Future(Generic[T]):
    """An operation that has been started. It goes on even if this object is thrown away.

    Wait with `get()` in a thread, or with `await` on any asyncio loop.
    """

    # The defaults spare the usual future most of its assignments.
    _ticket = 0  # zero once it has ended
    _memory: object = None  # what the operation uses
    _error: Exception | None = None
    _value: Any = None
    _cell: Any = None  # where Go writes its results
    _callbacks: list[Callable[[Future[T]], object]] | None = None
    _on_success: Callable[[], Any] | None = None  # gives the value; may run twice

    def get(self, timeout: float | None = None) -> T:
        """Waits for the result. If `timeout` runs out, raises TimeoutError and the operation goes on."""
        if self._ticket or timeout is not None:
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
            core = _runtime.core or _runtime.start()
            self._settle(core, core.PollTicket(ticket))
        return not self._ticket

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Calls `fn(self)` once the operation has ended: now, or in the thread that sees the end."""
        if not callable(fn):
            raise TypeError(f"the callback must be callable, not {type(fn).__name__}")
        self.__dict__.setdefault("_callbacks", []).append(fn)
        if self.done():
            self._call_back()

    def as_asyncio(self) -> asyncio.Future[T]:
        """An asyncio future on the running loop. Cancelling it leaves the operation going."""
        import asyncio

        loop = asyncio.get_running_loop()
        mirror: asyncio.Future[T] = loop.create_future()

        def copy() -> None:
            if mirror.done():
                return
            if self._error is None:
                mirror.set_result(self._value)
            else:
                mirror.set_exception(self._error.with_traceback(None))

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

    def __await__(self) -> Generator[Any, None, T]:
        if self._ticket:
            yield  # other tasks run first, and may start transfers of their own
            self._glance()
        if not self.done():
            yield from self.as_asyncio()
        return self.get()

    def __repr__(self) -> str:
        state = "pending" if not self.done() else "succeeded" if self._error is None else repr(self._error)
        return f"<monarch_rdma.Future {state}>"

    def __reduce__(self) -> str:
        raise TypeError("a Future belongs to its process, and cannot be pickled or copied")

    def _keep(self, memory: object) -> None:
        """Replaces what is held until the end."""
        self._memory = memory
        if not self._ticket:
            self._memory = None

    def _wait(self, timeout: float | None) -> None:
        global _crowded_until
        began = time.monotonic()
        deadline = None if timeout is None else began + seconds(timeout, allow_zero=True)
        if began < _crowded_until and deadline != began:
            self._glance()
        while ticket := self._ticket:
            core = _runtime.core or _runtime.start()
            wait = _SLICE if deadline is None else max(0.0, min(_SLICE, deadline - time.monotonic()))
            self._collect(core, core.WaitTicket, ticket, wait)
            if (now := time.monotonic()) - began > _SLOW_RETURN < core.SinceWake():
                _crowded_until = now + _CROWDED_SPELL
            if self._ticket and not wait:
                raise TimeoutError(f"no result after {timeout} s; the operation goes on")

    def _glance(self) -> None:
        if ticket := self._ticket:
            core = _runtime.core or _runtime.start()
            self._collect(core, core.GlanceTicket, ticket)

    def _collect(self, core: Core, wait: Callable[..., int], *arguments: float) -> None:
        try:
            self._settle(core, wait(*arguments))
        except BaseException:
            self.done()  # an end that this thread saw is reported to no other
            raise

    def _settle(self, core: Core, state: int) -> None:
        """Publishes an end. Threads may race here: all but the first change nothing."""
        ticket = self._ticket
        if state == _PENDING or not ticket:
            return
        error = None if checked(core, state) == _SUCCEEDED else failure(core, ticket)
        value = self._on_success() if self._on_success and state == _SUCCEEDED and self._ticket else None
        self._memory = None
        if self._ticket:
            self._error, self._value, self._ticket = error, value, 0
        self._memory = None  # again, in case of a _keep since
        pending.pop(ticket, None)
        if error is not None:
            core.Forget(ticket)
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

    def _orphan(self) -> None:
        """Ends this copy of a future in a forked child."""
        if self._ticket:
            self._error = RDMAError("this operation was started before a fork, and only the parent sees its end")
            self._ticket, self._memory, self._callbacks = 0, None, None


def seconds(timeout: Any, *, allow_zero: bool = False) -> float:
    """Checks a timeout."""
    import numbers

    is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
    if is_number and (timeout > 0 or (allow_zero and timeout == 0)):
        return float(min(timeout, 10**10))
    raise ValueError(f"timeout must be a number of seconds above zero, not {timeout!r}")


def begin(
    core: Core,
    start: Callable[..., int],
    timeout: float,
    arguments: tuple[int, ...],
    memory: object = None,
    on_success: Callable[[], T] | None = None,
    cell: Any = None,
) -> Future[T]:
    """Calls one of the native functions that take a ticket, keeping `memory` until the end."""
    if type(timeout) not in TIMES or not 0 < timeout < 1_000_000_000:
        timeout = seconds(timeout)
    future: Future[T] = Future()
    future._ticket = ticket = next(_tickets)
    future._memory = memory
    # Before the call, so that neither the event thread nor Ctrl-C can come between.
    pending[ticket] = future
    if on_success:
        future._on_success = on_success
    try:
        if cell is None and "opentelemetry.sdk" not in modules:
            state = start(ticket, timeout, *arguments)
        else:
            state = _start_observed(core, start, future, (ticket, timeout, *arguments), cell)
    except BaseException:
        future._on_success = None  # it may never have started
        future.done()
        raise
    if state == _SUCCEEDED and not on_success and not future._callbacks:
        future._ticket, future._memory = 0, None
        del pending[ticket]
    elif state < 0:
        del pending[ticket]
        raise refusal(core, state)
    elif state != _PENDING:
        future._settle(core, state)
    return future


def begin_valued(
    core: Core, start: Callable[..., int], timeout: float, arguments: tuple[int, ...], memory: object = None
) -> Future[int]:
    """`begin` for an operation whose result is a number."""
    cell = _new_cell()
    return begin(core, start, timeout, arguments, memory, lambda: cell[0], cell)


def _new_cell() -> array.array[int]:
    return array.array("q", (0, 0))


def _start_observed(
    core: Core, start: Callable[..., int], future: Future[Any], arguments: tuple[Any, ...], cell: Any
) -> int:
    future._cell = cell = cell or _new_cell()
    if "opentelemetry.sdk" in modules:
        from . import _telemetry

        if end := _telemetry.watch(start.__name__, cell):
            future._callbacks = [end]
    try:
        core.Observe(arguments[0], cell.buffer_info()[0])
        return start(*arguments)
    finally:
        core.Observe(arguments[0], 0)
