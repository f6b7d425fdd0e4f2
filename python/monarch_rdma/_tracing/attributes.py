"""Notices, and can undo, a loader's assignments: `module.weight = Parameter(w)`, or `self.scale = w`."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules

from .operators import tensors_in

_DEPTH = 4  # how many references may lie between a loader and its model
_WIDTH = 256  # of a list or dict that is searched for models
_ABSENT = object()
_HOOKS = {name for name in vars(Module()) if "hook" in name}


class Change(NamedTuple):
    holder: dict[Any, Any]
    name: Any
    old: object
    new: object
    in_module: bool

    @property
    def has_tensors(self) -> bool:
        return any(isinstance(value, Module) or tensors_in(value) for value in (self.old, self.new))


class Attributes:
    """Shallow copies of the modules, objects and dicts that a loader refers to."""

    def __init__(self, loader: object) -> None:
        self._saved: dict[int, tuple[dict[Any, Any], dict[Any, Any], bool]] = {}
        self.tensors: list[Tensor] = []
        seen, level = set(), [loader]
        for _ in range(_DEPTH + 1):
            found, level = level, []
            for each in found:
                if id(each) not in seen:
                    seen.add(id(each))
                    level += self._visit(each)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Also covers a module that was not found, from the moment that it registers a tensor."""
        thread = threading.get_ident()

        def save(module: Module, name: str, value: object) -> None:
            if threading.get_ident() == thread:
                self._save_module(module)

        with modules.register_module_parameter_registration_hook(save):  # noqa: SIM117
            with modules.register_module_buffer_registration_hook(save):
                yield

    def changes(self) -> list[Change]:
        changes = []
        for holder, saved, in_module in self._saved.values():
            if len(holder) == len(saved) and (not saved or all(map(operator.is_, holder.values(), saved.values()))):
                continue
            for name in saved | holder:
                if (old := saved.get(name, _ABSENT)) is not (new := holder.get(name, _ABSENT)):
                    changes.append(Change(holder, name, old, new, in_module))
        return changes

    def undo(self, changes: list[Change]) -> None:
        reordered = {id(change.holder) for change in changes if change.in_module}
        for holder, name, old, _, _ in changes:
            if old is _ABSENT:
                del holder[name]
            else:
                holder[name] = old
        for holder, saved, _ in map(self._saved.__getitem__, reordered):
            if list(holder)[: len(saved)] != list(saved):
                holder.update({name: holder.pop(name) for name in saved if name in holder})

    def _visit(self, value: Any) -> list[Any]:
        """Saves what can be assigned to, and returns what it refers to."""
        kind = type(value)
        if issubclass(kind, Module):
            self._save_module(value)
        elif kind is types.MethodType:
            return [value.__self__, value.__func__]
        elif kind is types.FunctionType:
            named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
            return [*named, *(value.__defaults__ or ()), *map(_contents, value.__closure__ or ())]
        elif kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        elif issubclass(kind, dict):
            self._save(value, False)
            return list(value.values()) if len(value) <= _WIDTH else []
        elif kind in (list, tuple):
            return list(value) if len(value) <= _WIDTH else []
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
            self._save(vars(value), False)
        elif kind.__dictoffset__ and not issubclass(kind, (type, types.ModuleType)):
            with contextlib.suppress(TypeError):
                return self._visit(vars(value))
        return []

    def _save_module(self, root: Module) -> None:
        pending = [root]
        while pending:
            if id(own := vars(pending.pop())) in self._saved:
                continue
            self._save(own, True)
            for name in own.keys() - _HOOKS:
                if isinstance(own[name], dict):
                    self._save(own[name], name in ("_parameters", "_buffers", "_modules"))
            for tensor in (*own.get("_parameters", {}).values(), *own.get("_buffers", {}).values()):
                if tensor is not None:
                    self.tensors.append(tensor)
                    self._save(vars(tensor), False)
            pending += [child for child in own.get("_modules", {}).values() if child is not None]

    def _save(self, holder: dict[Any, Any], in_module: bool) -> None:
        if id(holder) not in self._saved:
            self._saved[id(holder)] = holder, dict(holder), in_module


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None
