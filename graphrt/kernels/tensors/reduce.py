"""Reductions and running totals. The result has the operand's dtype; narrow floats accumulate in float32."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from graphrt.ir import Builder, is_float, is_inexact, limits
from graphrt.ir.facts import INTEGERS, Fact, fitted, like_first, open_dims
from graphrt.ir.lanes import Lane, apart, beside_axis
from graphrt.ir.schema import Rule
from graphrt.ir.sizes import product
from graphrt.kernels.arrays import ON_NUMPY, lax, nn, xp
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.elementwise.unary import abs_
from graphrt.kernels.operands import axis_of, ints, widened
from graphrt.kernels.table import op


def _reduction_type(x: Fact, axes: Fact | None, *, keepdims: bool, empty_axes: str) -> Fact:
    everything = axes is None or (axes.values == () and empty_axes == "all")
    if (everything and not keepdims) or x.shape == ():
        return Fact(x.dtype, ())
    if x.shape is None:
        return Fact(x.dtype)
    every = range(len(x.shape))
    if (listed := every if everything or axes is None else axes.numbers) is None:
        one = axes is not None and axes.count == 1
        return Fact(x.dtype, open_dims(x.shape if keepdims else x.shape[1:] if one else None))
    chosen = {every[axis] for axis in listed}
    dims = [1 if axis in chosen else n for axis, n in enumerate(x.shape) if keepdims or axis not in chosen]
    return Fact(x.dtype, tuple(dims))


def _product_type(x: Fact, axes: Fact | None, **attrs: Any) -> Fact:
    fact = _reduction_type(x, axes, **attrs)
    if x.values is not None and x.dtype in INTEGERS and fact.count == 1:
        return Fact(x.dtype, fact.shape, (fitted(product(x.values), x.dtype),))
    return fact


def _reduced_axes(x: Fact, axes: Fact | None, empty_axes: str) -> Any:
    """None if they are not known."""
    return range(len(x.shape)) if axes is None or (axes.values == () and empty_axes == "all") else axes.numbers


def _reduction_lanes(x: Fact, axes: Fact | None, *, keepdims: bool, empty_axes: str) -> list[Lane]:
    return apart(x, _reduced_axes(x, axes, empty_axes), removed=not keepdims)


def reduction(types: Rule = _reduction_type, **facts: Any) -> Callable[[Callable[..., Any]], Callable[..., Array]]:
    """Define an op from `function(x, axes, keepdims)`. Omitted axes mean all; `empty_axes` says what [] means."""

    def define(function: Callable[[Any, Ints, bool], Any]) -> Callable[..., Array]:
        def body(
            x: Array, axes: Static | None = None, *, keepdims: bool = False, empty_axes: Literal["all", "none"] = "all"
        ) -> Array:
            everything = axes is None or (not axes.size and empty_axes == "all")
            listed = range(x.ndim) if axes is None or everything else ints(axes)
            chosen = {axis_of(axis, x.ndim or 1) for axis in listed} if x.ndim else ()
            return xp.astype(function(widened(x), tuple(sorted(chosen)), keepdims), x.dtype)

        def stacked(b: Builder, names: Sequence[str], x: Fact, axes: Fact | None, **attrs: Any) -> str:
            chosen = [axis % len(x.shape) + 1 for axis in _reduced_axes(x, axes, attrs["empty_axes"])]
            return b.op(function.__name__, names[0], chosen, keepdims=attrs["keepdims"], empty_axes="none")

        body.__name__, body.__doc__ = function.__name__, function.__doc__
        return op(reduces=True, types=types, batch=_reduction_lanes, stacked=stacked, **facts)(body)

    return define


def _limits(x: Array) -> tuple[Any, Any]:
    if x.dtype == bool:
        return False, True
    return (-np.inf, np.inf) if is_float(x.dtype) else (limits(x.dtype).min, limits(x.dtype).max)


def _extreme(search: Any, x: Array, axes: Ints, keepdims: bool, if_empty: Any) -> Array:
    """XLA's CPU back end hands a large reduction to a library that drops NaN, so NaN is looked for separately."""
    found = search(axes, keepdims=keepdims, initial=None if x.size else x.dtype.type(if_empty))
    if ON_NUMPY.get() or not is_float(x.dtype):
        return found
    return xp.where(xp.isnan(x).any(axes, keepdims=keepdims), np.nan, found)


def _floating(x: Array) -> Array:
    return x if is_inexact(x.dtype) else x.astype(float)


@reduction(folds=True, continuous=True)
def reduce_sum(x: Array, axes: Ints, keepdims: bool) -> Array:
    return xp.sum(x, axes, keepdims=keepdims)


@reduction(folds=True, types=_product_type)
def reduce_prod(x: Array, axes: Ints, keepdims: bool) -> Array:
    return x.prod(axes, keepdims=keepdims)


@reduction(folds=True, picks=True)
def reduce_max(x: Array, axes: Ints, keepdims: bool) -> Array:
    return _extreme(x.max, x, axes, keepdims, _limits(x)[0])


@reduction(folds=True, picks=True)
def reduce_min(x: Array, axes: Ints, keepdims: bool) -> Array:
    return _extreme(x.min, x, axes, keepdims, _limits(x)[1])


@reduction(folds=True)
def reduce_all(x: Array, axes: Ints, keepdims: bool) -> Array:
    return xp.all(x, axes, keepdims=keepdims)


@reduction(folds=True)
def reduce_any(x: Array, axes: Ints, keepdims: bool) -> Array:
    return xp.any(x, axes, keepdims=keepdims)


@reduction(continuous=True)
def reduce_mean(x: Array, axes: Ints, keepdims: bool) -> Array:
    """The mean of integers rounds toward zero."""
    if is_inexact(x.dtype):
        return xp.mean(x, axes, keepdims=keepdims)
    total = xp.sum(x, axes, keepdims=keepdims)
    return lax.div(total, xp.asarray(max(x.size // max(total.size, 1), 1), total.dtype))


@reduction()
def reduce_l1(x: Array, axes: Ints, keepdims: bool) -> Array:
    return xp.sum(abs_(x), axes, keepdims=keepdims)


@reduction()
def reduce_l2(x: Array, axes: Ints, keepdims: bool) -> Array:
    """The gradient of a zero norm is 0."""
    squares = xp.sum(xp.square(_floating(x)), axes, keepdims=keepdims)
    return xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))


@reduction()
def reduce_logsumexp(x: Array, axes: Ints, keepdims: bool) -> Array:
    return nn.logsumexp(_floating(x), axes, keepdims=keepdims)


def _running(total: Any, neutral: int, x: Array, axis: Static, exclusive: bool, reverse: bool) -> Array:
    dim = axis_of(int(axis.item()), x.ndim)
    y = widened(x)
    if exclusive:
        widths = [(0, 0, 0)] * x.ndim
        widths[dim] = (-1, 1, 0) if reverse else (1, -1, 0)
        y = lax.pad(y, xp.asarray(neutral, y.dtype), widths)
    return total(y, dim, reverse).astype(x.dtype)


@op(types=like_first, batch=lambda x, axis: apart(x, axis.numbers))
def cumsum(x: Array, axis: Static, *, exclusive: bool = False, reverse: bool = False) -> Array:
    return _running(lax.cumsum, 0, x, axis, exclusive, reverse)


@op(types=like_first, batch=lambda x, axis: apart(x, axis.numbers))
def cumprod(x: Array, axis: Static, *, exclusive: bool = False, reverse: bool = False) -> Array:
    return _running(lax.cumprod, 1, x, axis, exclusive, reverse)


@op(types=like_first, batch=beside_axis)
def logcumsumexp(x: Array, *, axis: int = 0) -> Array:
    return lax.cumlogsumexp(widened(x), axis_of(axis, x.ndim)).astype(x.dtype)
