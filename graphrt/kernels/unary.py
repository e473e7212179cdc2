"""Elementwise ops of one operand: mathematical functions, then activations."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from graphrt.ir import is_float, is_inexact
from graphrt.kernels.base import Array, namespace, widened
from graphrt.kernels.table import op


def _folding(name: str, numpy_name: str = "") -> None:
    """An op that NumPy and JAX both compute exactly, so that shape arithmetic may use either."""

    def body(x: Array) -> Array:
        return getattr(namespace(x), numpy_name or name)(x)

    body.__name__ = name
    op(folds=True)(body)


def _in_float(name: str, function: Callable[[Any], Array]) -> None:
    """An op computed in at least float32. The result has the operand's dtype, so integers are truncated."""

    def body(x: Array) -> Array:
        return function(widened(x) if is_inexact(x.dtype) else x.astype(float)).astype(x.dtype)

    body.__name__ = name
    op(body)


_folding("neg", "negative")
_folding("bitwise_not", "invert")
for _name in ("sign", "floor", "ceil", "trunc", "logical_not", "isnan", "isinf", "isfinite", "real", "imag", "conj"):
    _folding(_name)
for _name in (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "reciprocal"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    _in_float(_name, getattr(jnp, _name))
_in_float("rsqrt", lax.rsqrt)
_in_float("erf", lax.erf)
_in_float("erfinv", lax.erf_inv)
_in_float("lgamma", lax.lgamma)
_in_float("digamma", lax.digamma)


@jax.custom_jvp
def magnitude(x: Array) -> Array:
    """|x| of a real `x`, whose slope at 0 is 0. That of jnp.abs is 1."""
    return jnp.abs(x)


magnitude.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))


@op(folds=True)
def abs_(x: Array) -> Array:
    xp = namespace(x)
    return magnitude(x) if xp is jnp and is_float(x.dtype) else xp.abs(x)


@op
def round_(x: Array, *, ties: Literal["even", "away"] = "even") -> Array:
    if not is_float(x.dtype):
        return x
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN if ties == "even" else lax.RoundingMethod.AWAY_FROM_ZERO)


@op
def complex_(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@op(folds=True)
def affine(x: Array, *, scale: float = 1, shift: float = 0) -> Array:
    """x * scale + shift, in the dtype of `x`. Integers stay exact when both numbers are whole."""
    if not is_inexact(x.dtype) and scale == int(scale) and shift == int(shift):
        scale, shift = int(scale), int(shift)
    y = x if scale == 1 else x * scale
    return (y if shift == 0 else y + shift).astype(x.dtype)


_in_float("sigmoid", jax.nn.sigmoid)
_in_float("log_sigmoid", jax.nn.log_sigmoid)
_in_float("softplus", jax.nn.softplus)
_in_float("softsign", jax.nn.soft_sign)
_in_float("silu", jax.nn.silu)
_in_float("mish", jax.nn.mish)


@op
def relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)  # Next to a reduction, XLA's CPU maximum drops NaN.


@op
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * alpha)


@op
def prelu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, x * slope)


@op
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.elu(x, alpha)


@op
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


@op
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    y = x * alpha + beta
    return jnp.where(y <= 0, 0, jnp.where(y >= 1, 1, y))


@op
def hard_swish(x: Array, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    return x * hard_sigmoid(x, alpha=alpha, beta=beta)


@op
def gelu(x: Array, *, approximate: bool = False) -> Array:
    """`approximate` selects the tanh form."""
    y = widened(x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where `x` is negative.
        return (y * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (y + 0.044715 * y**3))).astype(x.dtype)
    return (0.5 * y * (1 + lax.erf(y * math.sqrt(0.5)))).astype(x.dtype)
