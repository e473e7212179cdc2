"""Depthwise convolution of [batch, *space, channels] with weights [*kernel, 1, out], as vectorised loops."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphrt.kernels.base import Array
from graphrt.kernels.cpu.fence import fence
from graphrt.kernels.cpu.xla import MAX_TERMS, total
from graphrt.kernels.layers.window import Window, pad_for, taps

_ROWS = 16


def convolve(x: Array, w: Array, window: Window) -> Array:
    """A sum of shifted slices, each times one weight per channel. XLA's own takes 50 times as long."""
    padded, weights = _padded(x, w.shape[-1], window), w.reshape(-1, w.shape[-1]).astype(x.dtype)
    if len(weights) <= MAX_TERMS:
        return total(tap * weights[index] for index, tap in enumerate(taps(padded, window, "nhwc")))
    # A large kernel goes row by row, or, where it is a single row, tap by tap.
    row = window._replace(kernel=(1, *window.kernel[1:]))
    height = (window.output[0] - 1) * window.strides[0] + 1

    def add_row(y: Array, step: tuple[Any, Array]) -> tuple[Array, None]:
        part = lax.dynamic_slice_in_dim(padded, step[0] * window.dilations[0], height, axis=1)
        return total([y, *(tap * step[1][index] for index, tap in enumerate(taps(part, row, "nhwc")))]), None

    steps = np.arange(window.kernel[0], dtype=np.int32), weights.reshape(window.kernel[0], -1, w.shape[-1])
    return lax.scan(add_row, jnp.zeros((len(x), *window.output, w.shape[-1]), x.dtype), steps)[0]


def weight_gradient(x: Array, cotangent: Array, window: Window) -> Array:
    """[kernel elements, channels]. XLA vectorises no reduction over pixels, so groups of rows are added up first."""
    padded, (batch, *_, width, channels) = _padded(x, cotangent.shape[-1], window), cotangent.shape
    pitches = np.array([math.prod(padded.shape[axis + 1 : -1]) for axis in range(x.ndim - 1)])  # In pixels.
    rows = np.indices((batch, *window.output[:-1])).reshape(x.ndim - 2, -1).T @ (pitches * (1, *window.strides))[:-1]
    group = max(n for n in range(1, _ROWS + 1) if len(rows) % n == 0)
    starts = (rows.reshape(-1, group, 1) + np.array(list(window.offsets())) @ pitches[1:]).astype(np.int32)
    pixels, stride = padded.reshape(-1, channels), window.strides[-1]
    numbers = lax.GatherDimensionNumbers(offset_dims=(2, 3), collapsed_slice_dims=(), start_index_map=(0,))

    def shifted(row: int) -> Array:
        """[groups, kernel elements, width, channels]: what each weight meets along this row of every group."""
        size = ((width - 1) * stride + 1, channels)
        return lax.gather(pixels, starts[:, row, :, None], numbers, size, mode="promise_in_bounds")[:, :, ::stride]

    cotangent = fence(cotangent).reshape(-1, group, 1, width, channels)
    return fence(total(shifted(row) * cotangent[:, row] for row in range(group))).sum((0, 2))


def _padded(x: Array, outputs: int, window: Window) -> Array:
    if outputs > x.shape[-1]:
        x = jnp.repeat(x, outputs // x.shape[-1], axis=-1)
    return fence(pad_for(x, window, "nhwc"))
