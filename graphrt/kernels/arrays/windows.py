"""The convolution and the window reduction of jax.lax, on NumPy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphrt.kernels.arrays.basics import along, astype, framed, wide

__all__ = ["ConvDimensionNumbers", "conv_general_dilated", "reduce_window"]

Ints = Sequence[int]
Pads = Sequence[tuple[int, int]]

_PATCH_ELEMENTS = 1 << 19  # Patches are gathered about this many elements at a time, so that they stay in cache.


class ConvDimensionNumbers(NamedTuple):
    lhs_spec: Ints
    rhs_spec: Ints
    out_spec: Ints


def conv_general_dilated(
    x: np.ndarray,
    w: np.ndarray,
    strides: Ints,
    pads: Pads,
    spread: Ints | None,
    dilations: Ints,
    dimensions: ConvDimensionNumbers,
    groups: int,
) -> np.ndarray:
    """`spread` dilates the input, as a transposed convolution does. The strides are then 1."""
    if x.dtype != w.dtype:
        raise TypeError(f"The input is {x.dtype} and the weights are {w.dtype}, but they must have one dtype.")
    images, filters = wide(x).transpose(dimensions.lhs_spec), wide(w).transpose(dimensions.rhs_spec)
    (batch, _, *sizes), (channels, depth, *kernel) = images.shape, filters.shape
    filters = filters.reshape(groups, channels // groups, depth, *kernel)
    if spread is not None and any(step != 1 for step in spread):
        y = _scattered(images.reshape(batch, groups, depth, *sizes), filters, pads, spread, dilations)
    else:
        padded = framed(images, 0, [(0, 0), (0, 0), *pads])
        y = _gathered(
            _patches(padded.reshape(batch, groups, depth, *padded.shape[2:]), kernel, strides, dilations), filters
        )
    order = [dimensions.out_spec.index(axis) for axis in range(x.ndim)]
    return astype(y.reshape(batch, channels, *y.shape[3:]).transpose(order), x.dtype)


def _count(size: int, kernel: int, stride: int, dilation: int) -> int:
    """How many windows fit."""
    return max((size - (kernel - 1) * dilation - 1) // stride + 1, 0)


def _patches(x: np.ndarray, kernel: Ints, strides: Ints, dilations: Ints) -> np.ndarray:
    """A view of [batch, groups, depth, *sizes] as [batch, groups, depth, *kernel, *output]."""
    output = itertools.starmap(_count, zip(x.shape[3:], kernel, strides, dilations, strict=True))
    steps = [step * n for factors in (dilations, strides) for step, n in zip(x.strides[3:], factors, strict=True)]
    return as_strided(x, (*x.shape[:3], *kernel, *output), (*x.strides[:3], *steps), writeable=False)


def _gathered(patches: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Multiply the filters by the patches: some whole groups at a time, or else some rows of one group's output."""
    batch, (groups, channels), output = len(patches), filters.shape[:2], patches.shape[filters.ndim :]
    terms, row = math.prod(filters.shape[2:]), math.prod(output[1:])
    matrices = filters.reshape(groups, channels, terms)
    y = np.empty((batch, groups, channels, output[0] * row), filters.dtype)
    rows = max(_PATCH_ELEMENTS // max(terms * row, 1), 256 // max(row, 1), 1)
    together = max(rows // max(output[0], 1), 1)
    for sample, first, top in itertools.product(range(batch), range(0, groups, together), range(0, output[0], rows)):
        chosen = slice(first, first + together)
        part = patches[sample, chosen][along(-len(output), slice(top, top + rows))]
        target = y[sample, chosen, :, top * row : (top + rows) * row]
        np.matmul(matrices[chosen], part.reshape(len(part), terms, target.shape[2]), out=target)
    return y.reshape(batch, groups, channels, *output)


def _scattered(x: np.ndarray, filters: np.ndarray, pads: Pads, spread: Ints, dilations: Ints) -> np.ndarray:
    """Add each tap's product to the outputs that it reaches, so the zeros between the inputs are never multiplied."""
    (batch, groups, depth, *sizes), (_, channels, _, *kernel) = x.shape, filters.shape
    reaches = [(k - 1) * dilation for k, dilation in zip(kernel, dilations, strict=True)]
    spans = [max((size - 1) * step + 1, 0) for size, step in zip(sizes, spread, strict=True)]
    y = np.zeros((batch, groups, channels, *map(sum, zip(spans, reaches, strict=True))), x.dtype)
    columns = np.ascontiguousarray(x).reshape(batch, groups, depth, math.prod(sizes))
    whole: list[Any] = [slice(None)] * 3
    for tap in itertools.product(*map(range, kernel)):
        starts = [reach - k * dilation for reach, k, dilation in zip(reaches, tap, dilations, strict=True)]
        reached = [slice(start, start + span, step) for start, span, step in zip(starts, spans, spread, strict=True)]
        y[(*whole, *reached)] += (np.ascontiguousarray(filters[(*whole, *tap)]) @ columns).reshape(*y.shape[:3], *sizes)
    edges = [(before - reach, after - reach) for (before, after), reach in zip(pads, reaches, strict=True)]
    return framed(y, 0, [(0, 0)] * 3 + edges)


def reduce_window(
    x: np.ndarray,
    identity: Any,
    combine: np.ufunc,
    kernel: Ints,
    strides: Ints,
    pads: Pads,
    *,
    window_dilation: Ints | None = None,
) -> np.ndarray:
    """One axis after another, which a sum and a maximum both allow."""
    y = wide(framed(x, identity, pads))
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, window_dilation or [1] * x.ndim, strict=True)):
        count = _count(y.shape[axis], size, stride, dilation)
        if count == 1 and size > 1:
            y = combine.reduce(y[along(axis, slice(0, size * dilation, dilation))], axis, y.dtype, keepdims=True)
            continue
        taps = [y[along(axis, slice(k * dilation, k * dilation + count * stride, stride))] for k in range(size)]
        y = combine(taps[0], taps[1]) if size > 1 else taps[0]
        for tap in taps[2:]:
            combine(y, tap, out=y)
    return astype(y, x.dtype)
