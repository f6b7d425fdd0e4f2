"""Keeps Go's replica told of where a state's tensors lie, and keeps their memory while Go may use it."""

from __future__ import annotations

import time
import weakref
from typing import Any

from .. import _runtime
from .._future import Future, begin
from .._local.backing import UNMAPPED
from .._local.gpu import await_stream, ordinals_of
from .._local.guard import backing_of, guard, pages_of, yielding
from .._model.session import Session
from .mapping import Choice
from .marks import Mark
from .own import Own

_WITHDRAWAL_PATIENCE = 1  # seconds that a resize waits for a pull, and for other replicas' reads


class Destination(_runtime.GoObject):
    """Between operations it keeps no tensor alive, unless other replicas may be reading those."""

    __slots__ = ("__weakref__", "_closed", "_keys", "_loads", "_marks", "_served", "forks")

    def __init__(self, session: Session, share: bool) -> None:
        self.forks, self._closed = _runtime.forks, False
        # The targets and loads, as Go knows them:
        self._keys: list[str] = []
        self._marks: list[Mark] = []
        self._loads: list[dict[str, Any]] | None = None
        self._served: dict[int, object] = {}  # guards, by the ids of their keepers
        super().__init__(session.core, session.core.NewReplica(session.id, share))
        yielding.add(weakref.ref(self, yielding.discard))

    def forget(self) -> None:
        self._loads = None

    def give(self, choice: Choice, own: Own, changed: list[int], strict: bool) -> list[str]:
        """Has to come before each use of the targets by Go. Those at the places in `changed` are to be filled again.

        It returns the keys whose loads are too scattered, and has done nothing if there are any.
        """
        keys = [*choice.keys, *choice.staged]
        marks = [*map(own.marks.__getitem__, choice.keys), *(found.mark() for found in choice.staged.values())]
        same = keys == self._keys and (choice.loads is self._loads or choice.loads == self._loads)
        moved = (
            [at for at, mark in enumerate(marks) if mark != self._marks[at]] if same and marks != self._marks else []
        )
        self._loads = None  # in case of a failure from here on
        if not same or any(marks[at].layout != self._marks[at].layout for at in moved):
            self._withdraw()
            arrays = _arrays(choice, own)
            if scattered := self.core.SetReplicaState(self.id, arrays, choice.loads, strict and choice.checked):
                return scattered
        elif moved:
            self._withdraw()
            self.core.ReplicaChanged(self.id, changed + moved, _arrays(choice, own))
        elif changed:
            self.core.ReplicaChanged(self.id, changed, [])
        self._keys, self._marks, self._loads = keys, marks, choice.loads
        return []

    def guard(self, choice: Choice, own: Own) -> dict[int, object]:
        """What an operation has to keep."""
        served, keepers = self._served, {id(keeper): keeper for keeper in _keepers(choice, own)}
        return {name: served.get(name) or guard(keeper) for name, keeper in keepers.items()}

    def wait_for_gpus(self, choice: Choice, own: Own) -> None:
        keepers = _keepers(choice, own)
        gpus = ordinals_of(keepers)
        if gpus and any(type(keeper) is not memoryview and pages_of(keeper) == UNMAPPED for keeper in keepers):
            raise ValueError("cannot fill a state whose GPU memory is unmapped: wake its allocator up first")
        for gpu in gpus:
            await_stream(gpu)

    def serve(self, guards: dict[int, object]) -> None:
        """Comes before a pull, which may let other replicas read the state from then on."""
        self._served = guards

    def settle(self, guards: dict[int, object]) -> None:
        """Comes after it, however it has ended."""
        self._served = guards
        if self._closed:
            self.close()
        elif not self.core.ReplicaServing(self.id):
            self._served = {}

    def _withdraw(self) -> Future[None] | None:
        if not (served := self._served):
            return None
        withdrawn: Future[None] = begin(self.core.WithdrawReplica, 1, (self.id,), served)
        if self._served is served:
            self._served = {}
        return withdrawn

    def let_go(self, storage: Any) -> None:
        """A tensor that is only being served may be resized or freed."""
        if self.forks != _runtime.forks:  # it is the parent that serves
            self._served = {}
        deadline = time.monotonic() + _WITHDRAWAL_PATIENCE
        while id(storage) in self._served and time.monotonic() < deadline:
            try:
                if withdrawn := self._withdraw():
                    withdrawn.exception(_WITHDRAWAL_PATIENCE)
            except ValueError:  # Go is at work, if only to ask whether anything is new
                time.sleep(0.001)
            except TimeoutError:  # a frozen replica is reading it
                return

    def close(self) -> Future[None]:
        self._closed = True
        closed: Future[None] = begin(self.core.CloseReplica, 1, (self.id,), self._served)
        self._served = {}
        return closed

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, this module's imports may be gone)
            self.close()
        except Exception:  # it was never made, a fork has left its Go behind, or the process is exiting
            pass
        super().__del__()


def _keepers(choice: Choice, own: Own) -> list[Any]:
    return own.keepers + [found.keeper for found in choice.staged.values()]


def _arrays(choice: Choice, own: Own) -> list[dict[str, Any]]:
    arrays = []
    for key, found in (*((key, own.tensors[key]) for key in choice.keys), *choice.staged.items()):
        address, size, keeper, _ = found.local.span
        arrays.append(
            dict(found.local.layout._asdict(), key=key, address=address, size=size, backing=backing_of(keeper))
        )
    return arrays
