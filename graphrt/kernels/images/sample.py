"""Reading an image at computed positions: grid sampling and deformable convolution."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact, open_dims
from graphrt.ir.lanes import rows
from graphrt.kernels.arrays import at, vmap, xp
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.images.resize import Mode, cubic_weight
from graphrt.kernels.layers.conv import conv_type, conv_window
from graphrt.kernels.layers.window import per_channel
from graphrt.kernels.operands import ints, widened
from graphrt.kernels.table import op

Outside: TypeAlias = Literal["zeros", "border", "reflection"]
_Taps: TypeAlias = list[tuple[Array, Array]]  # Along one axis: the index and the weight of each neighbour.


def _grid_sample_type(x: Fact, grid: Fact) -> Fact:
    return Fact(x.dtype, open_dims(x.shape) if grid.shape is None else (grid.shape[0], x.dim(1), *grid.shape[1:-1]))


@op(types=_grid_sample_type, batch=rows(0, 1))
def grid_sample(
    x: Array, grid: Array, *, mode: Mode = "linear", padding: Outside = "zeros", align_corners: bool = False
) -> Array:
    """Read `x` at `grid`, shaped [batch, *output, axes]. Coordinates go from -1 to 1, and list the last axis first."""
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2 or grid.shape[0] != x.shape[0]:
        raise GraphrtError(f"A grid of shape {grid.shape} does not fit an input of shape {x.shape}.")
    points = widened(grid).reshape(grid.shape[0], math.prod(grid.shape[1:-1]), grid.shape[-1])
    neighbours = []
    for axis, size in enumerate(x.shape[2:]):
        unit = points[..., -1 - axis] + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if padding == "reflection":
            place = _reflect(place, size, align_corners)
        neighbours.append([_confine(*tap, size, padding, align_corners) for tap in _neighbours(place, mode)])
    y = vmap(_interpolate)(widened(x), neighbours)
    return y.swapaxes(1, 2).reshape(*x.shape[:2], *grid.shape[1:-1]).astype(x.dtype)


def _affine_grid_type(theta: Fact, size: Fact) -> Fact:
    sizes = size.sizes
    return Fact(theta.dtype, None if sizes is None else (theta.dim(0), *sizes[2:], theta.dim(1)))


@op(types=_affine_grid_type)
def affine_grid(theta: Array, size: Static, *, align_corners: bool = False) -> Array:
    """The grid for `grid_sample` that applies the matrices `theta` to an image of shape `size`."""
    sizes = ints(size)[2:]
    lines = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in sizes]
    wide = widened(theta)
    coordinates = xp.meshgrid(*(line.astype(wide.dtype) for line in lines), indexing="ij")
    points = xp.stack([*coordinates[::-1], xp.ones(sizes, wide.dtype)], axis=-1)
    return xp.einsum("...k,bjk->b...j", points, wide).astype(theta.dtype)


def _deform_conv_type(x: Fact, w: Fact, offset: Fact, bias: Fact | None, *, offset_groups: int, **attrs: Any) -> Fact:
    return conv_type(x, w, bias, layout="nchw", padding="explicit", **attrs)


@op(types=_deform_conv_type, batch=rows(0, 2, 4))
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    offset_groups: int = 1,
) -> Array:
    """A `conv` whose every tap is moved by `offset` and weighted by `mask`.

    `offset` is [batch, offset_groups * kernel elements * axes, *output], and `mask` the same without the axes.
    """
    window = conv_window(x, w, strides, pads, dilations, groups, "explicit", "nchw")
    (batch, channels, *sizes), area, cells = x.shape, math.prod(window.kernel), math.prod(window.output)
    moves = widened(offset).reshape(batch * offset_groups, area, len(sizes), cells)
    within, corners = np.array(list(window.offsets())), np.indices(window.output).reshape(len(sizes), cells)
    neighbours = []
    for axis, size in enumerate(sizes):
        regular = within[:, axis, None] + corners[axis] * window.strides[axis] - window.pads[axis][0]
        place = (moves[:, :, axis] + regular.astype(moves.dtype)).reshape(len(moves), area * cells)
        neighbours.append([_confine(*tap, size, "zeros") for tap in _neighbours(place, "linear")])
    images = widened(x).reshape(len(moves), channels // offset_groups, *sizes)
    patches = vmap(_interpolate)(images, neighbours)
    if mask is not None:
        patches = patches * widened(mask).reshape(len(moves), area * cells, 1)
    columns = patches.swapaxes(1, 2).reshape(batch, groups, w.shape[1] * area, cells)
    y = widened(w).reshape(groups, w.shape[0] // groups, -1) @ columns
    y = y.reshape(batch, w.shape[0], *window.output).astype(x.dtype)
    return y if bias is None else y + per_channel(bias, y.ndim, "nchw")


def _neighbours(place: Array, mode: Mode) -> _Taps:
    if mode == "nearest":
        return [(xp.round(place), xp.ones_like(place))]
    low = xp.floor(place)
    past = place - low
    if mode == "linear":
        return [(low, 1 - past), (low + 1, past)]
    return [
        (low + shift, cubic_weight(past - shift if shift <= 0 else shift - past, shift in (0, 1)))
        for shift in range(-1, 3)
    ]


def _reflect(place: Array, size: int, align_corners: bool) -> Array:
    """Fold positions into the image, mirroring at the outer pixels' centres or at their edges."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    phase = (place - low) % max(2 * span, 1)
    inside = (place >= low) & (place <= low + span)
    return xp.where(inside, place, low + xp.minimum(phase, 2 * span - phase) * (span > 0))


def _confine(
    index: Array, weight: Array, size: int, padding: Outside, align_corners: bool = False
) -> tuple[Array, Array]:
    if padding == "zeros":
        weight = xp.where((index >= 0) & (index < size), weight, 0)
    elif padding == "reflection":
        index = _reflect(index, size, align_corners)
    return xp.astype(xp.clip(index, 0, size - 1), np.int32), weight


def _interpolate(image: Array, neighbours: Sequence[_Taps]) -> Array:
    """Blend the pixels of `image`, shaped [channels, *spatial], into [points, channels]."""
    pixels = xp.moveaxis(image, 0, -1)
    terms = []
    for corner in itertools.product(*neighbours):
        indices, weights = zip(*corner, strict=True)
        terms.append(at(pixels)[indices].get(mode="clip") * xp.expand_dims(math.prod(weights), 1))
    return sum(terms[1:], terms[0])
