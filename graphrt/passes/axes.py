"""Where one axis of a value lies after a reshape, or in another operand. Dims may be unknown."""

import math
from collections.abc import Sequence

from graphrt.ir import Dim

Shape = Sequence[Dim] | None


def place_after_transpose(axis: int, perm: Sequence[int] | None) -> int:
    return -1 - axis if perm is None else [n % len(perm) for n in perm].index(axis % len(perm))


def place_in(other: Sequence[Dim], mine: Shape, axis: int | None, width: int, start: int) -> int:
    """The axis of another operand that meets the channels. It may lie outside that operand."""
    if axis is not None and mine is not None:
        return axis - (len(mine) - len(other) if start < 0 else start)
    if axis is not None and axis < 0 and start < 0:
        return len(other) + axis
    return other.index(width) if width > 1 and width in other else -1


def place_after_reshape(before: Shape, axis: int | None, after: Sequence[Dim], width: int) -> int | None:
    """The axis of the result that has the channels: as many elements must lie on either side of it as did before."""
    places = list(range(len(after)))
    if before is not None and axis is not None:
        sides = before[:axis], before[axis + 1 :]
        places = [n for n in places if _may_equal(sides[0], after[:n]) and _may_equal(sides[1], after[n + 1 :])]
    elif axis == -1:
        places = places[-1:]
    exact = [n for n in places if after[n] == width]
    open_ = [n for n in places if not isinstance(after[n], int) and width > 1 and axis is not None]
    if len(exact) > 1 and width > 1:
        return axis if axis in exact else None
    return next(reversed(exact or open_), None)


def place_of_anchors(before: Shape, axis: int | None, after: Sequence[Dim]) -> tuple[int, int] | None:
    """Where a reshape cuts the channels into those of several anchors: the axis that has one anchor's, and its size."""
    if before is None or axis is None or not isinstance(width := before[axis], int):
        return None
    for place, size in reversed(list(enumerate(after))[1:]):
        if not isinstance(size, int) or size < 2 or width % size:
            continue
        is_cut = after[place - 1] == width // size or (axis == len(before) - 1 and place == len(after) - 1)
        if is_cut and _may_equal(before[axis + 1 :], after[place + 1 :]):
            return place, size
    return None


def _may_equal(first: Sequence[Dim], second: Sequence[Dim]) -> bool:
    """Whether the two lists of dims can have the same product."""
    a, b = (math.prod(n for n in dims if isinstance(n, int)) or 1 for dims in (first, second))
    a_known, b_known = (all(isinstance(n, int) for n in dims) for dims in (first, second))
    return (not a_known or a % b == 0) and (not b_known or b % a == 0)
