"""Reading an image at computed positions, and suppressing overlapping boxes."""

from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes


@lowers("GridSample", "com.microsoft.GridSample")
def read_grid_sample(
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


@writes("grid_sample")
def write_grid_sample(g: Writer, x: Value, grid: Value, *, mode: str, padding: str, align_corners: bool) -> Value:
    if not x.has_rank(4):
        g.require(20, "ONNX's GridSample of anything but images")
    mode = f"bi{mode}" if g.opset < 20 and mode != "nearest" else mode
    return g.node("GridSample", x, x.like(grid), mode=mode, padding_mode=padding, align_corners=int(align_corners))


@lowers("AffineGrid")
def read_affine_grid(node: Node, theta: str, size: str, *, align_corners: int = 0) -> str:
    return node.b.op("affine_grid", theta, size, align_corners=bool(align_corners))


@writes("affine_grid")
def write_affine_grid(g: Writer, theta: Value, size: Value, *, align_corners: bool) -> Value:
    if g.opset >= 20 or (rank := theta.size(1)) is None:
        return g.node("AffineGrid", theta, g.vector(size), align_corners=int(align_corners))
    wide, sizes = theta.widened(), g.vector(size).cut(0, 2)
    coordinates = [wide.like(1)]
    for axis in range(rank):
        index, count = wide.like(g.count(sizes.take(axis))), wide.like(sizes.take(axis))
        line = index * 2 / (count - 1).apply("maximum", 1) if align_corners else (index * 2 + 1) / count
        coordinates.insert(0, (line - 1).unsqueeze(*range(1, rank - axis)))
    points = g.op("stack", *(line.expand(sizes).flat() for line in coordinates), axis=1)
    return theta.like((points @ wide.transpose(0, 2, 1)).reshape(theta.dim(0), sizes, rank))


@lowers("RoiAlign")
def read_roi_align(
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


@writes("roi_align")
def write_roi_align(
    g: Writer,
    x: Value,
    boxes: Value,
    batch: Value,
    *,
    size: tuple[int, int],
    scale: float,
    samples: int,
    mode: str,
    aligned: bool,
) -> Value:
    """Before opset 16, boxes are never aligned."""
    coordinates = "half_pixel" if aligned else "output_half_pixel" if g.opset >= 16 else None
    return g.node(
        "RoiAlign",
        *(x, x.like(boxes), batch.cast("int64")),
        coordinate_transformation_mode=coordinates,
        mode=mode,
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=samples,
        spatial_scale=scale,
    )


@lowers("MaxRoiPool")
def read_max_roi_pool(
    node: Node, x: str, rois: str, *, pooled_shape: tuple[int, int], spatial_scale: float = 1.0
) -> str:
    batch = node.b.op("cast", node.b.op("gather", rois, 0, axis=1), dtype="int64")
    boxes = node.b.op("gather", rois, np.arange(1, 5), axis=1)
    return node.b.op("roi_pool", x, boxes, batch, size=pooled_shape, scale=spatial_scale)


@writes("roi_pool")
def write_roi_pool(g: Writer, x: Value, boxes: Value, batch: Value, *, size: tuple[int, int], scale: float) -> Value:
    rois = g.op("concat", x.like(batch).unsqueeze(1), x.like(boxes), axis=1)
    return g.node("MaxRoiPool", x, rois, pooled_shape=size, spatial_scale=scale)


@lowers("NonMaxSuppression")
def read_non_max_suppression(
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


@writes("non_max_suppression")
def write_non_max_suppression(g: Writer, boxes: Value, scores: Value, *limits: Value | None, centered: bool) -> Value:
    dtypes = ("int64", "float32", "float32")
    given = [x.cast(dtype) if x and x.size(0) != 0 else None for x, dtype in zip(limits, dtypes, strict=False)]
    return g.node(
        "NonMaxSuppression", boxes.cast("float32"), scores.cast("float32"), *given, center_point_box=int(centered)
    )
