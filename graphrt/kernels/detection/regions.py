"""Detection heads: pooling regions of interest, and suppressing overlapping boxes."""

import itertools
from typing import Any, Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact
from graphrt.kernels.arrays import jax, lax, transformed, xp
from graphrt.kernels.arrays.division import quotient
from graphrt.kernels.base import Array, Context, Host, NeedsValue
from graphrt.kernels.checks import require
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


def _regions_type(x: Fact, boxes: Fact, *, size: tuple[int, int]) -> Fact:
    return Fact(x.dtype, (boxes.dim(0), x.dim(1), *size))


@op(types=_regions_type)
def roi_align(
    ctx: Context,
    x: Array,
    boxes: Array,
    batch: Array,
    *,
    size: tuple[int, int],
    scale: float = 1.0,
    samples: int = 0,
    mode: Literal["avg", "max"] = "avg",
    aligned: bool = True,
) -> Array:
    """Pool each box (x1, y1, x2, y2) of image `batch` to `size`, from `samples` x `samples` bilinear reads per cell.

    With `samples` 0, a box gets about one read per pixel. "max" takes the largest weighted pixel, as ONNX defines it.
    """
    _check_images(x, batch)
    if samples:
        most: tuple[int, ...] = (samples, samples)
    elif (known := ctx.known(boxes)) is not None:
        extents = np.abs(known[:, 2:] - known[:, :2]).astype(np.float64).max(0, initial=0)[::-1]
        # Rounded up to a power of two, so that few variants are compiled. Each box masks the reads it does not need.
        most = tuple(
            1 << int(extent * scale / cells * 1.001).bit_length() for extent, cells in zip(extents, size, strict=True)
        )
    else:
        raise NeedsValue("With a sampling ratio of 0, the number of samples depends on the boxes' data.")
    return _align(x, boxes, batch, size, scale, samples, most, mode, aligned)


@transformed(lambda function: jax.jit(function, static_argnums=range(3, 9)))
def _align(
    x: Array,
    boxes: Array,
    batch: Array,
    size: tuple[int, int],
    scale: float,
    samples: int,
    most: tuple[int, int],
    mode: str,
    aligned: bool,
) -> Array:
    pixels = xp.moveaxis(widened(x), 1, -1)
    corners = widened(boxes)[:, xp.array([1, 0, 3, 2])] * scale - (0.5 if aligned else 0)
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    cells = quotient(extents if aligned else xp.maximum(extents, 1), xp.array(size, corners.dtype))
    counts = xp.full_like(cells, samples) if samples else xp.ceil(cells)

    def neighbours(axis: int, sample: Any) -> list[tuple[Array, Array]]:
        """The two pixels beside this sample of every cell along an axis, with their weights: [boxes, cells]."""
        length, cell, count = pixels.shape[1 + axis], cells[:, axis, None], xp.maximum(counts[:, axis, None], 1)
        place = starts[:, axis, None] + xp.arange(size[axis], dtype=cell.dtype) * cell + (sample + 0.5) * cell / count
        inside, place = (place >= -1) & (place <= length), xp.clip(place, 0, length - 1)
        low = xp.floor(place)
        index, past = xp.astype(low, np.int32), place - low
        return [(index, (1 - past) * inside), (xp.minimum(index + 1, length - 1), past * inside)]

    def read(total: Array, sample: Any) -> tuple[Array, None]:
        terms = xp.stack(
            [
                pixels[batch[:, None, None], row[:, :, None], column[:, None]] * (a[:, :, None] * b[:, None])[..., None]
                for (row, a), (column, b) in itertools.product(neighbours(0, sample[0]), neighbours(1, sample[1]))
            ]
        )
        merged = total + terms.sum(0) if mode == "avg" else xp.maximum(total, terms.max(0))
        return xp.where((sample < counts).all(1)[:, None, None, None], merged, total), None

    start = xp.full((len(boxes), *size, x.shape[1]), 0 if mode == "avg" else -np.inf, pixels.dtype)
    total, _ = lax.scan(read, start, np.indices(most).reshape(2, -1).T.astype(corners.dtype))
    reads = xp.maximum(counts, 0).prod(1)[:, None, None, None]
    y = xp.where(reads > 0, total / xp.maximum(reads, 1) if mode == "avg" else total, 0)
    return xp.moveaxis(y, -1, 1).astype(x.dtype)


@op(types=_regions_type)
def roi_pool(x: Array, boxes: Array, batch: Array, *, size: tuple[int, int], scale: float = 1.0) -> Array:
    """Max-pool each box (x1, y1, x2, y2) of image `batch`, rounded to whole pixels, to `size`. Empty cells are 0."""
    _check_images(x, batch)

    def covered(first: Array, last: Array, cells: int, length: int) -> Array:
        """Which pixels each cell covers along one axis: [cells, length]."""
        span = xp.maximum(last - first + 1, 1)
        cell = quotient(span, xp.asarray(cells, span.dtype))
        edges = xp.arange(cells + 1, dtype=first.dtype)[:, None] * cell
        pixel = xp.arange(length, dtype=first.dtype) - first
        return (pixel >= xp.floor(edges[:-1])) & (pixel < xp.ceil(edges[1:]))

    def pool(region: tuple[Array, Array]) -> Array:
        (x1, y1, x2, y2), image = region
        rows, columns = covered(y1, y2, size[0], x.shape[2]), covered(x1, x2, size[1], x.shape[3])
        strips = xp.where(rows[:, :, None], x[image][:, None], -np.inf).max(2)
        cells = xp.where(columns, strips[:, :, None], -np.inf).max(3)
        return xp.where(rows.any(1)[:, None] & columns.any(1), cells, 0)

    return lax.map(pool, (lax.round(widened(boxes) * scale), batch))


@op(types=lambda: Fact("int64", (None, 3)))
def non_max_suppression(
    boxes: Host,
    scores: Host,
    limit: Host | None = None,
    iou_threshold: Host | None = None,
    score_threshold: Host | None = None,
    *,
    centered: bool = False,
) -> np.ndarray:
    """Rows of (batch, class, box): per class, the best `limit` boxes that overlap no better one too much.

    `boxes` is [batch, boxes, 4], as two opposite corners or, if `centered`, a centre and a size. `scores` is
    [batch, classes, boxes].
    """
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise GraphrtError(
            f"Expected boxes [batch, n, 4] and scores [batch, classes, n]: {boxes.shape}, {scores.shape}."
        )
    first, second = boxes[..., :2], boxes[..., 2:]
    if centered:  # A box with a negative size overlaps nothing.
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    most, overlap, floor = suppression_limits(limit, iou_threshold, score_threshold)
    rows = []
    for image, label in np.argwhere((scores > floor).any(2)):
        candidates = np.flatnonzero(scores[image, label] > floor)
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        rows += [(image, label, box) for box in _suppress(low[image], high[image], ranked, most, overlap)]
    return np.array(rows, np.int64).reshape(-1, 3)


def _suppress(low: np.ndarray, high: np.ndarray, ranked: np.ndarray, most: float, overlap: float) -> list[int]:
    areas = (high - low).prod(1)
    kept: list[int] = []
    while ranked.size and len(kept) < most:
        best, rest = ranked[0], ranked[1:]
        kept.append(best)
        shared = np.maximum(np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest]), 0).prod(1)
        union = areas[best] + areas[rest] - shared
        ranked = rest[shared / np.where(union > 0, union, 1) <= overlap]
    return kept


def suppression_limits(*given: np.ndarray | None) -> list[float]:
    """The last three operands of `non_max_suppression`, as numbers."""
    pairs = itertools.zip_longest(given, (0, 0, -np.inf))
    return [default if value is None or value.size == 0 else value.item() for value, default in pairs]


def _check_images(x: Array, batch: Array) -> None:
    require((batch >= 0) & (batch < x.shape[0]), f"A box's batch index is outside the {x.shape[0]} image(s).")
