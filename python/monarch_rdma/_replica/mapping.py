"""What the two ways of filling a replica's state have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from .._model.contents import Contents
from .._model.state import Flat
from .marks import Found, Mark, find, marks_of


class Own:
    """The state as it is now."""

    def __init__(self, state: Any) -> None:
        self.flat = Flat(state)
        self.unfillable: dict[str, str] = {}
        self.tensors = find(self.flat.tensors, self.unfillable)
        self.marks: dict[str, Mark] = marks_of(self.tensors)


class Choice(NamedTuple):
    """What Go is to fill for one version, and what is left to do after that."""

    targets: list[tuple[str, Found]]
    loads: list[dict[str, Any]]
    """The fields are those of `Load` in pkg/rdma. The same list stands for the same loads."""
    finish: Callable[[list[str]], bool] | None = None
    """Takes the version's outlines. Returns False if the state has to be planned and filled again."""
    checked: bool = True
    """Whether the loads are all that is written, so that Go can tell what is not."""

    def loaded(self) -> set[int]:
        """The places of the targets that are written."""
        return {load["target"] for load in self.loads}


class Mapping(Protocol):
    """How the owner's tensors come to be ours."""

    # What Go does not know of:
    unread: list[str]
    unwritten: list[str]

    def choose(self, own: Own, contents: Contents) -> Choice: ...

    def forget(self) -> None:
        """The model has other keys, shapes or dtypes now."""

    def fetch_whole(self, keys: list[str]) -> None:
        """The loads of those keys are too scattered."""
