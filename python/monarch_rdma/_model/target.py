"""A holder's state, matched with what the owners have: which tensors a read fills, and what is left to do after it."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from .._errors import UnsupportedTypeError, refuse
from .._local.dtypes import empty
from . import outline
from .contents import Contents
from .loading import fill, loader_for
from .state import TENSOR, Flat, below, children, is_object, is_scalar, mismatches


class Target:
    """The destination of `read_into`."""

    def __init__(self, state: Any, strict: bool) -> None:
        if is_scalar(state):
            raise UnsupportedTypeError(f"expected a module, a state dict or another state, not {type(state).__name__}")
        self._state, self._strict = state, strict
        self._ours = Flat(state, follow=False)
        self._loaders = [loader_for(target, prefix) for prefix, target in self._ours.objects.items()]
        self.only_tensors = not self._loaders and not self._ours.values

    def keys(self) -> list[str]:
        """Those of all its tensors."""
        return [key for flat in (self._ours, *(loader.ours for loader in self._loaders)) for key in flat.tensors]

    def choose(self, contents: Contents) -> tuple[dict[str, Any], dict[str, str]]:
        """The tensors to fill, and the problems that Go will not see."""
        tensors = {key: t for key, t in self._ours.tensors.items() if self._strict or key in contents.table}
        parts, problems = self._match(contents.flat)
        for loader, part in zip(self._loaders, parts, strict=True):
            if part is not None:
                chosen = loader.choose(part, contents.table, self._strict, problems)
                problems |= dict.fromkeys(chosen.keys() & tensors.keys(), "two paths join to this key")
                tensors |= chosen
        return tensors, problems

    def finish(self, theirs: Flat) -> Any:
        """Stores the plain values, and has the objects load their states."""
        parts, problems = self._match(theirs)
        refuse("the state dicts do not match", [f"{key}: {problem}" for key, problem in problems.items()])
        if self._ours.values and self._store(self._state, "", theirs.values) is not self._state:
            raise ValueError("the owner's plain values differ, and cannot be stored in a tuple: use a list or a dict")
        for loader, part in zip(self._loaders, parts, strict=True):
            if part is not None:
                loader.load(part.tree, self._strict)

    def _match(self, theirs: Flat) -> tuple[list[Flat | None], dict[str, str]]:
        """The part of the owners' state that is each object's, and the problems with the rest."""
        parts = [_part_at(theirs, loader.prefix) for loader in self._loaders]
        problems = mismatches(self._ours, theirs, self._strict)
        for loader, part in zip(self._loaders, parts, strict=True):
            if part is not None:
                for key in (*part.values, *part.wrappers):
                    problems.pop(key, None)
            elif self._strict and loader.ours.tree != {}:
                problems[loader.prefix[:-1]] = "missing in the owner"
        return parts, problems

    def _store(self, node: Any, prefix: str, values: dict[str, Any]) -> Any:
        """Changes what can be changed in place. Returns the node, or else what has to replace it."""
        if (key := prefix[:-1]) in self._ours.values and not isinstance(node, Mapping):
            if key not in values or outline.same(node, values[key]):
                return node
            if isinstance(node, list) and isinstance(values[key], list):
                node[:] = values[key]
                return node
            return values[key]
        if not isinstance(node, (Mapping, list, tuple)) or is_object(node):
            return node
        changes = {}
        for name, child in children(node):
            if (new := self._store(child, below(prefix, name), values)) is not child:
                changes[name] = new
        if not changes:
            return node
        if isinstance(node, tuple):
            return getattr(node, "_make", tuple)(changes.get(at, child) for at, child in children(node))
        changed = node if isinstance(node, (MutableMapping, list)) else dict(node)
        for name, new in changes.items():
            changed[name] = new
        return changed


class NewTarget:
    """The destination of `read`, which is made to fit."""

    only_tensors = False

    def choose(self, contents: Contents) -> tuple[dict[str, Any], dict[str, str]]:
        wrappers = contents.flat.kinds.items()
        refuse("only read_into can rebuild a tensor subclass", [f"{key}: is {kind}" for key, kind in wrappers])
        self._tensors = {key: empty(*entry) for key, entry in contents.table.items()}
        return self._tensors, {}

    def finish(self, theirs: Flat) -> Any:
        return fill(theirs.tree, "", self._tensors)


def _part_at(theirs: Flat, prefix: str) -> Flat | None:
    """All that lies at or below a prefix, however the owner has nested it."""
    key = prefix[:-1]
    if not prefix:
        return theirs
    if prefix in theirs.nodes:
        tree = theirs.nodes[prefix]
    elif theirs.sort_of(key):
        tree = _leaf(theirs, key)
    elif not (tree := {k[len(prefix) :]: _leaf(theirs, k) for k in theirs.keys_below(prefix)}):
        return None
    return Flat(tree, prefix, inside=True)


def _leaf(theirs: Flat, key: str) -> Any:
    return TENSOR if key in theirs.tensors else theirs.wrappers[key] if key in theirs.wrappers else theirs.values[key]
