"""Ops that take a part of a tensor, or shift it or pad it."""

import math
from typing import Literal

import numpy as np

from graphrt.ir.facts import Fact, like_first, open_dims
from graphrt.ir.lanes import Lane, apart
from graphrt.ir.sizes import derived, is_natural, plus
from graphrt.kernels.arrays import at, lax, xp
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.operands import axis_of, ints
from graphrt.kernels.table import op

_TO_THE_END = (2**31 - 1, 2**63 - 1)  # Exporters write these for "to the end", in either direction.


def slices(dims: Ints, starts: Static, ends: Static, axes: Static | None, steps: Static | None) -> tuple[slice, ...]:
    """One slice per dim. Negative bounds count from the end, and all bounds are clamped to the dim."""
    index = [slice(None)] * len(dims)
    chosen = range(starts.size) if axes is None else ints(axes)
    strides = [1] * starts.size if steps is None else ints(steps)
    for start, end, axis, step in zip(ints(starts), ints(ends), chosen, strides, strict=True):
        n = dims[axis_of(axis, len(dims))]
        is_open = end in _TO_THE_END
        if step == 1:
            index[axis] = slice(*slice(start, None if is_open else end).indices(n))
            continue
        start, end, step = slice(max(start, -n), None if is_open else end, step).indices(n)
        index[axis] = slice(start, None if end < 0 else end, max(-n, min(step, n))) if n else slice(None)
    return tuple(index)


def _slice_type(x: Fact, starts: Fact, ends: Fact, axes: Fact | None, steps: Fact | None) -> Fact:
    chosen = axes.numbers if axes is not None else None if starts.count is None else range(starts.count)
    if x.shape is None or chosen is None or len(chosen) > len(x.shape):
        return Fact(x.dtype, open_dims(x.shape))
    unknown = (None,) * len(chosen)
    strides = (1,) * len(chosen) if steps is None else steps.values or unknown
    dims, values = list(x.shape), x.values if len(chosen) == 1 else None
    for axis, start, end, step in zip(chosen, starts.values or unknown, ends.values or unknown, strides, strict=True):
        n = x.shape[axis]
        if type(n) is type(start) is type(end) is type(step) is int:
            taken = range(n)[max(start, -n) : None if end in _TO_THE_END else end : step]
            dims[axis] = len(taken)
            if values is not None and axis in (0, -len(dims)):
                row = math.prod(dims[1:])
                values = tuple([item for at in taken for item in values[at * row : (at + 1) * row]])
                continue
        elif not (start == 0 and step == 1 and (end in _TO_THE_END or end is n)):
            dims[axis] = derived("slice", n, start, end, step)
        else:
            dims[axis] = n
        values = None
    return Fact(x.dtype, tuple(dims), values)


def _slice_lanes(x: Fact, starts: Fact, ends: Fact, axes: Fact | None, steps: Fact | None) -> list[Lane]:
    chosen = range(len(starts.elements)) if axes is None else axes.numbers
    bounds = zip(chosen, starts.elements, ends.elements, steps.elements if steps else (1,) * len(chosen), strict=True)
    return apart(x, [axis for axis, start, end, step in bounds if (start, step) != (0, 1) or end not in _TO_THE_END])


@op(folds=True, moves=True, shows=True, types=_slice_type, batch=_slice_lanes)
def slice_(x: Array, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None) -> Array:
    return x[slices(x.shape, starts, ends, axes, steps)]


@op(moves="x value", types=like_first)
def set_slice(
    x: Array, value: Array, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Array:
    """`x` with `value` broadcast into the part that `slice` would take."""
    return at(x)[slices(x.shape, starts, ends, axes, steps)].set(value.astype(x.dtype))


@op(folds=True, moves=True, types=like_first, batch=lambda x, *, axes: apart(x, axes))
def flip(x: Array, *, axes: Ints) -> Array:
    return xp.flip(x, axes)


@op(moves=True, types=like_first, batch=lambda x, *, axes: apart(x, axes) if axes else [])
def roll(x: Array, shifts: Static, *, axes: Ints = ()) -> Array:
    """Without `axes`, the flattened tensor is rolled."""
    return xp.roll(x, tuple(ints(shifts)), axes) if axes else xp.roll(x, ints(shifts)[0])


def _pad_type(x: Fact, pads: Fact, value: Fact | None, axes: Fact | None) -> Fact:
    if x.shape is None or pads.values is None or (axes is not None and axes.numbers is None):
        return Fact(x.dtype, open_dims(x.shape))
    chosen, dims = range(len(x.shape)) if axes is None else axes.numbers, list(x.shape)
    for axis, before, after in zip(chosen, pads.values[: len(chosen)], pads.values[len(chosen) :], strict=True):
        n = plus(x.shape[axis], plus(before, after))
        dims[axis] = n if is_natural(n) else derived("cropped", n)
    return Fact(x.dtype, tuple(dims))


def _pads_with_operands(x: str, pads: str, value: str | None, *, mode: str) -> bool:
    return bool(value) or mode != "constant"


def _pad_lanes(x: Fact, pads: Fact, value: Fact | None, axes: Fact | None) -> list[Lane]:
    chosen = range(len(x.shape)) if axes is None else axes.numbers
    return apart(x, [axis for at, axis in enumerate(chosen) if pads.elements[at :: len(chosen)] != (0, 0)])


@op(moves="x value", only_if=_pads_with_operands, continuous=True, types=_pad_type, batch=_pad_lanes)
def pad(
    x: Array,
    pads: Static,
    value: Array | None = None,
    axes: Static | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """`pads` lists the amounts before each axis, then those after. A negative amount crops."""
    widths = pad_widths(x.ndim, pads, axes)
    fill = np.zeros((), x.dtype) if value is None or not value.size else xp.astype(value.reshape(()), x.dtype)
    if mode == "constant":
        return lax.pad(x, fill, [(before, after, 0) for before, after in widths])
    if pads.min(initial=0) < 0:
        x = lax.pad(x, fill, [(min(before, 0), min(after, 0), 0) for before, after in widths])
        widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    return xp.pad(x, widths, mode) if x.ndim else x


def pad_widths(rank: int, pads: np.ndarray, axes: np.ndarray | None) -> list[tuple[int, int]]:
    """The amounts before and after each axis."""
    chosen, amounts = range(rank) if axes is None else ints(axes), ints(pads)
    widths = [(0, 0)] * rank
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis_of(axis, rank)] = before, after
    return widths


@op(continuous=True, types=like_first, batch=lambda x: apart(x, [-2, -1]))
def triangle(x: Array, diagonal: Static | None = None, *, upper: bool = False) -> Array:
    """Zero what lies outside one triangle of the last two dims."""
    limit = max(x.shape[-2:])
    k = 0 if diagonal is None else max(-limit, min(diagonal.item(), limit))
    return xp.triu(x, k) if upper else xp.tril(x, k)
