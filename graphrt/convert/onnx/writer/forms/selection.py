"""Choosing among a detector's boxes, by Paddle's rules: loops over the images, and over the classes that score."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphrt.convert.onnx.writer import flow
from graphrt.convert.onnx.writer.forms.boxes import apply_deltas, halves, joined
from graphrt.convert.onnx.writer.forms.slices import places_in
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value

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

    return flow.repeat(count, empty, append)


def _area(boxes: Value, inclusive: bool) -> Value:
    """0 for a box whose corners are the wrong way round."""
    low, high = halves(boxes)
    sides = (high < low).choose(0, high - low + int(inclusive))
    return sides.take(0, -1) * sides.take(1, -1)


def _overlap(a: Value, b: Value, inclusive: bool) -> Value:
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    shared = _area(joined(a_low.apply("maximum", b_low), a_high.apply("minimum", b_high)), inclusive)
    return shared / (shared > 0).choose(_area(a, inclusive) + _area(b, inclusive) - shared, 1)


def _suppress(boxes: Value, threshold: float, eta: float, inclusive: bool, limit: int = -1) -> Value:
    """Greedy suppression of boxes that come best first. Gives the places of those that stay."""
    g, most = boxes.g, boxes.dim(0) if limit < 0 else boxes.g.vector(limit)
    if not inclusive and 0 <= threshold <= 1 and (eta >= 1 or threshold <= 0.5):
        low, high = halves(boxes)
        ranks = -g.count(boxes.dim(0)).cast("float32").unsqueeze(0, 1)
        upright = joined(low, high.apply("maximum", low)).unsqueeze(0)
        return g.op("non_max_suppression", upright, ranks, most, threshold).take(2, 1)

    def step(_: Value, kept: Value, left: Value, worst: Value, bound: Value) -> list[Value]:
        first, rest = left.cut(0, 0, 1), left.cut(0, 1)
        worst = worst.cut(0, 1).apply("maximum", _overlap(boxes.take(first), boxes.take(rest), inclusive))
        bound = (bound > 0.5).choose(bound * eta, bound) if eta < 1 else bound
        staying = _where(worst <= bound)
        return [staying.dim(0) > 0, g.vector(kept, first), rest.take(staying), worst.take(staying), bound]

    state = [g.vector(), g.count(boxes.dim(0)), boxes.like(0).expand(boxes.dim(0)), boxes.like(threshold)]
    return flow.loop(g, most, boxes.dim(0) > 0, state, step)[0]


def _decay(boxes: Value, sigma: float | None, inclusive: bool) -> Value:
    places = boxes.g.count(boxes.dim(0))
    better = places < places.unsqueeze(1)
    overlaps = better.choose(_overlap(boxes.unsqueeze(1), boxes, inclusive), 0)
    worst = overlaps.reduce("max", 1)
    factors = (
        (1 - overlaps) / (1 - worst) if sigma is None else ((worst * worst - overlaps * overlaps) * sigma).apply("exp")
    )
    return (better & ~factors.apply("isnan")).choose(factors, 1).reduce("min", 1)


def _detections(
    boxes: Value,
    scores: Value,
    counts: Value | None,
    limits: tuple[float, int, int],
    per_class: Callable[[Value, Value], tuple[Value, Value]],
    per_image: Callable[[Value], Value],
) -> list[Value]:
    """Each detection's class, box index and score index, the number in each image, and each detection's factor.

    `limits` are the score threshold, the most candidates in a class, and the background's class. `per_class` maps
    the ranked boxes and their places to the places that stay and their factors. `per_image` picks among the products.
    """
    g, (threshold, most, background) = boxes.g, limits
    all_boxes, all_scores = boxes.reshape(-1, 4), scores.flat()
    nothing = [g.constant(np.zeros((0, 3), np.int64)), scores.like([])]
    counts = scores.dim(0) if counts is None else g.vector(counts)

    def image(number: Value) -> list[Value]:
        if scores.rank == 2:  # Each class has boxes of its own.
            start = g.op("cumsum", counts, 0, exclusive=True).take(number)
            indices = places_in(scores).cut(0, start, start + counts.take(number)).transpose(1, 0)
        else:
            indices = places_in(scores.take(number)) + number * scores.dims(1).reduce("prod")
        passing = all_scores.take(indices) > threshold
        labels = _where(passing.reduce("any", 1) & ~g.count(scores.dim(1)).equals(background))

        def of_class(place: Value) -> list[Value]:
            label = labels.take(place)
            own = indices.take(label)

            def box_indices(places: Value) -> Value:
                return own.take(places) if scores.rank == 2 else places + number * scores.dim(2)

            candidates = _where(passing.take(label))
            ranked = candidates.take(_best(all_scores.take(own.take(candidates)), most))
            kept, factors = per_class(all_boxes.take(box_indices(ranked)), ranked)
            return [g.op("stack", label.expand(kept.dims()), box_indices(kept), own.take(kept), axis=1), factors]

        rows, factors = _collected(labels.dim(0) if most else g.vector(0), nothing, of_class)
        chosen = per_image(all_scores.take(rows.take(2, 1)) * factors)
        return [rows.take(chosen), factors.take(chosen), chosen.dims()]

    rows, factors, totals = _collected(
        counts.dim(0) if scores.rank == 2 else scores.dim(0), [*nothing, g.vector()], image
    )
    return [*(rows.take(column, 1).cast("int32") for column in range(3)), totals.cast("int32"), factors]


@writes("multiclass_nms")
def multiclass_nms(
    g: Graph,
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
    def suppressed(ranked: Value, places: Value) -> tuple[Value, Value]:
        kept = places.take(_suppress(ranked, iou_threshold, eta, inclusive))
        return _ascending(kept) if scores.rank == 2 else kept, scores.like(1).expand(kept.dims())

    limits = score_threshold, per_class, background
    return _detections(boxes, scores, counts, limits, suppressed, lambda found: _ascending(_best(found, per_image)))[:4]


@writes("matrix_nms")
def matrix_nms(
    g: Graph,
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
    def decayed(ranked: Value, places: Value) -> tuple[Value, Value]:
        return places, scores.like(_decay(ranked, sigma, inclusive))

    def best(found: Value) -> Value:
        order = _best(found, per_image)
        return order.take(_where(found.take(order) > decayed_threshold))

    return _detections(boxes, scores, None, (score_threshold, per_class, background), decayed, best)


@writes("region_proposals")
def region_proposals(
    g: Graph,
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
            rows = rows.take(_suppress(rows.cut(1, 0, 4), iou_threshold, eta, inclusive, per_image or -1))
        count = rows.dim(0).apply("maximum", 1)
        return [g.op("concat", rows, rows.like(np.zeros((1, 5)))).cut(0, 0, count), count]

    rows, totals = _collected(scores.dim(0), [scores.like(np.zeros((0, 5))), g.vector()], image)
    return rows.cut(1, 0, 4), rows.cut(1, 4), totals.cast("int32")


@writes("pyramid_levels")
def pyramid_levels(
    g: Graph,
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
