"""Convolution as JAX primitives, so that its gradients are fast forms too, not the derivative of a fast form.

With y = conv(x, w), the sum of y * cotangent is linear in each of x, w and the cotangent. Its three partial
derivatives are the convolution and its two gradients, so each one's transposes are the other two. That gives
derivatives of every order, in forward and reverse mode, which `jax.custom_vjp` would not.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from graphrt.kernels.base import Array, Ints
from graphrt.kernels.cpu import conv
from graphrt.kernels.layers.window import Window


class Geometry(NamedTuple):
    window: Window
    groups: int
    sizes: Ints  # The spatial shape of x.
    weight_dtype: np.dtype
    inner: bool = False  # Winograd's form is allowed.


def convolve(x: Array, w: Array, window: Window, groups: int, inner: bool = False) -> Array:
    return _solve_p.bind(x, w, unknown="y", geometry=Geometry(window, groups, x.shape[1:-1], w.dtype, inner))


def convolve_transposed(y: Array, w: Array, window: Window, groups: int, sizes: Ints) -> Array:
    return _solve_p.bind(w, y, unknown="x", geometry=Geometry(window, groups, sizes, w.dtype))


def _solve(a: Array, b: Array, *, unknown: str, geometry: Geometry) -> Array:
    """One of x, w and y from the other two, given in that order."""
    window, groups, sizes, weight_dtype, inner = geometry
    if unknown == "y":
        return conv.forward(a, b, window, groups, inner)
    if unknown == "x":
        return conv.input_gradient(b, a, window, groups, sizes, inner)
    return conv.weight_gradient(a, b, window, groups, inner).astype(weight_dtype)


def _result_type(a: Any, b: Any, *, unknown: str, geometry: Geometry) -> Any:
    window, groups, sizes, weight_dtype, _ = geometry
    if unknown == "y":
        return jax.core.ShapedArray((a.shape[0], *window.output, b.shape[-1]), a.dtype)
    if unknown == "x":
        return jax.core.ShapedArray((b.shape[0], *sizes, a.shape[-2] * groups), b.dtype)
    return jax.core.ShapedArray((*window.kernel, a.shape[-1] // groups, b.shape[-1]), weight_dtype)


def _transpose(cotangent: Any, *operands: Any, unknown: str, geometry: Geometry) -> list[Array | None]:
    known = dict(zip("xwy".replace(unknown, ""), operands, strict=True))
    wanted = next(name for name, operand in known.items() if ad.is_undefined_primal(operand))
    values = known | {unknown: ad.instantiate_zeros(cotangent)}
    result = _solve_p.bind(*(values[name] for name in "xwy" if name != wanted), unknown=wanted, geometry=geometry)
    return [result if name == wanted else None for name in known]


def _batch(operands: tuple[Array, Array], axes: tuple[int | None, int | None], **params: Any) -> tuple[Array, int]:
    """A loop over the new axis keeps the scratch memory that of one call."""

    def one(mapped: list[Array | None]) -> Array:
        chosen = (operand if item is None else item for operand, item in zip(operands, mapped, strict=True))
        return _solve_p.bind(*chosen, **params)

    leading = [None if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    return jax.lax.map(one, leading), 0


_solve_p = Primitive("graphrt_conv")
_solve_p.def_impl(jax.jit(_solve, static_argnames=("unknown", "geometry")))
_solve_p.def_abstract_eval(_result_type)
mlir.register_lowering(_solve_p, mlir.lower_fun(_solve, multiple_results=False))
ad.defjvp(
    _solve_p,
    lambda tangent, _, b, **params: _solve_p.bind(tangent, b, **params),
    lambda tangent, a, _, **params: _solve_p.bind(a, tangent, **params),
)
ad.primitive_transposes[_solve_p] = _transpose
batching.primitive_batchers[_solve_p] = _batch
