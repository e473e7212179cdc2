"""Two-stage detectors: proposing regions, and pooling them."""

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.lowerings.groups import by_image, counts_of, grouped, images_of
from graphrt.convert.paddle.registry import Vars, lowers


@lowers(
    "generate_proposals",
    "generate_proposals(Scores, BboxDeltas, ImInfo, Anchors, Variances) -> RpnRois, RpnRoiProbs, RpnRoisNum",
    "generate_proposals_v2(Scores, BboxDeltas, ImShape, Anchors, Variances) -> RpnRois, RpnRoiProbs, RpnRoisNum",
    renames={"pre_nms_topN": "pre_nms_top_n", "post_nms_topN": "post_nms_top_n"},
)
def generate_proposals(
    s: BlockBuilder,
    scores: Var,
    deltas: Var,
    image_sizes: Var,
    anchors: Var,
    variances: Var,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool = True,
) -> tuple[Var, ...]:
    """Paddle 1.x's op has a third column in `image_sizes`: the scale at which it measures `min_size`."""
    boxes, chances, counts = s.ops(
        "region_proposals",
        *(s.op("stop_gradient", part) for part in (scores, deltas, image_sizes, anchors, variances)),
        candidates=pre_nms_top_n,
        per_image=post_nms_top_n,
        iou_threshold=nms_thresh,
        eta=eta,
        min_size=min_size,
        inclusive=pixel_offset,
        scaled=s.is_legacy and s.node.type == "generate_proposals",
        outputs=3,
    )
    return grouped(s, boxes, counts), grouped(s, chances, counts), counts


@lowers(
    "distribute_fpn_proposals",
    "distribute_fpn_proposals(FpnRois, RoisNum) -> MultiFpnRois, MultiLevelRoIsNum, RestoreIndex",
)
def distribute_fpn_proposals(
    s: BlockBuilder,
    boxes: Var,
    counts: Var | None = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[list[Var], list[Var], Var]:
    attrs = {"levels": (min_level, max_level), "level": refer_level, "size": refer_scale, "inclusive": pixel_offset}
    counts = counts_of(s, boxes, counts)
    restore, level_counts, *members = s.ops("pyramid_levels", boxes, counts, outputs=2 + s.result_count, **attrs)
    per_level = s.ops("unstack", level_counts, outputs=len(members))
    groups = [grouped(s, s.op("gather", boxes, rows), n) for rows, n in zip(members, per_level, strict=True)]
    return groups, list(per_level), restore


@lowers(
    "collect_fpn_proposals",
    "collect_fpn_proposals(MultiLevelRois, MultiLevelScores, MultiLevelRoIsNum, post_nms_topn=post_nms_topN)"
    " -> FpnRois, RoisNum",
)
def collect_fpn_proposals(
    s: BlockBuilder, boxes: Vars, scores: Vars, counts: Vars = (), *, post_nms_topn: int
) -> tuple[Var, Var]:
    """The best boxes of all levels and images together, image by image. Of equal scores the later comes first."""
    counts = counts or [counts_of(s, level) for level in boxes]
    images = s.op("concat", *(images_of(s, level, counts[0], n) for level, n in zip(boxes, counts, strict=True)))
    ascending = s.ops("sort", s.op("concat", *(s.reshape(level, -1) for level in scores)), outputs=2)[1]
    chosen = by_image(s, s.op("slice", s.op("flip", ascending, axes=[0]), [0], [post_nms_topn]), images)
    is_in = s.op("equal", s.op("gather", images, chosen), s.reshape(count_to(s, s.dim(counts[0], 0)), -1, 1))
    totals = s.op("reduce_sum", s.cast(is_in, "int32"), [1])
    return grouped(s, s.op("gather", s.op("concat", *boxes), chosen), totals), totals


@lowers("roi_align", "roi_align(X, ROIs, RoisNum)")
def roi_align(
    s: BlockBuilder,
    x: Var,
    boxes: Var,
    counts: Var | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Var:
    images, size, samples = images_of(s, boxes, x, counts), (pooled_height, pooled_width), max(sampling_ratio, 0)
    return s.op("roi_align", x, boxes, images, size=size, scale=spatial_scale, samples=samples, aligned=aligned)


@lowers("roi_pool", "roi_pool(X, ROIs, RoisNum)")
def roi_pool(
    s: BlockBuilder,
    x: Var,
    boxes: Var,
    counts: Var | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
) -> Var:
    images = images_of(s, boxes, x, counts)
    return s.op("roi_pool", x, boxes, images, size=(pooled_height, pooled_width), scale=spatial_scale)


@lowers("psroi_pool", "psroi_pool(X, ROIs, RoisNum)")
def psroi_pool(
    s: BlockBuilder,
    x: Var,
    boxes: Var,
    counts: Var | None = None,
    *,
    output_channels: int = 1,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
) -> Var:
    """R-FCN's pool: each cell of a box is the mean of channels of its own."""
    corners = s.op("add", s.op("round", s.op("stop_gradient", boxes), ties="away"), s.op("cast_like", [0, 0, 1, 1], x))
    left, top, right, bottom = s.ops("unstack", s.rounded("mul", corners, s.like(spatial_scale, x)), axis=1, outputs=4)
    rows = _shares(s, top, bottom, pooled_height, s.dim(x, 2))
    columns = _shares(s, left, right, pooled_width, s.dim(x, 3))
    is_in = s.op("equal", s.reshape(count_to(s, s.dim(x, 0)), -1, 1, 1, 1, 1, 1), images_of(s, boxes, x, counts))
    planes = s.reshape(x, s.dim(x, 0), output_channels, pooled_height, pooled_width, s.dims(x, 2))
    strips = s.op("where", is_in, s.op("matmul", planes, columns), s.like(0, x))  # [images, *cells, rows, boxes]
    means = s.op("reduce_sum", s.op("mul", strips, s.op("unsqueeze", rows, [1])), [0, 4])
    return s.op("transpose", means, perm=[3, 0, 1, 2])


def _shares(s: BlockBuilder, start: Var, end: Var, cells: int, length: Var) -> Var:
    """Along one axis, each pixel's weight in the mean of each cell of each box: [cells, length, boxes]."""
    size = s.rounded("div", s.math("maximum", s.op("sub", end, start), 0.1), s.like(cells, start))
    steps = s.op("cast_like", s.reshape(count_to(s, s.constant(cells + 1)), -1, 1, 1), start)
    edges = s.op("add", s.rounded("mul", steps, size), start)
    first, last = s.op("floor", s.op("slice", edges, [0], [-1])), s.op("ceil", s.op("slice", edges, [1], [cells + 1]))
    pixels = s.op("cast_like", s.reshape(count_to(s, length), -1, 1), start)
    covered = s.op(
        "cast_like", s.op("logical_and", s.op("less_equal", first, pixels), s.op("less", pixels, last)), start
    )
    return s.op("div", covered, s.math("maximum", s.op("reduce_sum", covered, [1], keepdims=True), 1))
