"""Finds the targets that a tensor lies in. It goes by address, because a loader has its own views of them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._local.dtypes import dtype_name, dtype_named
from .boxes import Box, Row, reach, split
from .records import Write


def holds_data(tensor: object) -> bool:
    """Whether it is a tensor with elements, in memory of its own."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not tensor.is_meta
        and tensor.numel() > 0
    )


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def row_of(tensor: Tensor) -> Row:
    """The address of each element. Each device has a range of its own."""
    itemsize = tensor.itemsize
    return tensor.data_ptr() + (tensor.get_device() + 1 << 64), *[stride * itemsize for stride in tensor.stride()]


def overlaps_itself(tensor: Tensor) -> bool:
    """It may also be true of odd strides that interleave."""
    if tensor.is_contiguous():
        return False
    extent = 0
    for stride, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and stride <= extent:
            return True
        extent += stride * (n - 1)
    return False


def tensor_at(write: Write, targets: Sequence[Tensor]) -> Tensor:
    target = targets[write.target]
    offset = (int(target.storage_offset()) * target.itemsize + write.offset) // write.itemsize
    strides = [stride // write.itemsize for stride in write.strides]
    view = torch.empty(0, dtype=dtype_named(write.dtype, False), device=target.device)
    return view.set_(target.untyped_storage(), offset, write.shape, strides)


class Memory:
    """The targets as they are during one run."""

    def __init__(self, targets: Sequence[Tensor]) -> None:
        self.targets = targets
        self.starts: dict[int, int] = {}
        self._ends: dict[int, int] = {}
        self._storages = []  # kept, so that no new tensor gets the address of a target that the loader replaces
        with torch._C.DisableTorchFunction():
            for index, target in enumerate(targets):
                if holds_data(target):
                    start, *strides = row_of(target)
                    self.starts[index] = start
                    self._ends[index] = start + reach(target.shape, strides) + target.itemsize
                    self._storages.append(target.untyped_storage())
        # The targets that lie within no other. Both their starts and their ends rise.
        self._outer: list[int] = []
        for index in sorted(self.starts, key=lambda index: (self.starts[index], -self._ends[index])):
            if not self._outer or self._ends[index] > self._ends[self._outer[-1]]:
                self._outer.append(index)
        self._outer_starts = [self.starts[index] for index in self._outer]
        self._outer_ends = [self._ends[index] for index in self._outer]

    def has_other_names(self) -> bool:
        """Whether code other than torch's may reach a target. torch cannot resize memory that it shares with numpy."""
        others = any(not isinstance(target, Tensor) for target in self.targets)
        return others or not all(storage.resizable() for storage in self._storages)

    def everything(self) -> list[Write]:
        with torch._C.DisableTorchFunction():
            found = [(index, self.targets[index]) for index in self.starts]
            return [Write(i, tuple(t.shape), 0, row_of(t)[1:], dtype_name(t.dtype), t.itemsize) for i, t in found]

    def find(self, shape: tuple[int, ...], row: Row, dtype: torch.dtype) -> Write | None:
        """The elements at those addresses, if the span of one target has them all."""
        start, strides, itemsize = row[0], row[1:], dtype.itemsize
        at = bisect_left(self._outer_ends, start + reach(shape, strides) + itemsize)
        if at == len(self._outer) or self._outer_starts[at] > start:
            return None
        return Write(self._outer[at], shape, start - self._outer_starts[at], strides, dtype_name(dtype), itemsize)

    def cut(self, box: Box, dtype: torch.dtype) -> Iterator[tuple[Write | None, Box]]:
        """Cuts a box, whose first row is addresses, where targets start and end. What is in none has no `Write`."""
        if write := self.find(box.shape, box.rows[0], dtype):
            yield write, box
            return
        start, *strides = box.rows[0]
        first = bisect_right(self._outer_ends, start)
        last = bisect_right(self._outer_starts, start + reach(box.shape, strides))
        for _, piece in split(box, 0, sorted({*self._outer_starts[first:last], *self._outer_ends[first:last]})):
            yield self.find(piece.shape, piece.rows[0], dtype), piece

    def parts_of(self, tensor: Tensor) -> list[Write]:
        """Those of a tensor's elements that are in targets."""
        if not holds_data(tensor):
            return []
        return [write for write, _ in self.cut(Box(tuple(tensor.shape), (row_of(tensor),)), tensor.dtype) if write]
