"""Takes a state apart, into tensors and plain values by key."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import UnsupportedTypeError
from .._local.kinds import is_dtensor, is_exporter, is_instance, is_numpy, is_torch, is_wrapper
from .._local.sharded import TensorShard, part_of
from .._native import hot

MAX_DEPTH = 64
MAX_ITEMS = 1 << 22  # tensors, plain values and containers together
MAX_INT_BITS = 4096
MAX_KEY_SIZE = 4096  # these two as in internal/wire
MAX_TEXT_SIZE = 64 << 20

_SCALARS = (type(None), bool, float, complex, str, bytes)
# In the description of a wrapper:
_INCIDENTAL = r" at 0x[0-9a-f]+|device\([^)]*\)"
_INCOMPARABLE = r" object at 0x|\b(tensor|array)\("

TENSOR = object()
"""Stands for a tensor in a tree."""


class Wrapper:
    """Stands in a tree for a tensor subclass, whose inner tensors have keys below its own."""

    def __init__(self, kind: str, inner: dict[str, Any]) -> None:
        self.kind = kind
        """Its class, and all that it means besides those tensors. Both sides have to agree on it."""
        self.inner = inner


def is_object(node: object) -> bool:
    asked = type(node) if isinstance(node, Mapping) else node  # a mapping's attributes may be its items
    return hasattr(asked, "state_dict") and hasattr(asked, "load_state_dict") and not isinstance(node, type)


def is_tensor(node: object) -> bool:
    return is_torch(node) or is_numpy(node) or isinstance(node, TensorShard) or is_exporter(node)


def is_scalar(node: Any) -> bool:
    if isinstance(node, int):
        return node.bit_length() <= MAX_INT_BITS
    return isinstance(node, _SCALARS) or (is_instance(node, "numpy", "generic") and node.dtype.kind in "biufc")


def is_extra_state(key: str) -> bool:
    """Whether it is where a module keeps what its `get_extra_state` returns."""
    return key.endswith("_extra_state") and key.rpartition(".")[2] == "_extra_state"


def children(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def below(prefix: str, name: object) -> str:
    """A prefix is a key and a dot. That of the whole state is empty."""
    return prefix + (name if isinstance(name, str) else str(name)) + "."


class Flat:
    """A state, or the part of one at some prefix, taken apart.

    Objects are asked for their states, unless `follow` is False. `asked` has, by id, those that were asked
    already. `inside` says that the state is an object's, or an owner's, and so may have extra state.
    """

    def __init__(
        self,
        state: Any,
        prefix: str = "",
        *,
        follow: bool = True,
        asked: dict[int, Any] | None = None,
        inside: bool = False,
    ) -> None:
        self.tensors: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        """A list or tuple with nothing but plain values in it is one value."""
        self.wrappers: dict[str, Any] = {}
        self.kinds: dict[str, str] = {}
        """Those of the wrappers."""
        self.objects: dict[str, Any] = {}
        """By prefix."""
        self.nodes: dict[str, Any] = {}
        """By prefix, the trees of its containers."""
        self.problems: dict[str, str] = {}
        self._follow, self._asked, self._items, self._inside_objects = follow, asked or {}, 0, int(inside)
        self._text_size = 0
        self._sorted: list[str] | None = None
        self.tree = self._walk(state, prefix, 0)
        """Its containers and plain values, with a TENSOR or a Wrapper for each tensor."""

    def sort_of(self, key: str) -> str | None:
        """What is at a key, in words."""
        if key in self.values:
            return type(self.values[key]).__name__
        return "a tensor" if key in self.tensors else self.kinds.get(key)

    def keys_below(self, prefix: str) -> list[str]:
        """In an owner's tree, those of the values, tensors and wrappers, but not of what is inside a wrapper."""
        if self._sorted is None:
            inner = {below(key + ".", name)[:-1] for key, wrapper in self.wrappers.items() for name in wrapper.inner}
            self._sorted = sorted({*self.values, *self.tensors, *self.wrappers} - inner)
        return self._sorted[bisect_left(self._sorted, prefix) : bisect_left(self._sorted, prefix[:-1] + "/")]

    def _walk(self, node: Any, prefix: str, depth: int) -> Any:
        self._count(node, prefix, depth)
        key = prefix[:-1]
        if not self._inside_objects and is_extra_state(key):
            self.problems[key] = "a copy cannot restore extra state: pass the module itself"
        elif node is TENSOR or isinstance(node, Wrapper) or is_tensor(node):
            return self._tensor(node, prefix, depth)
        elif is_object(node):
            return self._object(node, prefix, depth)
        elif isinstance(node, Mapping) or (isinstance(node, (list, tuple)) and not self._is_plain(node, prefix, depth)):
            tree = self.nodes[prefix] = self._container(node, prefix, depth)
            return tree
        elif isinstance(node, (list, tuple)) or is_scalar(node):
            self._put(self.values, key, node)
            return node
        elif not prefix:
            raise UnsupportedTypeError(f"expected a module, a state dict or another state, not {type(node).__name__}")
        else:
            size = f" of over {MAX_INT_BITS} bits" if isinstance(node, int) else ""
            self.problems[key] = f"not a tensor, a container or a plain value, but {type(node).__name__}{size}"
        return None

    def _count(self, node: Any, prefix: str, depth: int) -> None:
        """A container's items are counted before they are walked, so that a huge one is refused at once."""
        if isinstance(node, (str, bytes)):
            self._text_size += len(node)
        elif isinstance(node, (list, tuple, Mapping)):
            self._items += len(node)
        if depth > MAX_DEPTH:
            limit = f"a state can be nested {MAX_DEPTH} deep, and cannot contain itself"
        elif len(prefix) > MAX_KEY_SIZE + 1:
            limit = f"a key can have {MAX_KEY_SIZE} bytes"
        elif self._items > MAX_ITEMS:
            limit = f"a state can have {MAX_ITEMS} items; make long lists into tensors"
        elif self._text_size > MAX_TEXT_SIZE:
            limit = f"a state's plain values can take {MAX_TEXT_SIZE >> 20} MiB; make large ones into tensors"
        else:
            return
        raise ValueError(f"{prefix[:-1]:.200}: {limit}" if prefix else limit)

    def _is_plain(self, node: Any, prefix: str, depth: int) -> bool:
        before = self._items, self._text_size
        if not (plain := self._has_only_plain(node, prefix, depth)):
            self._items, self._text_size = before  # they are counted as they are walked
        return plain

    def _has_only_plain(self, container: Any, prefix: str, depth: int) -> bool:
        for name, item in children(container):
            self._count(item, prefix, depth + 1)
            if isinstance(item, (list, tuple, Mapping)):
                plain = not is_object(item) and self._has_only_plain(item, prefix, depth + 1)
            else:
                plain = is_scalar(item)
            if not (plain and _is_name(name)):
                return False
        return True

    def _container(self, node: Any, prefix: str, depth: int) -> Any:
        walked = {}
        for name, child in children(node):
            if _is_name(name):
                walked[name] = self._walk(child, below(prefix, name), depth + 1)
            else:
                self.problems[prefix + ascii(name)] = "a key has to be text, a number, or another plain value"
        if isinstance(node, Mapping):
            return Counter(walked) if isinstance(node, Counter) else walked
        return tuple(walked.values()) if isinstance(node, tuple) else list(walked.values())

    def _object(self, node: Any, prefix: str, depth: int) -> Any:
        if self.objects.setdefault(prefix, node) is not node and not self._inside_objects:
            self.problems[prefix[:-1]] = "two paths join to this key"
        if not self._follow:
            return None
        self._inside_objects += 1
        tree = self._walk(self._asked[id(node)] if id(node) in self._asked else node.state_dict(), prefix, depth + 1)
        self._inside_objects -= 1
        return tree

    def _tensor(self, node: Any, prefix: str, depth: int) -> Any:
        key = prefix[:-1]
        if isinstance(node, Wrapper):
            kind, inner = node.kind, node.inner
        elif is_wrapper(node._local_tensor if is_dtensor(node) else node) and not node.is_nested:
            try:
                kind, inner = _unwrap(node)
            except ValueError as error:
                self.problems[key] = str(error)
                return None
        else:
            self._put(self.tensors, key, node)
            return TENSOR
        self._put(self.wrappers, key, node)
        self.kinds[key] = kind
        return Wrapper(kind, {name: self._walk(part, below(prefix, name), depth + 1) for name, part in inner.items()})

    def _put(self, table: dict[str, Any], key: str, node: Any) -> None:
        if key in self.tensors or key in self.values or key in self.wrappers:
            self.problems[key] = "two paths join to this key"
        table[key] = node


def _is_name(name: object) -> bool:
    """A holder has to spell it alike, which it might not do with an enum, say."""
    if isinstance(name, str):
        return name.isascii() or name.encode(errors="replace").decode() == name
    parts = name if type(name) is tuple else (name,)
    return all(is_scalar(part) and type(part).__module__ in ("builtins", "numpy") for part in parts)


def _unwrap(tensor: Any) -> tuple[str, dict[str, Any]]:
    """A wrapper's kind and its inner tensors, by torch's protocol for flattening."""
    local, whole, origin = part_of(tensor)
    names, context = local.__tensor_flatten__()
    inner, name = {name: getattr(local, name) for name in names}, type(local).__qualname__
    if not all(map(is_torch, inner.values())):
        raise ValueError(f"cannot transfer a {name}, which has parts that are not tensors")
    if re.search(_INCOMPARABLE, meaning := repr(context)):
        raise ValueError(f"cannot transfer a {name}, which has a part that can be neither moved nor compared")
    if whole is not None and origin is not None:
        if any(part.shape != local.shape for part in inner.values()):
            raise ValueError(f"cannot transfer a sharded {name}, whose parts are not sharded as it is")
        inner = {name: TensorShard(part, whole, origin) for name, part in inner.items()}
    return f"{name}({local.dtype}, {list(tensor.shape)}, {re.sub(_INCIDENTAL, '', meaning)})", inner


def _stand_in(node: Any) -> tuple[Any, ...] | None:
    """What a survey takes in place of a node that it does not know."""
    if is_dtensor(node):
        return node._local_tensor, hash(node._spec)
    if isinstance(node, TensorShard):
        return node.local, node.shape, node.origin
    return (type(node).__name__, float(node).hex()) if isinstance(node, float) else None  # such as numpy's


hot.use_stand_ins(_stand_in)


def mismatches(ours: Flat, theirs: Flat, strict: bool) -> dict[str, str]:
    """What is wrong with our state, or between the two, besides the tensors that Go compares."""
    problems = {key: problem for key, problem in ours.problems.items() if strict or theirs.sort_of(key)}
    for key in (*ours.values, *ours.wrappers, *theirs.values, *theirs.wrappers):
        here, there = ours.sort_of(key), theirs.sort_of(key)
        if here is None or there is None:
            if strict:
                problems.setdefault(key, "missing in the owner" if here else "missing here")
        elif key in ours.values and key in theirs.tensors:
            problems[key] = f"not a tensor but {here}"
        elif here != there and not (key in ours.values and key in theirs.values):
            problems[key] = f"{here} here, {there} in the owner"
    return problems
