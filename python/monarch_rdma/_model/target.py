"""A holder's state, matched with what the owners have: which tensors a read fills, and what is left to do after it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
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
        self._unchangeable = {key: self._ours.values[key] for key in _outermost(state, "") if key in self._ours.values}
        self.only_tensors = not self._loaders and not self._ours.values

    def keys(self) -> list[str]:
        """Those of all its tensors."""
        return [key for flat in (self._ours, *(loader.ours for loader in self._loaders)) for key in flat.tensors]

    def copied(self) -> set[str]:
        """The keys of the tensors that loading would only copy into."""
        inside = (key for loader in self._loaders for key in loader.ours.tensors if loader.copies(key))
        return {*self._ours.tensors, *inside}

    def is_only_its_tensors(self) -> bool:
        """Whether, after `choose`, filling its own tensors is all that there is to do."""
        plain = not self._ours.values and not self._ours.wrappers
        return plain and all(loader.is_only_its_tensors() for loader in self._loaders)

    def passes_on(self, key: str) -> bool:
        """Whether an object is given whatever the owners have at a key, even if it has nothing there yet."""
        return any((key + ".").startswith(loader.prefix) and not loader.copies(key) for loader in self._loaders)

    def may_alter(self) -> bool:
        """Whether `finish` may change the tensors that were filled in place."""
        return any(loader.may_alter for loader in self._loaders)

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
        if self._ours.values:
            self._store(self._state, "", theirs.values)
        for loader, part in zip(self._loaders, parts, strict=True):
            if part is not None:
                loader.load(part.tree, self._strict)

    def _match(self, theirs: Flat) -> tuple[list[Flat | None], dict[str, str]]:
        """The part of the owners' state that is each object's, and the problems with the rest."""
        parts = [self._part_at(theirs, loader.prefix) for loader in self._loaders]
        problems = mismatches(self._ours, theirs, self._strict)
        for loader, part in zip(self._loaders, parts, strict=True):
            if part is not None:
                for key in (*part.values, *part.wrappers):
                    problems.pop(key, None)
            elif self._strict and loader.ours.tree != {}:
                problems[loader.prefix[:-1]] = "missing in the owner"
        for key, ours in self._unchangeable.items():
            new = theirs.values.get(key, ours)
            if not (isinstance(ours, list) and isinstance(new, list)) and not outline.same(ours, new):
                problems[key] = "differs from the owner's, and cannot be changed where it is: use a list or a dict"
        return parts, problems

    def _part_at(self, theirs: Flat, prefix: str) -> Flat | None:
        """What lies at or below an object's prefix, however the owner has nested it."""
        if not prefix:
            return theirs
        if prefix not in theirs.nodes and theirs.sort_of(prefix[:-1]):
            return Flat(_leaf(theirs, prefix[:-1]), prefix, inside=True)
        part = Flat(theirs.nodes.get(prefix, {}), prefix, inside=True)
        keys = [key for key in theirs.keys_below(prefix) if not (part.sort_of(key) or self._ours.sort_of(key))]
        others = tuple(other for other in self._ours.objects if len(other) > len(prefix)) if keys else ()
        if dotted := {key[len(prefix) :]: _leaf(theirs, key) for key in keys if not key.startswith(others)}:
            return Flat(dict(children(part.tree)) | dotted, prefix, inside=True)
        return part if prefix in theirs.nodes else None

    def _store(self, node: Any, prefix: str, values: dict[str, Any]) -> Any:
        """Changes what can be changed in place. Returns the node, or else what has to replace it."""
        if (key := prefix[:-1]) in self._ours.values and self._ours.values[key] is node:
            if key not in values or outline.same(node, values[key]):
                return node
            new = fill(values[key], prefix, {}, node)
            if isinstance(node, list) and isinstance(new, list):
                node[:] = new
                return node
            return new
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
        self._tensors, problems = dict[str, Any](), {}
        for key, entry in contents.table.items():
            try:
                self._tensors[key] = empty(*entry)
            except ValueError as error:  # a dtype that is not known here
                problems[key] = str(error)
        return self._tensors, problems

    def finish(self, theirs: Flat) -> Any:
        return fill(theirs.tree, "", self._tensors)


def _outermost(node: Any, prefix: str) -> Iterator[str]:
    """The keys that have no list or dict around them, in which a new value could be stored."""
    if not isinstance(node, Mapping):
        yield prefix[:-1]
    if isinstance(node, (tuple, Mapping)) and not isinstance(node, MutableMapping) and not is_object(node):
        for name, child in children(node):
            yield from _outermost(child, below(prefix, name))


def _leaf(theirs: Flat, key: str) -> Any:
    return TENSOR if key in theirs.tensors else theirs.wrappers[key] if key in theirs.wrappers else theirs.values[key]
