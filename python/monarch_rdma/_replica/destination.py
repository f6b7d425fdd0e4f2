"""Keeps Go's replica told of where a state's tensors lie, and keeps their memory while Go may use it."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

from .. import _runtime
from .._future import Future, begin
from .._local.gpu import current_stream, ordinals_of
from .._local.guard import backing_of, guard, yielding
from .._model.session import Session
from .mapping import Choice, Mapping, Own
from .marks import Mark

_WITHDRAWAL_PATIENCE = 1  # seconds that a resize waits for other replicas' reads


class Destination(_runtime.GoObject):
    """Between operations it keeps no tensor alive, unless other replicas may be reading those."""

    __slots__ = ("__weakref__", "_loads", "_served", "forks", "given")

    def __init__(self, session: Session, share: bool) -> None:
        super().__init__(session.core, session.core.NewReplica(session.id, share))
        self.forks = _runtime.forks
        self.given: list[tuple[str, Mark]] = []  # the targets, as Go knows them
        self._loads: list[dict[str, Any]] | None = None
        self._served: dict[int, object] = {}  # guards, by the ids of their keepers
        yielding.add(weakref.ref(self, yielding.discard))

    def forget(self) -> None:
        self._loads = None

    def prepare(self, mapping: Mapping, own: Own, session: Session, strict: bool) -> Choice:
        """Has to come before each use of the state by Go, and the choice has to be kept until that has ended."""
        while scattered := self._give(choice := mapping.choose(own, session.contents()), own, strict):
            mapping.fetch_whole(scattered)
        return choice

    def _give(self, choice: Choice, own: Own, strict: bool) -> list[str]:
        marks = [(key, own.marks[key] if own.tensors.get(key) is one else one.mark()) for key, one in choice.targets]
        old = self.given
        same = (self._loads is choice.loads or self._loads == choice.loads) and len(marks) == len(old)
        pairs = [(mark, before) for (key, mark), (name, before) in zip(marks, old, strict=False) if key == name]
        same = same and len(pairs) == len(marks) and all(mark.layout == before.layout for mark, before in pairs)
        self._loads = None  # in case of a failure from here on
        if not same:
            self._withdraw()
            if scattered := self.core.SetReplicaState(
                self.id, _arrays(choice), choice.loads, strict and choice.checked
            ):
                return scattered
        elif changed := [at for at, (mark, before) in enumerate(pairs) if not mark.is_as(before)]:
            if moved := not all(mark.lies_as(before) for mark, before in pairs):
                self._withdraw()
            self.core.ReplicaChanged(self.id, changed, _arrays(choice) if moved else None)
        self.given, self._loads = marks, choice.loads
        return []

    def guard(self, choice: Choice) -> dict[int, object]:
        """What an operation has to keep."""
        by_keeper = {id(found.local.span[2]): found.local for _, found in choice.targets}
        return {
            name: self._served.get(name) or guard(local.span[2], *local.span[:2], local.tensor)
            for name, local in by_keeper.items()
        }

    def wait_for_gpus(self, choice: Choice) -> None:
        for gpu in ordinals_of(found.local.span[2] for _, found in choice.targets):
            current_stream(gpu).synchronize()

    def serve(self, guards: dict[int, object]) -> None:
        """Comes before a pull, which may let other replicas read the state from then on."""
        self._served = self._served | guards

    def settle(self) -> None:
        """Comes after it, however it has ended."""
        if not self.core.ReplicaServing(self.id):
            self._served = {}

    def note_written(self, choice: Choice, only: dict[str, Mark] | None = None) -> None:
        """Says that the targets' counters have risen by our doing: all, or only those that are among some tensors."""
        for at, (key, mark) in enumerate(self.given):
            if only is None or (key in only and mark.lies_as(only[key])):
                self.given[at] = key, mark._replace(counters=choice.targets[at][1].counters())

    def _withdraw(self) -> Future[None] | None:
        if not self._served:
            return None
        withdrawn: Future[None] = begin(self.core.WithdrawReplica, 1, (self.id,), self._served)
        self._served = {}
        return withdrawn

    def let_go(self, storage: Any) -> None:
        """A tensor that is only being served may be resized or freed."""
        if id(storage) in self._served and self.forks == _runtime.forks:
            with suppress(ValueError, TimeoutError):  # it is being filled, or a frozen replica is reading it
                if withdrawn := self._withdraw():
                    withdrawn.exception(_WITHDRAWAL_PATIENCE)

    def close(self) -> Future[None]:
        closed: Future[None] = begin(self.core.CloseReplica, 1, (self.id,), self._served)
        self._served = {}
        return closed

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, this module's imports may be gone)
            self.close()
        except Exception:  # it was never made, a fork has left its Go behind, or the process is exiting
            pass
        super().__del__()


def _arrays(choice: Choice) -> list[dict[str, Any]]:
    arrays = []
    for key, found in choice.targets:
        address, size, keeper, _ = found.local.span
        arrays.append(
            dict(found.local.layout._asdict(), key=key, address=address, size=size, backing=backing_of(keeper))
        )
    return arrays
