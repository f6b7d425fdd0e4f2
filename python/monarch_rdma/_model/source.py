"""An owner's side of a StateDictBuffer: which tensors it serves, as its state changes."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .. import _runtime
from .._errors import refuse
from .._local import guard
from .._local.gpu import await_stream, ordinals_of
from .._local.kinds import is_exporter
from .._local.sharded import TensorShard
from .._local.strided import Place, Strided, describe, place_of
from .._native import from_base64, hot
from . import outline
from .conversions import Conversions
from .state import Flat, is_object, is_tensor


class Source(ABC):
    """A flat dict of tensors is fixed: those tensors are served for good. Any other state is followed."""

    def __init__(self, state: Any, dtype: Any) -> None:
        self.core, self.forks = _runtime.core or _runtime.start(), _runtime.forks
        self.id = 0  # of the model in Go
        self._fixed = _is_flat(state)
        self._state = dict(state) if self._fixed else state
        self._conversions = None if dtype is None else Conversions(dtype)
        # What is being served:
        self._survey: bytes | None = None
        self._places: dict[str, Place] = {}
        self._by_storage: dict[int, list[Any]] = {}  # what keeps each torch storage in place, by its id
        self._converted = False  # whether it includes copies that each update has to fill again
        self._gpus: set[int] = set()

    def open(self, version: int) -> bytes:
        """Exposes the model, and returns its handle."""
        flat = Flat(self._state)
        if self._conversions:
            flat.problems |= self._conversions.unknown_keys(flat)
        self.id, handle = self._open(flat, outline.write(flat.tree), version)
        _runtime.exposed[self.id] = self
        if not self._fixed:
            guard.yielding.add(weakref.ref(self, guard.yielding.discard))
        return from_base64(handle)

    def check(self, heading: str, given: Any) -> None:
        """Raises if a tensor that the caller has listed, or that is fixed, is not the one that is served."""
        state = self._state if given is None else given
        if self._survey is not None and hot.survey(state) == self._survey:
            return
        flat = Flat(state, follow=self._fixed, inside=True)
        # Another library's arrays may be immutable, and so new at each step.
        listed = {key: place_of(t) for key, t in flat.tensors.items() if self._fixed or not _is_exported(t)}
        followed = () if self._fixed else tuple(flat.objects)
        moved = [key for key in self._places if key not in flat.tensors and not (key + ".").startswith(followed)]
        moved += [key for key, place in listed.items() if self._places.get(key, place) != place]
        new = [key for key in listed if key not in self._places]
        if self._fixed:
            new += [*flat.values, *flat.problems]
        problems = [f"{key}: is no longer the tensor that was exposed; make a new StateDictBuffer" for key in moved]
        problems += [f"{key}: was not exposed" for key in new]
        if followed:
            left_out = Flat(self._state, follow=False).objects.keys() - followed
            problems += [f"{prefix[:-1]}: was exposed, and is missing from the state given" for prefix in left_out]
        refuse(heading, problems)

    def refresh(self, given: Any) -> None:
        """Returns once what is served has all of an update."""
        if self._fixed or given is not None:
            self.check("tensors moved during the update", given)
        if given is not None and not self._fixed:
            self._adopt(given)
        if not self._fixed or self._converted or self._survey is None:
            asked: dict[int, Any] = {}
            resolved = _ask_objects(self._state, asked, 4)
            if self._converted or self._survey is None or hot.survey(resolved) != self._survey:
                self._survey = None
                flat = Flat(self._state, asked=asked)
                self._replace(flat)
                self.core.SetOutline(self.id, outline.write(flat.tree))
                self._survey = hot.survey(resolved)
        self._await_gpus()

    def _adopt(self, given: Any) -> None:
        """A state that is given is followed from now on, unless it is only a listing of our objects' tensors."""
        flat, ours = Flat(given, follow=False, inside=True), Flat(self._state, follow=False)
        if flat.objects or not ours.objects:
            self._state = given
            return
        differing = [key for key, value in ours.values.items() if not outline.same(value, flat.values.get(key, value))]
        differing += [key for key, t in ours.tensors.items() if _is_exported(t) and flat.tensors[key] is not t]
        refuse("pass the objects themselves to updating(), or these would be lost", differing)

    def let_go(self, storage: Any) -> None:
        """Inside an update, a tensor may be resized or freed."""
        if id(storage) in self._by_storage and self.forks == _runtime.forks and self.core.Updating(self.id):
            self._survey = None
            self._release(self._by_storage.pop(id(storage)))

    def _describe(self, flat: Flat, casts: dict[str, str] | None = None) -> tuple[dict[str, Strided], dict[str, Place]]:
        """The tensors to serve, and the places of the state's own. `casts` is as for `Conversions.apply`."""
        tensors, problems = {}, flat.problems
        for key, tensor in flat.tensors.items():
            try:
                tensors[key] = describe(tensor, False)
            except ValueError as error:
                problems[key] = str(error)
        places = {key: local.place for key, local in tensors.items()}
        self._converted = self._conversions is not None and self._conversions.apply(flat, tensors, problems, casts)
        refuse("cannot expose the state dict", [f"{key}: {problem}" for key, problem in problems.items()])
        self._gpus = ordinals_of(local.span[2] for local in tensors.values())
        return tensors, places

    def _await_gpus(self) -> None:
        for gpu in self._gpus:
            await_stream(gpu)

    @abstractmethod
    def _open(self, flat: Flat, text: str, version: int) -> tuple[int, str]:
        """Makes the model in Go, with that outline. Returns its id, and its handle in base64."""

    @abstractmethod
    def _replace(self, flat: Flat) -> None:
        """Gives Go the state's tensors as they are now, during an update."""

    @abstractmethod
    def _release(self, held: list[Any]) -> None:
        """Ends the use of a storage, given what `_by_storage` had for it."""

    @abstractmethod
    def commit(self, update: int) -> None:
        """Ends an update that is complete."""


def _is_flat(state: object) -> bool:
    if not isinstance(state, Mapping) or is_object(state):
        return False
    return all(is_tensor(t) and not _is_exported(t) for t in state.values())


def _is_exported(tensor: Any) -> bool:
    return is_exporter(tensor.local if isinstance(tensor, TensorShard) else tensor)


def _ask_objects(node: Any, asked: dict[int, Any], depth: int) -> Any:
    """The state with its objects replaced by theirs, down to some depth, which is all that a survey takes."""
    if is_object(node):
        if id(node) not in asked:
            asked[id(node)] = node.state_dict()
        return asked[id(node)]
    if depth and isinstance(node, dict):
        return {name: _ask_objects(child, asked, depth - 1) for name, child in node.items()}
    if depth and type(node) in (list, tuple):
        return type(node)([_ask_objects(child, asked, depth - 1) for child in node])
    return node
