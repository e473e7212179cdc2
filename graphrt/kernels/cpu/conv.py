"""Convolution and its two gradients, each in the form that XLA's CPU back end runs fastest for the shape.

Activations are [batch, *space, channels] and weights [*kernel, in / groups, out]. Winograd's form is used only
in an `inner` layer: see `passes/exposure.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphrt.kernels.base import Array, Ints
from graphrt.kernels.cpu import depthwise, winograd
from graphrt.kernels.cpu.fence import fence
from graphrt.kernels.cpu.xla import product, total
from graphrt.kernels.layers.window import Window, pad_for, place_window, taps

_DIRECT_TERMS = 32  # Up to here an unrolled sum beats a matrix product, which needs its patches copied.
_NARROW = 128  # With so few output channels, copying many patches costs more than XLA's own convolution loses.
_PIECE = 2**20  # Elements of scratch memory at a time, so that they stay in the cache.


def general(x: Array, w: Array, window: Window, groups: int) -> Array:
    """XLA's own convolution."""
    space = tuple(range(1, x.ndim - 1))
    activations, weights = (0, x.ndim - 1, *space), (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
    numbers = lax.ConvDimensionNumbers(activations, weights, activations)
    return lax.conv_general_dilated(
        x, w.astype(x.dtype), window.strides, window.pads, None, window.dilations, numbers, groups
    )


def forward(x: Array, w: Array, window: Window, groups: int, inner: bool = False) -> Array:
    area, channels = math.prod(window.kernel), x.shape[-1]
    if groups == channels > 1:
        return depthwise.convolve(x, w, window)
    if groups == 1 and area == 1:
        return product("...i,io->...o", next(taps(pad_for(x, window, "nhwc"), window, "nhwc")), w.reshape(channels, -1))
    if groups == 1 and area * channels <= _DIRECT_TERMS:
        return _direct(x, w, window)
    if inner and groups == 1 and _suits_winograd(len(x), w.shape, window) and w.dtype == x.dtype:
        padded, tiled = _pad_to_tiles(x, window)
        weights = winograd.transform_weights(w)
        scratch = 4 * max(w.shape[-2:])
        y = _in_pieces(
            lambda piece, _: winograd.convolve(piece, weights), padded, tiled, weights, scratch, winograd.TILE
        )
        return y[:, : window.output[0], : window.output[1]]
    large = len(x) * math.prod(window.output) * area * channels > _PIECE
    if groups == 1 and large and w.shape[-1] <= _NARROW and w.dtype == x.dtype:
        return fence(general(fence(x), w, window, groups))

    def multiply(piece: Array, window: Window) -> Array:
        patches = _patches(piece, window)
        if groups == 1:
            return product("...i,io->...o", patches, w.reshape(area * channels, -1))
        rows = jnp.moveaxis(patches.reshape(-1, area, groups, w.shape[-2]), 2, 0)
        columns = jnp.moveaxis(w.reshape(area * w.shape[-2], groups, -1), 1, 0)
        y = product("gmi,gio->gmo", fence(rows).reshape(groups, -1, columns.shape[1]), columns, batched=True)
        return fence(y.swapaxes(0, 1)).reshape(len(piece), *window.output, -1)

    return _in_pieces(multiply, fence(pad_for(x.astype(w.dtype), window, "nhwc")), window, w, area * channels)


def input_gradient(cotangent: Array, w: Array, window: Window, groups: int, sizes: Ints, inner: bool = False) -> Array:
    """The transpose of `forward` in `x`, whose spatial shape is `sizes`. It is a convolution of stride 1."""
    rank = len(sizes)
    swapped = jnp.moveaxis(w.reshape(*w.shape[:-1], groups, -1), -1, -3).swapaxes(-1, -2)
    swapped = swapped.reshape(*window.kernel, w.shape[-1] // groups, -1)
    if groups == 1 and max(window.strides) > 1 and max(window.dilations) == 1 and max(window.kernel) > 1:
        return _by_phases(cotangent, swapped, window, sizes, inner)
    spread, edges = [], []
    for size, kernel, stride, dilation, (before, _), _, count in zip(sizes, *window, strict=True):
        spread.append((0, 0, stride - 1))
        edges.append(((kernel - 1) * dilation - before, size + before - (count - 1) * stride - 1))
    config = [(0, 0, 0), *((*edge, gaps) for edge, (_, _, gaps) in zip(edges, spread, strict=True)), (0, 0, 0)]
    if max(window.kernel) == 1:  # Multiply first, while there are no zeros in between.
        return lax.pad(
            forward(cotangent, swapped, place_window(window.output, window.kernel), groups), np.float32(0), config
        )
    if max(window.strides) > 1:
        cotangent, edges = lax.pad(cotangent, np.float32(0), config), [(0, 0)] * rank
    plain = Window(window.kernel, (1,) * rank, window.dilations, tuple(edges), (0,) * rank, sizes)
    return forward(cotangent, fence(jnp.flip(swapped, range(rank))), plain, groups, inner)


def weight_gradient(x: Array, cotangent: Array, window: Window, groups: int, inner: bool = False) -> Array:
    """The transpose of `forward` in `w`."""
    area, channels, outputs = math.prod(window.kernel), x.shape[-1], cotangent.shape[-1]
    shape = (*window.kernel, channels // groups, outputs)
    if groups == channels > 1:
        return depthwise.weight_gradient(x, cotangent, window).reshape(shape)
    if inner and groups == 1 and _suits_winograd(len(x), shape, window):
        padded, tiled = _pad_to_tiles(x, window)
        extra = [(0, whole - size) for whole, size in zip(tiled.output, window.output, strict=True)]
        cotangent = fence(jnp.pad(cotangent, [(0, 0), *extra, (0, 0)]))
        scratch = 4 * max(channels, outputs)
        return winograd.restore_weights(_sum_over_pieces(winograd.weight_gradient, padded, cotangent, scratch))

    def multiply(padded: Array, cotangent: Array) -> Array:
        patches = next(taps(padded, window, "nhwc")) if area == 1 else _patches(padded, window)
        if groups == 1:
            return product("mi,mo->io", fence(patches).reshape(-1, area * channels), cotangent.reshape(-1, outputs))
        patches = patches.reshape(-1, area, groups, channels // groups)
        return product("mtgi,mgo->tigo", patches, cotangent.reshape(len(patches), groups, -1))

    padded, scratch = fence(pad_for(x, window, "nhwc")), area * channels if area > 1 else 0
    return _sum_over_pieces(multiply, padded, fence(cotangent), scratch).reshape(shape)


def _direct(x: Array, w: Array, window: Window) -> Array:
    """The plain sum, for a network's first layer. It reads channels first, as images arrive, so they are not moved."""
    padded = fence(pad_for(jnp.moveaxis(x, -1, 1), window, "nchw"))
    weights = w.reshape(-1, *w.shape[-2:]).astype(x.dtype)
    return total(
        tap[:, channel, ..., None] * weights[index, channel]
        for index, tap in enumerate(taps(padded, window, "nchw"))
        for channel in range(x.shape[-1])
    )


def _patches(padded: Array, window: Window) -> Array:
    """[batch, *output, kernel elements * channels]. Elements that are neighbours in memory are copied as one run."""
    rank, channels = len(window.kernel), padded.shape[-1]
    run = window.kernel[-1] if window.dilations[-1] == 1 else 1
    pitches = [math.prod(padded.shape[axis + 1 :]) for axis in range(rank + 1)]
    counts = (len(padded), *window.output, *window.kernel[:-1], window.kernel[-1] // run)
    steps = (pitches[0], *np.multiply(pitches[1:], window.strides), *np.multiply(pitches[1:], window.dilations))
    starts = total(lax.broadcasted_iota(np.int32, counts, axis) * int(step) for axis, step in enumerate(steps))
    numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    runs = lax.gather(
        padded.ravel(), fence(starts.reshape(-1, 1)), numbers, (run * channels,), mode="promise_in_bounds"
    )
    return fence(runs).reshape(len(padded), *window.output, -1)


def _by_phases(cotangent: Array, w: Array, window: Window, sizes: Ints, inner: bool) -> Array:
    """A strided transpose without zeros in between: each position modulo the stride is a set of output channels."""
    rank, strides, channels = len(sizes), window.strides, w.shape[-1]
    kernel = tuple(-(-k // s) for k, s in zip(window.kernel, strides, strict=True))
    w = jnp.pad(w, [*((0, n * s - k) for n, s, k in zip(kernel, strides, window.kernel, strict=True)), (0, 0), (0, 0)])
    w = w.reshape(*np.stack([kernel, strides], 1).ravel(), *w.shape[-2:])
    w = w.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
    w = fence(jnp.flip(w, range(rank))).reshape(*kernel, -1, math.prod(strides) * channels)
    y = forward(cotangent, w, place_window(window.output, kernel, pads=tuple(n - 1 for n in kernel) * 2), 1, inner)
    # The last axis's phases lie next to the channels already.
    y = fence(y).reshape(*y.shape[:-2], y.shape[-2], *strides[:-1], strides[-1] * channels)
    order = [axis for pair in zip(range(1, rank + 1), range(rank + 1, 2 * rank + 1), strict=True) for axis in pair]
    full = [count * stride for count, stride in zip(y.shape[1 : rank + 1], strides, strict=True)]
    y = fence(y.transpose(0, *order)).reshape(len(y), *full, channels)
    crop = [(-before, size + before - n, 0) for size, n, (before, _) in zip(sizes, full, window.pads, strict=True)]
    return lax.pad(y, np.float32(0), [(0, 0, 0), *crop, (0, 0, 0)])


def _suits_winograd(batch: int, shape: Ints, window: Window) -> bool:
    """The transforms pay only with enough channels, and the transformed weights only over enough tiles."""
    if (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return False
    tiles = batch * math.prod(-(-size // winograd.TILE) for size in window.output)
    enough = 16 if math.prod(shape[-2:]) <= 256 * 256 else 128
    return min(shape[-2:]) >= 16 and min(window.output) >= winograd.TILE and tiles >= enough


def _pad_to_tiles(x: Array, window: Window) -> tuple[Array, Window]:
    output = tuple(size + -size % winograd.TILE for size in window.output)
    pads = tuple((a, b + new - old) for (a, b), new, old in zip(window.pads, output, window.output, strict=True))
    tiled = window._replace(pads=pads, output=output)
    return fence(pad_for(x, tiled, "nhwc")), tiled


def _images_per_piece(batch: int, scratch: int, limit: int) -> int:
    return max(n for n in range(1, batch + 1) if batch % n == 0 and (n == 1 or n * scratch <= limit))


def _in_pieces(
    function: Callable[[Array, Window], Array], padded: Array, window: Window, w: Array, scratch: int, multiple: int = 1
) -> Array:
    """Convolve a few images, or a band of rows, at a time. Each output position needs `scratch` elements.

    Each piece reads all of `w`, so it is at least as large. The last band is moved up to end with the image, and
    computes some rows again.
    """
    batch, height, stride = len(padded), window.output[0], window.strides[0]
    scratch *= math.prod(window.output)
    limit = max(_PIECE, w.size)
    images, bands = _images_per_piece(batch, scratch, limit), -(-scratch // limit)
    if batch * scratch <= limit:
        return function(padded, window)
    rows = -(-height // (bands * multiple)) * multiple
    band = window._replace(output=(rows, *window.output[1:]))
    shape = (images, (rows - 1) * stride + (window.kernel[0] - 1) * window.dilations[0] + 1, *padded.shape[2:])
    starts = [(n, min(row, height - rows)) for n in range(0, batch, images) for row in range(0, height, rows)]
    origin = (np.int32(0),) * (padded.ndim - 2)

    def step(y: Array, start: Any) -> tuple[Array, None]:
        piece = fence(lax.dynamic_slice(padded, (start[0], start[1] * stride, *origin), shape))
        return lax.dynamic_update_slice(y, function(piece, band), (start[0], start[1], *origin)), None

    result = jax.eval_shape(lambda: function(jnp.zeros(shape, padded.dtype), band))
    return lax.scan(step, jnp.zeros((batch, height, *result.shape[2:]), result.dtype), np.array(starts, np.int32))[0]


def _sum_over_pieces(function: Callable[[Array, Array], Array], padded: Array, cotangent: Array, scratch: int) -> Array:
    """Add up a weight gradient over a few images at a time."""
    result = jax.eval_shape(function, padded, cotangent)
    limit = 2 * max(_PIECE, math.prod(result.shape))
    images = _images_per_piece(len(padded), scratch * math.prod(cotangent.shape[1:-1]), limit)
    if images == len(padded):
        return function(padded, cotangent)
    pieces = tuple(array.reshape(-1, images, *array.shape[1:]) for array in (padded, cotangent))
    zeros = jnp.zeros_like(result)
    return lax.scan(lambda gradient, piece: (gradient + function(*map(fence, piece)), None), zeros, pieces)[0]
