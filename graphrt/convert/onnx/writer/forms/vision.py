"""Reading an image at computed positions, and suppressing overlapping boxes."""

from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value


@writes("grid_sample")
def grid_sample(g: Graph, x: Value, grid: Value, *, mode: str, padding: str, align_corners: bool) -> Value:
    if not x.has_rank(4):
        g.require(20, "ONNX's GridSample of anything but images")
    mode = f"bi{mode}" if g.opset < 20 and mode != "nearest" else mode
    return g.node("GridSample", x, x.like(grid), mode=mode, padding_mode=padding, align_corners=int(align_corners))


@writes("affine_grid")
def affine_grid(g: Graph, theta: Value, size: Value, *, align_corners: bool) -> Value:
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


@writes("roi_align")
def roi_align(
    g: Graph,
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


@writes("roi_pool")
def roi_pool(g: Graph, x: Value, boxes: Value, batch: Value, *, size: tuple[int, int], scale: float) -> Value:
    rois = g.op("concat", x.like(batch).unsqueeze(1), x.like(boxes), axis=1)
    return g.node("MaxRoiPool", x, rois, pooled_shape=size, spatial_scale=scale)


@writes("non_max_suppression")
def non_max_suppression(g: Graph, boxes: Value, scores: Value, *limits: Value | None, centered: bool) -> Value:
    dtypes = ("int64", "float32", "float32")
    given = [x.cast(dtype) if x and x.size(0) != 0 else None for x, dtype in zip(limits, dtypes, strict=False)]
    return g.node(
        "NonMaxSuppression", boxes.cast("float32"), scores.cast("float32"), *given, center_point_box=int(centered)
    )
