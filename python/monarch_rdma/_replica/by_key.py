"""Fills each of a replica's tensors from the owner's of the same key, as `load_state_dict` would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._errors import refuse
from .._model.contents import Contents
from .._model.loading import empty_like
from .._model.target import Target
from .._native import imported
from .mapping import Choice, Own
from .marks import Found, Mark, all_lie_as, find
from .renaming import Renamed

_CAST_IN_GO = {"float64", "float32", "float16", "bfloat16"}
_MISMATCH = "the state dicts do not match"


class ByKey:
    def __init__(self, state: Any, rename: Callable[[str], str | None] | None, strict: bool) -> None:
        self._state, self._rename, self._strict = state, rename, strict
        self.unread: list[str] = []
        self.unwritten: list[str] = []
        # For a state that is only its tensors: where they lay, the keys of the targets, and the loads.
        self._kept: tuple[dict[str, Mark], list[str], list[dict[str, Any]]] | None = None

    def forget(self) -> None:
        self._kept = None

    def fetch_whole(self, keys: list[str]) -> None:
        refuse("cannot transfer the state dict", [f"{key}: is in too many shards" for key in keys])

    def choose(self, own: Own, contents: Contents) -> Choice:
        if self._kept and all_lie_as(own.marks, self._kept[0]) and not (own.flat.values or own.unfillable):
            return Choice([(key, own.tensors[key]) for key in self._kept[1]], self._kept[2])
        self._kept = None
        target, theirs = Target(self._state, False), Renamed(contents, self._rename)
        copied = target.copied() & own.tensors.keys() & theirs.table.keys()
        dtypes = {key: (own.tensors[key].local.layout.dtype, theirs.table[key].dtype) for key in copied}
        for key, (ours, other) in dtypes.items():
            if ours in _CAST_IN_GO and other in _CAST_IN_GO:
                theirs.table[key] = theirs.table[key]._replace(dtype=ours)
        chosen, problems = target.choose(theirs)
        casts = {
            key: chosen[key] for key in copied & chosen.keys() if _needs_cast(chosen[key], theirs.table[key].dtype)
        }
        chosen |= {key: empty_like(ours, theirs.table[key]) for key, ours in casts.items()}
        targets = find({key: tensor for key, tensor in chosen.items() if key in theirs.table}, problems)
        refuse(_MISMATCH, [f"{key}: {problem}" for key, problem in problems.items()])
        self._find_gaps(own, theirs, targets)

        places = {key: at for at, key in enumerate(targets)}
        loads = [{"key": key, "target": places[ours]} for key, ours in theirs.names.items() if ours in places]
        targets |= {key: found for key, found in own.tensors.items() if key not in targets}  # which may be tied to one
        if target.is_only_its_tensors() and not casts:
            self._kept = own.marks, list(targets), loads
            return Choice(list(targets.items()), loads)

        def finish(outlines: list[str]) -> bool:
            for key in casts:
                _cast(targets[key], own.tensors[key])
            target.finish(Renamed(Contents(contents.generation, contents.table, outlines), self._rename).flat)
            return True

        return Choice(list(targets.items()), loads, finish)

    def _find_gaps(self, own: Own, theirs: Renamed, targets: dict[str, Found]) -> None:
        ours = own.flat
        others = (*ours.values, *own.unfillable, *ours.problems)
        missing = [key for key in others if key not in targets and not theirs.has(key)]
        if self._strict:
            problems = own.unfillable | ours.problems
            heading = "the replica would be left with stale values, which only strict=False allows"
            refuse(heading, [f"{key}: {problems.get(key, 'missing in the owner')}" for key in missing])
        objects = tuple(prefix for prefix, one in ours.objects.items() if not hasattr(one, "_modules"))
        used = {key for key in theirs.flat.values if key in ours.values or (key + ".").startswith(objects)}
        self.unwritten, self.unread = missing, [key for key, name in theirs.value_names.items() if name not in used]


def _needs_cast(ours: Any, dtype: str) -> bool:
    """Whether it is of another floating-point dtype, which only its own library can cast to."""
    name = find({"": ours}, {})
    pair = {dtype, *(found.local.layout.dtype for found in name.values())}
    return len(pair) == 2 and all(one.startswith(("float", "bfloat")) for one in pair)


def _cast(source: Found, ours: Found) -> None:
    if ours.local.layout.numpy:
        ours.local.tensor[...] = source.local.tensor
        return
    torch = imported("torch")
    with torch.inference_mode() if ours.local.tensor.is_inference() else torch.no_grad():
        ours.local.tensor.copy_(source.local.tensor)
