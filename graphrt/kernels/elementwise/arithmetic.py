"""Elementwise ops of two or three operands. Each binary op broadcasts, and takes `axis`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import is_float, is_integer
from graphrt.ir.facts import Fact, broadcast
from graphrt.ir.lanes import Lane, broadcasting
from graphrt.ir.schema import Rule
from graphrt.ir.sizes import Symbol, plus, product
from graphrt.kernels.arrays import ON_NUMPY, lax, with_slopes, xp
from graphrt.kernels.arrays.division import quotient
from graphrt.kernels.base import Array
from graphrt.kernels.checks import require
from graphrt.kernels.elementwise.types import (
    aligned_shape,
    binary_type,
    boolean,
    computed,
    equal,
    floating,
    floor_over,
    minus,
    number,
    on_numbers,
    over,
    times,
)
from graphrt.kernels.table import op


def aligned(x: Array, y: Array, axis: int) -> tuple[Array, Array]:
    """With axis k >= 0, the operand of lower rank starts at dim k of the other. -1 is NumPy's broadcasting."""
    if axis == -1 or (axis == 0 and x.ndim == y.ndim):
        return x, y
    if x.ndim < y.ndim:
        return aligned(y, x, axis)[::-1]
    if not 0 <= axis <= x.ndim or any(n != 1 for n in y.shape[x.ndim - axis :]):
        raise GraphrtError(
            f"With axis={axis}, shape {y.shape} does not fit inside shape {x.shape}. "
            f"Use -1, or an axis from 0 to {x.ndim - y.ndim}."
        )
    return x, y.reshape((y.shape + (1,) * x.ndim)[: x.ndim - axis])


def same_dtype(*values: Array) -> None:
    for value in values:
        if value.dtype != values[0].dtype:
            found = " and ".join(str(value.dtype) for value in values)
            raise GraphrtError(f"The operands are {found}, but must have one dtype. Add a cast.")


def binary(types: Rule, name: str = "", **facts: Any) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Define an op from `function(x, y)`, which gets operands of one dtype that broadcast as in NumPy."""

    def define(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
        def body(x: Array, y: Array, *, axis: int = -1) -> Array:
            if x.dtype != y.dtype:
                same_dtype(x, y)
            result = function(x, y) if axis == -1 else function(*aligned(x, y, axis))
            if x.dtype.kind == "V" and result.dtype != bool:  # NumPy widens where it has no loop for a narrow type.
                return xp.astype(result, x.dtype)
            return result

        body.__name__, body.__doc__ = name or function.__name__, function.__doc__
        return op(folds=True, elementwise=True, types=types, **facts)(body)

    return define


def _as_numpy_has_it(name: str, types: Rule, numpy_name: str = "", **facts: Any) -> Callable[..., Array]:
    return binary(types, name, **facts)(lambda x, y: getattr(xp, numpy_name or name)(x, y))


add = _as_numpy_has_it("add", binary_type(plus), continuous=True)
_as_numpy_has_it("sub", binary_type(minus), "subtract", continuous=True)
_as_numpy_has_it("mul", binary_type(times), "multiply", continuous=True)
_as_numpy_has_it("equal", binary_type(equal, boolean), stepwise=True)
_as_numpy_has_it(
    "not_equal", binary_type(lambda a, b: {True: False, False: True}.get(equal(a, b)), boolean), stepwise=True
)
for _name in ("less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_xor"):
    _as_numpy_has_it(_name, binary_type(on_numbers(getattr(np, _name)), boolean), stepwise=True)
for _name in ("fmax", "fmin", "bitwise_and", "bitwise_or", "bitwise_xor"):
    _as_numpy_has_it(_name, binary_type())
for _name in ("left_shift", "right_shift"):
    _as_numpy_has_it(_name, binary_type(dtype=number))


@op(folds=True, continuous=True, elementwise=True, types=binary_type())
def grad_add(x: Array, y: Array) -> Array:
    """Accumulate two gradients: `add` with NumPy's broadcasting."""
    return add(x, y)


def _keeping_nan(x: Array, y: Array, chosen: Array) -> Array:
    """Next to a large reduction, XLA's CPU back end hands a maximum to a library that drops NaN."""
    if ON_NUMPY.get() or not is_float(x.dtype):
        return chosen
    return xp.where(xp.isnan(x), x, xp.where(xp.isnan(y), y, chosen))


@binary(binary_type(on_numbers(max)), picks=True)
def maximum(x: Array, y: Array) -> Array:
    return _keeping_nan(x, y, xp.maximum(x, y))


@binary(binary_type(on_numbers(min)), picks=True)
def minimum(x: Array, y: Array) -> Array:
    return _keeping_nan(x, y, xp.minimum(x, y))


def _divisor(y: Array) -> Array:
    if is_integer(y.dtype):
        require(y != 0, "An integer is divided by zero.")
    return y


def _over_radius(values: Array, x: Array, y: Array) -> Array:
    radius = xp.hypot(x, y)
    return xp.where(radius == 0, 0, values / xp.where(radius == 0, 1, radius))


@binary(binary_type(dtype=floating))
@with_slopes(
    lambda dx, angle, x, y: dx * _over_radius(xp.cos(angle), x, y),
    lambda dy, angle, x, y: -dy * _over_radius(xp.sin(angle), x, y),
)
def atan2(x: Array, y: Array) -> Array:
    return xp.arctan2(x, y)


@binary(binary_type(over, number), singular=True)
def div(x: Array, y: Array) -> Array:
    """Integers round toward zero."""
    if not is_integer(x.dtype):
        return quotient(x, y)
    return (x - xp.fmod(x, _divisor(y))) // y


@binary(binary_type(floor_over, number))
def floor_div(x: Array, y: Array) -> Array:
    return xp.floor_divide(x, _divisor(y))


@binary(binary_type(on_numbers(lambda a, b: a % b if type(a) is int and b else None), number))
def mod(x: Array, y: Array) -> Array:
    """The result has the sign of `y`, as in Python."""
    return xp.mod(x, _divisor(y))


@binary(binary_type(dtype=number))
def fmod(x: Array, y: Array) -> Array:
    """The result has the sign of `x`, as in C."""
    return xp.fmod(x, _divisor(y))


@op(
    elementwise=True,
    singular=True,
    mixes_floats=True,
    types=lambda x, y, *, axis: Fact(number(x.dtype), aligned_shape(x.shape, y.shape, axis)),
)
def pow_(x: Array, y: Array, *, axis: int = -1) -> Array:
    """The result has the dtype of `x`. The exponent may have any other."""
    x, y = aligned(x, y, axis)
    if not is_integer(x.dtype):
        if ON_NUMPY.get():
            return xp.power(x, y.astype(x.dtype))
        steep = (x == 0) & (y.real >= 0) & (y.real < 1)  # As in `sqrt`, the slope of a root at 0 counts as 0.
        return xp.where(steep & (y != 0), 0, xp.power(xp.where(steep, 1, x), y.astype(x.dtype)))
    if not is_integer(y.dtype):
        return xp.astype(xp.power(x.astype(float), y.astype(float)), x.dtype)

    def square(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, base, exponent = state
        return xp.where(exponent & 1, result * base, result), base * base, exponent >> 1

    x, y = xp.broadcast_arrays(x, y)  # JAX's power reads only the low six bits of an integer exponent.
    result = lax.fori_loop(0, 8 * y.dtype.itemsize, square, (xp.ones_like(x), x, y))[0]
    return xp.where((y < 0) & (xp.abs(x) != 1), 0, result)


def _where_type(condition: Fact, x: Fact, y: Fact) -> Fact:
    shape = broadcast(condition.shape, broadcast(x.shape, y.shape))
    if x.dtype != y.dtype:
        return Fact(x.dtype or y.dtype, shape)
    return computed(
        x.dtype or y.dtype, shape, lambda c, a, b: None if type(c) is Symbol else a if c else b, condition, x, y
    )


@op(folds=True, elementwise=True, moves="x y", types=_where_type)
def where(condition: Array, x: Array, y: Array) -> Array:
    same_dtype(x, y)
    return xp.where(condition, x, y)


def _clip_type(x: Fact, low: Fact | None, high: Fact | None) -> Fact:
    """A bound of one element is a scalar, whatever its rank."""
    shape = x.shape
    for bound in (low, high):
        if bound is not None and (bound.shape is None or product(bound.shape) != 1):
            fits = shape is not None and bound.shape is not None and len(bound.shape) <= len(shape)
            shape = broadcast(shape, bound.shape) if fits else None
    return Fact(x.dtype, shape)


def _clip_lanes(x: Fact, *bounds: Fact | None) -> list[Lane]:
    shapes = {at: item.shape for at, item in enumerate((x, *bounds)) if item}
    return broadcasting({at: s if len(s) <= len(x.shape) or product(s) != 1 else () for at, s in shapes.items()})


@op(folds=True, elementwise=True, picks=True, types=_clip_type, batch=_clip_lanes)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """`high` wins where the bounds cross. NaN stays NaN. At a bound, the gradient goes to the bound."""
    low, high = (bound.reshape(()) if bound is not None and bound.size == 1 else bound for bound in (low, high))
    if low is not None:
        x = at_least(x, xp.astype(low, x.dtype))
    if high is not None:
        x = at_most(x, xp.astype(high, x.dtype))
    return x


def at_least(x: Array, low: Any) -> Array:
    """NaN in `x` stays, and a NaN bound is none. XLA's maximum may drop NaN, but NumPy's is far faster than `where`."""
    return xp.maximum(x, low) if _is_plain_bound(low) else xp.where(x <= low, low, x)


def at_most(x: Array, high: Any) -> Array:
    return xp.minimum(x, high) if _is_plain_bound(high) else xp.where(x >= high, high, x)


def _is_plain_bound(bound: Any) -> bool:
    return ON_NUMPY.get() and not bound.ndim and bound == bound
