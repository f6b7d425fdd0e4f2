"""Decides what a loader's dry run allows, and completes each pull accordingly."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from .attributes import Attributes
from .dry import DryRun
from .live import LiveRun
from .memory import Memory, holds_data, storage_id, tensor_at
from .overlaps import spread
from .records import Event, Load, Loader, Source, Step, Write
from .running import run, writing


class _Level(enum.Enum):
    """What the real loader is given after each pull."""

    NOTHING = enum.auto()
    WHOLE_KEYS = enum.auto()  # and it may write only what the dry run did with those
    WITH_BLANKS = enum.auto()  # for the traced keys, which have to give the same loads again
    EVERYTHING = enum.auto()


class Trace:
    """It holds no target, and stays valid while they keep their shapes, strides, dtypes and sharing."""

    def __init__(self, loader: Loader, sources: dict[str, Source]) -> None:
        """The most cautious trace, in which every key is whole."""
        self.loads: list[Load] = []
        """In the loader's order. Where they overlap, the later has to win."""
        self.whole = list(sources)
        """The keys that `finish` needs, in the owner's order."""
        self.writes: list[Write] | None = None
        """What `finish` writes. It is None if only the first `finish` can tell."""
        self._loader, self._sources = loader, sources
        self._level = _Level.EVERYTHING
        self._claimed: Collection[str] = sources  # which the loader may change or keep, and so is given copies of
        self._constants: list[Step] = []
        self._expected: list[Event] | None = None  # of a dry run on the whole keys alone, until one has confirmed it
        self._required: set[Write] = set()
        self._forced: tuple[str, ...] | None = None  # as `trace` was given them, if tracing again could help
        self._on_trial = False  # it was traced again, and has not yet worked

    def finish(self, whole: dict[str, Tensor], targets: list[Tensor]) -> Trace | None:
        """Does the rest of the loader's work, once the loads have landed. It neither changes nor keeps `whole`.

        It returns None if the targets are now what the loader makes of them, or else a trace to pull again with.
        """
        whole = {key: whole[key].clone() if key in self._claimed else whole[key].data for key in self.whole}
        if self._level is _Level.WHOLE_KEYS and self._expected is not None:
            if not self._rehearse(self._expected, targets):
                self._level = _Level.WITH_BLANKS
            self._expected = None
        if self._level is _Level.EVERYTHING:
            self._run_everything(whole, targets)
            return None
        if self._level is _Level.WITH_BLANKS:
            return None if self._run_with_blanks(whole, targets) else self._after_mismatch(targets)
        if self._level is _Level.WHOLE_KEYS and not self._run_whole_keys(whole, targets):
            cautious = Trace(self._loader, self._sources)
            cautious.loads, cautious.whole, cautious._level = self.loads, self.whole, _Level.WITH_BLANKS
            return cautious
        with torch._C.DisableTorchFunction():
            for step in self._constants:
                assert step.constant is not None
                tensor_at(step.writes[0], targets).copy_(step.constant)
        return None

    def _adopt(self, dry: DryRun, forced: Collection[str]) -> None:
        keys, real = spread(dry.events, dry.whole | set(forced), dry.joined, dry.memory.starts)
        left = [event for at, event in enumerate(dry.events) if at in real]
        planned = [event for at, event in enumerate(dry.events) if at not in real]
        if (dry.guessed or dry.looked_up) and not dry.is_repeatable():
            self.writes = _writes(dry.events)
            return  # A wrong guess would be found out too late to start again.
        self.loads = [event for event in planned if isinstance(event, Load)]
        self.whole = [key for key in self._sources if key in keys]
        self._constants = [event for event in planned if isinstance(event, Step)]
        self.writes = None if dry.guessed else _writes(left + self._constants)
        if not dry.guessed:
            self._claimed = dry.claimed
        if len(self.whole) == len(self._sources):
            self._level = _Level.EVERYTHING
        elif dry.guessed or dry.looked_up:
            self._level, self._forced = _Level.WITH_BLANKS, None if dry.guessed else tuple(forced)
        elif left or keys:
            self._level, self._expected, self._required = _Level.WHOLE_KEYS, left, set(dry.writes_of(real))
        else:
            self._level = _Level.NOTHING

    def _after_mismatch(self, targets: list[Tensor]) -> Trace:
        """A loader that goes by a table of its own, which may have changed, is first traced again."""
        if self._forced is None or self._on_trial:
            return Trace(self._loader, self._sources)
        again = trace(self._loader, self._sources, targets, self._forced)
        again._on_trial = True
        return again

    def _rehearse(self, expected: list[Event], targets: list[Tensor]) -> bool:
        """Whether the loader does the same with the whole keys when it is given no others."""
        dry = DryRun(Memory(targets))
        try:
            run(dry, self._loader, {key: self._sources[key] for key in self.whole}, {})
        except Exception:
            return False
        redone = {step.signature for step in self._constants}
        done = [each for each in _comparable(dry.events) if each not in redone]
        return not (dry.stopped or dry.guessed or dry.looked_up) and done == _comparable(expected)

    def _run_whole_keys(self, whole: dict[str, Tensor], targets: list[Tensor]) -> bool:
        live = LiveRun(Memory(targets), self._required.union(_writes(self._constants)))
        try:
            run(live, self._loader, {key: self._sources[key] for key in self.whole}, whole)
        except Exception:
            return False
        return not live.stopped and self._required.issubset(_writes(live.events))

    def _run_with_blanks(self, whole: dict[str, Tensor], targets: list[Tensor]) -> bool:
        live = LiveRun(Memory(targets))
        try:
            run(live, self._loader, self._sources, whole)
        except Exception:
            return False
        if live.stopped or spread(live.events, live.whole, (), live.memory.starts)[0]:
            return False
        if [event for event in live.events if isinstance(event, Load)] != self.loads:
            return False
        if self.writes is None:
            self.writes = _writes(event for event in live.events if isinstance(event, Step))
        self._on_trial = False
        return True

    def _run_everything(self, whole: dict[str, Tensor], targets: list[Tensor]) -> None:
        if self.writes is not None:
            with writing(targets):
                self._loader(list(whole.items()))
            return
        live = LiveRun(Memory(targets))
        before = [
            (tensor, tensor.data) for tensor in [*Attributes(self._loader).tensors, *targets] if holds_data(tensor)
        ]
        run(live, self._loader, self._sources, whole)
        swapped = [old for tensor, old in before if storage_id(tensor) != storage_id(old)]  # which no mode sees
        self.writes = _writes(live.events) + [part for old in swapped for part in live.memory.parts_of(old)]


def trace(loader: Loader, sources: dict[str, Source], targets: list[Tensor], whole: Collection[str] = ()) -> Trace:
    """Runs the loader on tensors that hold no data. It leaves the model as it was.

    Keys in `whole` are fetched whole in any case. An error that real tensors would cause too is raised.
    """
    result, dry = Trace(loader, sources), DryRun(Memory(targets))
    try:
        run(dry, loader, sources, {})
    except Exception as error:
        if _is_loaders_own(error, dry, loader, sources):
            raise
        return result
    if not dry.stopped:
        result._adopt(dry, whole)
    elif dry.strayed or dry.unseen:  # Its writes cannot be watched, so it is trusted to fill everything.
        result.writes = dry.memory.everything()
    return result


def _is_loaders_own(error: Exception, dry: DryRun, loader: Loader, sources: dict[str, Source]) -> bool:
    """Whether an error owes nothing to made-up values, and comes again with ordinary tensors in place of blanks."""
    if dry.guessed or dry.doubtful or "Cannot swap" in str(error):
        return False
    again = DryRun(dry.memory)
    try:
        run(again, loader, sources, {}, plain=True)
    except Exception as second:
        return type(second) is type(error) and not again.guessed and not again.doubtful
    return False


def _writes(events: Iterable[Event]) -> list[Write]:
    return [write for event in events for write in ([event.to] if isinstance(event, Load) else event.writes)]


def _comparable(events: Sequence[Event]) -> list[object]:
    return [event if isinstance(event, Load) else event.signature for event in events]
