"""Ops that make tensors, or rearrange them without arithmetic."""

import itertools
import math
from typing import Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Tensor, is_integer
from graphrt.kernels.arrays import at, lax, xp
from graphrt.kernels.base import Array, DType, Ints, Shaped, Static, Value
from graphrt.kernels.elementwise.arithmetic import same_dtype
from graphrt.kernels.operands import axis_of, dtype_for, ints
from graphrt.kernels.table import op


@op(folds=True)
def constant(*, value: Tensor) -> np.ndarray:
    return value.array


@op(folds=True)
def identity(x: Value, *, dropout: float = 0.0) -> Value:
    """`x` itself. `dropout` records the share of it that training mode drops."""
    return x


@op
def stop_gradient(x: Array) -> Array:
    return lax.stop_gradient(x)


@op(folds=True)
def shape(x: Shaped, *, start: int = 0, end: int | None = None, dtype: DType = "int64") -> np.ndarray:
    return np.array(x.shape[start:end], dtype)


@op(folds=True)
def size(x: Shaped) -> np.ndarray:
    return np.array(math.prod(x.shape), np.int64)


@op(folds=True)
def range_(start: Static, stop: Static, step: Static) -> Array:
    """The dtype is that of `start`."""
    first, last, stride = start.item(), stop.item(), step.item()
    if stride == 0:
        raise GraphrtError("The step of a range cannot be 0.")
    count = -((first - last) // stride) if is_integer(start.dtype) else math.ceil((last - first) / stride)
    return (first + stride * xp.arange(max(count, 0))).astype(dtype_for(start.dtype))


@op(folds=True)
def reshape(x: Array, shape: Static, *, allow_zero: bool = False) -> Array:
    """Give `x` a new shape. -1 is inferred. A 0 keeps that axis's size, unless `allow_zero`."""
    dims = ints(shape)
    if 0 in dims and not allow_zero:
        dims = [n or x.shape[i] for i, n in enumerate(dims)]
    if 0 in dims and -1 in dims:
        raise GraphrtError(f"The -1 in the shape {dims} cannot be inferred, because another dim is 0.")
    if dims and min(dims) < -1:
        raise GraphrtError(f"The shape {dims} has a negative size other than -1.")
    return x.reshape(dims)


@op(folds=True)
def flatten(x: Array, *, start: int = 0, stop: int = -1) -> Array:
    """Merge the dims from `start` to `stop`, both included."""
    dims = x.shape or (1,)
    start, stop = axis_of(start, len(dims)), axis_of(stop, len(dims))
    if start > stop:
        raise GraphrtError(f"The first dim to merge, {start}, comes after the last, {stop}.")
    return x.reshape((*dims[:start], math.prod(dims[start : stop + 1]), *dims[stop + 1 :]))


@op(folds=True)
def as_matrix(x: Array, *, axis: int = 1) -> Array:
    """The dims before `axis` become the rows, and the others the columns."""
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op(folds=True)
def squeeze(x: Array, axes: Static | None = None, *, strict: bool = True) -> Array:
    """Drop `axes`, or all of size 1. Unless `strict`, a listed axis of another size stays."""
    if axes is None:
        return x.squeeze()
    listed = {axis_of(axis, x.ndim) for axis in ints(axes)}
    return x.squeeze(tuple(axis for axis in listed if strict or x.shape[axis] == 1))


@op(folds=True)
def unsqueeze(x: Array, axes: Static) -> Array:
    """`axes` are positions in the result."""
    dims, rank = list(x.shape), x.ndim + axes.size
    places = {axis_of(axis, rank) for axis in ints(axes)}
    if len(places) < axes.size:
        raise GraphrtError(f"The axes {ints(axes)} name one position twice.")
    for place in sorted(places):
        dims.insert(place, 1)
    return x.reshape(dims)


@op(folds=True)
def transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.transpose(perm)


@op(folds=True)
def expand(x: Array, shape: Static, *, keep_negative: bool = False) -> Array:
    """Broadcast `x` and `shape` against each other. With `keep_negative`, a negative size keeps that of `x`."""
    wanted = ints(shape)
    dims = [1] * (len(wanted) - x.ndim) + list(x.shape)
    for axis, n in enumerate(wanted, len(dims) - len(wanted)):
        if n != 1 and not (n < 0 and keep_negative):
            if n < 0 or dims[axis] not in (1, n):
                raise GraphrtError(f"Shape {x.shape} does not broadcast against {wanted}.")
            dims[axis] = n
    return xp.broadcast_to(x, tuple(dims))


@op(folds=True)
def tile(x: Array, repeats: Static) -> Array:
    if repeats.min(initial=0) < 0:
        raise GraphrtError(f"The repeats {ints(repeats)} cannot be negative.")
    return xp.tile(x, ints(repeats))


@op(folds=True)
def concat(*parts: Array, axis: int = 0) -> Array:
    """A part without elements fits any others."""
    same_dtype(*parts)
    filled = [part for part in parts if part.size]
    return xp.concatenate(filled or parts, axis)


@op(folds=True)
def stack(*parts: Array, axis: int = 0) -> Array:
    same_dtype(*parts)
    return xp.stack(parts, axis)


@op(folds=True)
def split(x: Array, sizes: Static | None = None, *, axis: int = 0, count: int | None = None) -> tuple[Array, ...]:
    """Cut into `sizes`, of which one may be -1; or into `count` equal parts, of which the last may be smaller."""
    total = x.shape[axis_of(axis, x.ndim)]
    if sizes is not None:
        parts = ints(sizes)
        if -1 in parts:
            parts[parts.index(-1)] = total - sum(parts) - 1
    elif count:
        parts = [-(-total // count)] * (count - 1)
        parts.append(total - sum(parts))
    else:
        raise GraphrtError("A split needs either sizes or a count.")
    if sum(parts) != total or min(parts) < 0:
        raise GraphrtError(f"An axis of size {total} cannot be split into {parts}.")
    return tuple(xp.split(x, list(itertools.accumulate(parts[:-1])), axis))


@op(folds=True)
def unstack(x: Array, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(xp.unstack(x, axis=axis))


def slices(dims: Ints, starts: Static, ends: Static, axes: Static | None, steps: Static | None) -> tuple[slice, ...]:
    """One slice per dim. Negative bounds count from the end, and all bounds are clamped to the dim."""
    index = [slice(None)] * len(dims)
    chosen = range(starts.size) if axes is None else ints(axes)
    strides = [1] * starts.size if steps is None else ints(steps)
    for start, end, axis, step in zip(ints(starts), ints(ends), chosen, strides, strict=True):
        n = dims[axis_of(axis, len(dims))]
        is_open = end in (2**31 - 1, 2**63 - 1)  # Exporters write these for "to the end", in either direction.
        if step == 1:
            index[axis] = slice(*slice(start, None if is_open else end).indices(n))
            continue
        start, end, step = slice(max(start, -n), None if is_open else end, step).indices(n)
        index[axis] = slice(start, None if end < 0 else end, max(-n, min(step, n))) if n else slice(None)
    return tuple(index)


@op(folds=True)
def slice_(x: Array, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None) -> Array:
    return x[slices(x.shape, starts, ends, axes, steps)]


@op
def set_slice(
    x: Array, value: Array, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Array:
    """`x` with `value` broadcast into the part that `slice` would take."""
    return at(x)[slices(x.shape, starts, ends, axes, steps)].set(value.astype(x.dtype))


@op(folds=True)
def flip(x: Array, *, axes: Ints) -> Array:
    return xp.flip(x, axes)


@op
def roll(x: Array, shifts: Static, *, axes: Ints = ()) -> Array:
    """Without `axes`, the flattened tensor is rolled."""
    return xp.roll(x, tuple(ints(shifts)), axes) if axes else xp.roll(x, ints(shifts)[0])


@op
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


@op
def triangle(x: Array, diagonal: Static | None = None, *, upper: bool = False) -> Array:
    """Zero what lies outside one triangle of the last two dims."""
    limit = max(x.shape[-2:])
    k = 0 if diagonal is None else max(-limit, min(diagonal.item(), limit))
    return xp.triu(x, k) if upper else xp.tril(x, k)
