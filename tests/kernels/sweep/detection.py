"""Detectors' heads, on `n` boxes or cells."""

import math

import numpy as np

from tests.kernels.sweep.rows import between, normal, ort, row, sigmoid, wide


def some_boxes(n):
    corners = between(0, 30, n, 2)
    return np.hstack([corners, corners + between(4, 20, n, 2)])


def centres_and_sizes(boxes):
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]


def around(centres, sizes):
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def encode(boxes, priors, variances):
    (centre, size), (prior_centre, prior_size) = centres_and_sizes(boxes), centres_and_sizes(priors)
    return np.hstack([(centre - prior_centre) / prior_size, np.log(size / prior_size)]) / variances


def decode(deltas, priors, variances):
    (centre, size), moves = centres_and_sizes(priors), deltas * variances
    return around(centre + moves[:, :2] * size, np.exp(moves[:, 2:]) * size)


def overlap(a, b):
    shared = math.prod(max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1))
    return shared / (math.prod(a[2:] - a[:2]) + math.prod(b[2:] - b[:2]) - shared)


def survivors(boxes, scores):
    """(class, box) for what onnxruntime keeps of one image, at an overlap of 0.4 and a score of 0.1."""
    limits = [len(boxes)], np.float32([0.4]), np.float32([0.1])
    return ort("NonMaxSuppression", boxes[None].astype(np.float32), scores[None], *limits)[:, 1:].T


def coding(n):
    yield row("encode_boxes", some_boxes(n), some_boxes(n), between(0.1, 0.2, 4), want=encode)
    yield row("decode_boxes", normal(n, 4), some_boxes(n), between(0.1, 0.2, 4), want=decode)
    cells = np.column_stack([np.arange(n), np.zeros(n)])
    priors = around((cells + 0.5) * 8, np.array([6, 4])) / ([8 * n, 8] * 2)
    yield row("prior_boxes", normal(1, 1, 1, n), normal(1, 1, 8, 8 * n), sizes=((6, 4),), want=priors[None, :, None])

    def yolo(x, _):
        head = x[0, :, 0].T
        boxes = around((cells + sigmoid(head[:, :2])) * 8, np.exp(head[:, 2:4]) * [6, 4])
        return boxes[None], (sigmoid(head[:, 4:5]) * sigmoid(head[:, 5:]))[None]

    attrs = {"anchors": (6, 4), "classes": 2, "threshold": 0.0, "stride": 8, "clip": False}
    yield row("yolo_boxes", normal(1, 7, 1, n), np.int32([[8, 8 * n]]), **attrs, want=yolo)


def selection(n):
    boxes, scores = some_boxes(n), between(0.2, 1, 2, n)
    labels, kept = survivors(boxes, scores)
    want = np.column_stack([0 * kept, labels, kept])
    yield row("non_max_suppression", boxes[None], scores[None], n, 0.4, 0.1, want=want)
    want = tuple(map(np.int32, (labels, kept, labels * n + kept, [len(kept)])))
    yield row("multiclass_nms", boxes[None], scores[None], score_threshold=0.1, iou_threshold=0.4, want=want)

    ranked = np.argsort(-scores[0])
    overlaps = [[overlap(*wide(boxes[[i, j]])) for j in ranked[:rank]] for rank, i in enumerate(ranked)]
    factors = np.array(
        [min([1.0, *((1 - iou) / (1 - max(overlaps[j], default=0)) for j, iou in enumerate(o))]) for o in overlaps]
    )
    order = np.argsort(-scores[0, ranked] * factors)
    want = *map(np.int32, (0 * order, ranked[order], ranked[order], [n])), factors[order]
    yield row("matrix_nms", boxes[None], scores[None, :1], score_threshold=0.1, want=want)

    deltas, variances = between(-1, 1, n, 4), np.full((n, 4), 0.1, np.float32)
    moved = decode(wide(deltas), wide(boxes), variances).clip(0, 48)
    kept = survivors(moved, scores[:1])[1]
    operands = scores[:1, None, None], deltas.T[None, :, None], np.float32([[48, 48]]), boxes, variances
    want = moved[kept], scores[0, kept, None], np.int32([len(kept)])
    yield row("region_proposals", *operands, candidates=n, per_image=n, iou_threshold=0.4, want=want)

    large = centres_and_sizes(boxes)[1].prod(1) >= 12**2
    members = np.flatnonzero(~large), np.flatnonzero(large)
    places = np.where(large, (~large).sum() + large.cumsum(), (~large).cumsum()) - 1
    want = np.int32(places[:, None]), np.int32([[len(level)] for level in members]), *members
    yield row("pyramid_levels", boxes, levels=(2, 3), level=3, size=12, want=want)
