"""A replica's state as it is now, and how that differs from the last look at it."""

from __future__ import annotations

from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from .._local.flat import mark_written
from .._local.strided import written_by
from .._model.state import TENSOR, Flat
from .._native import hot, imported
from .marks import Found, Mark, allocation_of, find


class Seen(NamedTuple):
    """What is remembered of a state. It keeps no tensor alive."""

    survey: object
    """If it is not None, it is equal only for tensors that have the same marks."""
    marks: dict[str, Mark]
    unfillable: dict[str, str]
    others: set[str]
    """The keys that have no mark."""
    counted: list[str]
    """The key that each of the counters belongs to."""
    counters: list[int]
    """torch's version counters. Arrays and inference tensors have none."""

    def changes_since(self, old: Seen) -> set[str]:
        """The keys that have come, gone or moved, or that torch has written to."""
        changed = self.others ^ old.others
        if self.marks is not old.marks:
            changed |= self.marks.keys() ^ old.marks.keys()
            changed |= {key for key, mark in self.marks.items() if mark != old.marks.get(key)}
        if self.counters != old.counters or self.counted != old.counted:
            now, then = self._counters_by_key(), old._counters_by_key()
            changed |= {key for key, counters in now.items() if _differ(counters, then.get(key, []))}
        return changed

    def _counters_by_key(self) -> dict[str, list[int]]:
        by_key: dict[str, list[int]] = {}
        for key, counter in zip(self.counted, self.counters, strict=True):
            by_key.setdefault(key, []).append(counter)
        return by_key


def _differ(now: list[int], then: list[int]) -> bool:
    """All but the last are inner tensors' counters, which start at zero again whenever their wrapper is detached."""
    return now[-1:] != then[-1:] or any(0 != a != b for a, b in zip(now, then, strict=False))


class Own:
    """While the tensors lie as they did `before`, it describes none of them until it is asked to."""

    def __init__(self, state: Any, before: Seen | None = None) -> None:
        self.flat = flat = _QuickFlat(state)
        self.keepers: list[Any] = []
        self._counted: list[Any] = []  # torch's tensors
        layouts = hot.survey(flat.tensors, self._counted, self.keepers)
        survey = layouts and (layouts, list(map(allocation_of, self.keepers)), flat.kinds)
        wrapped = _wrapped(flat)
        if before and survey and survey == before.survey and len(self._counted) + len(wrapped) == len(before.counted):
            self.marks, self.unfillable, keys = before.marks, before.unfillable, before.counted
        else:
            self.unfillable = {}
            self.tensors = find(flat.tensors, self.unfillable)
            self.marks = {key: found.mark() for key, found in self.tensors.items()}
            self.keepers = [found.keeper for found in self.tensors.values()]
            counted = [(key, tensor) for key, found in self.tensors.items() for tensor in written_by(*found)]
            keys, self._counted = [key for key, _ in counted + wrapped], [tensor for _, tensor in counted]
        self._counted += [wrapper for _, wrapper in wrapped]
        others = {*flat.values, *flat.problems, *self.unfillable}
        self.seen = Seen(survey, self.marks, self.unfillable, others, keys, self._counters())

    @cached_property
    def tensors(self) -> dict[str, Found]:
        return find(self.flat.tensors, {})

    def mark_written(self, keys: set[str]) -> None:
        """Tells torch of our own writes, which are then not taken for changes."""
        mark_written([tensor for key, tensor in zip(self.seen.counted, self._counted, strict=True) if key in keys])
        self.seen = self.seen._replace(counters=self._counters())

    def _counters(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self._counted]


def _wrapped(flat: Flat) -> list[tuple[str, Any]]:
    """Inner tensors' keys, with the wrappers around them. A write to a wrapper shows only in its own counter."""
    if not flat.wrappers:
        return []
    paths = ((key, path) for key in flat.tensors for path in [*accumulate(key.split("."), "{}.{}".format)][::-1])
    return [(key, flat.wrappers[path]) for key, path in paths if path in flat.wrappers]


class _QuickFlat(Flat):
    """Takes the commonest tensors by their types alone."""

    def __init__(self, state: Any) -> None:
        torch, numpy = imported("torch"), imported("numpy")
        self._plain = {*((torch.Tensor, torch.nn.Parameter) if torch else ()), *((numpy.ndarray,) if numpy else ())}
        super().__init__(state)

    def _walk(self, node: Any, prefix: str, depth: int) -> Any:
        if type(node) not in self._plain or prefix.endswith("_extra_state."):
            return super()._walk(node, prefix, depth)
        self._put(self.tensors, prefix[:-1], node)
        return TENSOR
