"""Detection heads: decoding boxes, pooling regions, and suppressing overlaps."""

from collections.abc import Sequence
from typing import Literal

from graphrt.convert.paddle.ops.shape import owners
from graphrt.convert.paddle.registry import lowers
from graphrt.convert.paddle.scope import Scope, Var
from graphrt.errors import GraphrtError

_MAX_PRIORS = 64


@lowers("yolo_box", "yolo_box(X, ImgSize) -> Boxes, Scores")
def yolo_box(
    s: Scope,
    x: Var,
    image_sizes: Var,
    *,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Var, ...]:
    return s.ops(
        "yolo_boxes",
        *(x, image_sizes),
        anchors=anchors,
        classes=class_num,
        threshold=conf_thresh,
        stride=downsample_ratio,
        clip=clip_bbox,
        spread=scale_x_y,
        iou_weight=iou_aware_factor if iou_aware else None,
        outputs=2,
    )


@lowers("prior_box", "prior_box(Input, Image) -> Boxes, Variances")
def prior_box(
    s: Scope,
    features: Var,
    image: Var,
    *,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    variances: Sequence[float],
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Var, Var]:
    if len(min_sizes) > _MAX_PRIORS or len(aspect_ratios) > _MAX_PRIORS:
        raise GraphrtError(f"It has more than {_MAX_PRIORS} sizes or aspect ratios, which is the limit.")
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes: list[tuple[float, float]] = []
    for index, side in enumerate(min_sizes):
        shapes = [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios]
        if max_sizes:
            larger = (side * max_sizes[index]) ** 0.5
            shapes.insert(1 if min_max_aspect_ratios_order else len(shapes), (larger, larger))
        sizes += shapes
    steps = (step_w, step_h) if step_w and step_h else None
    boxes = s.op("prior_boxes", features, image, sizes=sizes, steps=steps, offset=offset, clip=clip)
    return boxes, s.op("expand", s.op("cast_like", list(variances), features), s.dims(boxes))


@lowers("box_coder", "box_coder(PriorBox, PriorBoxVar, TargetBox) -> OutputBox")
def box_coder(
    s: Scope,
    priors: Var,
    variances: Var | None,
    targets: Var,
    *,
    code_type: Literal["encode_center_size", "decode_center_size"] = "encode_center_size",
    box_normalized: bool = True,
    axis: Literal[0, 1] = 0,
    variance: Sequence[float] = (),
) -> Var:
    variances = variances or s.op("cast_like", list(variance or [1.0] * 4), priors)
    if code_type == "encode_center_size":
        return s.op("encode_boxes", s.op("unsqueeze", targets, [1]), priors, variances, inclusive=not box_normalized)
    if axis == 1:
        priors, variances = (s.op("unsqueeze", part, [-2]) for part in (priors, variances))
    return s.op("decode_boxes", targets, priors, variances, inclusive=not box_normalized)


def _images_of(s: Scope, x: Var, boxes: Var, counts: Var | None) -> Var:
    """The image that each box belongs to. Without counts, the reshape checks that there is only one."""
    counts = counts or s.reshape(s.dim(boxes, 0), s.dim(x, 0))
    return owners(s, counts, s.dim(boxes, 0))


@lowers("roi_align", "roi_align(X, ROIs, RoisNum)")
def roi_align(
    s: Scope,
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
    images, size, samples = _images_of(s, x, boxes, counts), (pooled_height, pooled_width), max(sampling_ratio, 0)
    return s.op("roi_align", x, boxes, images, size=size, scale=spatial_scale, samples=samples, aligned=aligned)


@lowers("roi_pool", "roi_pool(X, ROIs, RoisNum)")
def roi_pool(
    s: Scope,
    x: Var,
    boxes: Var,
    counts: Var | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
) -> Var:
    images = _images_of(s, x, boxes, counts)
    return s.op("roi_pool", x, boxes, images, size=(pooled_height, pooled_width), scale=spatial_scale)


def _detections(s: Scope, boxes: Var, chosen: Sequence[Var], score: Var) -> tuple[Var, Var, Var]:
    """Paddle's results: rows of (class, score, box), each row's box as an index, and the rows per image."""
    labels, box_indices, _, counts = chosen[:4]
    columns = [s.op("unsqueeze", s.op("cast_like", column, boxes), [1]) for column in (labels, score)]
    rows = s.op("concat", *columns, s.op("gather", s.op("as_matrix", boxes, axis=2), box_indices), axis=1)
    return rows, s.op("unsqueeze", box_indices, [1]), counts


@lowers(
    "multiclass_nms3",
    "multiclass_nms(BBoxes, Scores)",
    "multiclass_nms2(BBoxes, Scores) -> Out, Index",
    "multiclass_nms3(BBoxes, Scores, RoisNum) -> Out, Index, NmsRoisNum",
)
def multiclass_nms(
    s: Scope,
    boxes: Var,
    scores: Var,
    counts: Var | None = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Var, Var, Var]:
    chosen = s.ops(
        "multiclass_nms",
        *(boxes, scores, counts),
        score_threshold=score_threshold,
        iou_threshold=nms_threshold,
        eta=nms_eta,
        per_class=nms_top_k,
        per_image=keep_top_k,
        background=background_label,
        inclusive=not normalized,
        outputs=4,
    )
    rows, indices, counts = _detections(s, boxes, chosen, s.op("gather", s.reshape(scores, -1), chosen[2]))
    if not s.wants("Index"):  # Then Paddle reports no detections as [[-1]].
        is_empty = s.math("equal", s.dim(rows, 0), 0)
        rows = s.op("concat", rows, s.op("expand", s.like(-1, boxes), s.vector(is_empty, 1)))
    return rows, indices, counts


@lowers("matrix_nms", "matrix_nms(BBoxes, Scores) -> Out, Index, RoisNum")
def matrix_nms(
    s: Scope,
    boxes: Var,
    scores: Var,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[Var, Var, Var]:
    chosen = s.ops(
        "matrix_nms",
        *(boxes, scores),
        score_threshold=score_threshold,
        decayed_threshold=post_threshold,
        sigma=gaussian_sigma if use_gaussian else None,
        per_class=nms_top_k,
        per_image=keep_top_k,
        background=background_label,
        inclusive=not normalized,
        outputs=5,
    )
    return _detections(s, boxes, chosen, s.op("mul", s.op("gather", s.reshape(scores, -1), chosen[2]), chosen[4]))


@lowers("nms", "nms(Boxes, threshold=iou_threshold) -> KeepBoxesIdxs")
def nms(s: Scope, boxes: Var, *, threshold: float = 1.0) -> Var:
    """The boxes come best first."""
    ranks = s.reshape(s.op("range", 0.0, s.op("neg", s.dim(boxes, 0)), -1), 1, 1, -1)
    kept = s.op(
        "non_max_suppression",
        s.op("unsqueeze", boxes, [0]),
        s.op("cast_like", ranks, boxes),
        s.dim(boxes, 0),
        threshold,
    )
    return s.op("gather", kept, 2, axis=1)


@lowers(
    "generate_proposals",
    "generate_proposals_v2(Scores, BboxDeltas, ImShape, Anchors, Variances, "
    "pre_nms_top_n=pre_nms_topN, post_nms_top_n=post_nms_topN) -> RpnRois, RpnRoiProbs, RpnRoisNum",
)
def generate_proposals(
    s: Scope,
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
    return s.ops(
        "region_proposals",
        *(s.op("stop_gradient", part) for part in (scores, deltas, image_sizes, anchors, variances)),
        candidates=pre_nms_top_n,
        per_image=post_nms_top_n,
        iou_threshold=nms_thresh,
        eta=eta,
        min_size=min_size,
        inclusive=pixel_offset,
        outputs=3,
    )


@lowers(
    "distribute_fpn_proposals",
    "distribute_fpn_proposals(FpnRois, RoisNum) -> MultiFpnRois, MultiLevelRoIsNum, RestoreIndex",
)
def distribute_fpn_proposals(
    s: Scope,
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
    restore, level_counts, *members = s.ops("pyramid_levels", boxes, counts, outputs=2 + s.result_count, **attrs)
    per_level = s.ops("unstack", level_counts, outputs=len(members))
    return [s.op("gather", boxes, indices) for indices in members], list(per_level), restore
