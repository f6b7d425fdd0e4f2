"""Sorts torch's operators by what they do to their operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Kind: TypeAlias = Literal["view", "composite", "copy", "copies", "clone", "cat", "like", "fresh", "layout", "other"]

_KINDS: dict[Kind, str] = {
    "view": "_unsafe_view unsafe_split unsafe_split_with_sizes",
    "copy": "copy_ fill_",
    "copies": "_foreach_copy_",
    "clone": "clone _to_copy _pin_memory",
    "cat": "cat stack",
    # These ignore their operand's values.
    "like": "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full "
    "is_same_size is_pinned record_stream _has_compatible_shallow_copy_type",
    "fresh": "lift_fresh",
    "other": "_conj _neg_view",  # views that change values
}
_BY_NAME = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class Operator(NamedTuple):
    func: Any
    name: str
    """With its namespace, unless that is aten."""
    kind: Kind
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it changes."""
    overwrites: bool
    """Whether it ignores what those held."""
    unsafe: bool
    """Whether it has effects that its schema does not declare."""
    random: bool


class Call(NamedTuple):
    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.op.func(*self.args, **self.kwargs)

    def changed(self) -> list[Any]:
        """The arguments that it changes, each a tensor or a list of them."""
        return [self.args[at] if at < len(self.args) else self.kwargs.get(name) for at, name in self.op.written]

    def operands(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that it reads, and those that it writes."""
        read, written = tensors_in([self.args, list(self.kwargs.values())]), tensors_in(self.changed())
        if self.op.unsafe:
            return read, read
        for tensor in written if self.op.overwrites else ():
            del read[next(at for at, each in enumerate(read) if each is tensor)]
        return read, written

    def mapped(self, change: Callable[[Tensor], Any]) -> Call:
        kwargs = {name: map_tensors(change, value) for name, value in self.kwargs.items()}
        return Call(self.op, map_tensors(change, self.args), kwargs)

    def reveals_values(self, result: Any) -> bool:
        """Whether Python learns of its operands' values, from a number or from the shape of a tensor."""
        if self.op.name == "index":
            return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(self.args[1]))
        results = result if isinstance(result, (list, tuple)) else [result]
        numbers = any(each is not None and not isinstance(each, Tensor) for each in results)
        return numbers or torch.Tag.dynamic_output_shape in self.op.func.tags or "::" in self.op.name


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        items = [map_tensors(change, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value) if isinstance(value, Tensor) else value


_known: dict[int, Operator] = {}  # by id, since an operator's hash is slow


def operator(func: Any) -> Operator:
    if (op := _known.get(id(func))) is None:
        op = _known[id(func)] = _describe(func)
    return op


def _describe(func: Any) -> Operator:
    name, arguments = func._schema.name.removeprefix("aten::"), func._schema.arguments
    written = tuple((at, arg.name) for at, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write)
    overwrites = name in ("copy_", "fill_", "zero_") or any(arg.is_out for arg in arguments)
    unsafe = "c10d" in name or "batch_norm" in name
    random = torch.Tag.nondeterministic_seeded in func.tags
    return Operator(func, name, _kind(func, name), written, overwrites, unsafe, random)


def _kind(func: Any, name: str) -> Kind:
    def has(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), getattr(torch._C.DispatchKey, key))

    if name in _BY_NAME:
        return _BY_NAME[name]
    if not torch._C._dispatch_has_kernel(func.name()):  # such as prim::device
        return "like"
    if has("CompositeImplicitAutograd") and not any(map(has, _OWN_KERNELS)):
        return "composite"  # which arrives in one piece only in inference mode
    if torch.Tag.inplace_view in func.tags:
        return "layout"
    return "view" if func.is_view and "::" not in name else "other"
