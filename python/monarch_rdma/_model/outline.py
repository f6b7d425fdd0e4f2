"""An outline is a tree as JSON: what a state has besides the bytes of its tensors. See docs/formats.md.

Reading one makes only containers and plain values, whatever an owner sends.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .. import _native, _stdlib
from .._local.dtypes import dtype_name, dtype_named
from .._local.kinds import is_instance
from .._native import from_base64, to_base64
from .state import MAX_DEPTH, TENSOR, Wrapper, below, children


def write(tree: Any) -> str:
    """It is empty for tensors under keys that are text, since the table says all there is to say."""
    if type(tree) is dict and all(type(name) is str and node is TENSOR for name, node in tree.items()):
        return ""
    return _as_json(tree)


def read(text: str) -> Any:
    try:
        return _decode(_stdlib.json.loads(text), 0)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot read the owner's plain values: {error!s:.200}") from None


def same(a: Any, b: Any) -> bool:
    """Whether two trees are alike, down to their types and NaNs."""
    return _as_json(a) == _as_json(b)


def merge(tree: Any, other: Any, prefix: str, differing: list[str]) -> Any:
    """Adds what another rank has to a tree. Where the two disagree, it stays as it is, and the key is noted."""
    if isinstance(tree, dict) and isinstance(other, dict):
        for name, node in other.items():
            tree[name] = merge(tree[name], node, below(prefix, name), differing) if name in tree else node
    elif isinstance(tree, (list, tuple)) and type(other) is type(tree) and len(other) == len(tree):
        return type(tree)(merge(node, other[at], below(prefix, at), differing) for at, node in children(tree))
    elif not same(tree, other):
        differing.append(prefix[:-1])
    return tree


def _as_json(tree: Any) -> str:
    return _stdlib.json.dumps(_encode(tree), separators=(",", ":"))


def _encode(node: Any) -> Any:
    if node is TENSOR:
        return ["tensor"]
    if node is None or isinstance(node, (str, int)):
        return node
    if isinstance(node, bytes):
        return ["bytes", to_base64(node)]
    if type(node) is not float and is_instance(node, "numpy", "generic"):
        return ["numpy", dtype_name(node.dtype), to_base64(node.tobytes())]
    if isinstance(node, float):
        return node if math.isfinite(node) else ["float", str(float(node))]
    if isinstance(node, complex):
        return ["complex", _encode(node.real), _encode(node.imag)]
    if isinstance(node, Wrapper):
        return ["wrapper", node.kind, _encode(node.inner)]
    if isinstance(node, Mapping):
        pairs = [[_encode(name), _encode(item)] for name, item in node.items()]
        return ["Counter" if isinstance(node, Counter) else "dict", pairs]
    return ["tuple" if isinstance(node, tuple) else "list", [_encode(item) for item in node]]


def _decode(node: Any, depth: int) -> Any:
    if depth > 2 * MAX_DEPTH:
        raise ValueError("they are nested too deep")
    match node:
        case None | str() | int() | float():
            return node
        case ["tensor"]:
            return TENSOR
        case ["dict" | "Counter" as tag, list(pairs)] if all(type(pair) is list for pair in pairs):
            mapping = {_decode(name, depth + 1): _decode(item, depth + 1) for name, item in pairs}
            return mapping if tag == "dict" else Counter(mapping)
        case ["list" | "tuple" as tag, list(items)]:
            return (list if tag == "list" else tuple)([_decode(item, depth + 1) for item in items])
        case ["bytes", str(text)]:
            return from_base64(text)
        case ["float", str(text)]:
            return float(text)
        case ["complex", real, imaginary]:
            return complex(_decode(real, depth + 1), _decode(imaginary, depth + 1))
        case ["numpy", str(name), str(text)] if (dtype := dtype_named(name, True)).kind in "biufc":
            (number,) = _native.import_late("numpy").frombuffer(from_base64(text), dtype)
            return number
        case ["wrapper", str(kind), ["dict", _] as inner]:
            return Wrapper(kind, _decode(inner, depth + 1))
    raise ValueError(f"{node!r:.50} is unknown here, so upgrade monarch_rdma in this process")
