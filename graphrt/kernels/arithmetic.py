"""Elementwise ops of two or three operands. Each binary op broadcasts, and takes `axis`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphrt.errors import GraphrtError
from graphrt.ir import is_float, is_integer
from graphrt.kernels.base import Array, namespace, require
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
    if any(value.dtype != values[0].dtype for value in values):
        found = " and ".join(str(value.dtype) for value in values)
        raise GraphrtError(f"The operands are {found}, but must have one dtype. Add a cast.")


def binary(function: Callable[[Any, Any, Any], Any], name: str = "") -> Callable[..., Array]:
    """Define an op from `function(xp, x, y)`, where `xp` is NumPy while folding and jax.numpy otherwise."""

    def body(x: Array, y: Array, *, axis: int = -1) -> Array:
        same_dtype(x, y)
        return function(namespace(x, y), *aligned(x, y, axis))

    body.__name__, body.__doc__ = name or function.__name__, function.__doc__
    return op(folds=True)(body)


def _as_numpy_has_it(name: str, numpy_name: str = "") -> Callable[..., Array]:
    return binary(lambda xp, x, y: getattr(xp, numpy_name or name)(x, y), name)


add = _as_numpy_has_it("add")
_as_numpy_has_it("sub", "subtract")
_as_numpy_has_it("mul", "multiply")
for _name in (
    *("fmax", "fmin"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("left_shift", "right_shift"),
):
    _as_numpy_has_it(_name)


@op(folds=True)
def grad_add(x: Array, y: Array) -> Array:
    """Accumulate two gradients: `add` with NumPy's broadcasting."""
    return add(x, y)


def _keeping_nan(xp: Any, x: Array, y: Array, chosen: Array) -> Array:
    """Next to a large reduction, XLA's CPU back end hands a maximum to a library that drops NaN."""
    return xp.where(xp.isnan(x), x, xp.where(xp.isnan(y), y, chosen)) if is_float(x.dtype) else chosen


@binary
def maximum(xp: Any, x: Array, y: Array) -> Array:
    return _keeping_nan(xp, x, y, xp.maximum(x, y))


@binary
def minimum(xp: Any, x: Array, y: Array) -> Array:
    return _keeping_nan(xp, x, y, xp.minimum(x, y))


def _divisor(y: Array) -> Array:
    if is_integer(y.dtype):
        require(y != 0, "An integer is divided by zero.")
    return y


# JAX's own slopes square an operand first, which overflows or vanishes in float32 while the true slope is finite.
_quotient, _angle = jax.custom_jvp(lambda x, y: x / y), jax.custom_jvp(lambda x, y: jnp.arctan2(x, y))
_quotient.defjvps(lambda dx, _, x, y: dx / y, lambda dy, quotient, x, y: -(dy / y) * quotient)
_angle.defjvps(
    lambda dx, angle, x, y: dx * (jnp.cos(angle) / jnp.hypot(x, y)),
    lambda dy, angle, x, y: -dy * (jnp.sin(angle) / jnp.hypot(x, y)),
)


@binary
def atan2(xp: Any, x: Array, y: Array) -> Array:
    return _angle(x, y) if xp is jnp else xp.arctan2(x, y)


@binary
def div(xp: Any, x: Array, y: Array) -> Array:
    """Integers round toward zero."""
    if not is_integer(x.dtype):
        return _quotient(x, y) if xp is jnp else x / y
    return (x - xp.fmod(x, _divisor(y))) // y


@binary
def floor_div(xp: Any, x: Array, y: Array) -> Array:
    return xp.floor_divide(x, _divisor(y))


@binary
def mod(xp: Any, x: Array, y: Array) -> Array:
    """The result has the sign of `y`, as in Python."""
    return xp.mod(x, _divisor(y))


@binary
def fmod(xp: Any, x: Array, y: Array) -> Array:
    """The result has the sign of `x`, as in C."""
    return xp.fmod(x, _divisor(y))


@op
def pow_(x: Array, y: Array, *, axis: int = -1) -> Array:
    """The result has the dtype of `x`. The exponent may have any other."""
    x, y = aligned(x, y, axis)
    if not is_integer(x.dtype):
        return jnp.power(jnp.where((x == 0) & (y == 0), 1, x), y.astype(x.dtype))  # Else 0 ** 0 has a NaN slope.
    if not is_integer(y.dtype):
        return jnp.power(x.astype(float), y.astype(float)).astype(x.dtype)

    def square(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, base, exponent = state
        return jnp.where(exponent & 1, result * base, result), base * base, exponent >> 1

    x, y = jnp.broadcast_arrays(x, y)  # jnp.power reads only the low six bits of an integer exponent.
    result = lax.fori_loop(0, 8 * y.dtype.itemsize, square, (jnp.ones_like(x), x, y))[0]
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


@op(folds=True)
def where(condition: Array, x: Array, y: Array) -> Array:
    same_dtype(x, y)
    return namespace(condition, x, y).where(condition, x, y)


@op(folds=True)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """`high` wins where the bounds cross. NaN stays NaN. At a bound, the gradient goes to the bound."""
    xp = namespace(x, low, high)
    low, high = (bound.reshape(()) if bound is not None and bound.size == 1 else bound for bound in (low, high))
    if low is not None:
        x = xp.where(x <= low.astype(x.dtype), low.astype(x.dtype), x)
    if high is not None:
        x = xp.where(x >= high.astype(x.dtype), high.astype(x.dtype), x)
    return x
