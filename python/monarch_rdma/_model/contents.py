"""What a model's owners have, as far as a holder knows."""

from functools import cached_property
from typing import Any, NamedTuple

from .._errors import listing, refuse
from . import outline
from .state import TENSOR, Flat


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    numpy: bool


class Contents:
    def __init__(self, generation: int, table: dict[str, Entry], outlines: list[str]) -> None:
        self.generation, self.table, self.outlines = generation, table, outlines

    @cached_property
    def flat(self) -> Flat:
        """It is shared, so none of its values is for handing out."""
        return self.parse()[0]

    def parse(self) -> tuple[Flat, str]:
        """The ranks' states as one, and a warning if they disagree on a plain value."""
        trees, differing = [outline.read(text) for text in dict.fromkeys(self.outlines) if text], list[str]()
        tree: Any = trees[0] if trees else dict.fromkeys(self.table, TENSOR)
        for other in trees[1:]:
            tree = outline.merge(tree, other, "", differing)
        flat = Flat(tree, inside=True)
        if others := [key for key in self.table if key not in flat.tensors]:  # of ranks that have no outline
            refuse("the ranks' states do not fit together", [] if isinstance(tree, dict) else others)
            flat = Flat(tree | dict.fromkeys(others, TENSOR), inside=True)
        problems = flat.problems | {key: "has no tensor" for key in flat.tensors if key not in self.table}
        refuse("the owner's state is malformed", [f"{key}: {problem}" for key, problem in problems.items()])
        heading = "the merged ranks hold different plain values under these keys, so every reader gets the first rank's"
        return flat, listing(heading, list(dict.fromkeys(differing))) if differing else ""
