"""Says which of an owner's elements a storage would hold, after any number of copies, casts and concatenations."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .boxes import MAX_CUTS, Box, Row, TooManyPieces, divide, merged, split

_EXACT_IN = {
    torch.float64: (),
    torch.float32: (torch.float64,),
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
}


class Origin(NamedTuple):
    """The contents of a dense storage: an owner's tensor if it has no parts, or else its parts side by side."""

    key: str
    """One of the keys that it is made of."""
    dtype: torch.dtype
    digest: int
    """Equal for storages that were made in the same way."""
    strides: tuple[int, ...] = ()
    """Of its dimensions, in falling order."""
    parts: tuple[tuple[Origin, Row], ...] = ()
    """Where each is copied from, as a function of an index into those dimensions."""
    axis: int = 0
    ends: tuple[int, ...] = ()
    """Where each part ends along the axis, if there are several."""


def of_source(key: str, dtype: torch.dtype) -> Origin:
    return Origin(key, dtype, hash(key))


def of_copy(copy: Tensor, origin: Origin, row: Row) -> Origin:
    """`copy` fills its storage, with the elements that `row` picks from `origin`."""
    own, row = merged(Box(copy.shape, ((0, *copy.stride()), row))).rows
    return Origin(origin.key, copy.dtype, hash((origin.digest, own, row, copy.dtype)), own[1:], ((origin, row),))


def of_concatenation(result: Tensor, axis: int, parts: Sequence[tuple[Origin, Tensor]]) -> Origin:
    ends = tuple(itertools.accumulate(part.shape[axis] for _, part in parts))
    dims = [dim for dim, n in enumerate(result.shape) if n != 1 or dim == axis]
    dims.sort(key=lambda dim: (-result.stride()[dim], result.shape[dim] == 1))
    rows = []
    for (origin, part), end in zip(parts, ends, strict=True):
        strides = part.stride()
        offset = int(part.storage_offset()) - (end - part.shape[axis]) * strides[axis]
        rows.append((origin, (offset, *[strides[dim] for dim in dims])))
    own = tuple([result.stride(dim) for dim in dims])
    digest = hash((own, axis, ends, *[(origin.digest, str(row)) for origin, row in rows]))
    return Origin(parts[0][0].key, result.dtype, digest, own, tuple(rows), dims.index(axis), ends)


def resolve(origin: Origin, box: Box) -> Iterator[tuple[str, tuple[torch.dtype, ...], Box]]:
    """Follows a box, whose second row picks elements of `origin`, back to pieces of the owner's tensors.

    Each piece has its key, the dtypes that it has had in turn, and a second row that picks from that key.
    """
    pending: list[tuple[Origin, tuple[torch.dtype, ...], Box]] = [(origin, (), box)]
    pieces = 0
    while pending:
        origin, dtypes, box = pending.pop()
        dtypes = (origin.dtype, *dtypes)
        if not origin.parts:
            yield origin.key, dtypes, box
            continue
        found = [(part, dtypes, piece) for part, piece in _in_parts(origin, box)]
        pending += reversed(found)
        if (pieces := pieces + max(0, len(found) - len(origin.parts))) > MAX_CUTS:
            raise TooManyPieces


def _in_parts(origin: Origin, box: Box) -> Iterator[tuple[Origin, Box]]:
    boxes = [box]
    for stride in origin.strides[:-1]:  # leaves a row for the index in each dimension
        boxes = list(itertools.islice((piece for box in boxes for piece in divide(box, stride)), MAX_CUTS))
        if len(boxes) == MAX_CUTS:
            raise TooManyPieces
    for box in boxes:
        for index, piece in split(box, 1 + origin.axis, origin.ends) if origin.ends else [(0, box)]:
            part, (offset, *strides) = origin.parts[index]
            row = [offset] + [0] * len(piece.shape)
            for stride, indexes in zip(strides, piece.rows[1:], strict=False):  # one element has no strides
                row = [term + stride * more for term, more in zip(row, indexes, strict=True)]
            yield part, Box(piece.shape, (piece.rows[0], tuple(row)))


@functools.lru_cache(256)
def via(dtypes: tuple[torch.dtype, ...]) -> torch.dtype | None:
    """The one dtype between the first and the last that does what all of them do, if there is one."""
    chain = [dtype for dtype, _ in itertools.groupby(dtypes)]
    if len(chain) > 1 and not all(dtype in _EXACT_IN for dtype in chain):
        return None
    if len(chain) > 3:
        rounding = chain[:1]
        for dtype in chain[1:-1]:
            if dtype != rounding[-1] and dtype not in _EXACT_IN[rounding[-1]]:
                rounding.append(dtype)
        chain = rounding if rounding[-1] == chain[-1] else [*rounding, chain[-1]]
    return None if len(chain) > 3 else chain[1] if len(chain) == 3 else chain[0]
