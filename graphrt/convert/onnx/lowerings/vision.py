"""Resizing, sampling and detection."""

from typing import Literal

import numpy as np

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.kernels.images.resize import Aspect, Coordinates, Mode


@lowers("Upsample", since=7)
def upsample_by_attribute(
    node: Node, x: str, *, scales: tuple[float, ...], mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> str:
    return upsample(node, x, node.b.constant(scales, "float32"), mode=mode)


@lowers("Upsample", since=9)
@lowers("Resize", since=10)
def upsample(node: Node, x: str, scales: str, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> str:
    kind = "nearest" if mode == "nearest" else "linear"
    return node.b.op("resize", x, scales, mode=kind, coordinates="asymmetric", nearest="floor_up_ceil_down")


@lowers("Resize", since=11)
def resize(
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


@lowers("GridSample", "com.microsoft.GridSample")
def grid_sample(
    node: Node,
    x: str,
    grid: str,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> str:
    kind = mode.removeprefix("bi")
    return node.b.op("grid_sample", x, grid, mode=kind, padding=padding_mode, align_corners=bool(align_corners))


@lowers("AffineGrid")
def affine_grid(node: Node, theta: str, size: str, *, align_corners: int = 0) -> str:
    return node.b.op("affine_grid", theta, size, align_corners=bool(align_corners))


@lowers("RoiAlign")
def roi_align(
    node: Node,
    x: str,
    rois: str,
    batch_indices: str,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> str:
    aligned = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else node.opset >= 16
    return node.b.op(
        "roi_align",
        x,
        rois,
        batch_indices,
        size=(output_height, output_width),
        scale=spatial_scale,
        samples=max(sampling_ratio, 0),
        mode=mode,
        aligned=aligned,
    )


@lowers("MaxRoiPool")
def max_roi_pool(node: Node, x: str, rois: str, *, pooled_shape: tuple[int, int], spatial_scale: float = 1.0) -> str:
    batch = node.b.op("cast", node.b.op("gather", rois, 0, axis=1), dtype="int64")
    boxes = node.b.op("gather", rois, np.arange(1, 5), axis=1)
    return node.b.op("roi_pool", x, boxes, batch, size=pooled_shape, scale=spatial_scale)


@lowers("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: str,
    scores: str,
    limit: str | None = None,
    iou_threshold: str | None = None,
    score_threshold: str | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> str:
    return node.b.op(
        "non_max_suppression", boxes, scores, limit, iou_threshold, score_threshold, centered=bool(center_point_box)
    )
