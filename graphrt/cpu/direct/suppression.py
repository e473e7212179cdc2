"""Non-maximum suppression, by ONNX's rules and by Paddle's."""

from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import Call, Operand
from graphrt.kernels.table import native_kernel
from graphrt.native import kernels

_ANY_CORNERS, _CENTERED, _LOW_HIGH, _INCLUSIVE = range(4)
_ALL = 2**31


@native_kernel("non_max_suppression")
def non_max_suppression(*_: Operand, centered: bool) -> Call:
    from graphrt.kernels.detection.regions import suppression_limits

    def call(boxes: np.ndarray, scores: np.ndarray, *limits: np.ndarray | None) -> Any:
        most, overlap, floor = suppression_limits(*limits)
        if boxes.ndim != 3 or not isinstance(most, int):
            return NotImplemented
        form = _CENTERED if centered else _ANY_CORNERS
        rows = kernels.survivors(boxes[:, None], scores, form, floor, overlap, 1, _ALL, min(most, _ALL))
        return rows if rows is NotImplemented else rows.astype(np.int64)

    return call


@native_kernel("multiclass_nms")
def multiclass_nms(
    *_: Operand,
    score_threshold: float,
    iou_threshold: float,
    eta: float,
    per_class: int,
    per_image: int,
    background: int,
    inclusive: bool,
) -> Call:
    from graphrt.kernels.detection.selection import best_of_each_image, image_edges

    limits = (_ALL if limit < 0 else min(limit, _ALL) for limit in (per_class, per_image))
    rule = _INCLUSIVE if inclusive else _LOW_HIGH, score_threshold, iou_threshold, eta, *limits

    def with_shared_boxes(boxes: np.ndarray, scores: np.ndarray) -> Any:
        if (rows := kernels.survivors(boxes[:, None], scores, *rule)) is NotImplemented:
            return rows
        images, labels, places = rows[rows[:, 1] != background].T
        batch, classes, count = scores.shape
        found = np.stack([labels, images * count + places, (images * classes + labels) * count + places], 1)
        by_image = np.split(found, np.searchsorted(images, range(1, batch)))
        return best_of_each_image(by_image, scores, per_image)

    def with_own_boxes(boxes: np.ndarray, scores: np.ndarray, counts: np.ndarray | None) -> Any:
        by_image = []
        for start, stop in image_edges(counts, len(scores)):
            rows = kernels.survivors(boxes[None, start:stop].swapaxes(1, 2), scores[start:stop].T[None], *rule)
            if rows is NotImplemented:
                return rows
            rows = rows[rows[:, 1] != background]
            _, labels, places = rows[np.lexsort((rows[:, 2], rows[:, 1]))].T
            indices = (start + places) * scores.shape[1] + labels
            by_image.append(np.stack([labels, indices, indices], 1))
        return best_of_each_image(by_image, scores, per_image)

    def call(boxes: np.ndarray, scores: np.ndarray, counts: np.ndarray | None = None) -> Any:
        if boxes.ndim != 3 or (scores.ndim == 2 and boxes.shape[:2] != scores.shape):
            return NotImplemented
        return with_own_boxes(boxes, scores, counts) if scores.ndim == 2 else with_shared_boxes(boxes, scores)

    return call
