"""Elementwise ops of one operand: mathematical functions, then activations."""

import math
from typing import Any, Literal

import numpy as np

from graphrt.ir import is_float, is_inexact, is_integer
from graphrt.ir.facts import INTEGERS, Fact, broadcast, like_first
from graphrt.ir.schema import Rule
from graphrt.ir.sizes import plus
from graphrt.kernels.arrays import lax, nn, with_slopes, xp
from graphrt.kernels.arrays.division import quotient
from graphrt.kernels.base import Array
from graphrt.kernels.elementwise.arithmetic import at_least, at_most
from graphrt.kernels.elementwise.types import (
    binary_type,
    boolean,
    computed,
    on_numbers,
    real_part,
    same_float,
    same_number,
    times,
    unary_type,
)
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


def _folding(name: str, types: Rule = like_first, numpy_name: str = "", **facts: Any) -> None:
    """An op that NumPy and JAX both compute exactly, so that shape arithmetic may use either."""

    def body(x: Array) -> Array:
        return getattr(xp, numpy_name or name)(x)

    body.__name__ = name
    op(folds=True, elementwise=True, types=types, **facts)(body)


def _in_float(name: str, functions: Any, their_name: str = "", types: Rule = like_first, **facts: Any) -> None:
    """An op computed in at least float32. The result has the operand's dtype, so integers are truncated."""

    def body(x: Array) -> Array:
        function = getattr(functions, their_name or name)
        return xp.astype(function(widened(x) if is_inexact(x.dtype) else x.astype(float)), x.dtype)

    body.__name__ = name
    op(elementwise=True, types=types, **facts)(body)


_folding("neg", unary_type(lambda a: times(a, -1)), "negative", continuous=True)
_folding("bitwise_not", numpy_name="invert")
_folding("logical_not", unary_type(on_numbers(np.logical_not), boolean))
_folding("conj", same_number)
for _name in ("sign", "trunc"):
    _folding(_name, stepwise=True)
for _name in ("floor", "ceil"):
    _folding(_name, unary_type(on_numbers(getattr(np, _name))), stepwise=True)
for _name in ("isnan", "isinf", "isfinite"):
    _folding(_name, unary_type(dtype=boolean))
for _name in ("real", "imag"):
    _folding(_name, unary_type(dtype=real_part))
for _name in ("expm1", "log", "log1p", "log2", "log10", "tan", "asin", "acos", "sinh", "cosh", "acosh", "atanh"):
    _in_float(_name, xp, singular=True)
for _name in ("sin", "cos", "tanh"):
    _in_float(_name, xp, continuous=True, bounds=(-1, 1))
for _name in ("atan", "asinh"):
    _in_float(_name, xp, continuous=True)
for _name in ("rsqrt", "lgamma", "digamma"):
    _in_float(_name, lax, singular=True)
_in_float("exp", xp, continuous=True, singular=True, bounds=(0, math.inf))
_in_float("erf", lax, continuous=True, bounds=(-1, 1))
_in_float("erfinv", lax, "erf_inv", singular=True)


@op(elementwise=True, singular=True, types=unary_type(lambda a: 1 / a if a and type(a) is float else None))
def reciprocal(x: Array) -> Array:
    wide = widened(x) if is_inexact(x.dtype) else x.astype(float)
    return xp.astype(quotient(xp.ones((), wide.dtype), wide), x.dtype)


@with_slopes(lambda tangent, root, _: tangent * xp.where(root == 0, 0, 0.5 / xp.where(root == 0, 1, root)))
def _root(x: Array) -> Array:
    return xp.sqrt(x)


@op(elementwise=True, singular=True, types=unary_type(on_numbers(lambda a: math.sqrt(a) if a >= 0 else None)))
def sqrt(x: Array) -> Array:
    """The gradient at 0 is 0, as is that of a norm, a distance or a deviation that ends in this root."""
    return xp.astype(_root(widened(x) if is_inexact(x.dtype) else x.astype(float)), x.dtype)


@with_slopes(lambda tangent, _, x: tangent * xp.sign(x))
def magnitude(x: Array) -> Array:
    """|x| of a real `x`, whose slope at 0 is 0. That of JAX's own is 1."""
    return xp.abs(x)


@op(folds=True, continuous=True, elementwise=True, bounds=(0, math.inf), types=unary_type(on_numbers(abs), real_part))
def abs_(x: Array) -> Array:
    return magnitude(x) if is_float(x.dtype) else xp.abs(x)


@op(elementwise=True, stepwise=True, types=like_first)
def round_(x: Array, *, ties: Literal["even", "away"] = "even") -> Array:
    if not is_float(x.dtype):
        return x
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN if ties == "even" else lax.RoundingMethod.AWAY_FROM_ZERO)


@op(elementwise=True, types=binary_type(dtype={"float32": "complex64", "float64": "complex128"}.get))
def complex_(real: Array, imag: Array) -> Array:
    return lax.complex(*xp.broadcast_arrays(real, imag))


def _affine_type(x: Fact, *, scale: float, shift: float) -> Fact:
    if x.values is not None and x.dtype in INTEGERS and scale == int(scale) and shift == int(shift):
        return computed(x.dtype, x.shape, lambda n: plus(times(n, int(scale)), int(shift)), x)
    return Fact(x.dtype, x.shape, x.values if (scale, shift) == (1, 0) else None)


@op(folds=True, continuous=True, elementwise=True, types=_affine_type)
def affine(x: Array, *, scale: float = 1, shift: float = 0) -> Array:
    """x * scale + shift, in the dtype of `x`. Integers stay exact when both numbers are whole."""
    factor: Any = scale
    offset: Any = shift
    if is_integer(x.dtype) and scale == int(scale) and shift == int(shift):  # They wrap as the result does.
        factor, offset = (np.array(int(n) % 2**64, np.uint64).astype(x.dtype) for n in (scale, shift))
    y = widened(x) if scale == 1 else widened(x) * factor
    return xp.astype(y if shift == 0 else y + offset, x.dtype)


for _name in ("log_sigmoid", "softplus", "silu", "mish"):
    _in_float(_name, nn, continuous=True)
_in_float("sigmoid", nn, continuous=True, bounds=(0, 1))
_in_float("softsign", nn, "soft_sign", continuous=True, bounds=(-1, 1))


@op(continuous=True, elementwise=True, bounds=(0, math.inf), types=same_number)
def relu(x: Array) -> Array:
    return at_least(x, x.dtype.type(0))


@op(continuous=True, elementwise=True, types=same_float)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return xp.where(x > 0, x, xp.astype(widened(x) * alpha, x.dtype))


def _prelu_type(x: Fact, slope: Fact) -> Fact:
    return Fact(x.dtype if x.dtype == slope.dtype else None, broadcast(x.shape, slope.shape))


@op(continuous=True, elementwise=True, types=_prelu_type)
def prelu(x: Array, slope: Array) -> Array:
    return xp.where(x > 0, x, x * slope)


@op(continuous=True, elementwise=True, types=same_float)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return xp.astype(nn.elu(widened(x), alpha), x.dtype)


@op(continuous=True, elementwise=True, types=same_float)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    y = widened(x)
    return xp.astype(xp.where(y > 0, y, alpha * xp.expm1(xp.where(y > 0, 0, y) / alpha)), x.dtype)


@op(continuous=True, elementwise=True, bounds=(0, 1), types=same_float)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    y = widened(x) * alpha + beta
    return xp.astype(at_most(at_least(y, y.dtype.type(0)), y.dtype.type(1)), x.dtype)


@op(continuous=True, elementwise=True, types=same_float)
def hard_swish(x: Array, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    return x * hard_sigmoid(x, alpha=alpha, beta=beta)


@op(continuous=True, elementwise=True, types=like_first)
def gelu(x: Array, *, approximate: bool = False) -> Array:
    """`approximate` selects the tanh form."""
    y = widened(x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where `x` is negative.
        return xp.astype(y * nn.sigmoid(math.sqrt(8 / math.pi) * (y + 0.044715 * (y * y * y))), x.dtype)
    return xp.astype(0.5 * y * (1 + lax.erf(y * math.sqrt(0.5))), x.dtype)
