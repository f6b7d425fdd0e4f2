"""The block that `StateDictBuffer.updating` returns."""

from __future__ import annotations

import functools
import itertools
import operator
from _thread import get_ident
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, TypeVar

from .. import _runtime
from .._errors import RDMAError
from .._future import Future, begin
from .._native import hot, import_late
from .source import Source

_Function = TypeVar("_Function", bound=Callable[..., Any])

_numbers = itertools.count(1)


class Update(hot.Block, ContextDecorator):
    """bindings/native/block.c says when each method is called."""

    _abandon: Callable[[], object] = int  # does nothing, and is native
    _number = 0

    def __init__(self, find_source: Callable[[], Source], given: Any, version: int | None, timeout: float) -> None:
        self._arguments = find_source, given, version, timeout

    def __call__(self, func: _Function) -> _Function:
        inspect = import_late("inspect")
        if inspect.iscoroutinefunction(func) or inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
            raise TypeError("this function returns before its body has run: put `with updating():` inside it instead")
        return super().__call__(func)

    def _recreate_cm(self) -> Update:  # for each call of a function that it decorates
        return Update(*self._arguments)

    def _enter(self) -> None:
        if self._number:
            # The call that follows this error must not end the first use. It only restores `_abandon`.
            self._abandon = functools.partial(setattr, self, "_abandon", self._abandon)
            raise RDMAError("this updating() has been used: call it again for each update")
        find_source, given, version, timeout = self._arguments
        source = self._source = find_source()
        self._number = number = next(_numbers)
        if given is not None:
            source.check("tensors have moved since they were exposed", given)
        self._abandon = functools.partial(source.core.EndUpdate, number, False)
        arguments = source.id, number, get_ident(), -1 if version is None else check_version(version)
        ready: Future[None] = begin(source.core.StartUpdate, timeout, arguments)
        ready.get()
        source.core.BeginUpdate(number)

    def _exit(self) -> None:
        source = self._source
        if source.forks == _runtime.forks:  # and not in a child that the body has forked
            source.refresh(self._arguments[1])
            source.commit(self._number)
            self._abandon = int

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, this module's imports may be gone)
            self._abandon()  # of a block that was entered by hand, and never left
        except RuntimeError:  # in a forked child
            pass


def check_version(version: Any) -> int:
    if isinstance(version, bool) or not hasattr(version, "__index__") or not 0 <= operator.index(version) < 2**62:
        raise ValueError(f"a version is an integer from 0 up to 2**62, not {version!r}")
    return operator.index(version)
