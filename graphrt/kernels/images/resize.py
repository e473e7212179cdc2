"""Resizing by interpolation. Positions and weights are worked out on the host, one axis at a time."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import is_inexact, is_integer
from graphrt.ir.facts import Fact, Shape
from graphrt.ir.lanes import Lane, apart
from graphrt.ir.sizes import Size, derived
from graphrt.kernels.arrays import lax, xp
from graphrt.kernels.base import Array, Ints, Layout, Static
from graphrt.kernels.operands import axis_of, ints, widened
from graphrt.kernels.table import op

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Nearest: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "floor_up_ceil_down"]
Aspect: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]

TIE = 1e-6  # As in onnxruntime, a position this close to halfway is a tie that float32 has missed.
_MAX_GATHERS = 4  # With more source elements per output, one dense matrix product is cheaper.


class _Axis(NamedTuple):
    old: int
    new: int
    scale: np.floating  # Not always new / old: a scale that was given is kept, though the size is rounded down.


class Stage(NamedTuple):
    axis: int
    indices: np.ndarray  # Each output's sources, which may lie beyond the edges: [outputs], or [outputs, taps].
    weights: np.ndarray | None
    places: np.ndarray


def _channels_first(rank: int, layout: Layout) -> list[int]:
    return list(range(rank)) if layout == "nchw" else [0, rank - 1, *range(1, rank - 1)]


def _scaled(n: Size, scale: float) -> Size:
    if type(n) is int:
        return int(np.float32(n) * np.float32(scale))
    return n if scale == 1 else derived("scaled", n, scale)


def _resize_type(x: Fact, scales: Fact | None, sizes: Fact | None, *, axes: Any, layout: Any, **attrs: Any) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    rank, dims = len(x.shape), list(x.shape)
    order = _channels_first(rank, layout)
    chosen = order if axes is None else [order[axis] for axis in axes]
    new: Shape = None
    if sizes is not None and sizes.count != 0:
        new = sizes.sizes if attrs["aspect"] == "stretch" else None
    elif scales is not None and scales.numbers:
        new = [_scaled(x.shape[axis], scale) for axis, scale in zip(chosen, scales.numbers, strict=True)]
    for axis, n in zip(chosen, new or (None,) * len(chosen), strict=True):
        dims[axis] = n
    return Fact(x.dtype, tuple(dims))


def _copies(*, mode: Mode, coordinates: Coordinates) -> bool:
    return mode == "nearest" and coordinates != "tf_crop_and_resize"


def _resize_lanes(x: Fact, scales: Fact | None, sizes: Fact | None, *, axes: Any, layout: Layout, **attrs: Any) -> Any:
    order = _channels_first(len(x.shape), layout)
    chosen = order if axes is None else [order[axis] for axis in axes]
    if attrs["coordinates"] != "tf_crop_and_resize" and attrs["aspect"] == "stretch":
        for index, axis in enumerate(chosen):
            if sizes is not None and sizes.count != 0:
                if sizes.elements[index] == x.shape[axis]:
                    yield Lane({0: axis}, axis, restates=(2, index))
            elif scales is not None and scales.elements[index] == 1:
                yield Lane({0: axis}, axis)
    yield from apart(x, chosen)


@op(moves="x", only_if=_copies, pools=True, continuous=True, spatial=True, types=_resize_type, batch=_resize_lanes)
def resize(
    x: Array,
    scales: Static | None = None,
    sizes: Static | None = None,
    roi: Static | None = None,
    *,
    axes: Ints | None = None,
    mode: Mode = "nearest",
    coordinates: Coordinates = "half_pixel",
    nearest: Nearest = "round_prefer_floor",
    aspect: Aspect = "stretch",
    antialias: bool = False,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation: float = 0.0,
    by_ratio: bool = False,
    layout: Layout = "nchw",
) -> Array:
    """Resize `axes` (by default all) to `sizes`, or else by `scales`. The attributes mean what they do in ONNX.

    `axes`, `scales`, `sizes` and `roi` are in channels-first order whatever the layout of `x`. With `by_ratio`,
    positions are multiplied by old / new, as in Paddle, rather than divided by the scale: float32 rounds them apart.
    """
    sampling = coordinates, nearest, aspect, antialias, cubic_a, exclude_outside, by_ratio, layout
    if not (found := stages(x.shape, x.dtype, scales, sizes, roi, axes, mode, *sampling)):
        return x
    y = x if mode == "nearest" else widened(x) if is_inexact(x.dtype) else x.astype(np.float32)
    outside = np.zeros((1,) * x.ndim, bool)
    for axis, indices, weights, places in found:
        if not len(indices):
            y = lax.slice_in_dim(y, 0, 0, axis=axis)
            continue
        y = _pick(y, axis, indices) if weights is None else _blend(y, axis, indices, weights)
        if coordinates == "tf_crop_and_resize":
            outside = outside | _on_axis((places < 0) | (places > x.shape[axis] - 1), axis, x.ndim)
    if outside.any():
        y = xp.where(outside, np.array(extrapolation).astype(y.dtype), y)
    if y.dtype != x.dtype and is_integer(x.dtype):
        y = xp.round(y)
    return xp.astype(y, x.dtype)


def stages(
    shape: Ints,
    dtype: Any,
    scales: np.ndarray | None,
    sizes: np.ndarray | None,
    roi: np.ndarray | None,
    axes: Ints | None,
    mode: Mode,
    coordinates: Coordinates,
    nearest: Nearest,
    aspect: Aspect,
    antialias: bool,
    cubic_a: float,
    exclude_outside: bool,
    by_ratio: bool,
    layout: Layout,
) -> list[Stage]:
    """What `resize` does to each axis that changes, in turn."""
    rank = len(shape)
    order = _channels_first(rank, layout)
    chosen = order if axes is None else [order[axis_of(axis, rank)] for axis in axes]
    real = np.float64 if dtype == np.float64 and mode != "nearest" else np.float32
    plans = _plan([shape[axis] for axis in chosen], scales, sizes, aspect, real)
    cropping = coordinates == "tf_crop_and_resize"
    if not cropping and all(plan.old == plan.new for plan in plans):
        return []  # Even for a scale a little over 1, as in onnxruntime, Paddle and PyTorch.
    spans: Any = [(0, 1)] * len(chosen)
    if cropping and roi is not None and roi.size:
        spans = roi.astype(real).reshape(2, -1).T
    found = []
    # The last axis is the dearest to gather along, so it goes first, while an enlarged tensor is still small.
    for axis, plan, span in sorted(zip(chosen, plans, spans, strict=True), key=lambda item: -item[0]):
        if plan.new == 0:
            found.append(Stage(axis, np.zeros(0, np.int32), None, np.zeros(0)))
        elif plan.old != plan.new or plan.scale != 1 or tuple(span) != (0, 1):
            places = _positions(plan, coordinates, span, by_ratio, from_sizes=sizes is not None and sizes.size > 0)
            if mode == "nearest":
                found.append(Stage(axis, _round(places, nearest, plan.scale, 0 if by_ratio else TIE), None, places))
            else:
                width = min(float(plan.scale), 1.0) if antialias else 1.0
                found.append(Stage(axis, *_filter(places, plan.old, mode, width, cubic_a, exclude_outside), places))
    return found


def cubic_weight(distance: Any, near: bool, a: float = -0.75) -> Any:
    """Keys' cubic filter, for a distance up to 1 if `near`, else for one from 1 to 2."""
    if near:
        return ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return a * (((distance - 5) * distance + 8) * distance - 4)


def _plan(
    old: list[int], scales: np.ndarray | None, sizes: np.ndarray | None, aspect: Aspect, real: type
) -> list[_Axis]:
    by_size = sizes is not None and sizes.size > 0
    given = sizes if by_size else scales
    if given is None or given.size != len(old) or not np.all(given >= 0 if by_size else given > 0):
        found = None if given is None else given.tolist()
        raise GraphrtError(f"Resizing needs {len(old)} positive scales or sizes, but got {found}.")
    if not by_size:
        factors = given.reshape(-1).astype(np.float32)
        return [_Axis(n, int(np.float32(n) * scale), real(scale)) for n, scale in zip(old, factors, strict=True)]
    plans = [_Axis(n, m, real(m) / real(n) if n else real(1)) for n, m in zip(old, ints(given), strict=True)]
    if aspect == "stretch":
        return plans
    scale = (min if aspect == "not_larger" else max)(plan.scale for plan in plans)
    return [_Axis(n, int(scale * n + 0.5), scale) for n in old]


def _positions(axis: _Axis, coordinates: Coordinates, span: tuple, by_ratio: bool, from_sizes: bool) -> np.ndarray:
    """Where each output element lies in the input."""
    old, new, scale = axis
    real = type(scale)
    index = np.arange(new, dtype=real)
    if coordinates == "tf_crop_and_resize":
        start, end = map(real, span)
        steps = index * (end - start) * (old - 1) / (new - 1) if new > 1 else index + (end - start) * (old - 1) / 2
        return start * (old - 1) + steps
    if new == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
        return index - 0.5 if by_ratio and coordinates != "align_corners" else index  # Paddle's ratio is then 0.
    if coordinates == "align_corners":
        return index * (real(old - 1) / real(new - 1)) if by_ratio else index * (old - 1) / (new - 1)
    if coordinates != "asymmetric":
        index = index + 0.5
    places = index * (real(old) / real(new) if from_sizes else 1 / scale) if by_ratio else index / scale
    if coordinates == "half_pixel_symmetric":
        offset = real(old / 2) * (1 - real(new) / (scale * real(old)))
        return (offset + index.astype(np.float64) / scale - 0.5).astype(real)
    return places if coordinates in ("asymmetric", "tf_half_pixel_for_nn") else places - 0.5


def _round(places: np.ndarray, nearest: Nearest, scale: np.floating, tie: float) -> np.ndarray:
    if nearest == "floor_up_ceil_down":
        nearest = "floor" if scale >= 1 else "ceil"
    shift = {"round_prefer_floor": -0.5 - tie, "round_prefer_ceil": 0.5 + tie}.get(nearest, 0)
    direction = np.ceil if nearest in ("round_prefer_floor", "ceil") else np.floor
    return direction(places.astype(np.float64) + shift).astype(np.int32)


def _filter(
    places: np.ndarray, size: int, mode: Mode, width: float, cubic_a: float, exclude_outside: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The source indices and weights of each output, shaped [outputs, taps]. Indices may lie beyond the edges."""
    reach = int(np.ceil((1 if mode == "linear" else 2) / width))
    indices = np.floor(places).astype(np.int32)[:, None] + np.arange(1 - reach, reach + 1, dtype=np.int32)
    distance = np.abs(indices - places.astype(np.float64)[:, None]) * width
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select(
            [distance <= 1, distance < 2], [cubic_weight(distance, near, cubic_a) for near in (True, False)]
        )
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < size))
    totals = weights.sum(1, keepdims=True)
    return indices, weights / np.where(totals == 0, 1, totals)


def _pick(x: Array, axis: int, indices: np.ndarray) -> Array:
    """Take `indices` along `axis`, clamped to the edges, by a broadcast where each element is just repeated."""
    size = x.shape[axis]
    indices = np.clip(indices, 0, size - 1)
    factor = len(indices) // size
    if factor and np.array_equal(indices, np.arange(size).repeat(factor)):
        return xp.repeat(x, factor, axis)
    return xp.take(x, indices, axis, mode="clip")


def _blend(x: Array, axis: int, indices: np.ndarray, weights: np.ndarray) -> Array:
    size, (count, width) = x.shape[axis], indices.shape
    weights, factor = weights.astype(x.dtype), count // size
    if width > _MAX_GATHERS:
        matrix = np.zeros((size, count), x.dtype)
        np.add.at(matrix, (np.clip(indices, 0, size - 1), np.arange(count)[:, None]), weights)
        return xp.moveaxis(xp.tensordot(x, matrix, (axis, 0)), -1, axis)
    if (
        count == factor * size
        and np.array_equal(indices[factor:], indices[:-factor] + 1)
        and np.array_equal(weights[factor:], weights[:-factor])
    ):
        return _blend_periodic(x, axis, indices[:factor], weights[:factor])
    terms = [_pick(x, axis, indices[:, tap]) * _on_axis(weights[:, tap], axis, x.ndim) for tap in range(width)]
    return sum(terms[1:], terms[0])


def _blend_periodic(x: Array, axis: int, indices: np.ndarray, weights: np.ndarray) -> Array:
    """Enlarge by a whole factor without a gather: the outputs of each phase are a sum of shifted copies of `x`."""
    size, before, after = x.shape[axis], max(0, -int(indices.min())), max(0, int(indices.max()))
    padded = xp.pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.ndim)], mode="edge")
    terms = [
        xp.expand_dims(lax.slice_in_dim(padded, before + shift, before + shift + size, axis=axis), axis + 1)
        * _on_axis((weights * (indices == shift)).sum(1), axis + 1, x.ndim + 1)
        for shift in np.unique(indices).tolist()
    ]
    return sum(terms[1:], terms[0]).reshape(*x.shape[:axis], size * len(indices), *x.shape[axis + 1 :])


def _on_axis(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape([-1 if at == axis else 1 for at in range(rank)])
