"""Detection heads: decoding boxes, and suppressing overlaps."""

import math
from collections.abc import Sequence
from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.lowerings.groups import by_image, grouped, images_of
from graphrt.convert.paddle.registry import Vars, lowers
from graphrt.errors import GraphrtError


@lowers("yolo_box", "yolo_box(X, ImgSize) -> Boxes, Scores")
def yolo_box(
    s: BlockBuilder,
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


@lowers("box_coder", "box_coder(PriorBox, PriorBoxVar, TargetBox) -> OutputBox")
def box_coder(
    s: BlockBuilder,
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
    boxes = s.op("decode_boxes", targets, priors, variances, inclusive=not box_normalized)
    return grouped(s, boxes, s.counts[targets]) if axis == 0 and targets in s.counts else boxes


@lowers("", "box_decoder_and_assign(PriorBox, PriorBoxVar, TargetBox, BoxScore) -> DecodeBox, OutputAssignBox")
def box_decoder_and_assign(
    s: BlockBuilder, priors: Var, variances: Var | None, deltas: Var, scores: Var, *, box_clip: float = 4.135
) -> tuple[Var, Var]:
    """Each class's boxes, and those of the likeliest class. Class 0, the background, stands for the prior itself."""
    moves, priors = s.reshape(deltas, s.dims(scores), 4), s.op("unsqueeze", priors, [1])
    if variances is not None:
        moves = s.op("mul", moves, s.op("slice", s.reshape(variances, -1), [0], [4]))
    moves = s.op("minimum", moves, s.op("cast_like", [math.inf, math.inf, box_clip, box_clip], moves))
    boxes = s.op("decode_boxes", moves, priors, s.like(1, moves), inclusive=True)
    is_background = s.math("equal", count_to(s, s.dim(scores, 1)), 0)
    best = s.op("argmax", s.op("where", is_background, s.like(-1, scores), scores), axis=1, keepdims=True)
    choices = s.op("where", s.reshape(is_background, -1, 1), priors, boxes)
    return s.op("as_matrix", boxes), s.op("gather_nd", choices, best, batch_dims=1)


def _inside(s: BlockBuilder, boxes: Var, info: Var) -> Var:
    """Clip boxes to the image before it was scaled. The last axis of `info` is (height, width, scale)."""
    sizes = s.op("div", s.op("gather", info, [1, 0, 1, 0], axis=-1), s.op("gather", info, [2], axis=-1))
    last = s.math("sub", s.op("round", sizes, ties="away"), 1)
    return s.math("maximum", s.op("minimum", boxes, last), 0)


@lowers("box_clip", "box_clip(Input, ImInfo) -> Output")
def box_clip(s: BlockBuilder, boxes: Var, info: Var) -> Var:
    per_row = s.op("gather", info, images_of(s, boxes, info))
    return _inside(s, boxes, s.op("unsqueeze", per_row, list(range(1, s.rank(boxes) - 1))))


@lowers("", "iou_similarity")
def iou_similarity(s: BlockBuilder, x: Var, y: Var, *, box_normalized: bool = True) -> Var:
    def sides(low: Var, high: Var) -> Var:
        return s.math("add", s.op("sub", high, low), int(not box_normalized))

    def area(lengths: Var) -> Var:
        return s.op("mul", *s.ops("unstack", lengths, axis=-1, outputs=2))

    first, second = (s.ops("split", boxes, axis=-1, count=2, outputs=2) for boxes in (s.op("unsqueeze", x, [1]), y))
    shared = area(s.op("relu", sides(s.op("maximum", first[0], second[0]), s.op("minimum", first[1], second[1]))))
    union = s.op("sub", s.op("add", area(sides(*first)), area(sides(*second))), shared)
    return s.op("div", shared, s.math("add", union, 1e-10))


@lowers("", "polygon_box_transform(Input) -> Output")
def polygon_box_transform(s: BlockBuilder, x: Var) -> Var:
    """EAST's corners. The channels are x and y in turn, as offsets from cells that lie 4 pixels apart."""
    rows, columns = s.reshape(count_to(s, s.dim(x, 2)), -1, 1), count_to(s, s.dim(x, 3))
    is_y = s.reshape(s.cast(s.math("mod", count_to(s, s.dim(x, 1)), 2), "bool"), -1, 1, 1)
    return s.op("sub", s.op("cast_like", s.math("mul", s.op("where", is_y, rows, columns), 4), x), x)


def _detections(s: BlockBuilder, boxes: Var, chosen: Sequence[Var], score: Var) -> tuple[Var, Var, Var]:
    """Paddle's results: rows of (class, score, box), each row's box as an index, and the rows per image."""
    labels, box_indices, _, counts = chosen[:4]
    columns = [s.op("unsqueeze", s.op("cast_like", column, boxes), [1]) for column in (labels, score)]
    rows = s.op("concat", *columns, s.op("gather", s.op("as_matrix", boxes, axis=2), box_indices), axis=1)
    return grouped(s, rows, counts), s.op("unsqueeze", box_indices, [1]), counts


@lowers(
    "multiclass_nms3",
    "multiclass_nms(BBoxes, Scores)",
    "multiclass_nms2(BBoxes, Scores) -> Out, Index",
    "multiclass_nms3(BBoxes, Scores, RoisNum) -> Out, Index, NmsRoisNum",
)
def multiclass_nms(
    s: BlockBuilder,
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
    if counts is None and s.rank(scores) == 2:
        if s.counts and boxes not in s.counts:
            raise GraphrtError("Its boxes have no LoD that graphrt can follow, to tell which image each is in.")
        counts = s.counts.get(boxes)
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
    return grouped(s, rows, counts), indices, counts


@lowers("matrix_nms", "matrix_nms(BBoxes, Scores) -> Out, Index, RoisNum")
def matrix_nms(
    s: BlockBuilder,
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
def nms(s: BlockBuilder, boxes: Var, *, threshold: float = 1.0) -> Var:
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


@lowers("", "retinanet_detection_output(BBoxes, Scores, Anchors, ImInfo)")
def retinanet_detections(
    s: BlockBuilder,
    deltas: Vars,
    scores: Vars,
    anchors: Vars,
    info: Var,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    nms_eta: float = 1.0,
) -> Var:
    """Rows of (class from 1, score, box), best first in each image. The last level has no threshold."""
    thresholds = [score_threshold] * (len(scores) - 1) + [0.0]
    levels = [_candidates(s, level, least, nms_top_k) for level, least in zip(scores, thresholds, strict=True)]
    chances = s.op("transpose", s.op("concat", *levels, axis=1), perm=[0, 2, 1])
    priors, info = s.op("concat", *(s.reshape(level, -1, 4) for level in anchors)), s.op("unsqueeze", info, [1])
    boxes = s.op("decode_boxes", s.op("concat", *deltas, axis=1), priors, s.like(1, priors), inclusive=True)
    boxes = _inside(s, s.op("div", boxes, s.op("gather", info, [2], axis=-1)), info)
    limits = {"iou_threshold": nms_threshold, "eta": nms_eta, "per_image": keep_top_k}
    chosen = s.ops("multiclass_nms", boxes, chances, score_threshold=-1e30, inclusive=True, outputs=4, **limits)
    score = s.op("gather", s.reshape(chances, -1), chosen[2])
    rows, _, counts = _detections(s, boxes, (s.math("add", chosen[0], 1), *chosen[1:]), score)
    order = by_image(s, s.ops("sort", score, descending=True, outputs=2)[1], images_of(s, rows, info))
    return grouped(s, s.op("gather", rows, order), counts)


def _candidates(s: BlockBuilder, scores: Var, threshold: float, limit: int) -> Var:
    """Minus infinity in place of all but each image's best `limit` scores above the threshold."""
    flat, lowest = s.op("as_matrix", scores), s.like(-math.inf, scores)
    if limit >= 0:
        best, places = s.ops("top_k", flat, s.math("minimum", s.dim(flat, 1), limit), outputs=2)
        flat = s.op("scatter_elements", s.op("expand", lowest, s.dims(flat)), places, best, axis=1)
    return s.reshape(s.op("where", s.math("greater", flat, threshold), flat, lowest), s.dims(scores))
