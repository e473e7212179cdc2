"""The dims that follow a picture's size, and what was made for one such size: shapes, and grids of anchors."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from graphrt.edit.placing import Entry, reshaped
from graphrt.ir import Builder


class Extent(NamedTuple):
    """A dim that varies: with the picture's height or width, as the sum of its `parts`, or with something else."""

    kind: Literal["height", "width", "joined", "other"]
    size: int  # In the export.
    source: tuple[str, int]  # A value and its axis, where a run finds it.
    parts: tuple["Factors", ...] = ()
    stride: int = 1  # Pixels of the picture, for each step along a height or a width.


Factors = tuple[int | Extent, ...]
"""A dim as a product, from the factor whose index changes slowest."""


def exported(factors: Factors) -> int:
    return math.prod(n.size if isinstance(n, Extent) else n for n in factors)


def follows_picture(factors: Factors) -> bool:
    return any(isinstance(n, Extent) and n.kind != "other" for n in factors)


def size_in_run(b: Builder, factors: Factors) -> Entry:
    sources = [n.source for n in factors if isinstance(n, Extent)]
    fixed = math.prod(n for n in factors if isinstance(n, int))
    sizes: list[Any] = [b.op("shape", name, start=axis, end=axis + 1) for name, axis in sources]
    return functools.reduce(lambda x, y: b.op("mul", x, y), sizes + [[fixed]] * (fixed != 1)) if sizes else fixed


def regrouped(dims: Sequence[Factors], shape: Sequence[int]) -> list[Factors] | None:
    """The factors of each dim after a reshape to `shape`, unless that cuts an extent, or one could go either way."""
    left: list[int | Extent] = []
    for factor in (n for factors in dims for n in factors if n != 1):
        merges = isinstance(factor, int) and left and isinstance(left[-1], int)
        left.append(exported((left.pop(), factor)) if merges else factor)
    groups: list[Factors] = []
    for size in shape:
        group: Factors = ()
        while size > 1 and left:
            factor = left.pop(0)
            if isinstance(factor, int) and factor > size and not factor % size:
                left.insert(0, factor // size)
                factor = size
            if exported((factor,)) <= 1 or size % exported((factor,)):
                return None
            group, size = (*group, factor), size // exported((factor,))
        groups.append(group)
    return None if left else groups


def as_grid(b: Builder, data: np.ndarray, dims: Sequence[Factors]) -> str | None:
    """Ops that give `data` for any size, if along each extent it stays the same, or counts cells or pixels."""
    for axis, factors in enumerate(dims):
        if len(factors) == 1 and isinstance(factors[0], Extent) and (parts := factors[0].parts):
            pieces = zip(np.split(data, np.cumsum(list(map(exported, parts)))[:-1], axis), parts, strict=True)
            grids = [as_grid(b, piece, [*dims[:axis], part, *dims[axis + 1 :]]) for piece, part in pieces]
            return None if None in grids else b.op("concat", *grids, axis=axis)
    flat = [n for factors in dims for n in factors]
    extents = {axis: n for axis, n in enumerate(flat) if isinstance(n, Extent)}
    if data.dtype.kind not in "fi" or any(n.parts or n.size < 2 for n in extents.values()):
        return None
    cells = data.reshape([exported((n,)) for n in flat])
    corner, fitted = _at(cells, dict.fromkeys(extents, 0)), np.zeros(cells.shape)
    grid = b.constant(corner)
    for axis, extent in extents.items():
        step = np.rint(_at(cells, dict.fromkeys(extents, 0) | {axis: 1}) - corner)
        if not np.isin(step, (0, 1, extent.stride)).all():
            return None
        along = [-1 if other == axis else 1 for other in range(cells.ndim)]
        fitted += np.arange(extent.size).reshape(along) * step
        count = b.op("range", 0, b.op("gather", size_in_run(b, (extent,)), 0), 1)
        counted = b.op("reshape", b.op("cast", count, dtype=data.dtype), along)
        grid = b.op("add", grid, b.op("mul", counted, step.astype(data.dtype)))
    if not np.allclose(corner + fitted, cells, rtol=1e-6, atol=0):
        return None
    return reshaped(b, grid, [size_in_run(b, factors) for factors in dims])


def _at(cells: np.ndarray, indices: Mapping[int, int]) -> np.ndarray:
    return cells[
        tuple(slice(indices[axis], indices[axis] + 1) if axis in indices else slice(None) for axis in range(cells.ndim))
    ]
