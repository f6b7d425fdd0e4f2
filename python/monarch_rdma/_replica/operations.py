"""A replica's pulls, fetches and applies."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import _runtime
from .._errors import BufferDroppedError, ModelChangedError, PeerUnreachableError, RDMAError, RDMATimeoutError
from .._future import Future, begin
from .._model.transfers import outside_inference_mode
from .._steps import Steps
from .destination import Destination
from .mapping import Choice, Mapping
from .own import Own
from .owners import Owners
from .turns import Turns
from .waiting import Deadline

_FIRST_PAUSE, _LAST_PAUSE = 0.01, 0.5  # seconds between looks for an owner that has gone
_CLOSE_PATIENCE = 1  # seconds that a close waits for other replicas' reads, and for a step in Python
_IN_STATE = object()

_Attempt = Callable[[int, Deadline], Steps[int | None]]
"""Gives the version, or None if it has to be made again."""


class Operations:
    def __init__(self, owners: Owners, state: Any, mapping: Mapping, strict: bool, share: bool) -> None:
        self._owners, self._state, self._mapping, self._strict, self._share = owners, state, mapping, strict, share
        self.closed, self.forks = False, _runtime.forks
        self.version: int | None = None
        """The one that the state was filled with, once Python's part is done too."""
        self._destination, self._turns = Destination(owners.session, share), Turns()
        self._core, self._id = self._destination.core, self._destination.id
        self._lost = False  # the last operation has failed, perhaps since an owner is gone without a word
        self._outlines: list[str] = []  # of the last version that Go has read
        self._fetched: object = None  # for an apply: _IN_STATE, or the table of what is in the spare memory
        self._changed: set[str] = set()  # our keys, until Go has been told
        own = Own(state)
        self._seen = own.seen
        self._prepare(own, Deadline(60))

    def for_fork(self) -> Operations:
        self._owners.open()
        return Operations(self._owners, self._state, self._mapping, self._strict, self._share)

    def unread(self) -> list[str]:
        values = [key for key in self._owners.session.contents().flat.values if key not in self._mapping.values_read]
        return self._core.ReplicaGaps(self._id)[0] + values

    def unwritten(self) -> list[str]:
        return self._core.ReplicaGaps(self._id)[1] + self._mapping.unwritten

    def warn_of_unmatched(self) -> None:
        session = self._owners.session
        session.warn(self._core.Unmatched(session.id, list(self._seen.marks)), stacklevel=3)

    def pull(self, at_least: int, deadline: Deadline) -> Future[int]:
        return self._start("pull", self._repeat(self._pull, at_least, deadline), deadline)

    def fetch(self, at_least: int, deadline: Deadline) -> Future[int]:
        return self._start("fetch", self._repeat(self._fetch, at_least, deadline), deadline)

    def apply(self) -> int:
        if self._turns.queue:
            raise ValueError("cannot apply while a pull or a fetch is under way: wait for it first")
        deadline = Deadline(60)
        return self._start("apply", self._apply(deadline), deadline).get()

    def close(self) -> None:
        self.closed = True
        if self.forks == _runtime.forks:
            for future in (self._destination.close(), *self._turns.queue):
                with suppress(TimeoutError):
                    future.exception(_CLOSE_PATIENCE)
        self._mapping.forget()

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("the replica is closed")

    def _start(self, operation: str, steps: Steps[int], deadline: Deadline) -> Future[int]:
        deadline.on_wake = self._check_open
        return self._turns.take(steps, deadline, operation, self._owners.session.handle)

    def _repeat(self, attempt: _Attempt, at_least: int, deadline: Deadline) -> Steps[int]:
        pause = _FIRST_PAUSE
        while True:
            self._check_open()
            if self._lost and (yield from self._owners.find_again(deadline)):
                self._core.ReplicaFollow(self._id, self._owners.session.id)
            self._lost = False
            try:
                if (version := (yield from attempt(at_least, deadline))) is not None:
                    return version
                deadline.check("the state's tensors kept moving")
            except ModelChangedError:
                self._destination.forget()
                deadline.check("the owner's keys, shapes or dtypes kept changing")
            except RDMAError as error:
                self._check_open()
                self._lost = True
                if isinstance(error, RDMATimeoutError):
                    deadline.restate(error)
                if not (self._owners.can_change and isinstance(error, (PeerUnreachableError, BufferDroppedError))):
                    raise
                if pause == _FIRST_PAUSE:
                    _runtime.log(20, f"a replica looks for its model again: {error}")
                yield from deadline.pause(pause, f"the owner has gone, and no other was found: {error}")
                pause = min(2 * pause, _LAST_PAUSE)

    def _pull(self, at_least: int, deadline: Deadline) -> Steps[int | None]:
        if (own := (yield from self._look_for_work(at_least, deadline))) is not None:
            if self._changed:
                self.version = None
            choice = self._prepare(own, deadline)
            before, self.version = self.version, None
            guards = self._begin_writing(choice, own)
            self._destination.serve(guards)
            try:
                filling = self._fill(True, at_least, deadline, guards)
                yield filling
            finally:
                self._destination.settle(guards)
            del guards  # since an object may resize its tensors as it loads
            self._restore_if_failed(filling, before)
            version = self._accept(filling)
            if self._has_moved(choice, own) or not self._finish(choice):
                return None
            self.version = version
        self._fetched = self._fetched and _IN_STATE
        return self.version

    def _fetch(self, at_least: int, deadline: Deadline) -> Steps[int | None]:
        if (own := (yield from self._look_for_work(at_least, deadline))) is None:
            self._fetched = _IN_STATE
            return self.version
        choice = self._prepare(own, deadline)  # since a delta may start from the state
        filling = self._fill(False, at_least, deadline, self._destination.guard(choice, own))
        yield filling
        version, self._fetched = self._accept(filling), (self._owners.session.contents().table,)
        return version

    def _apply(self, deadline: Deadline) -> Steps[int]:
        if self._fetched is None:
            raise ValueError("there is nothing to apply: each apply follows a fetch that has succeeded")
        if (version := (yield from self._put_in_place(deadline))) is None:
            version = yield from self._repeat(self._pull, 0, deadline)
        self._fetched = None
        return version

    def _put_in_place(self, deadline: Deadline) -> Steps[int | None]:
        """Gives None if the state, or the owner's, has changed so that what was fetched does not fill it."""
        own = self._look()
        if self._fetched is _IN_STATE and not self._changed and self.version is not None:
            return self.version
        if self._changed:
            self.version = None
        if self._fetched != (self._owners.session.contents().table,):
            return None
        choice = self._prepare(own, deadline)
        before, self.version = self.version, None
        applying: Future[int] = begin(self._core.ApplyReplica, 1, (self._id,), self._begin_writing(choice, own))
        yield applying
        self._restore_if_failed(applying, before)
        if (version := applying.get()) < 0 or (choice.finish and self._has_moved(choice, own)):
            return None
        if self._finish(choice):
            self.version = version
        return self.version

    def _look_for_work(self, at_least: int, deadline: Deadline) -> Steps[Own | None]:
        """Waits for the version, while the state is free. Gives the state, unless that holds the newest already."""
        checking: Future[int] = begin(self._core.CheckReplica, deadline.left(), (self._id, at_least))
        yield checking
        if isinstance(error := checking.exception(), RDMATimeoutError):
            is_known = at_least <= (self.version or 0)
            raise RDMATimeoutError(
                f"{error}: " + ("it has not answered" if is_known else f"version {at_least} has not come")
            )
        version, own = checking.get(), self._look()
        return own if self._changed or version != self.version else None

    def _look(self) -> Own:
        own = Own(self._state, self._seen)
        self._changed |= own.seen.changes_since(self._seen)
        self._seen = own.seen
        return own

    def _prepare(self, own: Own, deadline: Deadline) -> Choice:
        """Plans by the tables that are known here. If those do not fit and may be out of date, it asks the owners."""
        self._check_open()
        session = self._owners.session
        known = session.contents()
        try:
            return self._plan(own)
        except Exception:
            if not session.changing or session.refresh(deadline.left()).exception() or session.contents() is known:
                raise
        return self._plan(own)

    def _plan(self, own: Own) -> Choice:
        while True:
            with outside_inference_mode():  # an object may keep the new tensors, and train them
                choice = self._mapping.choose(own, self._owners.session.contents())
            if not (scattered := self._destination.give(choice, own, self._stale(choice), self._strict)):
                self._changed = set()
                return choice
            self._mapping.fetch_whole(scattered)

    def _stale(self, choice: Choice) -> list[int]:
        """The places of the targets that may not be as Go left them, if it comes to fill them with the same version."""
        if not self._changed and self.version is not None:
            return []
        count = len(choice.keys)
        ours = [at for at, key in enumerate(choice.keys) if choice.alters or key in self._changed]
        return [*ours, *range(count, count + len(choice.staged))]

    def _begin_writing(self, choice: Choice, own: Own) -> dict[int, object]:
        """Returns what to keep until Go's part has ended."""
        guards = self._destination.guard(choice, own)
        self._destination.wait_for_gpus(choice, own)
        own.mark_written(choice.written)
        self._seen = own.seen
        return guards

    def _fill(self, pull: bool, at_least: int, deadline: Deadline, guards: object) -> Future[Any]:
        return begin(self._core.FillReplica, deadline.left(), (self._id, at_least, pull), guards, span="submit")

    def _accept(self, filling: Future[tuple[int, list[str] | None, list[str]]]) -> int:
        version, outlines, messages = filling.get()
        self._outlines = outlines or self._outlines
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return version

    def _restore_if_failed(self, writing: Future[Any], before: int | None) -> None:
        """Go knows whether it has written anything."""
        if writing.exception() and self._core.ReplicaVersion(self._id) == before:
            self.version = before

    def _has_moved(self, choice: Choice, own: Own) -> bool:
        """Whether the state is no longer the tensors that were filled. What torch has changed is for the next pull."""
        now = self._look().marks
        if now is own.marks:
            return False
        return now.keys() != own.marks.keys() or any(now[key] != own.marks[key] for key in choice.written)

    def _finish(self, choice: Choice) -> bool:
        """Does Python's part, and returns whether the state now holds the version."""
        if choice.finish is None:
            return True
        if not choice.finish(self._outlines):
            return False
        self._seen = Own(self._state, self._seen).seen
        return True
