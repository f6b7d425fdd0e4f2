"""Reads into an object: chooses the tensors to fill, and then calls its `load_state_dict` with them.

Its own tensors are filled in place wherever that call is known only to copy, which it then
skips, since source and destination are the same. Anywhere else, it is given new tensors.
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from typing import Any

from .._local.dtypes import dtype_name, dtype_named, empty
from .._local.kinds import is_instance, is_torch
from .._local.sharded import TensorShard
from .contents import Entry
from .state import TENSOR, Flat, Wrapper, below, children, is_extra_state, mismatches

# Where the hooks and methods are defined that move a module's tensors under their own keys, unchanged.
_COPYING = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed._composable",
)
_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")


class Loader:
    """For any object, and the owner's tree at its prefix. It knows nothing of what `load_state_dict` does."""

    def __init__(self, target: Any, prefix: str) -> None:
        self.target, self.prefix = target, prefix
        self.state = target.state_dict()
        self.ours = Flat(self.state, prefix, inside=True)
        self._chosen: dict[str, Any] = {}  # tensors and wrappers

    def choose(self, theirs: Flat, table: dict[str, Entry], strict: bool, problems: dict[str, str]) -> dict[str, Any]:
        """Returns the tensors to fill, by key."""
        self._chosen = {}
        tensors: dict[str, Any] = {}
        for key, kind in theirs.kinds.items():
            if key in self._chosen:  # it is inside another
                continue
            if self.ours.kinds.get(key) == kind:
                wrapper = self.ours.wrappers[key]
                parts = Flat(wrapper if self._copies(key) else wrapper.clone(), key + ".", inside=True)
                self._chosen |= parts.wrappers
                tensors |= parts.tensors
            elif not self._is_checked(key):
                problems[key] = f"the owner has {kind}, and there is no tensor like that here to fill"
        for key in theirs.tensors:
            existing, entry = self.ours.tensors.get(key), table[key]
            if key in tensors or (existing is None and self._is_checked(key)):
                continue
            fits = existing is not None and tuple(existing.shape) == entry.shape
            if self._copies(key) and (_dtype_of(existing) == entry.dtype if fits else self._is_checked(key)):
                tensors[key] = existing  # Go reports one of the wrong shape
            else:
                tensors[key] = self._fresh(key, existing if fits else None, entry)
        self._chosen |= tensors
        return tensors

    def load(self, tree: Any, strict: bool) -> None:
        self.target.load_state_dict(fill(tree, self.prefix, self._chosen))

    def _copies(self, key: str) -> bool:
        """Whether `load_state_dict` would leave our tensor as filling it does."""
        return False

    def _is_checked(self, key: str) -> bool:
        """Whether `load_state_dict` would refuse a tensor that we lack, or have in another shape."""
        return False

    def _fresh(self, key: str, like: Any, entry: Entry) -> Any:
        return _empty_like(like, entry) if like is not None else empty(*entry)


class OptimizerLoader(Loader):
    """For torch's own, whose `load_state_dict` keeps the tensors that it is given."""

    def __init__(self, target: Any, prefix: str) -> None:
        super().__init__(target, prefix)
        hooks = target._optimizer_load_state_dict_pre_hooks or target._optimizer_state_dict_post_hooks
        methods = target.state_dict, target.load_state_dict
        self._in_place = not hooks and all(_home(method) == "torch.optim.optimizer" for method in methods)
        parameters = (parameter for group in target.param_groups for parameter in group["params"])
        self._parameters = {f"{prefix}state.{at}": parameter for at, parameter in enumerate(parameters)}

    def choose(self, theirs: Flat, table: dict[str, Entry], strict: bool, problems: dict[str, str]) -> dict[str, Any]:
        groups = theirs.tree.get("param_groups") if isinstance(theirs.tree, dict) else None
        if self._in_place and _sizes(groups) != (sizes := _sizes(self.state["param_groups"])):
            problems[self.prefix + "param_groups"] = f"groups of {sizes} parameters here, {_sizes(groups)} in the owner"
        return super().choose(theirs, table, strict, problems)

    def _copies(self, key: str) -> bool:
        return self._in_place and key.startswith(self.prefix + "state.")

    def _fresh(self, key: str, like: Any, entry: Entry) -> Any:
        """Before its first step, an optimizer's state is to lie as its parameters do: on a GPU, or sharded."""
        parameter = self._parameters.get(key.rpartition(".")[0])
        if like is None and parameter is not None and entry.shape and tuple(parameter.shape) == entry.shape:
            like = parameter
        return super()._fresh(key, like, entry._replace(numpy=False))


class ModuleLoader(Loader):
    def __init__(self, target: Any, prefix: str) -> None:
        super().__init__(target, prefix)
        self._copying: set[str] = set()  # the prefixes of the modules that only copy, as do all around them
        self._classes: dict[type, bool] = {}
        self._all_copy = self._survey(target, prefix)

    def choose(self, theirs: Flat, table: dict[str, Entry], strict: bool, problems: dict[str, str]) -> dict[str, Any]:
        problems |= {key: text for key, text in mismatches(self.ours, theirs, strict).items() if self._copies(key)}
        tensors = super().choose(theirs, table, strict, problems)
        if strict:  # for Go to report
            tensors |= {key: t for key, t in self.ours.tensors.items() if key not in table and self._copies(key)}
        return tensors

    def load(self, tree: Any, strict: bool) -> None:
        state: Any = OrderedDict()
        self._flatten(tree, self.prefix, state)
        state._metadata = getattr(self.state, "_metadata", None)  # the versions of the modules' formats
        self.target.load_state_dict(state, **{} if strict else {"strict": False})

    def _flatten(self, node: Any, prefix: str, state: dict[str, Any]) -> None:
        """A module takes dotted keys, however the owner has nested them."""
        key = prefix[:-1]
        if node is TENSOR or isinstance(node, Wrapper):
            if key in self._chosen:
                state[key[len(self.prefix) :]] = self._chosen[key]
        elif isinstance(node, (dict, list, tuple)) and (prefix == self.prefix or not self._is_entry(key)):
            for name, child in children(node):
                self._flatten(child, below(prefix, name), state)
        else:
            state[key[len(self.prefix) :]] = fill(node, prefix, self._chosen)

    def _is_entry(self, key: str) -> bool:
        return is_extra_state(key) or key + "." in self.ours.nodes or key in self.ours.values

    def _copies(self, key: str) -> bool:
        return "_extra_state" not in key and (self._all_copy or key[: key.rfind(".") + 1] in self._copying)

    _is_checked = _copies

    def _fresh(self, key: str, like: Any, entry: Entry) -> Any:
        return super()._fresh(key, like, entry if "_extra_state" in key else entry._replace(numpy=False))

    def _survey(self, module: Any, prefix: str) -> bool:
        """Notes the modules that only copy, and returns whether this one and all within it do."""
        if (kind := type(module)) not in self._classes:
            self._classes[kind] = all(_home(getattr(kind, name)).startswith(_COPYING) for name in _METHODS)
        hooks = (*module._load_state_dict_pre_hooks.values(), *module._state_dict_hooks.values())
        if not self._classes[kind] or not module.__dict__.keys().isdisjoint(_METHODS):
            return False
        if hooks and not all(_home(hook).startswith(_COPYING) for hook in hooks):
            return False
        self._copying.add(prefix)
        inner = [
            self._survey(child, f"{prefix}{name}.") for name, child in module._modules.items() if child is not None
        ]
        return all(inner)


def loader_for(target: Any, prefix: str) -> Loader:
    if is_instance(target, "torch.nn", "Module") and hasattr(target, "_modules"):
        return ModuleLoader(target, prefix)
    if is_instance(target, "torch.optim", "Optimizer") and hasattr(target, "_optimizer_state_dict_post_hooks"):
        return OptimizerLoader(target, prefix)
    return Loader(target, prefix)


def fill(tree: Any, prefix: str, tensors: dict[str, Any]) -> Any:
    """A tree with its tensors put in."""
    if tree is TENSOR or isinstance(tree, Wrapper):
        return tensors[prefix[:-1]]
    if not isinstance(tree, (dict, list, tuple)):
        return tree
    filled = {name: fill(child, below(prefix, name), tensors) for name, child in children(tree)}
    if isinstance(tree, dict):
        return Counter(filled) if isinstance(tree, Counter) else filled
    return type(tree)(filled.values())


def _home(function: Any) -> str:
    """The module that a hook or method was written in."""
    function = getattr(function, "hook", function)
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def _sizes(groups: Any) -> list[int] | None:
    try:
        return [len(group["params"]) for group in groups]
    except (TypeError, KeyError):
        return None


def _dtype_of(tensor: Any) -> str:
    return dtype_name((tensor.local if isinstance(tensor, TensorShard) else tensor).dtype)


def _empty_like(like: Any, entry: Entry) -> Any:
    """A new tensor in the owner's dtype, which lies as one of ours does."""
    if isinstance(like, TensorShard):
        return TensorShard(
            _empty_like(like.local, entry._replace(shape=tuple(like.local.shape))), like.shape, like.origin
        )
    if not is_torch(like):
        return empty(entry.shape, entry.dtype, True)
    torch = sys.modules["torch"]
    if like.is_meta or like.is_quantized or like.layout != torch.strided:
        return empty(entry.shape, entry.dtype, False)
    return torch.empty_like(like, dtype=dtype_named(entry.dtype, False), requires_grad=False)
