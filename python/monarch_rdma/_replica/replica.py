"""The public class."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from .. import _native, _runtime
from .._errors import UnsupportedTypeError
from .._future import Future
from .._model.state import is_scalar
from .._state_dict import StateDictBuffer
from .by_key import ByKey
from .mapping import Mapping
from .operations import Operations
from .owners import Owners, not_a_model
from .waiting import Deadline


class Replica:
    """A reader of a model that stays: it plans once, knows which version it holds, and helps other replicas.

    `weights` is a StateDictBuffer, or a function that gives one, which is called again whenever its
    owner has gone. `rename` turns an owner's key into ours, or None to leave it. `loader` is an
    engine's own function over (key, tensor) pairs: it is traced, so that only our bytes move.
    With `strict`, a tensor that would be left even partly unwritten is a ValueError. With `share`,
    replicas of an owner that has snapshots take the same bytes from each other.

        replica = Replica(lambda: lookup(path), model, loader=model.load_weights)
        version = replica.pull().get()
    """

    __slots__ = ("__weakref__", "_operations")

    def __init__(
        self,
        weights: StateDictBuffer | Callable[[], StateDictBuffer],
        state: Any,
        *,
        rename: Callable[[str], str | None] | None = None,
        loader: Callable[[Iterable[tuple[str, Any]]], object] | None = None,
        strict: bool = True,
        share: bool = True,
    ) -> None:
        if not isinstance(weights, StateDictBuffer) and not callable(weights):
            raise not_a_model(weights)
        if is_scalar(state):
            raise UnsupportedTypeError(f"expected a module, a state dict or another state, not {type(state).__name__}")
        for name, function in (("rename", rename), ("loader", loader)):
            if function is not None and not callable(function):
                raise UnsupportedTypeError(f"{name} has to be a function, not {type(function).__name__}")
        mapping: Mapping = ByKey(state, rename, bool(strict))
        if loader is not None:  # which takes torch
            mapping = _native.import_late(f"{__package__}.by_loader").ByLoader(loader, rename)
        self._operations = operations = Operations(Owners(weights), state, mapping, bool(strict), bool(share))
        if not strict and loader is None and rename is None:
            operations.warn_of_unmatched()

    def _open(self) -> Operations:
        if self._operations.closed:
            raise ValueError("the replica is closed")
        if self._operations.forks != _runtime.forks:
            self._operations = self._operations.for_fork()
        return self._operations

    @property
    def version(self) -> int | None:
        """That of the last pull or apply. It is None before one, while one writes, and after one that fails midway."""
        return self._operations.version if self._operations.forks == _runtime.forks else None

    @property
    def unread(self) -> list[str]:
        """The owner's keys that are not used."""
        return self._open().unread()

    @property
    def unwritten(self) -> list[str]:
        """Our keys that are not wholly filled."""
        return self._open().unwritten()

    def pull(self, at_least: int = 0, *, timeout: float | None = 60) -> Future[int]:
        """Waits for that version or a later one, fills the state in place with the newest, and gives its number.

        If nothing is new, it reads again only the tensors that have moved, or that torch has changed.
        """
        return self._open().pull(_check_version(at_least), Deadline(timeout))

    def fetch(self, at_least: int = 0, *, timeout: float | None = 60) -> Future[int]:
        """`pull` into spare memory on the host, while the state stays in use. `apply` puts it in place."""
        return self._open().fetch(_check_version(at_least), Deadline(timeout))

    def apply(self) -> int:
        """Puts in place what the last fetch has found, and returns its version."""
        return self._open().apply()

    def close(self) -> None:
        """Ends any pull or fetch, stops serving other replicas, and frees the spare memory."""
        self._operations.close()

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Replica at version {self.version}{', closed' if self._operations.closed else ''}>"

    def __reduce__(self) -> str:
        raise TypeError("a Replica belongs to its process, and cannot be pickled or copied: send its weights instead")


def _check_version(at_least: Any) -> int:
    if isinstance(at_least, bool) or not hasattr(at_least, "__index__") or abs(operator.index(at_least)) >= 2**63:
        raise ValueError(f"at_least is a version, which is a 64-bit integer, not {at_least!r}")
    return operator.index(at_least)
