"""Fills each of a replica's tensors from the owner's of the same key, as `load_state_dict` would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._errors import refuse
from .._model.contents import Contents
from .._model.loading import empty_like, only_copies
from .._model.target import Target
from .._native import imported
from .mapping import Choice
from .marks import Found, find
from .own import Own
from .renaming import Renamed

_CAST_IN_GO = {"float64", "float32", "float16", "bfloat16"}


class ByKey:
    def __init__(self, state: Any, rename: Callable[[str], str | None] | None, strict: bool) -> None:
        self._state, self._rename, self._strict = state, rename, strict
        self.values_read: set[str] = set()
        self.unwritten: list[str] = []
        self._kept: tuple[object, Choice] | None = None  # for a state that is only its tensors, with what it rests on

    def forget(self) -> None:
        self._kept = None

    def fetch_whole(self, keys: list[str]) -> None:
        refuse("cannot transfer the state dict", [f"{key}: is in too many shards" for key in keys])

    def choose(self, own: Own, contents: Contents) -> Choice:
        grounds = own.marks, own.seen.others, own.flat.kinds, contents.table
        if self._kept and self._kept[0] == grounds and all(map(only_copies, own.flat.objects.values())):
            self._kept = grounds, self._kept[1]  # since the same objects compare at once
            return self._kept[1]
        self._kept, target = None, Target(self._state, False)
        choice = self._choose(own, contents, target)
        if choice.finish is None and not choice.staged:
            self._kept = grounds, choice
        return choice

    def _choose(self, own: Own, contents: Contents, target: Target) -> Choice:
        theirs = Renamed(contents, self._rename)
        dtypes = {key: own.marks[key].layout.dtype for key in target.copied() & own.marks.keys() & theirs.table.keys()}
        for key, dtype in dtypes.items():
            if {dtype, theirs.table[key].dtype} <= _CAST_IN_GO:
                theirs.table[key] = theirs.table[key]._replace(dtype=dtype)
        chosen, problems = target.choose(theirs)
        targets = find({key: tensor for key, tensor in chosen.items() if key in theirs.table}, problems)
        casts = [key for key, found in targets.items() if key in dtypes and _needs_cast(found, theirs.table[key].dtype)]
        targets |= find({key: empty_like(chosen[key], theirs.table[key]) for key in casts}, problems)
        refuse("the state dicts do not match", [f"{key}: {problem}" for key, problem in problems.items()])
        self._find_gaps(own, target, theirs, targets)

        staged = {key: found for key, found in targets.items() if found.mark() != own.marks.get(key)}
        # Go is told of the tensors that it does not fill too, to find whether they are tied to one that it does.
        finished = {own.marks[key][:2] for key in staged.keys() & own.marks.keys()}
        keys = [
            key for key, mark in own.marks.items() if key not in staged and (key in targets or mark[:2] not in finished)
        ]
        places = {key: at for at, key in enumerate([*keys, *staged]) if key in targets}
        loads = [{"key": key, "target": places[ours]} for key, ours in theirs.names.items() if ours in places]
        written = {*(targets.keys() - staged.keys()), *casts}
        if target.is_only_its_tensors() and not casts:
            return Choice(keys, staged, loads, written)

        def finish(outlines: list[str]) -> bool:
            now = Renamed(Contents(contents.generation, contents.table, outlines), self._rename)
            self._find_gaps(own, target, now, targets)  # since plain values can come and go while the tensors stay
            for key in casts:
                _cast(targets[key], own.tensors[key])
            target.finish(now.flat)
            return True

        return Choice(keys, staged, loads, written, finish, alters=target.may_alter())

    def _find_gaps(self, own: Own, target: Target, theirs: Renamed, targets: dict[str, Found]) -> None:
        ours = own.flat
        problems = dict.fromkeys(ours.values, "missing in the owner") | own.unfillable | ours.problems
        missing = [key for key in problems if key not in targets and not theirs.has(key)]
        if self._strict:
            heading = "the replica would be left with stale values, which only strict=False allows"
            refuse(heading, [f"{key}: {problems[key]}" for key in missing])
        used = {key for key in theirs.flat.values if key in ours.values or target.passes_on(key)}
        self.unwritten, self.values_read = missing, {key for key, name in theirs.value_names.items() if name in used}


def _needs_cast(ours: Found, dtype: str) -> bool:
    """Whether it is of another floating-point dtype, which only its own library can cast to."""
    pair = {dtype, ours.local.layout.dtype}
    return len(pair) == 2 and all(one.startswith(("float", "bfloat")) for one in pair)


def _cast(source: Found, ours: Found) -> None:
    if ours.local.layout.numpy:
        ours.local.tensor[...] = source.local.tensor
        return
    torch = imported("torch")
    with torch.inference_mode() if ours.local.tensor.is_inference() else torch.no_grad():
        ours.local.tensor.copy_(source.local.tensor)
