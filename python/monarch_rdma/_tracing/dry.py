"""A run of the loader on blanks alone, which changes no memory that is older than itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from .blank import Blank, stand_in
from .memory import Memory, overlaps_itself, storage_id
from .operators import Call
from .origins import Origin
from .recorder import Recorder
from .records import Load, Step, Write

_MAX_CONSTANT = 1 << 20  # bytes that a trace keeps for one write
_MAX_COMPARED = 4096  # elements of a constant that go into a signature
_unique = map("unknown {}".format, itertools.count())


class DryRun(Recorder):  # type: ignore[no-untyped-call]
    """What the loader computes is computed on made-up values, which gives torch's own shapes and strides."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self.guessed = False
        """Whether Python was told something that a real run may not tell it."""
        self.looked_up = False
        """Whether it was told the true values of a tensor outside the state, such as a map of experts."""
        self.doubtful = False
        """Whether an operator failed that may work on real values."""
        self._exposed: set[str] = set()  # "made-up" and "old", once such memory is in the hands of other code
        self._lent: list[Tensor] = []
        self._steps = 0
        self._old_reads: set[int] = set()  # storages that were read before the run had filled them
        self._old_writes: set[int] = set()
        self._filled: set[Write] = set()
        self._noted = 0  # how many events are in `_filled`

    @property
    def unseen(self) -> bool:
        """Whether the loader may write the targets without torch."""
        return len(self._exposed) == 2

    def is_repeatable(self) -> bool:
        """Whether a second run would leave what the first left."""
        loaded = {event.to.target for event in self.events if isinstance(event, Load)} if self._old_reads else ()
        storages = {storage_id(self.memory.targets[target]) for target in loaded}
        return self._old_reads.isdisjoint(self._old_writes | storages)

    def compute(self, call: Call) -> Any:
        if call.op.unsafe:
            self.stop()
        read, written = call.operands()
        constant = not call.op.random and all(self.contents_of(tensor) == "constant" for tensor in read)
        if constant and all(self.contents_of(tensor) == "constant" for tensor in written):
            return self.made(call, call.run(), "constant")
        if constant and call.op.name in ("copy_", "fill_", "zero_") and self._write_constant(call):
            return written[0]
        self._record(read, written, self._signature(call))
        if any(type(tensor) is Blank or self.contents_of(tensor) is None for tensor in written):
            return self._skip(call, written)
        try:
            result = call.mapped(self._copy_of if "::" in call.op.name else self._real).run()
        except Exception:
            pointwise = torch.Tag.pointwise in call.op.func.tags and all(each.is_floating_point() for each in read)
            self.doubtful |= not pointwise and call.op.kind != "cat"
            raise
        if call.reveals_values(result):
            self._tell(read)
            self.guessed |= call.op.random
        return self.made(call, result, self._steps)

    def rebind(self, tensor: Tensor, to: list[Tensor], run: Callable[[], Any]) -> Any:
        old = self.contents_of(tensor) is None
        if not old and not any(isinstance(self.contents_of(each), Origin) for each in [tensor, *to]):
            return run()
        if not old or not to:
            self.stop()
        self._record(to, [tensor], None)
        self.guessed = True
        return tensor

    def reveal(self, tensors: list[Tensor], how: Literal["values", "memory", "address"]) -> Callable[[Tensor], Tensor]:
        held = [self.contents_of(tensor) for tensor in tensors]
        if how == "address" and held == [None]:  # which loaders compare, to find tied weights
            self._expose("old")
            return self._real
        if how != "memory" and all(contents == "constant" for contents in held):
            return self._real
        self._record(tensors, [], None)
        if how == "values":
            self._tell(tensors)
            return self._real
        self.guessed = True
        self._expose("made-up")
        return self._lend

    def _tell(self, tensors: list[Tensor]) -> None:
        """Notes that Python learns of their values."""
        for tensor in tensors:
            contents = self.contents_of(tensor)
            if contents is None and storage_id(tensor) not in self._old_writes and not self.memory.parts_of(tensor):
                self.looked_up = True
            elif contents != "constant":
                self.guessed = True

    def _expose(self, what: str) -> None:
        self._exposed.add(what)
        if what == "made-up" and self.memory.has_other_names():
            self._exposed.add("old")
        if self.unseen:
            self.stop()

    def _real(self, tensor: Tensor) -> Tensor:
        return stand_in(tensor) if isinstance(self.contents_of(tensor), Origin) else tensor

    def _copy_of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if self.contents_of(tensor) is None else self._real(tensor)

    def _lend(self, tensor: Tensor) -> Tensor:
        self._lent.append(self._copy_of(tensor))
        return self._lent[-1]

    def _record(self, read: list[Tensor], written: list[Tensor], signature: object) -> None:
        self._steps += 1
        step = Step([], [], signature)
        for tensor in read:
            if isinstance(contents := self.contents_of(tensor), Origin):
                self.whole.add(contents.key)
            elif contents is None:
                step.reads.extend(parts := self.memory.parts_of(tensor))
                if not parts or not self._are_filled(parts):
                    self._old_reads.add(storage_id(tensor))
        for tensor in written:
            if isinstance(contents := self.contents_of(tensor), Origin):
                self.whole.add(contents.key)
                self.claimed.add(contents.key)
            if contents is None:
                step.writes.extend(self.memory.parts_of(tensor))
                self._old_writes.add(storage_id(tensor))
            elif type(tensor) is not Blank:
                self.set_contents(tensor, self._steps)
        self.events.append(step)

    def _are_filled(self, parts: list[Write]) -> bool:
        self._filled.update(self.writes_of(range(self._noted, len(self.events))))
        self._noted = len(self.events)
        return self._filled.issuperset(parts)

    def _write_constant(self, call: Call) -> bool:
        to, value = call.args[0], call.args[1] if len(call.args) > 1 else 0
        if not to.numel():
            return True
        parts = self.memory.parts_of(to) if self.contents_of(to) is None else []
        if len(parts) != 1 or parts[0].shape != to.shape or overlaps_itself(to) or to.is_conj() or to.is_neg():
            return False
        if isinstance(value, Tensor) and value.nbytes > _MAX_CONSTANT:
            return False
        constant = torch.empty(getattr(value, "shape", ()), dtype=to.dtype, device="cpu")
        call.op.func(constant, *call.args[1:2])
        self._old_writes.add(storage_id(to))
        self.events.append(Step([], parts, self._signature(call), constant))
        return True

    def _skip(self, call: Call, written: list[Tensor]) -> Any:
        """Returns what an operator would have, if that is only the arguments that it changes."""
        returns, changed = call.op.func._schema.returns, call.changed()
        if any(not each.alias_info for each in returns) or len(returns) not in (0, len(changed)):
            self.stop()
        if call.kwargs and any(not tensor.numel() for tensor in written):  # An empty `out` would be resized.
            self.stop()
        return None if not returns else changed[0] if len(returns) == 1 else tuple(changed)

    def _signature(self, call: Call) -> str:
        _, args, kwargs = call.mapped(self._describe)
        return f"{call.op.func}{args}{kwargs}"

    def _describe(self, tensor: Tensor) -> object:
        contents: object = self.contents_of(tensor)
        if tensor.layout is not torch.strided:
            return next(_unique)
        if isinstance(contents, Origin):
            contents = "origin", contents.digest
        elif contents == "constant":
            contents = tensor.tolist() if tensor.numel() <= _MAX_COMPARED and not tensor.is_meta else next(_unique)
        elif contents is None:
            return self.memory.parts_of(tensor) or (storage_id(tensor), _layout(tensor))
        return contents, _layout(tensor)


def _layout(tensor: Tensor) -> object:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype
