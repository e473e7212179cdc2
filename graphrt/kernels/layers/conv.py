"""Convolutions, for any number of spatial dims. `layout` is that of the activations; weights never change theirs."""

import math
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact
from graphrt.ir.lanes import rows
from graphrt.ir.sizes import Size, derived, plus, product, quotient
from graphrt.kernels.arrays import lax, xp
from graphrt.kernels.base import Array, Ints, Layout, Static
from graphrt.kernels.layers.window import (
    Padding,
    Window,
    channel_axis,
    in_layout,
    parts_of,
    per_axis,
    per_channel,
    place_window,
    spatial_axes,
    spatial_shape,
    split_padding,
    window_sizes,
)
from graphrt.kernels.operands import ints
from graphrt.kernels.table import op


def conv_type(x: Fact, w: Fact, bias: Fact | None, *, layout: Any, groups: int, **window: Any) -> Fact:
    dtype = x.dtype or w.dtype
    dtype = dtype if bias is None or bias.dtype == dtype else None
    if not (rank := len(w.shape or x.shape or ())):
        return Fact(dtype)
    (batch, _, sizes), weights = parts_of(x, layout, rank), w.shape or (None,) * rank
    return Fact(dtype, in_layout(batch, weights[0], window_sizes(sizes, weights[2:], **window), layout))


@op(continuous=True, product=True, types=conv_type, batch=rows(0))
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    padding: Padding = "explicit",
    layout: Layout = "nchw",
) -> Array:
    """Correlate `x` with `w`, shaped [out, in / groups, *kernel]. `pads` lists every start, then every end."""
    window = conv_window(x, w, strides, pads, dilations, groups, padding, layout)
    y = lax.conv_general_dilated(
        x, w, window.strides, window.pads, None, window.dilations, _dimensions(x.ndim, layout), groups
    )
    return y if bias is None else y + per_channel(bias, y.ndim, layout)


def conv_window(
    x: Array, w: Array, strides: Ints, pads: Ints, dilations: Ints, groups: int, padding: Padding, layout: Layout
) -> Window:
    """Check a convolution's operands against each other, and place its window."""
    _check_channels(x, w, w.shape[1] * groups, groups, layout)
    sizes = spatial_shape(x, layout)
    window = place_window(sizes, w.shape[2:], strides, pads, dilations, padding)
    if any(window.overhang):
        raise GraphrtError(f"The input's spatial size {sizes} is too small for the window {window.kernel}.")
    return window


def _conv_transpose_type(x: Fact, w: Fact, bias: Fact | None, size: Fact | None, *, layout: Any, **attrs: Any) -> Fact:
    dtype = x.dtype or w.dtype
    dtype = dtype if bias is None or bias.dtype == dtype else None
    if not (rank := len(w.shape or x.shape or ())):
        return Fact(dtype)
    (batch, _, sizes), weights, count = parts_of(x, layout, rank), w.shape or (None,) * rank, rank - 2
    strides, dilations = (per_axis(attrs[name], count, name) for name in ("strides", "dilations"))
    pads, extra = per_axis(attrs["pads"], 2 * count, "pads", 0), per_axis(attrs["output_padding"], count, "", 0)
    dims: list[Size] = []
    for axis, (n, width) in enumerate(zip(sizes, weights[2:], strict=True)):
        if size is not None or type(width) is not int or n == 0:
            dims.append(None if size is None or n == 0 else (size.sizes or (None,) * count)[axis - count])
            continue
        more = (width - 1) * dilations[axis] + 1 + extra[axis] - strides[axis]
        more = more - pads[axis] - pads[axis + count] if attrs["padding"] == "explicit" else min(more, 0)
        grown = plus(product((n, strides[axis])), more)
        dims.append(max(grown, 0) if type(grown) is int else grown if more == 0 else derived("grown", grown))
    return Fact(dtype, in_layout(batch, product((weights[1], attrs["groups"])), dims, layout))


@op(continuous=True, product=True, types=_conv_transpose_type, batch=rows(0))
def conv_transpose(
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
    layout: Layout = "nchw",
) -> Array:
    """The transpose of `conv`, with `w` shaped [in, out / groups, *kernel]. `pads` crop the result.

    `size` sets the output's spatial shape. With explicit padding it moves only the end; else both sides are cropped.
    """
    strides, dilations, edges = transpose_geometry(
        x, w, size, strides, pads, dilations, output_padding, groups, padding, layout
    )
    grouped = w.reshape(groups, w.shape[0] // groups, *w.shape[1:]).swapaxes(1, 2)
    flipped = xp.flip(grouped.reshape(-1, w.shape[0] // groups, *w.shape[2:]), range(2, w.ndim))
    y = lax.conv_general_dilated(
        x, flipped, (1,) * len(edges), edges, strides, dilations, _dimensions(x.ndim, layout), groups
    )
    return y if bias is None else y + per_channel(bias, y.ndim, layout)


def _causal_conv_type(x: Fact, w: Fact, *, dilation: int) -> tuple[Fact, Fact]:
    batch, channels, time = x.shape or (None,) * 3
    history = (width - 1) * dilation if type(width := w.dim(2)) is int else None
    return Fact(x.dtype, (batch, channels if channels == w.dim(0) else None, time)), Fact(
        x.dtype, (batch, channels, history)
    )


@op(types=_causal_conv_type, batch=rows(0, 3))
def causal_conv(
    x: Array, w: Array, bias: Array | None = None, state: Array | None = None, *, dilation: int = 1
) -> tuple[Array, Array]:
    """A depthwise 1-D `conv` that continues from `state`, the samples before `x`. Also gives the next state."""
    history = (w.shape[2] - 1) * dilation
    if state is not None and state.shape != (*x.shape[:2], history):
        raise GraphrtError(f"The state must have shape {(*x.shape[:2], history)}, but has {state.shape}.")
    joined = xp.pad(x, ((0, 0), (0, 0), (history, 0))) if state is None else xp.concatenate([state, x], axis=2)
    y = conv(joined, w, bias, dilations=(dilation,), groups=x.shape[1]) if x.size else x
    return y, joined[:, :, x.shape[2] :]


def transpose_geometry(
    x: Array,
    w: Array,
    size: np.ndarray | None,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    output_padding: Ints,
    groups: int,
    padding: Padding,
    layout: Layout,
) -> tuple[Ints, Ints, list[tuple[int, int]]]:
    """Check `conv_transpose`'s operands. Gives the strides, the dilations, and the padding of the spread-out input."""
    _check_channels(x, w, w.shape[0], groups, layout)
    sizes, kernel, rank = spatial_shape(x, layout), w.shape[2:], x.ndim - 2
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads, extra = per_axis(pads, 2 * rank, "pads", 0), per_axis(output_padding, rank, "output_padding", 0)
    wanted = None if size is None else per_axis(ints(size)[-rank:], rank, "size")
    edges = []
    for axis in range(rank):
        reach = (kernel[axis] - 1) * dilations[axis]
        full = (sizes[axis] - 1) * strides[axis] + reach + 1 + extra[axis]
        before, after = pads[axis], pads[axis + rank]
        if padding != "explicit":
            target = wanted[axis] if wanted else sizes[axis] * strides[axis]
            before, after = split_padding(max(0, full - target), padding)
        if wanted:
            after = full - before - wanted[axis]
        edges.append((reach - before, reach - after + extra[axis]))
    return strides, dilations, edges


def _col2im_type(columns: Fact, size: Fact, kernel: Fact) -> Fact:
    sizes, channels = size.sizes, quotient([columns.dim(1)], kernel.sizes or [None])
    return Fact(columns.dtype, None if sizes is None else (columns.dim(0), channels, *sizes))


@op(types=_col2im_type, batch=rows(0))
def col2im(
    columns: Array, size: Static, kernel: Static, *, strides: Ints = (), pads: Ints = (), dilations: Ints = ()
) -> Array:
    """Add up patches, shaped [batch, channels * kernel elements, windows], into images of `size`."""
    sizes = tuple(ints(size))
    window = place_window(sizes, ints(kernel), strides, pads, dilations)
    batch, area = columns.shape[0], math.prod(window.kernel)
    patches = columns.reshape(batch, columns.shape[1] // area, area, *window.output)
    images = xp.zeros((*patches.shape[:2], *sizes), columns.dtype)
    for index, offset in enumerate(window.offsets()):
        start = np.subtract(offset, [before for before, _ in window.pads])
        end = np.subtract(sizes, start) - np.multiply(np.subtract(window.output, 1), window.strides) - 1
        config = [(int(a), int(b), stride - 1) for a, b, stride in zip(start, end, window.strides, strict=True)]
        images += lax.pad(patches[:, :, index], columns.dtype.type(0), [(0, 0, 0), (0, 0, 0), *config])
    return images


def _check_channels(x: Array, w: Array, expected: int, groups: int, layout: Layout) -> None:
    if x.ndim != w.ndim or x.shape[channel_axis(x.ndim, layout)] != expected or groups < 1 or w.shape[0] % groups:
        raise GraphrtError(
            f"Weights of shape {w.shape} in {groups} group(s) need an input of rank {w.ndim} with {expected} channels, "
            f"but its shape is {x.shape} ({layout})."
        )


def _dimensions(rank: int, layout: Layout) -> Any:
    activations = (0, channel_axis(rank, layout), *spatial_axes(rank, layout))
    return lax.ConvDimensionNumbers(activations, tuple(range(rank)), activations)
