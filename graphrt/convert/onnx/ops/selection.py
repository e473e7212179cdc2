"""Choosing among a detector's boxes, by Paddle's rules."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphrt.convert.onnx.ops import Value, Writer, writes
from graphrt.convert.onnx.ops.boxes import apply_deltas, halves, joined

_MAX_GROWTH = math.log(1000 / 16)


def _where(flags: Value) -> Value:
    return flags.g.op("nonzero", flags).squeeze(0)


def _best(scores: Value, limit: int) -> Value:
    count = scores.dim(0) if limit < 0 else scores.dim(0).apply("minimum", limit)
    return scores.g.ops("top_k", scores, count, outputs=2)[1]


def _ascending(numbers: Value) -> Value:
    return numbers.g.op("sort", numbers)


def _collected(count: Value, empty: Sequence[Value], step: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """The results of `step` for each number below `count`, joined along the first dim."""

    def append(number: Value, *so_far: Value) -> list[Value]:
        return [count.g.op("concat", *pair) for pair in zip(so_far, step(number), strict=True)]

    return count.g.repeat(count, empty, append)


def _area(boxes: Value, inclusive: bool) -> Value:
    """0 for a box whose corners are the wrong way round."""
    low, high = halves(boxes)
    sides = (high < low).choose(0, high - low + int(inclusive))
    return sides.take(0, -1) * sides.take(1, -1)


def _overlap(a: Value, b: Value, inclusive: bool) -> Value:
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    shared = _area(joined(a_low.apply("maximum", b_low), a_high.apply("minimum", b_high)), inclusive)
    return shared / (shared > 0).choose(_area(a, inclusive) + _area(b, inclusive) - shared, 1)


def _suppress(boxes: Value, present: Value, threshold: float, eta: float, inclusive: bool, limit: int) -> Value:
    """Greedy suppression in each row of `boxes`, which come best first. Gives the (row, place) of those that stay.

    Only those that are `present` count. ONNX's op does it wherever it gives the same result.
    """
    g = boxes.g
    most = boxes.dim(1) if limit < 0 else g.vector(limit)

    def by_op() -> list[Value]:
        ranks = present.choose(-g.count(boxes.dim(1)).cast("float32"), -math.inf).unsqueeze(1)
        low, high = halves(boxes)
        upright = joined(low, high + 1 if inclusive else high.apply("maximum", low))
        return [g.op("non_max_suppression", upright, ranks, most, threshold, -1e30).take([0, 2], 1)]

    def step(_: Value, kept: Value, left: Value, worst: Value, bound: Value) -> list[Value]:
        first = g.op("argmax", left.cast("int32"), axis=1, keepdims=True)
        chosen = g.count(boxes.dim(1)).equals(first) & left
        best = g.op("gather_nd", boxes, first, batch_dims=1).unsqueeze(1)
        worst = worst.apply("maximum", _overlap(best, boxes, inclusive))
        bound = (bound > 0.5).choose(bound * eta, bound) if eta < 1 else bound
        left = left & ~chosen & (worst <= bound)
        return [left.reduce("any"), kept | chosen, left, worst, bound]

    def by_loop() -> list[Value]:
        """No shape changes from step to step, or OpenVINO would not read it."""
        state = [present & ~present, present, boxes.like(0).expand(present.dims()), boxes.like([threshold])]
        return [g.op("nonzero", g.loop(most, present.reduce("any"), state, step)[0]).transpose(1, 0)]

    if not 0 <= threshold <= 1 or (eta < 1 and threshold > 0.5) or (inclusive and not threshold):
        return by_loop()[0]
    if not inclusive:
        return by_op()[0]
    # Inclusive boxes less than a pixel apart do not overlap, but do once they are widened. Only thin ones can do so
    # by more than the threshold.
    thin = (boxes.take([2, 3], 2) - boxes.take([0, 1], 2) < (1 / threshold - 1) / 2 + 0.01).reduce("any", 2) & present
    return g.branch(thin.reduce("any"), by_loop, by_op)[0]


def _decay(boxes: Value, sigma: float | None, inclusive: bool) -> Value:
    places = boxes.g.count(boxes.dim(0))
    better = places < places.unsqueeze(1)
    overlaps = better.choose(_overlap(boxes.unsqueeze(1), boxes, inclusive), 0)
    worst = overlaps.reduce("max", 1)
    factors = (
        (1 - overlaps) / (1 - worst) if sigma is None else ((worst * worst - overlaps * overlaps) * sigma).apply("exp")
    )
    return (better & ~factors.apply("isnan")).choose(factors, 1).reduce("min", 1)


def _by_image_and_class(scores: Value, counts: Value | None) -> Value:
    """Scores of [n, classes] as [images, classes, n], in which those of the other images never pass."""
    g = scores.g
    counts = scores.dim(0) if counts is None else g.vector(counts)
    ends, places = g.op("cumsum", counts, 0).unsqueeze(1, 2), g.count(scores.dim(0))
    return ((places < ends) & (places >= ends - counts.unsqueeze(1, 2))).choose(scores.transpose(1, 0), -math.inf)


def _in_image(images: Value, batch: Value) -> Value:
    """[images, detections], with 1 where the detection is in the image."""
    return images.equals(images.g.count(batch).unsqueeze(1)).cast("int32")


def _best_of_each_image(images: Value, scores: Value, batch: Value, limit: int) -> Value:
    order = _best(scores, -1)
    inside = _in_image(images.take(order), batch)
    ranks = (images.g.op("cumsum", inside, 1) * inside).reduce("sum", 0)
    return _ascending(order.take(_where(ranks <= limit)))


@writes("multiclass_nms")
def write_multiclass_nms(
    g: Writer,
    boxes: Value,
    scores: Value,
    counts: Value | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    eta: float,
    per_class: int,
    per_image: int,
    background: int,
    inclusive: bool,
) -> list[Value]:
    """Each class of each image that has candidates becomes one row, and all the rows are suppressed at once."""
    table = scores if scores.rank == 3 else _by_image_and_class(scores, counts)
    sizes = g.node("Shape", table)  # Never a constant, so that the file's head can be resized.
    batch, classes, count = (sizes.cut(0, axis, axis + 1) for axis in range(3))
    passing = (table > score_threshold).cast("float32").reduce("sum", 2)
    rows = g.op("nonzero", (passing > 0) | g.count(classes).equals(0)).transpose(1, 0)  # So there is always one.
    images, labels = rows.cut(1, 0, 1), rows.cut(1, 1)
    width = g.vector(passing.reduce("max")).apply("maximum", 1).apply("minimum", count)
    width = width.apply("minimum", per_class) if per_class > 0 else width
    own = g.op("gather_nd", table, rows)
    best, places = g.ops("top_k", (own > score_threshold).choose(own, -math.inf), width, outputs=2)
    if scores.rank == 3:
        box_indices, score_indices = images * count + places, (images * classes + labels) * count + places
    else:
        box_indices = score_indices = places * classes + labels
    present = (best > score_threshold) & ~labels.equals(background)
    candidates = boxes.reshape(-1, 4).take(box_indices)
    kept = _suppress(candidates, present, iou_threshold, eta, inclusive, per_image if per_class else 0)
    row = kept.take(0, 1)
    flat = row * width + kept.take(1, 1)
    if scores.rank == 2:  # These are listed by their places.
        order = g.ops("sort", row * count + places.flat().take(flat), outputs=2)[1]
        row, flat = row.take(order), flat.take(order)
    if per_image >= 0:
        chosen = _best_of_each_image(images.flat().take(row), best.flat().take(flat), batch, per_image)
        row, flat = row.take(chosen), flat.take(chosen)
    columns = labels.flat().take(row), box_indices.flat().take(flat), score_indices.flat().take(flat)
    return [*(column.cast("int32") for column in columns), _in_image(images.flat().take(row), batch).reduce("sum", 1)]


@writes("matrix_nms")
def write_matrix_nms(
    g: Writer,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    decayed_threshold: float,
    sigma: float | None,
    per_class: int,
    per_image: int,
    background: int,
    inclusive: bool,
) -> list[Value]:
    """It loops over the images, and over the classes that score."""
    nothing = [g.constant(np.zeros((0, 3), np.int64)), scores.like([])]

    def image(number: Value) -> list[Value]:
        own_boxes, own_scores = boxes.take(number), scores.take(number)
        passing = own_scores > score_threshold
        labels = _where(passing.reduce("any", 1) & ~g.count(scores.dim(1)).equals(background))

        def of_class(place: Value) -> list[Value]:
            label = labels.take(place)
            candidates = _where(passing.take(label))
            ranked = candidates.take(_best(own_scores.take(label).take(candidates), per_class))
            indices = (ranked + first * scores.dim(2) for first in (number, number * scores.dim(1) + label))
            factors = scores.like(_decay(own_boxes.take(ranked), sigma, inclusive))
            return [g.op("stack", label.expand(ranked.dims()), *indices, axis=1), factors]

        rows, factors = _collected(labels.dim(0) if per_class else g.vector(0), nothing, of_class)
        decayed = scores.flat().take(rows.take(2, 1)) * factors
        order = _best(decayed, per_image)
        chosen = order.take(_where(decayed.take(order) > decayed_threshold))
        return [rows.take(chosen), factors.take(chosen), chosen.dims()]

    rows, factors, totals = _collected(scores.dim(0), [*nothing, g.vector()], image)
    return [*(rows.take(column, 1).cast("int32") for column in range(3)), totals.cast("int32"), factors]


@writes("region_proposals")
def write_region_proposals(
    g: Writer,
    scores: Value,
    deltas: Value,
    image_sizes: Value,
    anchors: Value,
    variances: Value,
    *,
    candidates: int,
    per_image: int,
    iou_threshold: float,
    eta: float,
    min_size: float,
    inclusive: bool,
    scaled: bool,
) -> Sequence[Value]:
    def image(number: Value) -> list[Value]:
        score, delta = (x.take(number).transpose(1, 2, 0) for x in (scores, deltas))
        order = _best(score.flat(), candidates or -1)
        move, growth = halves(delta.reshape(-1, 4).take(order) * variances.reshape(-1, 4).take(order))
        moves = joined(move, growth.apply("minimum", _MAX_GROWTH))
        corner = scores.like(image_sizes.take(number).take([1, 0, 1, 0])) - int(inclusive)
        boxes = apply_deltas(moves, anchors.reshape(-1, 4).take(order), inclusive).apply("clip", 0, corner)
        low, high = halves(boxes)
        sides = (high - low) / scores.like(image_sizes.take(number).take([2])) if scaled else high - low
        large = (sides + int(inclusive) >= max(min_size, 1)).reduce("all", 1)
        rows = joined(boxes, score.flat().take(order).unsqueeze(1)).take(_where(large))
        if iou_threshold > 0:
            ranked = g.op("concat", rows.cut(1, 0, 4), rows.like(np.zeros((1, 4)))).unsqueeze(0)  # Never empty.
            present = (g.count(ranked.dim(1)) < rows.dim(0)).unsqueeze(0)
            rows = rows.take(_suppress(ranked, present, iou_threshold, eta, inclusive, per_image or -1).take(1, 1))
        count = rows.dim(0).apply("maximum", 1)
        return [g.op("concat", rows, rows.like(np.zeros((1, 5)))).cut(0, 0, count), count]

    rows, totals = _collected(scores.dim(0), [scores.like(np.zeros((0, 5))), g.vector()], image)
    return rows.cut(1, 0, 4), rows.cut(1, 4), totals.cast("int32")


@writes("pyramid_levels")
def write_pyramid_levels(
    g: Writer,
    boxes: Value,
    counts: Value | None = None,
    *,
    levels: tuple[int, int],
    level: int,
    size: int,
    inclusive: bool,
) -> Sequence[Value]:
    counts = boxes.dim(0) if counts is None else g.vector(counts)
    scale = (_area(boxes, inclusive).apply("sqrt") / size + 1e-6).apply("log2")
    chosen = (scale + level).apply("floor").apply("clip", *levels)
    members = [_where(chosen.equals(each)) for each in range(levels[0], levels[1] + 1)]
    ends = g.op("cumsum", counts, 0).unsqueeze(1)
    starts = ends - counts.unsqueeze(1)
    totals = [((indices >= starts) & (indices < ends)).cast("int32").reduce("sum", 1) for indices in members]
    places = g.ops("sort", g.vector(*members), outputs=2)[1]
    return places.cast("int32").unsqueeze(1), g.op("stack", *totals), *members
