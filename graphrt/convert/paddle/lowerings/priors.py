"""The boxes that a detector starts from, around each cell of a feature map: [height, width, boxes, 4]."""

import math
from collections.abc import Sequence

import numpy as np

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.registry import lowers
from graphrt.errors import GraphrtError

_MAX_LISTED = 64
_MAX_PER_CELL = 1 << 16


def _check_lengths(*lists: Sequence[float]) -> None:
    if max(map(len, lists)) > _MAX_LISTED:
        raise GraphrtError(f"It has more than {_MAX_LISTED} sizes or aspect ratios, which is the limit.")


def _with_variances(s: BlockBuilder, boxes: Var, variances: Sequence[float]) -> tuple[Var, Var]:
    return boxes, s.op("expand", s.op("cast_like", list(variances), boxes), s.dims(boxes))


def _cells(s: BlockBuilder, features: Var) -> Var:
    """Each cell's (column, row): [height, width, 1, 2]."""
    rows, columns = s.reshape(count_to(s, s.dim(features, 2)), -1, 1), count_to(s, s.dim(features, 3))
    pairs = s.op("stack", *(s.op("expand", line, s.dims(features, 2)) for line in (columns, rows)), axis=-1)
    return s.op("cast_like", s.op("unsqueeze", pairs, [2]), features)


@lowers("prior_box", "prior_box(Input, Image) -> Boxes, Variances")
def prior_box(
    s: BlockBuilder,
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
    _check_lengths(min_sizes, aspect_ratios)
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
    return _with_variances(s, boxes, variances)


@lowers("", "density_prior_box(Input, Image) -> Boxes, Variances")
def density_prior_box(
    s: BlockBuilder,
    features: Var,
    image: Var,
    *,
    fixed_sizes: Sequence[float],
    fixed_ratios: Sequence[float],
    densities: Sequence[int],
    variances: Sequence[float],
    clip: bool = True,
    flatten_to_2d: bool = False,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
) -> tuple[Var, Var]:
    """Each size is repeated on a square grid within the cell, a whole number of pixels apart."""
    _check_lengths(fixed_sizes, fixed_ratios)
    if len(fixed_ratios) * sum(density**2 for density in densities) > _MAX_PER_CELL:
        raise GraphrtError(f"It has more than {_MAX_PER_CELL:,} boxes for each cell, which is the limit.")
    boxes = [
        ([density], [column + 0.5, row + 0.5], [size * ratio**0.5 / 2, size / ratio**0.5 / 2])
        for size, density in zip(fixed_sizes, densities, strict=True)
        for ratio in fixed_ratios
        for row in range(density)
        for column in range(density)
    ]
    counts, places, halves = (s.op("cast_like", np.array(part), features) for part in zip(*boxes, strict=True))
    pixels, cells = (s.op("cast_like", s.op("gather", s.dims(x), [3, 2]), features) for x in (image, features))
    steps = s.op("cast_like", [step_w, step_h], features) if step_w and step_h else s.op("div", pixels, cells)
    span = s.op("floor", s.op("reduce_mean", steps))
    shifts = s.op("sub", s.op("mul", places, s.op("floor_div", span, counts)), s.math("div", span, 2))
    centres = s.op("add", s.op("mul", s.math("add", _cells(s, features), offset), steps), shifts)
    low, high = (s.op("div", s.op(side, centres, halves), pixels) for side in ("sub", "add"))
    corners = s.op("concat", s.math("maximum", low, 0), s.math("minimum", high, 1), axis=-1)
    corners = s.op("clip", corners, s.like(0, corners), s.like(1, corners)) if clip else corners
    return _with_variances(s, s.reshape(corners, -1, 4) if flatten_to_2d else corners, variances)


@lowers("anchor_generator", "anchor_generator(Input) -> Anchors, Variances")
def anchor_generator(
    s: BlockBuilder,
    features: Var,
    *,
    anchor_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variances: Sequence[float],
    stride: Sequence[float] = (16.0, 16.0),
    offset: float = 0.5,
) -> tuple[Var, Var]:
    """Faster R-CNN's anchors, in pixels. A cell is given each aspect ratio in whole pixels, and then scaled."""
    _check_lengths(anchor_sizes, aspect_ratios)
    steps, corners = np.array(stride), []
    for ratio in aspect_ratios:
        width = math.floor(np.sqrt(np.float32(steps.prod() / ratio)) + 0.5)
        shape = np.array([width, math.floor(np.float32(width * ratio) + 0.5)])
        reaches = [(size / steps * shape - 1) / 2 for size in anchor_sizes]
        corners += [[*-reach, *reach] for reach in reaches]
    first = s.op("cast_like", np.array(corners) + np.tile(offset * (steps - 1), 2), features)
    moves = s.op("tile", s.op("mul", _cells(s, features), s.op("cast_like", steps, features)), [1, 1, 1, 2])
    return _with_variances(s, s.op("add", first, moves), variances)
