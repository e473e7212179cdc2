"""Boxes as detectors write them: (x1, y1, x2, y2). With `inclusive`, x2 and y2 are pixels that belong to the box."""

from collections.abc import Sequence

import numpy as np

from graphrt.convert.onnx.ops import Value, Writer, writes


def halves(boxes: Value) -> tuple[Value, Value]:
    return boxes.cut(-1, 0, 2), boxes.cut(-1, 2)


def joined(first: Value, second: Value) -> Value:
    return first.g.op("concat", first, second, axis=-1)


def _cells(features: Value) -> Value:
    """The (x, y) of each cell of a channels-first tensor: [height, width, 2]."""
    g = features.g
    lines = g.count(features.dim(3)), g.count(features.dim(2)).unsqueeze(1)
    return g.op("stack", *(line.expand(features.dims(2)) for line in lines), axis=-1)


@writes("yolo_boxes")
def write_yolo_boxes(
    g: Writer,
    x: Value,
    image_sizes: Value,
    *,
    anchors: Sequence[int],
    classes: int,
    threshold: float,
    stride: int,
    clip: bool,
    spread: float,
    iou_weight: float | None,
) -> tuple[Value, Value]:
    count = len(anchors) // 2
    cells = (x if iou_weight is None else x.cut(1, count)).reshape(0, count, 5 + classes, x.dims(2)).move_axis(2, -1)
    confidence = cells.cut(-1, 4, 5).apply("sigmoid")
    if iou_weight is not None:
        overlap = x.cut(1, 0, count).unsqueeze(4).apply("sigmoid")
        confidence = confidence.apply("pow", 1 - iou_weight) * overlap.apply("pow", iou_weight)
    grid, image = x.like(x.dims().take([3, 2])), x.like(image_sizes.take([1, 0], 1)).unsqueeze(1, 2, 3)
    centre = (x.like(_cells(x)) + cells.cut(-1, 0, 2).apply("sigmoid") * spread - 0.5 * (spread - 1)) * image / grid
    half = cells.cut(-1, 2, 4).apply("exp") * np.reshape(anchors, (count, 1, 1, 2)) * image / (grid * (2 * stride))
    low, high = centre - half, centre + half
    if clip:
        low, high = low.apply("maximum", 0), high.apply("minimum", image - 1)
    faint, scores = confidence < threshold, confidence * cells.cut(-1, 5).apply("sigmoid")
    return faint.choose(0, joined(low, high)).reshape(0, -1, 4), faint.choose(0, scores).reshape(0, -1, classes)


@writes("prior_boxes")
def write_prior_boxes(
    g: Writer,
    features: Value,
    image: Value,
    *,
    sizes: Sequence[tuple[float, float]],
    steps: tuple[float, float] | None,
    offset: float,
    clip: bool,
) -> Value:
    cells, pixels = (x.dims().take([3, 2]).cast("float64") for x in (features, image))
    centres = ((_cells(features).cast("float64") + offset) * (steps or pixels / cells)).unsqueeze(2)
    boxes = features.like(joined(*((centres + side * np.array(sizes) / 2) / pixels for side in (-1, 1))))
    return boxes.apply("clip", 0, 1) if clip else boxes


def _centre_and_size(boxes: Value, inclusive: bool) -> tuple[Value, Value]:
    low, high = halves(boxes)
    size = high - low + 1 if inclusive else high - low
    return low + size / 2, size


@writes("encode_boxes")
def write_encode_boxes(g: Writer, boxes: Value, priors: Value, variances: Value, *, inclusive: bool) -> Value:
    (centre, size), (low, high) = _centre_and_size(priors, inclusive), halves(boxes)
    growth = (_centre_and_size(boxes, inclusive)[1] / size).apply("abs").apply("log")
    return joined(((low + high) / 2 - centre) / size, growth) / variances


@writes("decode_boxes")
def write_decode_boxes(g: Writer, deltas: Value, priors: Value, variances: Value, *, inclusive: bool) -> Value:
    return apply_deltas(deltas * variances, priors, inclusive)


def apply_deltas(deltas: Value, priors: Value, inclusive: bool) -> Value:
    (centre, size), (move, growth) = _centre_and_size(priors, inclusive), halves(deltas)
    centre, half = centre + move * size, growth.apply("exp") * size / 2
    return joined(centre - half, centre + half - 1 if inclusive else centre + half)
