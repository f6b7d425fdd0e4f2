"""A run of the loader on real tensors, and maybe blanks for the keys whose loads have been made already."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Literal

from torch import Tensor

from .memory import Memory
from .operators import Call
from .origins import Origin
from .recorder import Recorder
from .records import Step, Write


class LiveRun(Recorder):  # type: ignore[no-untyped-call]
    """It stops the loader before it computes on a blank, or makes a write to the targets that is not `allowed`."""

    def __init__(self, memory: Memory, allowed: Collection[Write] | None = None) -> None:
        super().__init__(memory)
        self._allowed = allowed

    def compute(self, call: Call) -> Any:
        self._record(*call.operands())
        return self.made(call, call.run(), 0)

    def rebind(self, tensor: Tensor, to: list[Tensor], run: Callable[[], Any]) -> Any:
        self._record([tensor, *to], [tensor] if to else [])
        return run()

    def reveal(self, tensors: list[Tensor], how: Literal["values", "memory", "address"]) -> Callable[[Tensor], Tensor]:
        if how != "address" or self.contents_of(tensors[0]) is not None:
            self._record(tensors, tensors if how == "memory" else [])
        return lambda tensor: tensor

    def _record(self, read: list[Tensor], written: list[Tensor]) -> None:
        step = Step([], [])
        for tensors, parts in ((read, step.reads), (written, step.writes)):
            for tensor in tensors:
                if isinstance(contents := self.contents_of(tensor), Origin):
                    self.stop()
                if contents is None:
                    parts += self.memory.parts_of(tensor)
        if self._allowed is not None and not all(write in self._allowed for write in step.writes):
            self.stop()
        if step.reads or step.writes:
            self.events.append(step)
