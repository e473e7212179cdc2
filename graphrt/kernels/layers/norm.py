"""Softmax and the normalisations. Narrow floats are computed in float32, and a missing scale or bias is left out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact, broadcast, computed_in, like_first, with_dim
from graphrt.ir.lanes import Lane, apart, beside_axis, rows
from graphrt.ir.sizes import product, stretched
from graphrt.kernels.arrays import ON_NUMPY, lax, nn, with_slopes, xp
from graphrt.kernels.base import Array, Ints, Layout
from graphrt.kernels.layers.window import channel_axis, per_channel
from graphrt.kernels.operands import axis_of, widened
from graphrt.kernels.table import op


def _softmax_lanes(x: Fact, *, axis: int, flatten: bool) -> list[Lane]:
    return apart(x, range(len(x.shape))[axis:] if flatten else [axis])


@op(bounds=(0, 1), types=like_first, batch=_softmax_lanes)
def softmax(x: Array, *, axis: int = -1, flatten: bool = False) -> Array:
    """exp(x) / sum(exp(x)) along `axis`. With `flatten`, the axes from `axis` on count as one.

    A row that is all -inf gives NaN, and has the gradient 0.
    """
    return along(_softmax, x, axis, flatten)


@op(bounds=(-math.inf, 0), types=like_first, batch=_softmax_lanes)
def log_softmax(x: Array, *, axis: int = -1, flatten: bool = False) -> Array:
    """The logarithm of `softmax`, exact both for very negative results and for those next to 0."""
    return along(_log_softmax, x, axis, flatten)


@op(bounds=(0, 1), types=like_first, batch=_softmax_lanes)
def hardmax(x: Array, *, axis: int = -1, flatten: bool = False) -> Array:
    """1 at the first maximum along `axis`, and 0 elsewhere."""
    return along(lambda y, at: nn.one_hot(y.argmax(at), y.shape[at], dtype=y.dtype, axis=at), x, axis, flatten)


def _batch_norm_type(x: Fact, *vectors: Fact | None, layout: Any) -> Fact:
    shape = x.shape
    for vector in filter(None, vectors):
        if shape and vector.shape is not None and len(vector.shape) == 1:
            at = channel_axis(len(shape), layout)
            if shape[at] != vector.shape[0]:
                shape = with_dim(shape, at, stretched(shape[at], vector.shape[0]))
        else:
            shape = broadcast(shape, vector.shape)
    return Fact(x.dtype, shape)


def _batch_norm_lanes(x: Fact, *vectors: Fact | None, layout: Layout) -> list[Lane]:
    are_vectors = all(len(vector.shape) <= 1 for vector in vectors if vector)
    return apart(x, [channel_axis(len(x.shape), layout)]) if are_vectors else []


@op(spatial=True, continuous="x", mixes_floats=True, types=_batch_norm_type, batch=_batch_norm_lanes)
def batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    layout: Layout = "nchw",
) -> Array:
    """Normalise each channel with the given statistics."""
    wide = widened(x)

    def spread(values: Array) -> Array:
        values = values.astype(wide.dtype)
        return per_channel(values, x.ndim, layout) if values.ndim <= 1 else values

    factor = lax.rsqrt(spread(variance) + epsilon)
    y = (wide - spread(mean)) * (factor if scale is None else factor * spread(scale))
    return (y if bias is None else y + spread(bias)).astype(x.dtype)


def _channel_moments_type(x: Fact, *, layout: Any) -> list[Fact]:
    return [Fact(computed_in(x.dtype), (x.shape[channel_axis(len(x.shape), layout)] if x.shape else None,))] * 2


@op(types=_channel_moments_type)
def channel_moments(x: Array, *, layout: Layout = "nchw") -> tuple[Array, Array]:
    """Each channel's mean and biased variance, in at least float32: the statistics of a batch."""
    axes = tuple(axis for axis in range(x.ndim) if axis != channel_axis(x.ndim, layout))
    mean = xp.mean(widened(x), axes, keepdims=True)
    return mean.squeeze(axes), xp.mean(xp.square(widened(x) - mean), axes)


def _layer_norm_type(x: Fact, *weights: Fact | None, axis: int) -> list[Fact]:
    if x.shape is None:
        return [Fact(x.dtype), *[Fact(computed_in(x.dtype))] * 2]
    shape, axis = x.shape, range(len(x.shape))[axis]
    for weight in filter(None, weights):
        if axis < len(x.shape) - 1 and len(weight.shape or ()) == 1:  # It may be flat, with a value for each element.
            if product(x.shape[axis:]) != weight.shape[0] and (type(x.shape[-1]) is not int or x.shape[-1] == 1):
                shape = with_dim(shape, -1, None)
        else:
            shape = broadcast(shape, weight.shape)
    statistic = Fact(computed_in(x.dtype), x.shape[:axis] + (1,) * (len(x.shape) - axis))
    return [Fact(x.dtype, shape), statistic, statistic]


def _layer_norm_lanes(x: Fact, *weights: Fact | None, axis: int) -> list[Lane]:
    reach = max([len(x.shape[axis:]), *(len(weight.shape) for weight in weights if weight)])
    return apart(x, range(-reach, 0))


@op(mixes_floats=True, types=_layer_norm_type, batch=_layer_norm_lanes)
def layer_norm(
    x: Array, scale: Array | None = None, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Array, Array, Array]:
    """Normalise over the axes from `axis` on. Also gives the mean and the inverse standard deviation.

    `scale` and `bias` broadcast against `x`, or are flat with one value per normalised element.
    """
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    y, mean, inverse = _normalize(widened(x), axes, epsilon)
    return _affine(y, scale, bias, axes).astype(x.dtype), mean, inverse


@op(mixes_floats=True, types=_layer_norm_type, batch=_layer_norm_lanes)
def rms_norm(x: Array, scale: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5) -> tuple[Array, Array]:
    """Divide by the root mean square over the axes from `axis` on. Also gives its inverse."""
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    wide = widened(x)
    inverse = lax.rsqrt(xp.mean(xp.square(wide), axes, keepdims=True) + epsilon)
    return _affine(wide * inverse, scale, None, axes).astype(x.dtype), inverse


@op(spatial=True, mixes_floats=True, types=like_first, batch=rows(0))
def group_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int | None = None,
    epsilon: float = 1e-5,
    layout: Layout = "nchw",
) -> Array:
    """Normalise each sample's groups of channels. Without `groups` each channel is one: instance normalisation.

    `scale` and `bias` have one value per channel, or one per group.
    """
    at = channel_axis(x.ndim, layout)
    channels = x.shape[at]
    groups = channels if groups is None else groups
    if groups < 1 or channels % groups:
        raise GraphrtError(f"{channels} channels do not divide into {groups} groups.")
    split = widened(x).reshape(*x.shape[:at], groups, channels // groups, *x.shape[at + 1 :])
    axes = tuple(axis for axis in range(1, split.ndim) if axis != at)
    y = _normalize(split, axes, epsilon)[0].reshape(x.shape)

    def spread(values: Array) -> Array:
        values = xp.repeat(values, channels // groups) if values.size == groups else values
        return per_channel(values.astype(y.dtype), x.ndim, layout)

    y = y if scale is None else y * spread(scale)
    return (y if bias is None else y + spread(bias)).astype(x.dtype)


@op(types=like_first, batch=lambda x, *, axes: [] if axes is None else apart(x, axes))
def standardize(x: Array, *, axes: Ints | None = None, epsilon: float = 1e-9) -> Array:
    """(x - mean) / (standard deviation + epsilon), over `axes` (by default all)."""
    centred = widened(x) - xp.mean(widened(x), axes, keepdims=True)
    return (centred / (root(xp.mean(xp.square(centred), axes, keepdims=True), 2) + epsilon)).astype(x.dtype)


@op(types=like_first, batch=beside_axis)
def lp_normalize(x: Array, *, axis: int = -1, p: float = 2) -> Array:
    """Divide by the p-norm along `axis`. A vector of zeros stays so."""
    wide = widened(x)
    norm = root((xp.abs(wide) ** p).sum(axis, keepdims=True), p)
    return xp.where(norm == 0, 0, wide / xp.where(norm == 0, 1, norm)).astype(x.dtype)


@op(spatial=True, types=like_first, batch=lambda x, *, layout: apart(x, [channel_axis(len(x.shape), layout)]))
def lrn(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, layout: Layout = "nchw"
) -> Array:
    """Local response normalisation: x / (bias + alpha * mean of the squares in `size` nearby channels) ** beta."""
    wide, at = widened(x), channel_axis(x.ndim, layout)
    window = [size if axis == at else 1 for axis in range(x.ndim)]
    pads = [((n - 1) // 2, n // 2) for n in window]
    squares = lax.reduce_window(xp.square(wide), np.zeros((), wide.dtype), lax.add, window, (1,) * x.ndim, pads)
    return (wide / (bias + alpha / size * squares) ** beta).astype(x.dtype)


def root(total: Array, p: float) -> Array:
    """The p-th root of a sum of powers, with gradient 0 rather than NaN where that sum is 0."""
    return xp.where(total == 0, 0, xp.where(total == 0, 1, total) ** (1 / p))


def along(function: Callable[[Array, int], Array], x: Array, axis: int, flatten: bool) -> Array:
    axis = axis_of(axis, max(x.ndim, 1))
    if x.size == 0:
        return x
    shape = (*x.shape[:axis], math.prod(x.shape[axis:])) if flatten or x.ndim == 0 else x.shape
    return function(widened(x).reshape(shape), axis).reshape(x.shape).astype(x.dtype)


def _softmax_slope(tangent: Array, y: Array, axis: int) -> Array:
    """The tangent of y = softmax(x). Models replace the NaN of a wholly masked row by 0, so it counts as 0 here."""
    y = xp.where(xp.isnan(y), 0, y)
    return y * tangent - y * (y * tangent).sum(axis, keepdims=True)


def _softmax(x: Array, axis: int) -> Array:
    if ON_NUMPY.get():
        return nn.softmax(x, axis)
    return with_slopes(lambda tangent, y, _: _softmax_slope(tangent, y, axis))(lambda x: nn.softmax(x, axis))(x)


def _log_softmax(x: Array, axis: int) -> Array:
    """The largest term of the sum is 1, and would round the others away. So it is left to `log1p` to add."""
    shifted = x - lax.stop_gradient(x.max(axis, keepdims=True))
    largest = (shifted == 0).astype(x.dtype)
    others = (xp.exp(shifted) - largest).sum(axis, keepdims=True) + (largest.sum(axis, keepdims=True) - 1)
    return shifted - xp.log1p(others)


def _normalize(x: Array, axes: Ints, epsilon: float) -> tuple[Array, Array, Array]:
    mean = xp.mean(x, axes, keepdims=True)
    centred = x - mean
    inverse = lax.rsqrt(xp.mean(xp.square(centred), axes, keepdims=True) + epsilon)
    return centred * inverse, mean, inverse


def _affine(y: Array, scale: Array | None, bias: Array | None, axes: Ints) -> Array:
    shape = y.shape[axes[0] :]

    def spread(values: Array) -> Array:
        return (values.reshape(shape) if values.shape == (math.prod(shape),) else values).astype(y.dtype)

    y = y if scale is None else y * spread(scale)
    return y if bias is None else y + spread(bias)
