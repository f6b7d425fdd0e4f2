"""The model that a replica follows, through restarts of its trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _runtime
from .._errors import UnsupportedTypeError
from .._future import Future
from .._model.session import Session
from .._state_dict import StateDictBuffer
from .._steps import Steps
from .waiting import Deadline, in_thread

_PAUSE = 0.1  # seconds between calls of a function that times out


def not_a_model(weights: object) -> Exception:
    return UnsupportedTypeError(
        f"expected a StateDictBuffer, or a function that gives one, not {type(weights).__name__}"
    )


class Owners:
    def __init__(self, weights: StateDictBuffer | Callable[[], StateDictBuffer]) -> None:
        self._find = None if isinstance(weights, StateDictBuffer) else weights
        self.can_change = self._find is not None
        self._handle = _bytes_of(weights if isinstance(weights, StateDictBuffer) else weights())
        self.open()

    def open(self) -> None:
        """The session is the replica's alone, so its tables change only in the replica's own operations."""
        _runtime.core or _runtime.start()
        self.session = Session(self._handle)
        self._finding: Future[StateDictBuffer] | None = None

    def find_again(self, deadline: Deadline) -> Steps[bool]:
        """Returns whether there is a new session. A call that outlasts the deadline serves the next operation."""
        if self._find is None:
            return False
        while True:
            if self._finding is None or (self._finding.done() and self._finding.exception()):
                self._finding = in_thread(self._find)
            yield from deadline.wait_for(self._finding, "the function that gives the weights has not returned")
            found, self._finding = self._finding, None
            if not isinstance(error := found.exception(), TimeoutError):  # such as lookup's own
                break
            yield from deadline.pause(_PAUSE, f"the function that gives the weights has found none: {error}")
        if (handle := _bytes_of(found.get())) == self._handle:
            return False
        self._handle = handle
        self.open()
        return True


def _bytes_of(weights: Any) -> bytes:
    if not isinstance(weights, StateDictBuffer):
        raise not_a_model(weights)
    return weights.to_bytes()
