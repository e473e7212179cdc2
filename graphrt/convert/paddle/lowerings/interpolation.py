"""Resizing images.

Most of it is the `resize` op. What depends on Paddle's very roundings, or has other weights, is written out here.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.lowerings.layouts import DataFormat, layout_of, spatial_dims
from graphrt.convert.paddle.registry import Ints, lowers
from graphrt.errors import GraphrtError
from graphrt.ir import is_inexact

_METHODS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")

_Taps = list[tuple[Var, Var]]
"""For the outputs along an axis: indices to read, each with its weights."""


class _Axis(NamedTuple):
    axis: int
    old: Var
    new: Var
    ratio: Var  # Of the distances between inputs and between outputs.


@lowers(
    " ".join(f"{method}_interp" for method in _METHODS) + " interp_antialias",
    *(f"{method}_interp{version}(X, OutSize, SizeTensor, Scale)" for method in _METHODS for version in ("", "_v2")),
    renames={"data_layout": "data_format"},
)
def interpolate(
    s: BlockBuilder,
    x: Var,
    out_size: Ints | None = None,
    size_tensor: Ints | None = None,
    scale_tensor: Var | None = None,
    *,
    interp_method: Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"],
    data_format: DataFormat = "NCHW",
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    scale: Sequence[float] | float = (),
    align_corners: bool = True,
    align_mode: Literal[0, 1] = 1,
) -> Var:
    rank, old = s.rank(x) - 2, spatial_dims(s, x, data_format)
    listed = [scale] if isinstance(scale, float) else list(scale)
    sizes, scales = size_tensor or out_size, None
    is_listed = sizes is None and scale_tensor is None and min(listed, default=0) > 0
    is_double = is_listed and listed != np.array(listed, np.float32).tolist()  # To Paddle 3, 100 * 0.29 is 28.
    real = "float64" if is_double else "float32"
    if is_listed:
        scales = s.constant(np.broadcast_to(listed, rank), real)
    elif sizes is None and scale_tensor is not None:
        scales = s.op("expand", scale_tensor, [rank])
    elif sizes is None:
        sizes = s.vector([out_d, out_h, out_w][-rank:])
    if scales is not None and isinstance(scale, float):  # The first version uses its one scale only to get the sizes.
        sizes, scales = _scaled(s, old, scales, real), None

    mode = {"nearest": "nearest", "bicubic": "cubic"}.get(interp_method, "linear")
    is_centred = not align_corners and (mode == "cubic" or (mode == "linear" and align_mode == 0))
    antialias, truncates = s.node.type == "interp_antialias", mode != "nearest" and not is_inexact(s.dtype(x))
    if truncates and (antialias or mode == "cubic" or (interp_method == "linear" and not s.is_legacy)):
        raise GraphrtError(f"It resizes {s.dtype(x)} numbers, which is not supported. Cast them to floats first.")
    if not (antialias or truncates or is_double):
        return s.op(
            "resize",
            *(x, scales, sizes),
            axes=range(2, 2 + rank),
            mode=mode,
            coordinates="align_corners" if align_corners else "pytorch_half_pixel" if is_centred else "asymmetric",
            nearest="round_prefer_ceil" if align_corners else "floor",
            by_ratio=True,
            layout=layout_of(data_format),
        )

    new = sizes or _scaled(s, old, str(scales), real)
    ratios = _ratios(s, old, new, scales, align_corners, antialias)
    ratios = s.cast(ratios, "float64" if s.dtype(x) == "float64" and mode != "nearest" else "float32")
    parts = [s.ops("unstack", vector, outputs=rank) for vector in (old, new, ratios)]
    axes = list(map(_Axis, itertools.count(2 if layout_of(data_format) == "nchw" else 1), *parts))
    if mode == "nearest":
        for axis in axes:
            places = s.math("add", _places(s, axis, is_centred=False), 0.5 * align_corners)
            x = s.op("gather", x, _index(s, places, axis), axis=axis.axis)
        return x
    y = s.op("cast_like", x, ratios)
    if truncates:
        if interp_method == "bilinear" and not s.is_legacy and is_centred:  # Paddle 3 places the rows in float64.
            axes[0] = axes[0]._replace(ratio=s.cast(axes[0].ratio, "float64"))
        y = _sum_of_corners(s, y, axes, [_taps(s, y, axis, mode, is_centred, s.rank(x)) for axis in axes])
    else:
        for axis in reversed(axes):
            if antialias:
                y = _filtered(s, y, axis, mode)
            else:
                y = _sum_of_corners(s, y, [axis], [_taps(s, y, axis, mode, is_centred, s.rank(x))])
    return s.op("cast_like", y, x)


def _scaled(s: BlockBuilder, sizes: Var, scales: Var, real: str) -> Var:
    return s.cast(s.op("mul", s.cast(sizes, real), scales), "int64")


def _ratios(s: BlockBuilder, old: Var, new: Var, scales: Var | None, align_corners: bool, antialias: bool) -> Var:
    """An axis of one output has the ratio 0, unless it is antialiased. An image that keeps its size is copied."""
    if scales is None or align_corners:
        spans = (s.cast(s.math("sub", sizes, int(align_corners)), "float64") for sizes in (old, new))
        ratios = s.op("div", *spans)
    else:
        ratios = s.op("reciprocal", s.cast(scales, "float64"))
    if align_corners or not antialias:
        ratios = s.op("where", s.math("greater", new, 1), ratios, 0.0)
    return s.op("where", s.op("reduce_all", s.op("equal", old, new)), 1.0, ratios)


def _places(s: BlockBuilder, axis: _Axis, is_centred: bool) -> Var:
    """Where each output lies in the input."""
    steps = s.math("add", s.op("cast_like", count_to(s, axis.new), axis.ratio), 0.5 * is_centred)
    return s.math("sub", s.rounded("mul", steps, axis.ratio), 0.5 * is_centred)


def _index(s: BlockBuilder, places: Var, axis: _Axis) -> Var:
    return s.op("clip", s.cast(places, "int64"), 0, s.math("sub", axis.old, 1))


def _taps(s: BlockBuilder, x: Var, axis: _Axis, mode: str, is_centred: bool, rank: int) -> _Taps:
    places = s.op("cast_like", _places(s, axis, is_centred), x)
    if mode == "linear":
        places = s.math("maximum", places, 0)
    low = s.op("floor", places)
    past = s.reshape(s.op("sub", places, low), -1, [1] * (rank - 1 - axis.axis))
    if mode == "linear":
        weights = {0: s.math("sub", 1, past), 1: past}
    else:
        weights = {step: _cubic(s, s.op("abs", s.math("sub", past, step)), -0.75) for step in range(-1, 3)}
    return [(_index(s, s.math("add", low, step), axis), weight) for step, weight in weights.items()]


def _cubic(s: BlockBuilder, distance: Var, a: float) -> Var:
    """Keys' filter, as the products of its roots."""
    to_one, to_two = s.math("sub", distance, 1), s.math("minimum", s.math("sub", distance, 2), 0)
    near = s.math("sub", s.op("mul", s.op("affine", distance, scale=a + 2, shift=-1), distance), 1)
    far = s.math("mul", s.op("mul", to_two, to_two), a)
    return s.op("mul", to_one, s.op("where", s.math("less", distance, 1), near, far))


def _sum_of_corners(s: BlockBuilder, x: Var, axes: Sequence[_Axis], taps: Sequence[_Taps]) -> Var:
    """In Paddle's order. Its integers are truncated, so the last bit decides whether an even 255 becomes 254."""
    corners = list(itertools.product(*taps))
    if len(axes) == 2:
        corners[1:3] = corners[2], corners[1]
    terms = []
    for corner in corners:
        term = x
        for axis, (indices, _) in zip(axes, corner, strict=True):
            term = s.op("gather", term, indices, axis=axis.axis)
        for _, weights in corner:
            term = s.rounded("mul", term, weights)
        terms.append(term)
    return functools.reduce(functools.partial(s.op, "add"), terms)


def _filtered(s: BlockBuilder, x: Var, axis: _Axis, mode: str) -> Var:
    """Antialiasing widens the filter by the ratio, and weighs only the pixels that exist."""
    pixels = s.reshape(s.op("cast_like", count_to(s, axis.old), x), -1, 1)
    gaps = s.op("abs", s.op("sub", pixels, _places(s, axis, is_centred=True)))
    distance = s.op("div", gaps, s.math("maximum", axis.ratio, 1))
    weights = _cubic(s, distance, -0.5) if mode == "cubic" else s.op("relu", s.math("sub", 1, distance))
    totals = s.op("reduce_sum", weights, [0])
    weights = s.op("div", weights, s.op("where", s.math("equal", totals, 0), s.like(1, x), totals))
    mixed = s.op("matmul", s.op("move_axis", x, source=axis.axis, destination=-1), weights)
    return s.op("move_axis", mixed, source=-1, destination=axis.axis)
