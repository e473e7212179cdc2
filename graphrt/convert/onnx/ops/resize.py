"""Resizing. It is written as ONNX's Resize where that reads the same pixels, and else as gathers."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.windows import channels_first, in_layout
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType, is_float
from graphrt.kernels.images.resize import TIE, Aspect, Coordinates, Mode, cubic_weight


class _Axis(NamedTuple):
    """Vectors of one element. `scale` is None where the size was given."""

    axis: int
    old: Value
    new: Value
    scale: Value | None


@lowers("Upsample", since=7)
def read_upsample_by_attribute(
    node: Node, x: str, *, scales: tuple[float, ...], mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> str:
    return read_upsample(node, x, node.b.constant(scales, "float32"), mode=mode)


@lowers("Upsample", since=9)
@lowers("Resize", since=10)
def read_upsample(
    node: Node, x: str, scales: str, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> str:
    kind = "nearest" if mode == "nearest" else "linear"
    return node.b.op("resize", x, scales, mode=kind, coordinates="asymmetric", nearest="floor_up_ceil_down")


@lowers("Resize", since=11)
def read_resize(
    node: Node,
    x: str,
    roi: str | None = None,
    scales: str | None = None,
    sizes: str | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Aspect = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> str:
    node.known(roi)  # Exporters store an empty one, which is no weight.
    return node.b.op(
        "resize",
        x,
        scales,
        sizes,
        roi if coordinate_transformation_mode == "tf_crop_and_resize" else None,
        axes=axes or None,
        mode=mode,
        coordinates=coordinate_transformation_mode,
        nearest=nearest_mode,
        aspect=keep_aspect_ratio_policy,
        antialias=bool(antialias),
        cubic_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        extrapolation=extrapolation_value,
    )


@writes("resize")
def write_resize(
    g: Writer,
    x: Value,
    scales: Value | None = None,
    sizes: Value | None = None,
    roi: Value | None = None,
    *,
    axes: Sequence[int] | None,
    layout: str,
    **how: Any,
) -> Value:
    x = channels_first(x, layout)
    sizes = g.vector(sizes) if sizes and sizes.size(0) != 0 else None
    scales = scales.flat().cast("float32") if scales and not sizes else None
    if not (sizes or scales):
        raise GraphrtError("Resizing needs scales or sizes.")
    if how["nearest"] == "floor_up_ceil_down" and scales and scales.data is not None and scales.data.min() >= 1:
        how["nearest"] = "floor"
    chosen = [x.axis(axis) for axis in (range(x.rank) if axes is None else axes)]
    plans = [_plan(x, axis, index, scales, sizes) for index, axis in enumerate(chosen)]
    plans = [plan for plan in plans if not _is_kept(plan)]
    is_special = how["antialias"] or how["aspect"] != "stretch" or how["coordinates"] == "tf_crop_and_resize"
    is_blocked = how["mode"] == "cubic" and layout == "nhwc"  # onnxruntime would cancel the transposes, and then fail.
    if is_special or (not is_blocked and _is_standard(x, plans, **how)):
        return in_layout(_standard(x, scales, sizes, roi, chosen, **how), layout)
    y = x if how["mode"] == "nearest" else x.widened() if is_float(x.dtype) else x.cast("float32")
    if scales and plans:
        # Where no size changes nothing moves, even for a scale a little over 1.
        kept = g.vector(*(plan.new for plan in plans)).equals(g.vector(*(plan.old for plan in plans))).reduce("all")
        plans = [plan._replace(scale=kept.choose(1, plan.scale)) for plan in plans]
    for plan in sorted(plans, key=lambda plan: -plan.axis):
        y = _gathered(y, plan, **how)
    return in_layout(x.like(y.apply("round") if y.dtype != x.dtype and not is_float(x.dtype) else y), layout)


def _plan(x: Value, axis: int, index: int, scales: Value | None, sizes: Value | None) -> _Axis:
    old = x.dim(axis)
    if sizes is not None:
        return _Axis(axis, old, sizes.take([index]), None)
    assert scales is not None
    return _Axis(axis, old, old.like(scales.like(old) * scales.take([index])), scales.take([index]))


def _is_kept(plan: _Axis) -> bool:
    return bool((plan.scale.data == 1) if plan.scale else plan.new.equals(plan.old).data)


def _is_standard(
    x: Value, plans: Sequence[_Axis], *, mode: str, coordinates: str, nearest: str, by_ratio: bool, **_: Any
) -> bool:
    """Whether Resize has these attributes, and reads where the op does."""
    if x.dtype == "float64" or coordinates == "tf_half_pixel_for_nn":
        return False
    if mode == "nearest" and nearest == "floor_up_ceil_down":
        return False
    if not by_ratio:
        return True
    if mode == "nearest":
        return all(_rounds_alike(plan, coordinates, nearest) for plan in plans)
    if mode == "cubic":  # A single output lies elsewhere.
        grows = [(plan.scale.data or 0) >= 1 if plan.scale else (plan.new.data or 0) > 1 for plan in plans]
        return x.rank == 4 and (coordinates == "align_corners" or all(grows))
    return True


def _rounds_alike(plan: _Axis, coordinates: str, nearest: str) -> bool:
    """Whether multiplying by the ratio picks the pixels that dividing by the scale does, in float32."""
    if (coordinates, nearest) != ("asymmetric", "floor"):
        return False
    if plan.scale is not None and plan.scale.data is not None:
        scale, ratio, count = plan.scale.data, 1 / plan.scale.data, 1 << 16
    elif plan.old.data is not None and plan.new.data is not None:
        old, new = plan.old.data.astype(np.float32), plan.new.data.astype(np.float32)
        scale, ratio, count = new / old, old / new, min(plan.new.data.item(), 1 << 24)
    else:
        return False
    index = np.arange(count, dtype=np.float32)
    return np.array_equal(np.floor(index * ratio), np.floor(index / scale))


def _standard(
    x: Value, scales: Value | None, sizes: Value | None, roi: Value | None, axes: list[int], **how: Any
) -> Value:
    g, mode, coordinates = x.g, how["mode"], how["coordinates"]
    if coordinates == "half_pixel_symmetric":
        g.require(19, "ONNX's Resize with half_pixel_symmetric")
    if coordinates == "tf_half_pixel_for_nn" or (mode, how["nearest"]) == ("nearest", "floor_up_ceil_down"):
        raise GraphrtError(f"With {coordinates!r} and {how['nearest']!r} it has no ONNX form that crops or smooths.")
    is_cropping, is_whole = coordinates == "tf_crop_and_resize", axes == list(range(x.rank))
    if is_cropping and not (roi and roi.size(0) != 0):
        roi = g.constant([0] * len(axes) + [1] * len(axes), "float32")
    if not is_whole and how["aspect"] == "stretch" and not is_cropping:  # Resize has had `axes` only since opset 18.
        order = [x.rank + axes.index(axis) if axis in axes else axis for axis in range(x.rank)]
        scales = scales and g.op("concat", scales.like([1] * x.rank), scales).take(order)
        sizes, is_whole = sizes and g.vector(x.dims(), sizes).take(order), True
    absent = g.constant([], "float32") if g.opset < 13 else None
    y = g.node(
        "Resize",
        *(x, roi if is_cropping else absent, scales or absent, sizes),
        axes=None if is_whole else axes,
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=how["nearest"] if mode == "nearest" else None,
        cubic_coeff_a=how["cubic_a"] if mode == "cubic" else None,
        keep_aspect_ratio_policy=None if how["aspect"] == "stretch" else how["aspect"],
        antialias=1 if how["antialias"] and mode != "nearest" else None,
        exclude_outside=int(how["exclude_outside"]) or None,
        extrapolation_value=how["extrapolation"] if is_cropping else None,
    )
    y.refine(TensorType(tuple(None if axis in axes else n for axis, n in enumerate(x.shape))))
    return y


def _gathered(x: Value, plan: _Axis, *, mode: str, coordinates: str, nearest: str, by_ratio: bool, **how: Any) -> Value:
    real = "float64" if x.dtype == "float64" and mode != "nearest" else "float32"
    places = _positions(plan, real, coordinates, by_ratio)
    low = places.apply("floor")

    def pick(indices: Value) -> Value:
        return x.take(indices.cast("int64").apply("maximum", 0).apply("minimum", plan.old - 1), plan.axis)

    if mode == "nearest":
        return pick(low + low.like(_rounds_up(places - low, plan, nearest, 0 if by_ratio else TIE)))
    past = places - low
    weights: dict[int, Any] = {0: 1 - past, 1: past}
    if mode == "cubic":
        weights = {n: cubic_weight((past - n).apply("abs"), n in (0, 1), how["cubic_a"]) for n in range(-1, 3)}
    if how["exclude_outside"]:
        weights = {n: ((low + n >= 0) & (low + n < low.like(plan.old))).choose(w, 0) for n, w in weights.items()}
        total = sum(weights.values())
        weights = {n: w / total for n, w in weights.items()}
    first, *others = (pick(low + n) * w.unsqueeze(*range(1, x.rank - plan.axis)) for n, w in weights.items())
    return sum(others, first)


def _positions(plan: _Axis, real: str, coordinates: str, by_ratio: bool) -> Value:
    """Where each output element lies in the input, rounded as the kernel rounds it."""
    index, old, new = plan.old.g.count(plan.new).cast(real), plan.old.cast(real), plan.new.cast(real)
    scale = plan.scale.cast(real) if plan.scale else new / old
    if coordinates == "align_corners":
        gaps = (new - 1).apply("maximum", 1)
        return index * ((old - 1) / gaps) if by_ratio else index * (old - 1) / gaps
    shifted = index if coordinates == "asymmetric" else index + 0.5
    # onnxruntime would turn a product with `1 / scale` into a division, which rounds otherwise.
    places = shifted * (scale.apply("reciprocal") if plan.scale else old / new) if by_ratio else shifted / scale
    if coordinates == "half_pixel_symmetric":
        places = places + old / 2 * (1 - new / (scale * old))
    places = places if coordinates in ("asymmetric", "tf_half_pixel_for_nn") else places - 0.5
    return (new > 1).choose(places, -0.5 * by_ratio) if coordinates == "pytorch_half_pixel" else places


def _rounds_up(past: Value, plan: _Axis, nearest: str, tie: float) -> Value:
    if nearest == "floor_up_ceil_down":
        return (past > 0) & (plan.scale < 1 if plan.scale else plan.new < plan.old)
    if nearest == "round_prefer_ceil":
        return past >= 0.5 - tie
    return past > {"floor": 1, "ceil": 0, "round_prefer_floor": 0.5 + tie}[nearest]
