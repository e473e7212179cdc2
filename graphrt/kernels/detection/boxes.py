"""Boxes as detectors write them: (x1, y1, x2, y2). With `inclusive`, x2 and y2 are pixels that belong to the box."""

from typing import Any

import numpy as np

from graphrt.ir.facts import Fact, broadcast
from graphrt.ir.lanes import rows
from graphrt.ir.sizes import product
from graphrt.kernels.arrays import nn, xp
from graphrt.kernels.base import Array, Ints, Shaped
from graphrt.kernels.table import op


def _yolo_boxes_type(x: Fact, *, anchors: tuple[int, ...], classes: int) -> tuple[Fact, Fact]:
    count = product((len(anchors) // 2, x.dim(2), x.dim(3)))
    return Fact(x.dtype, (x.dim(0), count, 4)), Fact(x.dtype, (x.dim(0), count, classes))


@op(types=_yolo_boxes_type, batch=rows(0, 1))
def yolo_boxes(
    x: Array,
    image_sizes: Array,
    *,
    anchors: Ints,
    classes: int,
    threshold: float,
    stride: int,
    clip: bool = True,
    spread: float = 1.0,
    iou_weight: float | None = None,
) -> tuple[Array, Array]:
    """Decode a YOLOv3 head into boxes in pixels and class scores, both zero where the confidence is below `threshold`.

    `x` is [batch, anchors * (5 + classes), height, width]. With `iou_weight`, a predicted IoU per anchor comes first.
    `anchors` lists widths and heights in turn, and `image_sizes` is [batch, 2] as (height, width).
    """
    (batch, _, height, width), count = x.shape, len(anchors) // 2
    cells = x if iou_weight is None else x[:, count:]
    cells = xp.moveaxis(cells.reshape(batch, count, 5 + classes, height, width), 2, -1)
    confidence = nn.sigmoid(cells[..., 4:5])
    if iou_weight is not None:
        confidence = confidence ** (1 - iou_weight) * nn.sigmoid(x[:, :count, :, :, None]) ** iou_weight
    grid, corners = np.array([width, height], x.dtype), np.indices((width, height)).T.astype(x.dtype)
    image = image_sizes[:, None, None, None, ::-1].astype(x.dtype)
    centre = (corners + nn.sigmoid(cells[..., :2]) * spread - 0.5 * (spread - 1)) * image / grid
    half = xp.exp(cells[..., 2:4]) * np.array(anchors, x.dtype).reshape(count, 1, 1, 2) * image / (2 * stride * grid)
    low, high = centre - half, centre + half
    if clip:
        low, high = xp.maximum(low, 0), xp.minimum(high, image - 1)
    boxes, scores = xp.concatenate([low, high], -1), confidence * nn.sigmoid(cells[..., 5:])
    total = count * height * width
    return (
        xp.astype(xp.where(confidence < threshold, 0, boxes), x.dtype).reshape(batch, total, 4),
        xp.astype(xp.where(confidence < threshold, 0, scores), x.dtype).reshape(batch, total, classes),
    )


def _prior_boxes_type(features: Fact, *, sizes: tuple[Any, ...]) -> Fact:
    return Fact(features.dtype, (features.dim(2), features.dim(3), len(sizes), 4))


@op(folds=True, types=_prior_boxes_type)
def prior_boxes(
    features: Shaped,
    image: Shaped,
    *,
    sizes: tuple[tuple[float, float], ...],
    steps: tuple[float, float] | None = None,
    offset: float = 0.5,
    clip: bool = False,
) -> np.ndarray:
    """SSD's boxes of each (width, height) around each cell, as shares of the image: [height, width, sizes, 4]."""
    cells, pixels = features.shape[:1:-1], np.array(image.shape[:1:-1])
    centres = ((np.indices(cells).T + offset) * (pixels / cells if steps is None else steps))[:, :, None]
    boxes = np.concatenate([(centres + side * np.array(sizes) / 2) / pixels for side in (-1, 1)], -1)
    return (boxes.clip(0, 1) if clip else boxes).astype(features.dtype)


def _coded_boxes_type(boxes: Fact, priors: Fact, variances: Fact) -> Fact:
    dtype = boxes.dtype if boxes.dtype == priors.dtype == variances.dtype else None
    return Fact(dtype, broadcast(broadcast(boxes.shape, priors.shape), variances.shape))


@op(types=_coded_boxes_type)
def encode_boxes(boxes: Array, priors: Array, variances: Array, *, inclusive: bool = False) -> Array:
    """The move of the centre and the log of the growth that turn `priors` into `boxes`, divided by `variances`."""
    (centre, size), target_size = _centre_and_size(priors, inclusive), _centre_and_size(boxes, inclusive)[1]
    move = ((boxes[..., :2] + boxes[..., 2:]) / 2 - centre) / size
    return xp.concatenate([move, xp.log(xp.abs(target_size / size))], -1) / variances


@op(types=_coded_boxes_type)
def decode_boxes(deltas: Array, priors: Array, variances: Array, *, inclusive: bool = False) -> Array:
    """Move and grow `priors` by `deltas` times `variances`."""
    return apply_deltas(deltas * variances, priors, inclusive)


def apply_deltas(deltas: Any, priors: Any, inclusive: bool) -> Any:
    centre, size = _centre_and_size(priors, inclusive)
    centre, half = centre + deltas[..., :2] * size, xp.exp(deltas[..., 2:]) * size / 2
    return xp.concatenate([centre - half, centre + half - int(inclusive)], -1)


def _centre_and_size(boxes: Any, inclusive: bool) -> tuple[Any, Any]:
    size = boxes[..., 2:] - boxes[..., :2] + int(inclusive)
    return boxes[..., :2] + size / 2, size
