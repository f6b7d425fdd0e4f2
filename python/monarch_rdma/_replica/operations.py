"""A replica's pulls, fetches and applies, which take turns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import _runtime
from .._errors import BufferDroppedError, ModelChangedError, PeerUnreachableError, RDMAError
from .._future import Future, begin, promise
from .._local.flat import mark_written
from .._model.transfers import outside_inference_mode
from .._steps import Steps, run_steps
from .destination import Destination
from .mapping import Choice, Mapping, Own
from .marks import Mark, all_are_as
from .owners import Owners
from .waiting import Deadline

_FIRST_PAUSE, _LAST_PAUSE = 0.01, 0.5  # seconds between looks for an owner that has gone
_CLOSE_PATIENCE = 1  # seconds that a close waits for other replicas' reads, and for a step in Python

_Attempt = Callable[[int, Deadline], Steps[int | None]]
"""Gives the version, or None if it has to be made again."""


class Operations:
    def __init__(self, owners: Owners, state: Any, mapping: Mapping, strict: bool, share: bool) -> None:
        self._owners, self._state, self._mapping, self._strict, self._share = owners, state, mapping, strict, share
        self.closed, self.forks = False, _runtime.forks
        self._destination = Destination(owners.session, share)
        self._core, self._id = self._destination.core, self._destination.id
        self._turns: list[Future[None]] = []  # of the operations that have not ended; the first is running
        self._lost = False  # the last one has failed, perhaps since an owner is gone without a word
        self._filled: dict[str, Mark] | None = None  # the state as it was left, once Python's steps are done too
        self._outlines: list[str] = []  # of the last version that Go has read
        self._prepare(Own(state), Deadline(60))

    def for_fork(self) -> Operations:
        self._owners.open()
        return Operations(self._owners, self._state, self._mapping, self._strict, self._share)

    def version(self) -> int | None:
        filled = self._filled
        if filled is None or self.forks != _runtime.forks:
            return None
        version = self._core.ReplicaVersion(self._id)
        return version if version >= 0 and filled is self._filled else None

    def gaps(self) -> tuple[list[str], list[str]]:
        unread, unwritten = self._core.ReplicaGaps(self._id)
        return unread + self._mapping.unread, unwritten + self._mapping.unwritten

    def warn_of_unmatched(self) -> None:
        session = self._owners.session
        session.warn(self._core.Unmatched(session.id, list(Own(self._state).tensors)), stacklevel=3)

    def pull(self, at_least: int, deadline: Deadline) -> Future[int]:
        return run_steps(self._run(self._pull, at_least, deadline))

    def fetch(self, at_least: int, deadline: Deadline) -> Future[int]:
        return run_steps(self._run(self._fetch, at_least, deadline))

    def apply(self) -> int:
        with self._turn() as turn:
            if self._turns[0] is not turn:
                raise ValueError("cannot apply while a pull or a fetch is under way: wait for it first")
            own = Own(self._state)
            choice = self._prepare(own, Deadline(60))
            before, self._filled = self._filled, None
            applying: Future[int] = begin(self._core.ApplyReplica, 1, (self._id,), self._begin_writing(choice))
            if applying.exception() is not None or applying.get() < 0:
                self._filled = before  # Go knows whether it has written any of it
            if (version := applying.get()) >= 0 and self._finish(own, choice):
                return version
        return self.pull(0, Deadline(60)).get()  # the state has changed so that what was fetched does not fill it

    def close(self) -> None:
        was_open, self.closed = not self.closed, True
        if was_open and self.forks == _runtime.forks:
            for future in (self._destination.close(), *self._turns):
                with suppress(TimeoutError):
                    future.exception(_CLOSE_PATIENCE)

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("the replica is closed")

    @contextmanager
    def _turn(self) -> Iterator[Future[None]]:
        """A place in the queue."""
        turn: Future[None]
        turn, end = promise(lambda _: None)
        try:
            self._turns.append(turn)
            yield turn
        finally:
            with suppress(ValueError):
                self._turns.remove(turn)
            end()

    def _run(self, attempt: _Attempt, at_least: int, deadline: Deadline) -> Steps[int]:
        deadline.on_wake = self._check_open
        with self._turn() as turn:
            while (first := self._turns[0]) is not turn:
                yield from deadline.wait_for(first, "an earlier pull or fetch has not ended")
            pause = _FIRST_PAUSE
            while True:
                if self._lost and (yield from self._owners.find_again(deadline)):
                    self._check_open()
                    self._core.ReplicaFollow(self._id, self._owners.session.id)
                self._lost = False
                try:
                    if (version := (yield from attempt(at_least, deadline))) is not None:
                        return version
                    deadline.check("the state's tensors kept moving")
                except ModelChangedError:
                    self._mapping.forget()
                    self._destination.forget()
                    deadline.check("the owner's keys, shapes or dtypes kept changing")
                except RDMAError as error:
                    self._check_open()
                    self._lost = True
                    if not (self._owners.can_change and isinstance(error, (PeerUnreachableError, BufferDroppedError))):
                        raise
                    _runtime.log(20, f"a replica looks for its model again: {error}")
                    yield from deadline.pause(pause, f"the owner has gone, and no other was found: {error}")
                    pause = min(2 * pause, _LAST_PAUSE)

    def _pull(self, at_least: int, deadline: Deadline) -> Steps[int | None]:
        # The wait comes first, so that the state is free meanwhile.
        checking: Future[int] = begin(self._core.CheckReplica, deadline.left(), (self._id, at_least))
        yield checking
        version, own = checking.get(), Own(self._state)
        if version >= 0 and self._filled is not None and all_are_as(own.marks, self._filled):
            return version
        choice = self._prepare(own, deadline)
        before, self._filled = self._filled, None
        try:
            guards = self._begin_writing(choice)
            self._destination.serve(guards)
            version = yield from self._fill(True, at_least, deadline, guards)
        except RDMAError:
            self._filled = before  # Go knows whether it has written any of it
            raise
        finally:
            self._destination.settle()
        now = Own(self._state)
        if not all(key in now.marks and own.marks[key].lies_as(now.marks[key]) for key in self._in_place(own, choice)):
            return None
        return version if self._finish(own, choice) else None

    def _fetch(self, at_least: int, deadline: Deadline) -> Steps[int | None]:
        choice = self._prepare(Own(self._state), deadline)  # since a delta may start from the state
        return (yield from self._fill(False, at_least, deadline, self._destination.guard(choice)))

    def _fill(self, pull: bool, at_least: int, deadline: Deadline, guards: object) -> Steps[int]:
        filling: Future[tuple[int, list[str] | None, list[str]]]
        filling = begin(self._core.FillReplica, deadline.left(), (self._id, at_least, pull), guards, span="submit")
        yield filling
        version, outlines, messages = filling.get()
        self._outlines = outlines or self._outlines
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return version

    def _prepare(self, own: Own, deadline: Deadline) -> Choice:
        """Plans by the tables that are known here. If those do not fit and may be out of date, it asks the owners."""
        self._check_open()
        session = self._owners.session
        with outside_inference_mode():  # an object may keep the new tensors, and train them
            try:
                return self._destination.prepare(self._mapping, own, session, self._strict)
            except Exception:
                generation = session.contents().generation
                if not session.changing or session.refresh(deadline.left()).exception():
                    raise
                if session.contents().generation == generation:
                    raise
            self._mapping.forget()
            return self._destination.prepare(self._mapping, own, session, self._strict)

    def _begin_writing(self, choice: Choice) -> dict[int, object]:
        """Returns what to keep until Go's part has ended."""
        guards = self._destination.guard(choice)
        self._destination.wait_for_gpus(choice)
        mark_written([tensor for at in choice.loaded() for tensor in choice.targets[at][1].written()])
        self._destination.note_written(choice)
        return guards

    def _in_place(self, own: Own, choice: Choice) -> list[str]:
        """The state's own tensors that Go fills."""
        loaded = (self._destination.given[at] for at in choice.loaded())
        return [key for key, mark in loaded if key in own.marks and mark.lies_as(own.marks[key])]

    def _finish(self, own: Own, choice: Choice) -> bool:
        """Does Python's part, and returns whether the state now holds the version."""
        if choice.finish is None:
            self._filled = {key: own.marks[key]._replace(counters=one.counters()) for key, one in own.tensors.items()}
            return True
        if not choice.finish(self._outlines):
            return False
        self._destination.note_written(choice, own.marks)
        self._filled = Own(self._state).marks
        return True
