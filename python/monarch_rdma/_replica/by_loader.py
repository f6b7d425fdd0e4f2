"""Fills a replica's tensors as an engine's own loader would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _runtime, _tracing
from .._errors import listing, refuse
from .._local.dtypes import empty
from .._model.contents import Contents
from .mapping import Choice, Own
from .marks import Found, find
from .renaming import Renamed


class ByLoader:
    def __init__(self, loader: Callable[[Any], object], rename: Callable[[str], str | None] | None) -> None:
        self._loader, self._rename = loader, rename
        self.unread: list[str] = []
        self.unwritten: list[str] = []
        self._trace: _tracing.Trace | None = None
        self._traced_for: object = None
        self._forced: set[str] = set()  # to be fetched whole
        self._sources: dict[str, _tracing.Source] = {}  # by the keys that the loader is given
        self._keys: dict[str, str] = {}  # by those, the owner's
        self._logged: set[str] = set()
        # What is made from the trace:
        self._loads: list[dict[str, Any]] | None = None
        self._whole: dict[str, Found] = {}

    def forget(self) -> None:
        self._trace, self._forced = None, set()

    def fetch_whole(self, keys: list[str]) -> None:
        self._trace, self._forced = None, {*self._forced, *keys}

    def choose(self, own: Own, contents: Contents) -> Choice:
        problems = own.flat.problems | own.unfillable
        problems |= {key: "a loader fills torch's tensors" for key, t in own.tensors.items() if t.local.layout.numpy}
        refuse("cannot fill the state with a loader", [f"{key}: {problem}" for key, problem in problems.items()])
        tensors = [found.local.tensor for found in own.tensors.values()]
        if (arrangement := _arrangement(own)) != self._traced_for or self._trace is None:
            theirs = Renamed(contents, self._rename)
            wrappers = [f"{key}: is {kind}" for key, kind in theirs.flat.kinds.items()]
            refuse("a loader cannot be given a tensor subclass", wrappers)
            sources = {key: _tracing.Source(entry.shape, entry.dtype) for key, entry in theirs.table.items()}
            self._sources, self._keys = sources, {ours: key for key, ours in theirs.names.items() if ours is not None}
            forced = [ours for ours, key in self._keys.items() if key in self._forced]
            self._trace, self._loads = _tracing.trace(self._loader, sources, tensors, forced), None
            self._traced_for, self.unread = arrangement, list(contents.flat.values)
        trace = self._trace
        if self._loads is None:
            self._loads = self._adopt(trace, len(tensors))

        def finish(_: list[str]) -> bool:
            knew = trace.writes is not None
            wider = trace.finish({key: found.tensor for key, found in self._whole.items()}, tensors)
            if wider is None and knew:
                return True
            self._trace, self._loads = wider or trace, None
            return False

        targets, known = [*own.tensors.items(), *self._whole.items()], trace.writes is not None
        return Choice(targets, self._loads, finish if trace.whole or trace.writes != [] else None, known)

    def _adopt(self, trace: _tracing.Trace, count: int) -> list[dict[str, Any]]:
        """Makes room for the keys that are fetched whole, after `count` targets, and returns the loads."""
        problems: dict[str, str] = {}
        self._whole = {}  # so that the old and the new are not held at once
        self._whole = find({key: empty(*self._sources[key], False) for key in trace.whole}, problems)
        refuse("cannot transfer the state dict", [f"{key}: {problem}" for key, problem in problems.items()])
        if new := [key for key in trace.whole if key not in self._logged]:
            self._logged.update(new)
            heading = (
                "a replica's loader does more than copy these, so they are fetched whole and given to it at each pull"
            )
            _runtime.log(30, listing(heading, [ascii(key)[1:-1] for key in new]))
        loads = [
            _load(self._keys[one.key], one.to, offset=one.offset, strides=one.strides, via=one.via)
            for one in trace.loads
        ]
        loads += [_load("", write, bycaller=True) for write in trace.writes or ()]
        return loads + [{"key": self._keys[key], "target": count + at} for at, key in enumerate(self._whole)]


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
