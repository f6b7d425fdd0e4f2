"""Fills a replica's tensors as an engine's own loader would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _runtime, _tracing
from .._errors import listing, refuse
from .._local.dtypes import empty
from .._model.contents import Contents
from .mapping import Choice
from .marks import Mark, find
from .own import Own
from .renaming import Renamed


class ByLoader:
    def __init__(self, loader: Callable[[Any], object], rename: Callable[[str], str | None] | None) -> None:
        self._loader, self._rename = loader, rename
        self.values_read: set[str] = set()
        self.unwritten: list[str] = []
        self._logged: set[str] = set()
        self._forced: set[str] = set()  # the owner's keys that have to be fetched whole
        self._marks: dict[str, Mark] | None = None
        self._arrangement: object = None  # of the tensors with those marks
        self._traced: _Traced | None = None

    def forget(self) -> None:
        self._traced = None

    def fetch_whole(self, keys: list[str]) -> None:
        self._traced, self._forced = None, {*self._forced, *keys}

    def choose(self, own: Own, contents: Contents) -> Choice:
        problems = own.flat.problems | own.unfillable
        if own.marks is not self._marks:
            problems |= {key: "a loader fills torch's tensors" for key, mark in own.marks.items() if mark.layout.numpy}
        refuse("cannot fill the state with a loader", [f"{key}: {problem}" for key, problem in problems.items()])
        if own.marks is not self._marks:
            self._marks, self._arrangement = own.marks, _arrangement(own)
        grounds, traced = (self._arrangement, contents.table), self._traced
        if traced is None or traced.grounds != grounds:
            self._traced = traced = None  # so that the old whole tensors and the new are not held at once
            self._traced = traced = self._trace(own, contents)
        traced.grounds, trace = grounds, traced.trace  # the same objects compare at once
        if traced.choice is None:
            traced.choice = self._adopt(traced, list(own.marks))
        if not trace.whole and trace.writes == []:
            return traced.choice
        whole = {key: found.tensor for key, found in traced.choice.staged.items()}

        def finish(_: list[str]) -> bool:
            knew = trace.writes is not None
            wider = trace.finish(whole, _tensors(own))
            if wider is None and knew:
                return True
            traced.trace, traced.choice = wider or trace, None
            return False

        return traced.choice._replace(finish=finish)

    def _trace(self, own: Own, contents: Contents) -> _Traced:
        theirs = Renamed(contents, self._rename)
        wrappers = [f"{key}: is {kind}" for key, kind in theirs.flat.kinds.items()]
        refuse("a loader cannot be given a tensor subclass", wrappers)
        sources = {key: _tracing.Source(entry.shape, entry.dtype) for key, entry in theirs.table.items()}
        keys = {ours: key for key, ours in theirs.names.items() if ours is not None}
        forced = [ours for ours, key in keys.items() if key in self._forced]
        return _Traced(_tracing.trace(self._loader, sources, _tensors(own), forced), sources, keys)

    def _adopt(self, traced: _Traced, ours: list[str]) -> Choice:
        """Makes the loads, and room for the keys that are fetched whole."""
        trace, keys, problems = traced.trace, traced.keys, dict[str, str]()
        whole = find({key: empty(*traced.sources[key], False) for key in trace.whole}, problems)
        refuse("cannot transfer the state dict", [f"{key}: {problem}" for key, problem in problems.items()])
        if new := [key for key in trace.whole if key not in self._logged]:
            self._logged.update(new)
            heading = (
                "a replica's loader does more than copy these, so they are fetched whole and given to it at each pull"
            )
            _runtime.log(30, listing(heading, [ascii(key)[1:-1] for key in new]))
        loads = [
            _load(keys[one.key], one.to, offset=one.offset, strides=one.strides, via=one.via) for one in trace.loads
        ]
        loads += [_load("", write, bycaller=True) for write in trace.writes or ()]
        written = {ours[load["target"]] for load in loads}
        loads += [{"key": keys[key], "target": len(ours) + at} for at, key in enumerate(whole)]
        return Choice(ours, whole, loads, written, checked=trace.writes is not None)


class _Traced:
    """A trace, and what is made from it."""

    def __init__(self, trace: _tracing.Trace, sources: dict[str, _tracing.Source], keys: dict[str, str]) -> None:
        self.trace = trace
        self.sources, self.keys = sources, keys
        """By the keys that the loader is given: the owner's tensors, and its keys for them."""
        self.grounds: object = None
        """It is good while they stay equal."""
        self.choice: Choice | None = None


def _tensors(own: Own) -> list[Any]:
    return [found.local.tensor for found in own.tensors.values()]


def _load(key: str, to: _tracing.Write, **part: Any) -> dict[str, Any]:
    layout = {"offset": to.offset, "itemsize": to.itemsize, "shape": to.shape, "strides": to.strides}
    return {"key": key, "target": to.target, "part": {"to": layout, "dtype": to.dtype, **part}}


def _arrangement(own: Own) -> object:
    """Equal for states that have the same tensors, which share memory alike, wherever that is."""
    firsts: dict[int, tuple[int, int]] = {}
    rows = []
    for at, (key, found) in enumerate(own.tensors.items()):
        address, _, storage, _ = found.local.span
        first, start = firsts.setdefault(id(storage), (at, address))
        rows.append((key, found.local.layout, first, address - start))
    return rows
