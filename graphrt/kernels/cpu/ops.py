"""The ops that only the optimiser emits. Their names start with an underscore, and they are never saved.

They are ops of their own so that every key of the public ops stays free for users' kernels.
"""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.cpu.derivatives import convolve, convolve_transposed
from graphrt.kernels.cpu.fence import fence, fence_gradient
from graphrt.kernels.cpu.xla import MAX_TERMS, product, total
from graphrt.kernels.layers.conv import conv, conv_transpose, conv_window, transpose_geometry
from graphrt.kernels.layers.linalg import matmul
from graphrt.kernels.layers.norm import along, softmax_slope
from graphrt.kernels.layers.pool import avg_pool, max_pool, window_counts
from graphrt.kernels.layers.window import Padding, Rounding, Window, pad_for, place_window, taps
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


@op(folds=True)
def _fence(x: Array) -> Array:
    """`x`, stored in memory once for all of its readers."""
    return fence(x) if isinstance(x, jax.core.Tracer) else x


@op(folds=True)
def _channels_last(x: Array, *, before: int = 0, after: int = 0) -> Array:
    """Add dims of size 1 `before` and `after` those of `x`, then move axis 1 to the end."""
    return xp.moveaxis(x.reshape((1,) * before + x.shape + (1,) * after), 1, -1)


@op(folds=True)
def _channels_first(x: Array, *, rank: int | None = None) -> Array:
    """`rank` is that of `x`, where a pass knows it."""
    return xp.moveaxis(x, -1, 1)


@op(folds=True)
def _pack(w: Array, factor: Array | None = None) -> Array:
    """[out, in, *kernel] -> [*kernel, in, out], times `factor` for each output."""
    packed = xp.transpose(w, (*range(2, w.ndim), 1, 0))
    return packed if factor is None else packed * factor


@op(folds=True)
def _round(w: Array) -> Array:
    return w.astype(jnp.bfloat16)


@op(folds=True)
def _fold_norm(
    scale: Array, shift: Array, mean: Array, variance: Array, bias: Array | None = None, *, epsilon: float
) -> tuple[Array, Array]:
    """The factor for a convolution's weights, and its new bias, that stand for a batch norm after it."""
    factor = scale / xp.sqrt(variance + np.float32(epsilon))
    return factor, (-mean if bias is None else bias - mean) * factor + shift


@op(jax_only=True)
def _conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    padding: Padding = "explicit",
    half: bool = False,
    inner: bool = False,
) -> Array:
    """`conv` of channels-last `x` with packed weights. Only an `inner` layer may use Winograd's form."""
    window = conv_window(*_as_in_source(x, w), strides, pads, dilations, groups, padding, "nchw")
    if not _has_fast_form(x, w, half):
        attrs: Any = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups, "padding": padding}
        return conv(x, _unpack(w, x, half), bias, layout="nhwc", **attrs)
    y = convolve(widened(x), w if half else widened(w), window, groups, inner)
    return fence_gradient(y if bias is None else y + bias.ravel()).astype(x.dtype)


@op(jax_only=True)
def _conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    size: Static | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    output_padding: Ints = (),
    groups: int = 1,
    padding: Padding = "explicit",
) -> Array:
    """`conv_transpose` of channels-last `x` with packed weights."""
    strides, dilations, edges = transpose_geometry(
        *_as_in_source(x, w), size, strides, pads, dilations, output_padding, groups, padding, "nchw"
    )
    reach = np.multiply(np.subtract(w.shape[:-2], 1), dilations)
    sizes = (np.subtract(x.shape[1:-1], 1) * strides + 1 + np.sum(edges, 1) - reach).tolist()
    if not _has_fast_form(x, w, False) or min(sizes) < 1:
        attrs: Any = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups, "padding": padding}
        return conv_transpose(x, _unpack(w, x), bias, size, output_padding=output_padding, layout="nhwc", **attrs)
    crop = tuple(map(tuple, (reach[:, None] - edges).tolist()))
    window = Window(w.shape[:-2], strides, dilations, crop, (0,) * len(sizes), x.shape[1:-1])
    y = convolve_transposed(widened(x), widened(w), window, groups, tuple(sizes))
    return (y if bias is None else y + bias.ravel()).astype(x.dtype)


@op(jax_only=True)
def _matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False, half: bool = False) -> Array:
    """`matmul`, kept apart from its neighbours, whose fusion into it is slower than XLA's own loops."""
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    usual = min(a.ndim, b.ndim) >= 2 and a.size and b.size and a.shape[-1 - transpose_a] == b.shape[-2 + transpose_b]
    if not (usual and a.dtype == np.float32 and (half or b.dtype == a.dtype)):
        return matmul(a, b.astype(np.float32) if half else b, **attrs)
    a, columns = a.mT if transpose_a else a, "nk" if transpose_b else "kn"
    if b.ndim == 2:
        return product(f"mk,{columns}->mn", a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], -1)
    if a.shape[:-2] != b.shape[:-2]:
        return product(f"...mk,...{columns}->...mn", a, b, batched=True)
    # With one batch axis, a transpose before the product is one copy and not two.
    y = product(f"bmk,b{columns}->bmn", a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:]), batched=True)
    return y.reshape(*a.shape[:-1], -1)


@op(jax_only=True)
def _softmax(x: Array, *, axis: int = -1, flatten: bool = False) -> Array:
    """`softmax`, whose gradient needs only its result to be kept."""
    return along(_stored_softmax, x, axis, flatten)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _stored_softmax(x: Array, axis: int) -> Array:
    return fence(jax.nn.softmax(fence(x), axis))


@_stored_softmax.defjvp
def _softmax_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, (tangent,) = _stored_softmax(*primals, axis), tangents
    return y, fence(softmax_slope(tangent, y, axis, fence))


@op(jax_only=True)
def _pool(
    x: Array,
    *,
    mode: Literal["max", "avg"],
    kernel: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    padding: Padding = "explicit",
    rounding: Rounding = "floor",
    count_padding: bool = False,
) -> Array:
    """`max_pool` or `avg_pool` of channels-last `x`, as one vectorised loop over shifted slices."""
    attrs: Any = {"strides": strides, "pads": pads, "dilations": dilations, "padding": padding, "rounding": rounding}
    window = place_window(x.shape[1:-1], kernel, **attrs)
    if x.dtype != np.float32 or not x.size or math.prod(kernel) > MAX_TERMS or max(window.dilations) > 1:
        pool = max_pool if mode == "max" else functools.partial(avg_pool, count_padding=count_padding)
        return pool(x, kernel=kernel, layout="nhwc", **attrs)
    slices = taps(fence(pad_for(x, window, "nhwc", -np.inf if mode == "max" else 0)), window, "nhwc")
    if mode == "max":  # The first of equal elements wins, and so gets the gradient. NaN beats all.
        return functools.reduce(lambda best, new: jnp.where((new > best) | (new != new), new, best), slices)
    return total(slices) / window_counts(x.shape[1:-1], window, count_padding).astype(x.dtype)[..., None]


def _has_fast_form(x: Array, w: Array, half: bool) -> bool:
    """Patches are found by 32-bit indices."""
    floats = x.dtype in (np.float32, np.float16, jnp.bfloat16) and (half or w.dtype == x.dtype)
    return floats and w.size > 0 and 0 < x.size < 2**30


def _as_in_source(x: Array, w: Array) -> tuple[Array, Array]:
    """The operands' shapes as the model's author knows them, for the checks and their messages."""
    shapes = (x.shape[0], x.shape[-1], *x.shape[1:-1]), (w.shape[-1], w.shape[-2], *w.shape[:-2])
    return tuple(jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes)  # type: ignore[return-value]


def _unpack(w: Array, x: Array, half: bool = False) -> Array:
    return lax.transpose(w.astype(x.dtype) if half else w, (w.ndim - 1, w.ndim - 2, *range(w.ndim - 2)))
