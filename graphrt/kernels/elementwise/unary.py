"""Elementwise ops of one operand: mathematical functions, then activations."""

import math
from typing import Any, Literal

import numpy as np

from graphrt.ir import is_float, is_inexact, is_integer
from graphrt.kernels.arrays import lax, nn, with_slopes, xp
from graphrt.kernels.arrays.division import quotient
from graphrt.kernels.base import Array
from graphrt.kernels.elementwise.arithmetic import at_least, at_most
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


def _folding(name: str, numpy_name: str = "") -> None:
    """An op that NumPy and JAX both compute exactly, so that shape arithmetic may use either."""

    def body(x: Array) -> Array:
        return getattr(xp, numpy_name or name)(x)

    body.__name__ = name
    op(folds=True)(body)


def _in_float(name: str, functions: Any, their_name: str = "") -> None:
    """An op computed in at least float32. The result has the operand's dtype, so integers are truncated."""

    def body(x: Array) -> Array:
        function = getattr(functions, their_name or name)
        return xp.astype(function(widened(x) if is_inexact(x.dtype) else x.astype(float)), x.dtype)

    body.__name__ = name
    op(body)


_folding("neg", "negative")
_folding("bitwise_not", "invert")
for _name in ("sign", "floor", "ceil", "trunc", "logical_not", "isnan", "isinf", "isfinite", "real", "imag", "conj"):
    _folding(_name)
for _name in (
    *("exp", "expm1", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    _in_float(_name, xp)
for _name in ("rsqrt", "erf", "lgamma", "digamma"):
    _in_float(_name, lax)
_in_float("erfinv", lax, "erf_inv")


@op
def reciprocal(x: Array) -> Array:
    wide = widened(x) if is_inexact(x.dtype) else x.astype(float)
    return xp.astype(quotient(xp.ones((), wide.dtype), wide), x.dtype)


@with_slopes(lambda tangent, root, _: tangent * xp.where(root == 0, 0, 0.5 / xp.where(root == 0, 1, root)))
def _root(x: Array) -> Array:
    return xp.sqrt(x)


@op
def sqrt(x: Array) -> Array:
    """The gradient at 0 is 0, as is that of a norm, a distance or a deviation that ends in this root."""
    return xp.astype(_root(widened(x) if is_inexact(x.dtype) else x.astype(float)), x.dtype)


@with_slopes(lambda tangent, _, x: tangent * xp.sign(x))
def magnitude(x: Array) -> Array:
    """|x| of a real `x`, whose slope at 0 is 0. That of JAX's own is 1."""
    return xp.abs(x)


@op(folds=True)
def abs_(x: Array) -> Array:
    return magnitude(x) if is_float(x.dtype) else xp.abs(x)


@op
def round_(x: Array, *, ties: Literal["even", "away"] = "even") -> Array:
    if not is_float(x.dtype):
        return x
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN if ties == "even" else lax.RoundingMethod.AWAY_FROM_ZERO)


@op
def complex_(real: Array, imag: Array) -> Array:
    return lax.complex(*xp.broadcast_arrays(real, imag))


@op(folds=True)
def affine(x: Array, *, scale: float = 1, shift: float = 0) -> Array:
    """x * scale + shift, in the dtype of `x`. Integers stay exact when both numbers are whole."""
    factor: Any = scale
    offset: Any = shift
    if is_integer(x.dtype) and scale == int(scale) and shift == int(shift):  # They wrap as the result does.
        factor, offset = (np.array(int(n) % 2**64, np.uint64).astype(x.dtype) for n in (scale, shift))
    y = widened(x) if scale == 1 else widened(x) * factor
    return xp.astype(y if shift == 0 else y + offset, x.dtype)


for _name in ("sigmoid", "log_sigmoid", "softplus", "silu", "mish"):
    _in_float(_name, nn)
_in_float("softsign", nn, "soft_sign")


@op
def relu(x: Array) -> Array:
    return at_least(x, x.dtype.type(0))


@op
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return xp.where(x > 0, x, xp.astype(widened(x) * alpha, x.dtype))


@op
def prelu(x: Array, slope: Array) -> Array:
    return xp.where(x > 0, x, x * slope)


@op
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return xp.astype(nn.elu(widened(x), alpha), x.dtype)


@op
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    y = widened(x)
    return xp.astype(xp.where(y > 0, y, alpha * xp.expm1(xp.where(y > 0, 0, y) / alpha)), x.dtype)


@op
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    y = widened(x) * alpha + beta
    return xp.astype(at_most(at_least(y, y.dtype.type(0)), y.dtype.type(1)), x.dtype)


@op
def hard_swish(x: Array, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    return x * hard_sigmoid(x, alpha=alpha, beta=beta)


@op
def gelu(x: Array, *, approximate: bool = False) -> Array:
    """`approximate` selects the tanh form."""
    y = widened(x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where `x` is negative.
        return xp.astype(y * nn.sigmoid(math.sqrt(8 / math.pi) * (y + 0.044715 * (y * y * y))), x.dtype)
    return xp.astype(0.5 * y * (1 + lax.erf(y * math.sqrt(0.5))), x.dtype)
