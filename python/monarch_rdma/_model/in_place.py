"""Serves a state's tensors where they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._handle import drop
from .._local.strided import Place, expose, place_of
from .._native import from_base64
from .source import Source
from .state import Flat

T = TypeVar("T")


class InPlace(Source):
    def __init__(self, state: Any, dtype: Any, readonly: bool) -> None:
        super().__init__(state, dtype)
        self._readonly = readonly
        self._copied: set[str] = set()  # the keys for which an object makes a new tensor each time it is asked
        self._entries: list[dict[str, str]] = []
        self._handles: dict[object, tuple[str, set[str]]] = {}  # that the next update can use again, and their keys

    def _open(self, flat: Flat, text: str, version: int) -> tuple[int, str]:
        return self._serve(flat, lambda e: self.core.ExposeModel(e, text, version, not self._fixed, self._readonly))

    def _replace(self, flat: Flat) -> None:
        self._serve(flat, self._set_entries)

    def _release(self, held: list[str]) -> None:
        for handle in held:
            drop(from_base64(handle)).get()

    def commit(self, update: int) -> None:
        self.core.EndUpdate(update, True)

    def _set_entries(self, entries: list[dict[str, str]]) -> None:
        if entries != self._entries:
            self._entries, self._handles = [], {}  # after a failure from here on, none is used again
            self.core.SetTensors(self.id, entries)

    def _serve(self, flat: Flat, install: Callable[[list[dict[str, str]]], T]) -> T:
        """Exposes the tensors that are not exposed yet, and gives Go the table."""
        tensors, places = self._describe(flat)
        if flat.objects and not self._readonly and not self._converted:
            self._find_copies(places)
        names, tied = {}, dict[object, set[str]]()
        for key, local in tensors.items():
            storage = 0 if local.layout.numpy else id(local.span[2])
            names[key] = local.place, storage, self._converted or local.immutable or key in self._copied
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
            self._release(new)
            raise
        self._places, self._entries, self._by_storage, self._handles = places, entries, by_storage, handles
        return result

    def _find_copies(self, places: dict[str, Place]) -> None:
        """Asks the objects again if a tensor is new or has moved. A write to one that is a copy would be lost."""
        if not self.id or any(
            place != self._places.get(key) for key, place in places.items() if key not in self._copied
        ):
            again = Flat(self._state).tensors
            self._copied = {key for key, place in places.items() if place_of(again.get(key)) != place}
