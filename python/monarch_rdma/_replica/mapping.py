"""What the two ways of filling a replica's state have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from .._model.contents import Contents
from .marks import Found
from .own import Own


class Choice(NamedTuple):
    """What Go is to fill for one version, and what is left to do after that."""

    keys: list[str]
    """Those of the state's own tensors that are Go's first targets."""
    staged: dict[str, Found]
    """Its other targets, which only `finish` uses."""
    loads: list[dict[str, Any]]
    """The fields are those of `Load` in pkg/rdma. The same list stands for the same loads."""
    written: set[str]
    """The keys of the state's tensors that are filled where they lie now."""
    finish: Callable[[list[str]], bool] | None = None
    """Takes the version's outlines. Returns False if the state has to be planned and filled again."""
    checked: bool = True
    """Whether the loads are all that is written, so that Go can tell what is not."""
    alters: bool = False
    """Whether `finish` may change what Go has put in the state's own tensors."""


class Mapping(Protocol):
    """How the owner's tensors come to be ours."""

    # What Go does not know of:
    values_read: set[str]
    unwritten: list[str]

    def choose(self, own: Own, contents: Contents) -> Choice: ...

    def forget(self) -> None:
        """Lets go of what is kept from one choice to the next."""

    def fetch_whole(self, keys: list[str]) -> None:
        """The loads of those keys are too scattered."""
