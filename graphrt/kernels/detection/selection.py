"""Choosing among a detector's boxes, by Paddle's rules. These ops run on the host, and a negative limit is none.

Boxes are (x1, y1, x2, y2). With `inclusive`, x2 and y2 are pixels that belong to the box.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import MOST_VALUES, Fact
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.base import Host
from graphrt.kernels.detection.boxes import apply_deltas
from graphrt.kernels.table import op

_MAX_GROWTH = math.log(1000 / 16)


def _detections_type(boxes: Fact, scores: Fact) -> list[Fact]:
    return [*[Fact("int32", (None,))] * 4, Fact(scores.dtype if scores.dtype == boxes.dtype else None, (None,))]


@op(types=_detections_type)
def multiclass_nms(
    boxes: Host,
    scores: Host,
    counts: Host | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    eta: float = 1.0,
    per_class: int = -1,
    per_image: int = -1,
    background: int = -1,
    inclusive: bool = False,
) -> tuple[np.ndarray, ...]:
    """Suppress overlaps within each class, among its best `per_class` boxes, and keep the best `per_image` of all.

    `boxes` is [batch, n, 4] and `scores` [batch, classes, n]. Or each class has boxes of its own: [n, classes, 4] and
    [n, classes], with `counts` of them in each image. Gives each detection's class, its flat index into the boxes and
    into the scores, and the number in each image.
    """
    images = []
    for box_indices, score_indices in _images(boxes, scores, counts):
        found = [np.zeros((0, 3), np.int32)]
        for label, ranked in _candidates(scores.ravel()[score_indices], score_threshold, per_class, background):
            candidates = boxes.reshape(-1, 4)[box_indices[label, ranked]]
            kept = ranked[_suppress(candidates, iou_threshold, eta, inclusive, per_image)]
            kept = np.sort(kept) if scores.ndim == 2 else kept
            found.append(np.stack([np.full(len(kept), label), box_indices[label, kept], score_indices[label, kept]], 1))
        images.append(np.concatenate(found))
    return best_of_each_image(images, scores, per_image)


def best_of_each_image(images: list[np.ndarray], scores: np.ndarray, limit: int) -> tuple[np.ndarray, ...]:
    """The results of `multiclass_nms`, from each image's rows of (class, index of the box, index of the score)."""
    return _columns([rows[np.sort(_best(scores.flat[rows[:, 2]], limit))] for rows in images])


@op(types=_detections_type)
def matrix_nms(
    boxes: Host,
    scores: Host,
    *,
    score_threshold: float,
    decayed_threshold: float = 0.0,
    sigma: float | None = None,
    per_class: int = -1,
    per_image: int = -1,
    background: int = -1,
    inclusive: bool = False,
) -> tuple[np.ndarray, ...]:
    """Lower the score of each box by its overlap with better ones: linearly, or by a Gaussian with `sigma`.

    Operands and results are as in `multiclass_nms`, best first, followed by each detection's factor.
    """
    images, factors = [], [np.zeros(0, scores.dtype)]
    for box_indices, score_indices in _images(boxes, scores, None):
        found, decays = [np.zeros((0, 3), np.int32)], [np.zeros(0, scores.dtype)]
        for label, kept in _candidates(scores.ravel()[score_indices], score_threshold, per_class, background):
            decays.append(_decay(boxes.reshape(-1, 4)[box_indices[label, kept]], sigma, inclusive))
            found.append(np.stack([np.full(len(kept), label), box_indices[label, kept], score_indices[label, kept]], 1))
        rows, decay = np.concatenate(found), np.concatenate(decays)
        decayed = scores.ravel()[rows[:, 2]] * decay
        order = _best(decayed, per_image)
        order = order[decayed[order] > decayed_threshold]
        images.append(rows[order])
        factors.append(decay[order])
    return (*_columns(images), np.concatenate(factors))


def _region_proposals_type(scores: Fact) -> list[Fact]:
    return [Fact(scores.dtype, (None, 4)), Fact(scores.dtype, (None, 1)), Fact("int32", (scores.dim(0),))]


@op(types=_region_proposals_type)
def region_proposals(
    scores: Host,
    deltas: Host,
    image_sizes: Host,
    anchors: Host,
    variances: Host,
    *,
    candidates: int,
    per_image: int,
    iou_threshold: float,
    eta: float = 1.0,
    min_size: float = 1.0,
    inclusive: bool = False,
    scaled: bool = False,
) -> tuple[np.ndarray, ...]:
    """Faster R-CNN's proposals: the best `candidates` anchors, moved, clipped to the image, and suppressed.

    `scores` is [batch, anchors, height, width], and `deltas` has four channels for each of its. Gives the boxes, their
    scores as a column, and the number in each image. An image without a proposal gets one box of zeros.
    If `scaled`, each image's height and width are followed by a factor, and `min_size` is from before that scaling.
    """
    found = []
    for score, delta, size in zip(scores, deltas, image_sizes, strict=True):
        score, delta = score.transpose(1, 2, 0).ravel(), delta.transpose(1, 2, 0).reshape(-1, 4)
        order = _best(score, candidates or -1)
        moves = delta[order] * variances.reshape(-1, 4)[order]
        moves[:, 2:] = np.minimum(moves[:, 2:], _MAX_GROWTH)
        with on_numpy():
            boxes = apply_deltas(moves, anchors.reshape(-1, 4)[order], inclusive)
        boxes = boxes.clip(0, np.tile(size[1::-1], 2) - inclusive).astype(scores.dtype)
        large = ((boxes[:, 2:] - boxes[:, :2]) / (size[2] if scaled else 1) + inclusive >= max(min_size, 1)).all(1)
        rows = np.column_stack([boxes, score[order]])[large]
        if iou_threshold > 0:
            rows = rows[_suppress(rows[:, :4], iou_threshold, eta, inclusive, per_image or -1)]
        found.append(rows if len(rows) else np.zeros((1, 5), scores.dtype))
    rows = np.concatenate(found)
    return rows[:, :4], rows[:, 4:], np.array([len(image) for image in found], np.int32)


def _pyramid_levels_type(boxes: Fact, *, levels: tuple[int, int]) -> list[Fact]:
    count = levels[1] - levels[0] + 1
    members = [Fact("int64", (None,))] * min(count, MOST_VALUES)
    return [Fact("int32", (boxes.dim(0), 1)), Fact("int32", (count, None)), *members]


@op(types=_pyramid_levels_type)
def pyramid_levels(
    boxes: Host, counts: Host | None = None, *, levels: tuple[int, int], level: int, size: int, inclusive: bool = False
) -> tuple[np.ndarray, ...]:
    """Share boxes among the `levels` of a feature pyramid. One of this `size` goes to `level`, and twice that one up.

    Gives a column of each box's place once they are sorted by level, the number in each level and image, and then
    the indices of each level's boxes.
    """
    counts = _checked(counts, len(boxes))
    chosen = np.floor(np.log2(np.sqrt(_area(boxes, inclusive)) / size + 1e-6) + level).clip(*levels)
    members = [np.flatnonzero(chosen == each) for each in range(levels[0], levels[1] + 1)]
    image = np.repeat(np.arange(len(counts)), counts)
    totals = np.array([np.bincount(image[indices], minlength=len(counts)) for indices in members], np.int32)
    return (np.argsort(np.concatenate(members)).astype(np.int32)[:, None], totals, *members)


def _checked(counts: np.ndarray | None, total: int) -> np.ndarray:
    if counts is not None and (counts.sum() != total or (counts < 0).any()):
        raise GraphrtError(f"The images are said to have {counts.tolist()} boxes, but there are {total} in all.")
    return np.array([total]) if counts is None else counts


def image_edges(counts: np.ndarray | None, total: int) -> Iterator[tuple[int, int]]:
    """Where each image's boxes start and stop."""
    return itertools.pairwise(itertools.accumulate(_checked(counts, total).tolist(), initial=0))


def _images(
    boxes: np.ndarray, scores: np.ndarray, counts: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each image, the flat indices of its boxes and of its scores, both [classes, n]."""
    places = np.arange(scores.size).reshape(scores.shape)
    if boxes.shape != ((*scores.shape, 4) if scores.ndim == 2 else (*scores.shape[::2], 4)):
        raise GraphrtError(f"Boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}.")
    if scores.ndim == 2:
        yield from ((places[start:stop].T,) * 2 for start, stop in image_edges(counts, len(scores)))
    else:
        box_places = np.arange(boxes.size // 4).reshape(boxes.shape[:2])
        yield from ((np.broadcast_to(box, score.shape), score) for box, score in zip(box_places, places, strict=True))


def _candidates(scores: np.ndarray, threshold: float, limit: int, background: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each class that has scores above the threshold, with the best of them."""
    passing = scores > threshold
    for label in np.flatnonzero(passing.any(1)).tolist():
        if label != background and limit != 0:
            indices = np.flatnonzero(passing[label])
            yield label, indices[_best(scores[label, indices], limit)]


def _best(scores: np.ndarray, limit: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[: None if limit < 0 else limit]


def _columns(images: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    rows = np.concatenate([np.zeros((0, 3)), *images]).astype(np.int32)
    return (*rows.T, np.array([len(image) for image in images], np.int32))


def _suppress(boxes: np.ndarray, threshold: float, eta: float, inclusive: bool, limit: int = -1) -> list[int]:
    """Greedy suppression of boxes that come best first. Above 0.5, each box kept scales the threshold by `eta`."""
    kept: list[int] = []
    left, worst = np.arange(len(boxes)), np.zeros(len(boxes), boxes.dtype)
    while left.size and len(kept) != limit:
        kept.append(left[0])
        worst = np.maximum(worst[1:], _overlap(boxes[left[0]], boxes[left[1:]], inclusive))
        threshold = threshold * eta if eta < 1 and threshold > 0.5 else threshold
        left, worst = left[1:][worst <= threshold], worst[worst <= threshold]
    return kept


def _decay(boxes: np.ndarray, sigma: float | None, inclusive: bool) -> np.ndarray:
    overlaps = np.tril(_overlap(boxes[:, None], boxes, inclusive), -1)  # Of each box with the better ones.
    worst = overlaps.max(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = (1 - overlaps) / (1 - worst) if sigma is None else np.exp((worst**2 - overlaps**2) * sigma)
    return np.fmin.reduce(factors, 1, where=np.tri(len(boxes), k=-1, dtype=bool), initial=1)


def _area(boxes: np.ndarray, inclusive: bool) -> np.ndarray:
    """0 for a box whose corners are the wrong way round."""
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return np.where((width < 0) | (height < 0), 0, (width + inclusive) * (height + inclusive))


def _overlap(a: np.ndarray, b: np.ndarray, inclusive: bool) -> np.ndarray:
    """Intersection over union."""
    common = np.concatenate([np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])], -1)
    shared = _area(common, inclusive)
    return shared / np.where(shared > 0, _area(a, inclusive) + _area(b, inclusive) - shared, 1)
