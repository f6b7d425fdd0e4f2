"""Cuts a strided range of indexes into pieces on which division, or a choice of interval, is linear."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

MAX_CUTS = 4096

Row: TypeAlias = tuple[int, ...]
"""A linear function of a box's indexes: an offset, then a stride for each dimension. None is negative."""


class Box(NamedTuple):
    shape: tuple[int, ...]
    rows: tuple[Row, ...]


class TooManyPieces(Exception):
    pass


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far the last element is from the first."""
    total = 0
    for n, stride in zip(shape, strides, strict=True):
        total += (n - 1) * stride
    return total


def divide(box: Box, divisor: int) -> Iterator[Box]:
    """Replaces the last row by two: its quotient and its remainder."""
    pending = [box]
    for _ in range(MAX_CUTS):
        box = pending.pop()
        remainder = tuple([term % divisor for term in box.rows[-1]])
        strides, room = remainder[1:], divisor - 1 - remainder[0]
        if reach(box.shape, strides) <= room:
            yield Box(box.shape, (*box.rows[:-1], tuple([term // divisor for term in box.rows[-1]]), remainder))
        else:
            pending += reversed(_fold(box, strides, divisor) or _cut_to_fit(box, strides, room))
        if not pending:
            return
    raise TooManyPieces


def split(box: Box, row: int, bounds: Sequence[int]) -> Iterator[tuple[int, Box]]:
    """Gives pieces in which the row stays between two neighbouring bounds, each with the index of the upper one."""
    pending = [box]
    for _ in range(MAX_CUTS + 2 * len(bounds)):
        box = pending.pop()
        offset, strides = box.rows[row][0], box.rows[row][1:]
        upper = bisect_right(bounds, offset)
        if upper == len(bounds) or offset + reach(box.shape, strides) < bounds[upper]:
            yield upper, box
        else:
            pending += reversed(_cut_to_fit(box, strides, bounds[upper] - 1 - offset))
        if not pending:
            return
    raise TooManyPieces


def merged(box: Box, first: int = 0) -> Box:
    """The same elements in as few dimensions as will do, in order of falling stride in the given row."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for dim in sorted(range(len(box.shape)), key=lambda dim: -box.rows[first][dim + 1]):
        n, column = box.shape[dim], [row[dim + 1] for row in box.rows]
        if columns and columns[-1] == [stride * n for stride in column]:
            shape[-1] *= n
            columns[-1] = column
        elif n != 1:
            shape.append(n)
            columns.append(column)
    return Box(tuple(shape), tuple(zip([row[0] for row in box.rows], *columns, strict=True)))


def _fold(box: Box, strides: Sequence[int], divisor: int) -> list[Box]:
    """Makes two dimensions of one along which the remainder repeats, if there is one."""
    for dim, (n, stride) in enumerate(zip(box.shape, strides, strict=True)):
        period = divisor // math.gcd(stride, divisor)
        if not 1 < period < n:
            continue
        if n % period:
            return _cut(box, dim, n - n % period)
        rows = tuple([(*_with(row, dim + 1, row[dim + 1] * period), row[dim + 1]) for row in box.rows])
        return [Box((*_with(box.shape, dim, n // period), period), rows)]
    return []


def _cut_to_fit(box: Box, strides: Sequence[int], room: int) -> list[Box]:
    """Cuts the dimension of the longest stride where the reach passes `room`, or else after its first index."""
    stride, dim = max((stride, dim) for dim, stride in enumerate(strides) if box.shape[dim] > 1)
    others = reach(box.shape, strides) - stride * (box.shape[dim] - 1)
    return _cut(box, dim, max(1, (room - others) // stride + 1))


def _cut(box: Box, dim: int, at: int) -> list[Box]:
    later = tuple([(row[0] + at * row[dim + 1], *row[1:]) for row in box.rows])
    return [Box(_with(box.shape, dim, at), box.rows), Box(_with(box.shape, dim, box.shape[dim] - at), later)]


def _with(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])
