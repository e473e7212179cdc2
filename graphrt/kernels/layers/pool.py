"""Pools, for any number of spatial dims. `pads` lists every start, then every end."""

import functools
import math
from typing import Any, Literal

import numpy as np

from graphrt.ir import is_float, limits
from graphrt.ir.facts import Fact, open_dims
from graphrt.ir.lanes import rows
from graphrt.kernels.arrays import at, lax, xp
from graphrt.kernels.base import Array, Ints, Layout, Static
from graphrt.kernels.checks import require
from graphrt.kernels.layers.norm import root
from graphrt.kernels.layers.window import (
    Padding,
    Rounding,
    Window,
    in_layout,
    pad_for,
    parts_of,
    per_axis,
    place_window,
    pool_type,
    spatial_axes,
    spatial_shape,
    taps,
    window_counts,
)
from graphrt.kernels.operands import dtype_for, ints, widened
from graphrt.kernels.table import op


@op(picks="x", pools=True, spatial=True, types=pool_type, batch=rows(0))
def max_pool(
    x: Array,
    *,
    kernel: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    padding: Padding = "explicit",
    rounding: Rounding = "floor",
    layout: Layout = "nchw",
) -> Array:
    """The largest element of each window."""
    window = place_window(spatial_shape(x, layout), kernel, strides, pads, dilations, padding, rounding)
    if max(window.dilations) > 1:  # JAX cannot differentiate a dilated reduce_window.
        return functools.reduce(xp.maximum, taps(pad_for(x, window, layout, lowest(x.dtype)), window, layout))
    return reduce_windows(x, True, window, layout)


@op(types=lambda x, **attrs: Fact("int64", pool_type(x, **attrs).shape))
def max_pool_indices(
    x: Array,
    *,
    kernel: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    padding: Padding = "explicit",
    rounding: Rounding = "floor",
    within: Literal["tensor", "channel"] = "tensor",
    column_major: bool = False,
) -> Array:
    """Where `max_pool` finds each element of a channels-first input: a flat index within the tensor or its channel."""
    sizes = spatial_shape(x, "nchw")
    window = place_window(sizes, kernel, strides, pads, dilations, padding, rounding)
    area = math.prod(sizes)
    numbers = np.arange(area, dtype=dtype_for("int64")).reshape(sizes, order="F" if column_major else "C")
    places = xp.stack(list(taps(pad_for(xp.asarray(numbers[None, None]), window, "nchw", -1), window, "nchw")))
    values = xp.stack(list(taps(pad_for(x, window, "nchw", lowest(x.dtype)), window, "nchw")))
    winners = ((values == values.max(0)) | (values != values)) & (places >= 0)
    indices = xp.take_along_axis(places, winners.argmax(0)[None], axis=0)[0]
    return indices if within == "channel" else indices + _channel_starts(x, area, indices.dtype)


@op(pools=True, spatial=True, continuous=True, types=pool_type, batch=rows(0))
def avg_pool(
    x: Array,
    *,
    kernel: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    padding: Padding = "explicit",
    rounding: Rounding = "floor",
    count_padding: bool = False,
    layout: Layout = "nchw",
) -> Array:
    """The mean of each window. What a partial window overhangs never counts, even with `count_padding`."""
    sizes = spatial_shape(x, layout)
    window = place_window(sizes, kernel, strides, pads, dilations, padding, rounding)
    sums = reduce_windows(widened(x), False, window, layout)
    counts = window_counts(sizes, window, count_padding).astype(sums.dtype)
    return (sums / counts.reshape(in_layout(1, 1, counts.shape, layout))).astype(x.dtype)


@op(pools=True, spatial=True, types=pool_type, batch=rows(0))
def lp_pool(
    x: Array,
    *,
    kernel: Ints,
    p: float = 2,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    padding: Padding = "explicit",
    rounding: Rounding = "floor",
    layout: Layout = "nchw",
) -> Array:
    """The p-norm of each window."""
    window = place_window(spatial_shape(x, layout), kernel, strides, pads, dilations, padding, rounding)
    return root(reduce_windows(xp.abs(widened(x)) ** p, False, window, layout), p).astype(x.dtype)


def _global_pool_type(x: Fact, *, layout: Any) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    batch, channels, sizes = parts_of(x, layout, 0)
    return Fact(x.dtype, in_layout(batch, channels, (1,) * len(sizes), layout))


def _takes_largest(*, mode: str) -> bool:
    return mode == "max"


@op(
    picks="x", only_if=_takes_largest, pools=True, spatial=True, continuous=True, types=_global_pool_type, batch=rows(0)
)
def global_pool(x: Array, *, mode: Literal["avg", "max", "lp"], p: float = 2, layout: Layout = "nchw") -> Array:
    """Reduce every spatial axis to size 1."""
    axes = spatial_axes(x.ndim, layout)
    if mode == "max":
        return x.max(axes, keepdims=True)
    if mode == "avg":
        return xp.mean(widened(x), axes, keepdims=True).astype(x.dtype)
    return root((xp.abs(widened(x)) ** p).sum(axes, keepdims=True), p).astype(x.dtype)


def adaptive_pool_type(x: Fact, size: Fact, *, layout: Any = "nchw") -> Fact:
    if not (cells := size.sizes):
        return Fact(x.dtype, open_dims(x.shape))
    batch, channels = parts_of(x, layout, len(cells) + 2)[:2]
    return Fact(x.dtype, in_layout(batch, channels, cells, layout))


@op(
    picks="x",
    only_if=_takes_largest,
    pools=True,
    spatial=True,
    continuous=True,
    types=adaptive_pool_type,
    batch=rows(0),
)
def adaptive_pool(x: Array, size: Static, *, mode: Literal["avg", "max"], layout: Layout = "nchw") -> Array:
    """Pool to the spatial shape `size`. Cell i of m, over n elements, covers floor(in/m) to ceil((i+1)n/m)."""
    axes = spatial_axes(x.ndim, layout)
    reduce: Any = xp.mean if mode == "avg" else xp.max
    y = widened(x)
    for axis, cells in zip(axes, per_axis(ints(size), len(axes), "size"), strict=True):
        n = y.shape[axis]
        if n % cells == 0:
            y = reduce(y.reshape(*y.shape[:axis], cells, n // cells, *y.shape[axis + 1 :]), axis + 1)
        else:
            parts = [lax.slice_in_dim(y, i * n // cells, -(-(i + 1) * n // cells), axis=axis) for i in range(cells)]
            y = xp.stack([reduce(part, axis) for part in parts], axis)
    return y.astype(x.dtype)


def _max_unpool_type(x: Fact, indices: Fact, size: Fact | None) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    sizes = (size and size.sizes) or open_dims(x.shape)
    return Fact(x.dtype, x.shape[:2] + sizes[2 - len(x.shape) :])


@op(types=_max_unpool_type)
def max_unpool(
    x: Array,
    indices: Array,
    size: Static | None = None,
    *,
    kernel: Ints,
    strides: Ints = (),
    pads: Ints = (),
    within: Literal["tensor", "channel"] = "tensor",
) -> Array:
    """Put each element back where `max_pool_indices` found it, among zeros. `size` ends with the spatial shape."""
    sizes, rank = spatial_shape(x, "nchw"), x.ndim - 2
    strides, pads = per_axis(strides, rank, "strides"), per_axis(pads, 2 * rank, "pads", 0)
    inferred = [(n - 1) * strides[i] + kernel[i] - pads[i] - pads[i + rank] for i, n in enumerate(sizes)]
    shape = (*x.shape[:2], *(inferred if size is None else ints(size)[-rank:]))
    limit = math.prod(shape if within == "tensor" else shape[2:])
    require((indices >= 0) & (indices < limit), f"An index is outside the unpooled shape {shape}.")
    if within == "channel":
        indices = indices + _channel_starts(x, limit, indices.dtype)
    return at(xp.zeros(math.prod(shape), x.dtype))[indices.ravel()].set(x.ravel()).reshape(shape)


def lowest(dtype: Any) -> Any:
    """The identity of a maximum."""
    return -np.inf if is_float(dtype) else limits(dtype).min


def reduce_windows(x: Array, is_max: bool, window: Window, layout: Layout) -> Array:
    """The maximum or the sum of each window."""
    return lax.reduce_window(
        x,
        np.array(lowest(x.dtype) if is_max else 0, x.dtype),
        lax.max if is_max else lax.add,
        in_layout(1, 1, window.kernel, layout),
        in_layout(1, 1, window.strides, layout),
        in_layout((0, 0), (0, 0), window.pads, layout),
        window_dilation=in_layout(1, 1, window.dilations, layout),
    )


def _channel_starts(x: Array, area: int, dtype: Any) -> Array:
    return area * xp.arange(x.shape[0] * x.shape[1], dtype=dtype).reshape(x.shape[:2] + (1,) * (x.ndim - 2))
