"""An owner's side of a StateDictBuffer: which tensors it serves, as its state changes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .. import _runtime
from .._errors import refuse
from .._handle import drop
from .._local import guard
from .._local.gpu import current_stream, ordinals_of
from .._local.kinds import is_exporter
from .._local.sharded import TensorShard
from .._local.strided import Place, describe, expose, place_of
from .._native import from_base64, hot
from . import outline
from .conversions import Conversions
from .state import Flat, is_object, is_tensor

T = TypeVar("T")

_CANNOT_EXPOSE = "cannot expose the state dict"


class Source:
    """A flat dict of tensors is fixed: those tensors are served for good. Any other state is followed."""

    def __init__(self, state: Any, readonly: bool, dtype: Any) -> None:
        self.core, self.forks = _runtime.core or _runtime.start(), _runtime.forks
        self.id = 0  # of the model in Go
        self._fixed = _is_flat(state)
        self._state, self._readonly = dict(state) if self._fixed else state, readonly
        self._conversions = None if dtype is None else Conversions(dtype)
        self._copied: set[str] = set()  # the keys for which an object makes a new tensor each time it is asked
        # What is being served:
        self._survey: bytes | None = None
        self._places: dict[str, Place] = {}
        self._entries: list[dict[str, str]] = []
        self._handles: dict[object, tuple[str, set[str]]] = {}  # that the next update can use again, and their keys
        self._by_storage: dict[int, list[str]] = {}
        self._gpus: set[int] = set()

    def open(self, version: int) -> bytes:
        """Exposes the model, and returns its handle."""
        flat = Flat(self._state)
        if self._conversions:
            flat.problems |= self._conversions.unknown_keys(flat)
        text, changing = outline.write(flat.tree), not self._fixed
        self.id, handle = self._serve(flat, lambda e: self.core.ExposeModel(e, text, version, changing, self._readonly))
        _runtime.exposed[self.id] = self
        if changing:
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
        if not self._fixed or self._conversions or self._survey is None:
            asked: dict[int, Any] = {}
            resolved = _ask_objects(self._state, asked, 4)
            if self._conversions or self._survey is None or hot.survey(resolved) != self._survey:
                self._survey = None
                flat = Flat(self._state, asked=asked)
                self._serve(flat, self._set_entries)
                self.core.SetOutline(self.id, outline.write(flat.tree))
                self._survey = hot.survey(resolved)
        for gpu in self._gpus:
            current_stream(gpu).synchronize()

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
        """Inside an update, a tensor may be resized or freed: its buffers are dropped first."""
        if id(storage) in self._by_storage and self.forks == _runtime.forks and self.core.Updating(self.id):
            self._survey = None
            for handle in self._by_storage.pop(id(storage)):
                drop(from_base64(handle)).get()

    def _set_entries(self, entries: list[dict[str, str]]) -> None:
        if entries != self._entries:
            self._entries, self._handles = [], {}  # after a failure from here on, none is used again
            self.core.SetTensors(self.id, entries)

    def _serve(self, flat: Flat, install: Callable[[list[dict[str, str]]], T]) -> T:
        """Exposes the tensors that are not exposed yet, and gives Go the table."""
        tensors, problems = {}, flat.problems
        for key, tensor in flat.tensors.items():
            try:
                tensors[key] = describe(tensor, False)
            except ValueError as error:
                problems[key] = str(error)
        places = {key: local.place for key, local in tensors.items()}
        converted = self._conversions is not None and self._conversions.apply(flat, tensors, problems)
        refuse(_CANNOT_EXPOSE, [f"{key}: {problem}" for key, problem in problems.items()])

        if flat.objects and not self._readonly and not converted:
            self._find_copies(places)
        names, tied = {}, dict[object, set[str]]()
        for key, local in tensors.items():
            storage = 0 if local.layout.numpy else id(local.span[2])
            names[key] = local.place, storage, converted or local.immutable or key in self._copied
            tied.setdefault(names[key], set()).add(key)

        handles, by_storage, new = dict[object, tuple[str, set[str]]](), dict[int, list[str]](), []
        try:
            for key, name in names.items():
                if name not in handles:
                    (_, storage, immutable), (handle, keys) = name, self._handles.get(name, ("", set()))
                    # If a key has left this memory, its holders must not go on reading it.
                    if not (handle and keys <= tied[name] and storage in self._by_storage):
                        new.append(handle := expose(tensors[key], self._readonly, immutable))
                    handles[name] = handle, tied[name]
                    by_storage.setdefault(storage, []).append(handle)
            entries = [{"key": key, "handle": handles[name][0]} for key, name in names.items()]
            result = install(entries)
        except BaseException:
            for handle in new:
                drop(from_base64(handle)).get()
            raise
        self._places, self._entries, self._by_storage, self._handles = places, entries, by_storage, handles
        self._gpus = ordinals_of(local.span[2] for local in tensors.values())
        return result

    def _find_copies(self, places: dict[str, Place]) -> None:
        """Asks the objects again if a tensor is new or has moved. A write to one that is a copy would be lost."""
        if not self.id or any(
            place != self._places.get(key) for key, place in places.items() if key not in self._copied
        ):
            again = Flat(self._state).tensors
            self._copied = {key for key, place in places.items() if place_of(again.get(key)) != place}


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
