"""Reads into an object: chooses the tensors to fill, and then calls its `load_state_dict` with them.

Its own tensors are filled in place wherever that call is known only to copy, which it then
skips, since source and destination are the same. Anywhere else, it is given new tensors.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

from .._local.dtypes import dtype_name, dtype_named, empty
from .._local.kinds import is_instance, is_torch, is_wrapper
from .._local.sharded import TensorShard
from .._local.strided import Place, place_of
from .._native import imported
from .contents import Entry
from .state import TENSOR, Flat, Wrapper, below, children, is_extra_state, is_object, mismatches

# Where the hooks and methods are defined that move a module's tensors under their own keys, unchanged.
_COPYING = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed._composable",
)
_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
_EXTRA = "._extra_state."


class Loader:
    """For any object, and the owner's tree at its prefix. It knows nothing of what `load_state_dict` does."""

    def __init__(self, target: Any, prefix: str) -> None:
        self.target, self.prefix = target, prefix
        self.state = target.state_dict()
        self.ours = Flat(self.state, prefix, inside=True)
        self._chosen: dict[str, Any] = {}  # tensors and wrappers
        self.may_alter = False
        """Whether `load_state_dict` may change the tensors that were filled in place."""

    def choose(self, theirs: Flat, table: dict[str, Entry], strict: bool, problems: dict[str, str]) -> dict[str, Any]:
        """Returns the tensors to fill, by key."""
        self._chosen = {}
        tensors: dict[str, Any] = {}
        for key, kind in theirs.kinds.items():
            if key in self._chosen:  # it is inside another
                continue
            if self.ours.kinds.get(key) == kind:
                wrapper = self.ours.wrappers[key]
                parts = Flat(wrapper if self.copies(key) else _twin(wrapper), key + ".", inside=True)
                self._chosen |= parts.wrappers
                tensors |= parts.tensors
            elif not self.copies(key):
                problems[key] = f"the owner has {kind}, and there is no tensor like that here to fill"
        for key in theirs.tensors:
            try:
                if key not in tensors and (tensor := self._destination(key, table[key])) is not None:
                    tensors[key] = tensor
            except ValueError as error:  # a dtype that is not known here
                problems[key] = str(error)
        self._chosen |= tensors
        return tensors

    def load(self, tree: Any, strict: bool) -> None:
        self.target.load_state_dict(fill(tree, self.prefix, self._chosen, self.state))

    def is_only_its_tensors(self) -> bool:
        """Whether filling its own tensors is all that `load_state_dict` would do."""
        return False

    def copies(self, key: str) -> bool:
        """Whether `load_state_dict` only copies what is at a key, and refuses what does not fit there."""
        return False

    def _destination(self, key: str, entry: Entry) -> Any:
        ours = self.ours.tensors.get(key)
        return empty_like(ours, entry) if _has_shape(ours, entry) else empty(*entry)


class OptimizerLoader(Loader):
    """For torch's own, whose `load_state_dict` keeps the tensors that it is given."""

    def __init__(self, target: Any, prefix: str) -> None:
        super().__init__(target, prefix)
        hooks = target._optimizer_load_state_dict_pre_hooks or target._optimizer_state_dict_post_hooks
        methods = target.state_dict, target.load_state_dict
        self._in_place = not hooks and all(_home(method) == "torch.optim.optimizer" for method in methods)
        self.may_alter = bool(target._optimizer_load_state_dict_post_hooks)
        parameters = (parameter for group in target.param_groups for parameter in group["params"])
        self._parameters = {f"{prefix}state.{at}": parameter for at, parameter in enumerate(parameters)}

    def choose(self, theirs: Flat, table: dict[str, Entry], strict: bool, problems: dict[str, str]) -> dict[str, Any]:
        groups = theirs.tree.get("param_groups") if isinstance(theirs.tree, dict) else None
        if self._in_place and _sizes(groups) != (sizes := _sizes(self.state["param_groups"])):
            problems[self.prefix + "param_groups"] = f"groups of {sizes} parameters here, {_sizes(groups)} in the owner"
        return super().choose(theirs, table, strict, problems)

    def _destination(self, key: str, entry: Entry) -> Any:
        ours, parameter = self.ours.tensors.get(key), self._parameters.get(key.rpartition(".")[0])
        if parameter is None:
            return super()._destination(key, entry)
        if _has_shape(ours, entry):
            return ours if self._in_place and _dtype_of(ours) == entry.dtype else empty_like(ours, entry)
        # Before its first step, an optimizer's state is to lie as its parameters do: on a GPU, or sharded.
        if entry.shape and _has_shape(parameter, entry):
            return empty_like(parameter, entry)
        return empty(entry.shape, entry.dtype, False)


class ModuleLoader(Loader):
    def __init__(self, target: Any, prefix: str) -> None:
        super().__init__(target, prefix)
        hooks = _Hooks(target, prefix)
        self._custom, self._has_hooks, self.may_alter = hooks.custom, hooks.any, hooks.after_loading
        self._stand_ins: dict[tuple[Place, str], Any] = {}  # for tensors of ours that have another dtype

    def is_only_its_tensors(self) -> bool:
        ours, torch = self.ours, imported("torch")
        plain = not (self._custom or self._has_hooks or self._stand_ins or ours.values or ours.wrappers)
        return (
            plain
            and len(ours.nodes) == 1
            and all(type(t) is torch.Tensor and self.copies(key) for key, t in ours.tensors.items())
        )

    def choose(self, theirs: Flat, table: dict[str, Entry], strict: bool, problems: dict[str, str]) -> dict[str, Any]:
        problems |= {key: text for key, text in mismatches(self.ours, theirs, strict).items() if self.copies(key)}
        tensors = super().choose(theirs, table, strict, problems)
        if strict:  # for Go to report
            tensors |= {key: t for key, t in self.ours.tensors.items() if key not in table and self.copies(key)}
            ours = _extra_states(self.ours)
            for key in filter(self._is_standard, ours ^ _extra_states(theirs)):
                problems[key] = "missing in the owner" if key in ours else "missing here"
        return tensors

    def load(self, tree: Any, strict: bool) -> None:
        if self.is_only_its_tensors():
            return
        state: Any = OrderedDict()
        self._flatten(tree, self.prefix, state)
        state._metadata = getattr(self.state, "_metadata", None)  # the versions of the modules' formats
        # A module that was made in inference mode can be loaded only there.
        frozen = any(is_torch(t) and not _is_lazy(t) and t.is_inference() for t in self.ours.tensors.values())
        with imported("torch").inference_mode() if frozen else nullcontext():
            self.target.load_state_dict(state, **{} if strict else {"strict": False})

    def _flatten(self, node: Any, prefix: str, state: dict[str, Any]) -> None:
        """A module takes dotted keys, however the owner has nested them."""
        key, name = prefix[:-1], prefix[len(self.prefix) : -1]
        if node is TENSOR or isinstance(node, Wrapper):
            if key in self._chosen:
                state[name] = self._chosen[key]
        elif isinstance(node, (dict, list, tuple)) and (prefix == self.prefix or not self._is_entry(key)):
            for inner, child in children(node):
                self._flatten(child, below(prefix, inner), state)
        else:
            state[name] = fill(node, prefix, self._chosen, self.state.get(name))

    def _is_entry(self, key: str) -> bool:
        return is_extra_state(key) or key + "." in self.ours.nodes or key in self.ours.values

    def copies(self, key: str) -> bool:
        return _EXTRA not in f".{key}." and self._is_standard(key)

    def _is_standard(self, key: str) -> bool:
        """Whether a key is outside every module that may do more than copy."""
        if not self._custom:
            return True
        return "" not in self._custom and self._custom.isdisjoint(accumulate(name + "." for name in key.split(".")))

    def _destination(self, key: str, entry: Entry) -> Any:
        if not self.copies(key):
            return super()._destination(key, entry if _EXTRA in f".{key}." else entry._replace(numpy=False))
        ours = self.ours.tensors.get(key)
        if not _has_shape(ours, entry) or _dtype_of(ours) == entry.dtype or (place := place_of(ours)) is None:
            return ours  # what is wrong with it is reported as the read is planned
        if (place, entry.dtype) not in self._stand_ins:  # tied tensors share one
            self._stand_ins[place, entry.dtype] = empty_like(ours, entry)
        return self._stand_ins[place, entry.dtype]


class _Hooks:
    """What a module and those within it may do besides copying."""

    def __init__(self, module: Any, prefix: str) -> None:
        self.custom: set[str] = set()
        """The prefixes of the outermost modules that may save or load in their own way."""
        self.any = self.after_loading = False
        """Whether there are hooks, and whether one that is not torch's runs after a load."""
        self._classes: dict[type, bool] = {}  # whether each only copies
        self._visit(module, prefix)

    def _visit(self, module: Any, prefix: str) -> None:
        if (kind := type(module)) not in self._classes:
            self._classes[kind] = all(map(_is_copying, (getattr(kind, name) for name in _METHODS)))
        custom = not self._classes[kind] or not module.__dict__.keys().isdisjoint(_METHODS)
        before, saving, after = (
            module._load_state_dict_pre_hooks,
            module._state_dict_hooks,
            module._load_state_dict_post_hooks,
        )
        if before or saving or after or module._state_dict_pre_hooks:
            self.any = True
            self.after_loading |= not all(map(_is_copying, after.values()))
            custom |= not all(map(_is_copying, (*before.values(), *saving.values())))
        if custom:
            self.custom.add(prefix)
            return
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.")


def only_copies(target: Any) -> bool:
    """Whether it is a module with no hooks, and no way of its own to save or load."""
    return _is_module(target) and not ((hooks := _Hooks(target, "")).custom or hooks.any)


def _is_module(target: Any) -> bool:
    return is_instance(target, "torch.nn", "Module") and hasattr(target, "_modules")


def loader_for(target: Any, prefix: str) -> Loader:
    if _is_module(target):
        return ModuleLoader(target, prefix)
    if is_instance(target, "torch.optim", "Optimizer") and hasattr(target, "_optimizer_state_dict_post_hooks"):
        return OptimizerLoader(target, prefix)
    return Loader(target, prefix)


def fill(tree: Any, prefix: str, tensors: dict[str, Any], like: Any = None) -> Any:
    """A tree with its tensors put in. `like` is what we have there now, and supplies what an outline lacks."""
    if is_object(like):  # which another object has in its state
        like.load_state_dict(fill(tree, prefix, tensors, like.state_dict()))
        return like
    if tree is TENSOR or isinstance(tree, Wrapper):
        return tensors[prefix[:-1]]
    if not isinstance(tree, (dict, list, tuple)):
        return tree
    ours = dict(children(like)) if isinstance(like, (Mapping, list, tuple)) else {}
    filled = {name: fill(child, below(prefix, name), tensors, ours.get(name)) for name, child in children(tree)}
    if not isinstance(tree, dict):
        named = isinstance(tree, tuple) and hasattr(like, "_make") and len(like) == len(tree)
        return (like._make if named else type(tree))(filled.values())
    if type(like) is OrderedDict:
        ordered = OrderedDict(filled)
        vars(ordered).update(vars(like))  # a module's has the versions of its formats there
        return ordered
    return defaultdict(like.default_factory, filled) if type(like) is defaultdict else type(tree)(filled)


def _home(function: Any) -> str:
    """The module that a hook or method was written in."""
    function = getattr(function, "hook", function)
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def _is_copying(function: Any) -> bool:
    return _home(function).startswith(_COPYING)


def _sizes(groups: Any) -> list[int] | None:
    try:
        return [len(group["params"]) for group in groups]
    except (TypeError, KeyError):
        return None


def _extra_states(flat: Flat) -> set[str]:
    keys = (*flat.tensors, *flat.values, *flat.wrappers, *flat.problems, *(prefix[:-1] for prefix in flat.nodes))
    return set(filter(is_extra_state, keys))


def _is_lazy(tensor: Any) -> bool:
    return is_instance(tensor, "torch.nn.parameter", "UninitializedTensorMixin")


def _has_shape(tensor: Any, entry: Entry) -> bool:
    if _is_lazy(tensor) or getattr(tensor, "is_nested", False) or not hasattr(tensor, "shape"):
        return False
    return tuple(tensor.shape) == entry.shape


def _dtype_of(tensor: Any) -> str:
    return dtype_name((tensor.local if isinstance(tensor, TensorShard) else tensor).dtype)


def _twin(tensor: Any) -> Any:
    """A tensor of the same kind in new memory. Not every subclass can clone itself."""
    if not is_wrapper(tensor):
        return tensor.detach().clone()
    names, context = tensor.__tensor_flatten__()
    inner = {name: _twin(getattr(tensor, name)) for name in names}
    return tensor.__tensor_unflatten__(inner, context, tensor.size(), tensor.stride())


def empty_like(like: Any, entry: Entry) -> Any:
    """A new tensor in the owner's dtype, which lies as one of ours does."""
    if isinstance(like, TensorShard):
        return TensorShard(
            empty_like(like.local, entry._replace(shape=tuple(like.local.shape))), like.shape, like.origin
        )
    if not is_torch(like):
        return empty(entry.shape, entry.dtype, True)
    torch = imported("torch")
    if like.is_meta or like.is_quantized or like.layout != torch.strided:
        return empty(entry.shape, entry.dtype, False)
    return torch.empty_like(like, dtype=dtype_named(entry.dtype, False), requires_grad=False)
