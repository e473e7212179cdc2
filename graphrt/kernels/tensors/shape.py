"""Ops that make tensors, or rearrange them without arithmetic."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Tensor, is_integer
from graphrt.ir.facts import FLOATS, INTEGERS, MOST_VALUES, Fact, Shape, broadcast, fitted, like_first, open_dims
from graphrt.ir.lanes import Lane, apart, widening
from graphrt.ir.sizes import Size, Symbol, derived, is_natural, product, quotient, terms, unless_zero
from graphrt.kernels.arrays import lax, xp
from graphrt.kernels.base import Array, DType, Ints, Shaped, Static, Value
from graphrt.kernels.operands import axis_of, dtype_for, ints
from graphrt.kernels.table import op


def _constant_type(*, value: Tensor) -> Fact:
    """A NaN is left open, since Python's `max` and `min` may drop it."""
    if value.dtype not in ("bool", *INTEGERS, *FLOATS) or math.prod(value.shape) > MOST_VALUES:
        return Fact(value.dtype, value.shape)
    return Fact(value.dtype, value.shape, tuple([n if n == n else None for n in value.array.ravel().tolist()]))


@op(folds=True, types=_constant_type)
def constant(*, value: Tensor) -> np.ndarray:
    return value.array


@op(folds=True, reshapes=True, types=lambda x: x, batch=lambda x: apart(x))
def identity(x: Value, *, dropout: float = 0.0) -> Value:
    """`x` itself. `dropout` records the share of it that training mode drops."""
    return x


@op(reshapes=True, elementwise=True, types=like_first)
def stop_gradient(x: Array) -> Array:
    return lax.stop_gradient(x)


def _shape_type(x: Fact, *, start: int, end: int | None, dtype: str) -> Fact:
    if x.shape is None:
        return Fact(dtype, (None,))
    dims = x.shape[start:end]
    return Fact(dtype, (len(dims),), dims if dtype == "int64" else tuple([fitted(n, dtype) for n in dims]))


@op(folds=True, types=_shape_type)
def shape(x: Shaped, *, start: int = 0, end: int | None = None, dtype: DType = "int64") -> np.ndarray:
    return np.array(x.shape[start:end], dtype)


def _size_type(x: Fact) -> Fact:
    return Fact("int64", (), None if x.shape is None else (fitted(product(x.shape), "int64"),))


@op(folds=True, types=_size_type)
def size(x: Shaped) -> np.ndarray:
    return np.array(math.prod(x.shape), np.int64)


def _range_type(start: Fact, stop: Fact, step: Fact) -> Fact:
    first, last, stride = bounds = start.single, stop.single, step.single
    if all(type(n) is int for n in bounds):
        items = range(first, last, stride)
        return Fact(start.dtype, (len(items),), tuple(items) if len(items) <= MOST_VALUES else None)
    if all(type(n) is float for n in bounds):
        return Fact(start.dtype, (max(math.ceil((last - first) / stride), 0),))
    counts_up = first == 0 and stride == 1 and type(last) is Symbol and last.natural
    return Fact(start.dtype, (last if counts_up else derived("range", *bounds),))


@op(folds=True, types=_range_type)
def range_(start: Static, stop: Static, step: Static) -> Array:
    """The dtype is that of `start`."""
    first, last, stride = start.item(), stop.item(), step.item()
    if stride == 0:
        raise GraphrtError("The step of a range cannot be 0.")
    count = -((first - last) // stride) if is_integer(start.dtype) else math.ceil((last - first) / stride)
    return (first + stride * xp.arange(max(count, 0))).astype(dtype_for(start.dtype))


def _reshaped(x: Fact, shape: Shape) -> Fact:
    fixed = x.values is not None and shape is not None and all(type(n) is int for n in shape)
    return Fact(x.dtype, shape, x.values if fixed and math.prod(shape) == len(x.values or ()) else None)


def _reshaped_dim(x: Fact, entries: tuple[Size, ...], index: int, allow_zero: bool) -> Size:
    """A symbol that turns out to be 0 keeps the size of `x`, as a written 0 does."""
    n = entries[index]
    if type(n) is int:
        return None if n < 0 else n if n or allow_zero else x.dim(index)
    if type(n) is not Symbol or not n.natural or (x.shape is None and not allow_zero):
        return None
    if allow_zero or index >= len(x.shape) or x.shape[index] is n or quotient([x.shape[index]], [n]) is not None:
        return n
    others = entries[:index] + entries[index + 1 :]
    if all(type(m) is int and m > 0 for m in others) and set(terms([n])[1]) <= set(terms(x.shape)[1]):
        return n  # If it is 0, `x` is empty, and only a 0 here can make the result so.
    return unless_zero(n, x.shape[index])


def _reshape_type(x: Fact, shape: Fact, *, allow_zero: bool) -> Fact:
    if (entries := shape.elements) is None:
        return Fact(x.dtype)
    dims = [_reshaped_dim(x, entries, index, allow_zero) for index in range(len(entries))]
    if -1 in entries and x.shape is not None:
        at = entries.index(-1)
        dims[at] = quotient(x.shape, dims[:at] + dims[at + 1 :])
    return _reshaped(x, tuple(dims))


def _reshape_lanes(x: Fact, shape: Fact, *, allow_zero: bool) -> Iterator[Lane]:
    """As many elements must come before the axis as did. A 0 in `shape` may copy the axis only to its own place."""
    dims, entries = _reshape_type(x, shape, allow_zero=allow_zero).shape, shape.elements
    for own, axis in itertools.product(range(len(x.shape)), range(len(dims))):
        if (before := product(x.shape[:own])) is None or before != product(dims[:axis]):
            continue
        copies = [at for at in (own, axis) if entries[at : at + 1] == (0,) and not allow_zero]
        if entries[axis] == -1 and not copies or copies and own == axis:
            yield Lane({0: own}, axis)
        elif is_natural(entries[axis]) and not copies:
            yield Lane({0: own}, axis, restates=(1, axis))


@op(folds=True, reshapes=True, types=_reshape_type, batch=_reshape_lanes)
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


def _flatten_type(x: Fact, *, start: int, stop: int) -> Fact:
    if x.shape is None:
        return Fact(x.dtype, (None,) if (start, stop) == (0, -1) else None)
    dims = x.shape or (1,)
    start, stop = range(len(dims))[start], range(len(dims))[stop]
    return _reshaped(x, (*dims[:start], product(dims[start : stop + 1]), *dims[stop + 1 :]))


def _flatten_lanes(x: Fact, *, start: int, stop: int) -> list[Lane]:
    axes = range(len(x.shape))
    return apart(x, axes[axes[start] + 1 : axes[stop] + 1], removed=True)


@op(folds=True, reshapes=True, types=_flatten_type, batch=_flatten_lanes)
def flatten(x: Array, *, start: int = 0, stop: int = -1) -> Array:
    """Merge the dims from `start` to `stop`, both included."""
    dims = x.shape or (1,)
    start, stop = axis_of(start, len(dims)), axis_of(stop, len(dims))
    if start > stop:
        raise GraphrtError(f"The first dim to merge, {start}, comes after the last, {stop}.")
    return x.reshape((*dims[:start], math.prod(dims[start : stop + 1]), *dims[stop + 1 :]))


def _as_matrix_type(x: Fact, *, axis: int) -> Fact:
    return _reshaped(x, (None, None) if x.shape is None else (product(x.shape[:axis]), product(x.shape[axis:])))


@op(
    folds=True,
    reshapes=True,
    types=_as_matrix_type,
    batch=lambda x, *, axis: [Lane({0: 0}, 0 if x.shape[:axis] else 1)],
)
def as_matrix(x: Array, *, axis: int = 1) -> Array:
    """The dims before `axis` become the rows, and the others the columns."""
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze_type(x: Fact, axes: Fact | None, *, strict: bool) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    if axes is not None and axes.numbers is None:
        return Fact(x.dtype, (None,) * (len(x.shape) - 1) if strict and axes.count == 1 else None)
    every = range(len(x.shape))
    listed = set(every) if axes is None else {every[axis] for axis in axes.numbers}
    if axes is None or not strict:
        if any(type(x.shape[axis]) is not int for axis in listed):
            return Fact(x.dtype)
        listed = {axis for axis in listed if x.shape[axis] == 1}
    return _reshaped(x, tuple([n for axis, n in enumerate(x.shape) if axis not in listed]))


def _squeeze_lanes(x: Fact, axes: Fact | None, *, strict: bool) -> list[Lane]:
    return (
        apart(x, axes.numbers, removed=True) if axes and (strict or all(x.shape[n] == 1 for n in axes.numbers)) else []
    )


@op(folds=True, reshapes=True, types=_squeeze_type, batch=_squeeze_lanes)
def squeeze(x: Array, axes: Static | None = None, *, strict: bool = True) -> Array:
    """Drop `axes`, or all of size 1. Unless `strict`, a listed axis of another size stays."""
    if axes is None:
        return x.squeeze()
    listed = {axis_of(axis, x.ndim) for axis in ints(axes)}
    return x.squeeze(tuple(axis for axis in listed if strict or x.shape[axis] == 1))


def _unsqueeze_type(x: Fact, axes: Fact) -> Fact:
    if x.shape is None or axes.elements is None:
        return Fact(x.dtype)
    every, dims = range(len(x.shape) + len(axes.elements)), list(x.shape)
    if (listed := axes.numbers) is None:
        return Fact(x.dtype, (None,) * len(every))
    for axis in sorted([every[axis] for axis in listed]):
        dims.insert(axis, 1)
    return Fact(x.dtype, tuple(dims), x.values)


@op(folds=True, reshapes=True, types=_unsqueeze_type, batch=lambda x, axes: widening(x, axes.numbers))
def unsqueeze(x: Array, axes: Static) -> Array:
    """`axes` are positions in the result."""
    dims, rank = list(x.shape), x.ndim + axes.size
    places = {axis_of(axis, rank) for axis in ints(axes)}
    if len(places) < axes.size:
        raise GraphrtError(f"The axes {ints(axes)} name one position twice.")
    for place in sorted(places):
        dims.insert(place, 1)
    return x.reshape(dims)


def _transpose_type(x: Fact, *, perm: tuple[int, ...] | None) -> Fact:
    if x.shape is None:
        return Fact(x.dtype, open_dims(perm))
    shape = x.shape[::-1] if perm is None else tuple([x.shape[axis] for axis in perm])
    if x.values is not None and shape == x.shape[::-1] and len(shape) == 2 and perm in (None, (1, 0)):
        return Fact(x.dtype, shape, tuple(n for column in range(shape[0]) for n in x.values[column :: shape[0]]))
    return Fact(x.dtype, shape)


def _transpose_lanes(x: Fact, *, perm: Ints | None) -> list[Lane]:
    axes = range(len(x.shape))
    return [Lane({0: axes[own]}, axis) for axis, own in enumerate(axes[::-1] if perm is None else perm)]


@op(folds=True, moves=True, shows=True, types=_transpose_type, batch=_transpose_lanes)
def transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.transpose(perm)


def _expand_type(x: Fact, shape: Fact, *, keep_negative: bool) -> Fact:
    dims = shape.sizes
    if keep_negative and dims:
        dims = tuple(
            1 if type(entry) is int and entry < 0 else n for entry, n in zip(shape.elements, dims, strict=True)
        )
    dims = broadcast(x.shape, dims)
    if x.values is not None and len(x.values) == 1 and dims is not None and all(type(n) is int for n in dims):
        return Fact(x.dtype, dims, x.values * math.prod(dims) if math.prod(dims) <= MOST_VALUES else None)
    return Fact(x.dtype, dims)


def _expand_lanes(x: Fact, shape: Fact) -> Iterator[Lane]:
    """An axis that the op does not stretch."""
    extra = len(shape.elements) - len(x.shape)
    for own, size in enumerate(x.shape):
        entry = shape.elements[own + extra] if own + extra >= 0 else 1
        if type(entry) is int and (entry == 1 or entry < 0):
            yield Lane({0: own}, own + max(extra, 0))
        elif entry is not None and entry == size:
            yield Lane({0: own}, own + max(extra, 0), restates=(1, own + extra))


@op(folds=True, moves=True, shows=True, types=_expand_type, batch=_expand_lanes)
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


def _tile_type(x: Fact, repeats: Fact) -> Fact:
    if x.shape is None or (times := repeats.sizes) is None:
        return Fact(x.dtype)
    extra = len(times) - len(x.shape)
    return Fact(x.dtype, tuple(map(product, zip((1,) * extra + x.shape, (1,) * -extra + times, strict=True))))


def _tile_lanes(x: Fact, repeats: Fact) -> list[Lane]:
    times = (1,) * (len(x.shape) - len(repeats.elements)) + repeats.elements
    extra = len(times) - len(x.shape)
    return [Lane({0: own}, own + extra) for own in range(len(x.shape)) if times[own + extra] == 1]


@op(folds=True, moves=True, types=_tile_type, batch=_tile_lanes)
def tile(x: Array, repeats: Static) -> Array:
    if repeats.min(initial=0) < 0:
        raise GraphrtError(f"The repeats {ints(repeats)} cannot be negative.")
    return xp.tile(x, ints(repeats))
