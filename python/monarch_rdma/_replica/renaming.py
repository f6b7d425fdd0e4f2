"""An owner's state under a replica's keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._errors import refuse
from .._model.contents import Contents
from .._model.state import Flat, below, children

_LEFT_OUT = object()


class Renamed(Contents):
    """What keeps its key keeps its place in the tree. The rest goes to the top, by dotted keys."""

    def __init__(self, contents: Contents, rename: Callable[[str], str | None] | None) -> None:
        flat = contents.parse()[0] if any(contents.outlines) else contents.flat  # afresh, since values are handed out
        self.names: dict[str, str | None] = {key: key for key in contents.table}
        """By the owner's key for each tensor, ours."""
        self.value_names: dict[str, str | None] = {key: key for key in flat.values}
        if rename is not None:
            flat = self._rename(flat, rename)
        table = {ours: contents.table[key] for key, ours in self.names.items() if ours is not None}
        super().__init__(contents.generation, table, contents.outlines)
        self.flat = flat

    def has(self, key: str) -> bool:
        return bool(self.flat.sort_of(key)) or key + "." in self.flat.nodes

    def _rename(self, flat: Flat, rename: Callable[[str], str | None]) -> Flat:
        moved: dict[str, Any] = {}
        origins: dict[str, str] = {}
        problems: list[str] = []

        def walk(node: Any, prefix: str) -> Any:
            if prefix in flat.nodes:
                kept = {name: walk(child, below(prefix, name)) for name, child in children(node)}
                if all(kept[name] is child for name, child in children(node)):
                    return node
                return {name: child for name, child in kept.items() if child is not _LEFT_OUT} or _LEFT_OUT
            key = prefix[:-1]
            if not isinstance(ours := rename(key), (str, type(None))):
                raise ValueError(f"rename has to give a string or None, but for {key!r} gave {type(ours).__name__}")
            if ours is not None and origins.setdefault(ours, key) != key:
                problems.append(f"{ours}: both {origins[ours]} and {key} are renamed to it")
            if key in flat.values:
                self.value_names[key] = ours
            for inner in Flat(node, prefix, inside=True).tensors if key in flat.wrappers else {key} & self.names.keys():
                self.names[inner] = None if ours is None else ours + inner[len(key) :]
            if ours is not None and ours != key:
                moved[ours] = node
            return node if ours == key else _LEFT_OUT

        tree = walk(flat.tree, "")
        refuse("the state dicts do not match", problems)
        if tree is _LEFT_OUT:
            tree = {}
        return Flat(dict(children(tree)) | moved if moved else tree, inside=True)
