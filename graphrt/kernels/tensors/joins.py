"""Ops that join tensors, or cut one into parts."""

import itertools

from graphrt.errors import GraphrtError
from graphrt.ir.facts import MOST_VALUES, Fact, Shape, common_dtype, inserted, with_dim
from graphrt.ir.lanes import Lane, apart, beside_axis, widening
from graphrt.ir.sizes import Symbol, product, quotient, total
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Static
from graphrt.kernels.elementwise.arithmetic import same_dtype
from graphrt.kernels.operands import axis_of, ints
from graphrt.kernels.table import op


def _concat_type(*parts: Fact, axis: int) -> Fact:
    """A part without elements is left out, whatever its shape. So sizes add up only if none can be such a part."""
    dtype = common_dtype(parts)
    shapes: list[Shape] = [part.shape for part in parts if part.shape is None or 0 not in part.shape] or [
        p.shape for p in parts
    ]
    if None in shapes or len(set(map(len, shapes))) > 1:
        filled = (shape for shape in shapes if shape and all(type(n) is int and n for n in shape))
        return Fact(dtype, with_dim(next(filled, None), axis, None))
    rests = {with_dim(shape, axis, None) for shape in shapes}
    if len(rests) > 1:
        return Fact(dtype, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*rests, strict=True)))
    count = total([shape[axis] for shape in shapes])
    if len(shapes) < len(parts) and any(type(n) is Symbol for shape in shapes for n in with_dim(shape, axis)):
        count = None  # If all turn out empty, none is left out.
    shape = with_dim(shapes[0], axis, count)
    if len(shape) == 1 and type(count) is int and count <= MOST_VALUES:
        return Fact(dtype, shape, tuple([n for part in parts for n in part.elements or ()]))
    return Fact(dtype, shape)


def _concat_lanes(*parts: Fact, axis: int) -> list[Lane]:
    return apart(parts[0], [axis], range(len(parts))) if len({len(part.shape) for part in parts}) == 1 else []


@op(folds=True, moves=True, types=_concat_type, batch=_concat_lanes)
def concat(*parts: Array, axis: int = 0) -> Array:
    """A part without elements fits any others."""
    same_dtype(*parts)
    filled = [part for part in parts if part.size]
    return xp.concatenate(filled or parts, axis)


def _stack_type(*parts: Fact, axis: int) -> Fact:
    shape = inserted(next((part.shape for part in parts if part.shape is not None), None), axis, len(parts))
    followed = shape is not None and product(shape) == len(parts) <= MOST_VALUES and None not in shape
    return Fact(common_dtype(parts), shape, tuple(part.single for part in parts) if followed else None)


@op(folds=True, moves=True, types=_stack_type, batch=lambda *parts, axis: widening(parts[0], [axis], range(len(parts))))
def stack(*parts: Array, axis: int = 0) -> Array:
    same_dtype(*parts)
    return xp.stack(parts, axis)


def _split_type(x: Fact, sizes: Fact | None, *, axis: int, count: int | None) -> list[Fact]:
    whole = x.dim(axis)
    if sizes is not None:
        if (listed := sizes.sizes) is None:
            return [Fact(x.dtype, with_dim(x.shape, axis, None))] * MOST_VALUES
        parts = list(listed)
        if sizes.numbers and -1 in sizes.numbers and type(whole) is int:
            parts[sizes.numbers.index(-1)] = whole - sum(sizes.numbers) - 1
    elif count is None or count > 4096:
        return []
    elif type(whole) is int:
        parts = [-(-whole // count)] * (count - 1)
        parts.append(whole - sum(parts))
    else:
        parts = [quotient([whole], [count])] * count
    results, start = [], 0
    for part in parts:
        followed = x.values is not None and len(x.shape) == 1 and all(type(n) is int for n in parts)
        values = x.values[start : (start := start + part)] if followed and x.values else None
        results.append(Fact(x.dtype, with_dim(x.shape, axis, part), values))
    return results


@op(folds=True, moves=True, types=_split_type, batch=beside_axis)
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


def _unstack_type(x: Fact, *, axis: int) -> list[Fact]:
    if x.values is not None and len(x.shape) == 1:
        return [Fact(x.dtype, (), (n,)) for n in x.values]
    count = x.dim(axis)
    return [Fact(x.dtype, with_dim(x.shape, axis))] * (min(count, 4096) if type(count) is int else MOST_VALUES)


@op(folds=True, moves=True, types=_unstack_type, batch=lambda x, *, axis: apart(x, [axis], removed=True))
def unstack(x: Array, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(xp.unstack(x, axis=axis))
