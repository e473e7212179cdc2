"""Pack a product's weights, so that they are in memory only once."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphrt.cpu.direct.halves import Form
from graphrt.formats.shelf import let_go, place_of
from graphrt.native import kernels

_PIECE = 2**20  # Elements.
_WHOLE_PANELS = 64  # Columns, on every instruction set.

_SHARED: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def packed(w: np.ndarray, factor: np.ndarray | None, form: Form, format: Any) -> Any:
    """`w * factor` for `Linear`. A shelved matrix is packed once for all the ops, branches and plans that read it."""
    place = place_of(w)
    key = place, format, w.shape, w.strides, w.dtype, None if factor is None else factor.tobytes()
    if place and (weights := _SHARED.get(key)) is not None:
        return weights
    weights = kernels.Weights(*w.shape, format)
    for rows, columns in _pieces(w):
        piece = form.as_float32(w[rows, columns])
        weights.fill(piece, None if factor is None else factor[columns], rows.start, columns.start)
        let_go(w[rows, columns])
    if place:
        weights.source = w  # While it lives, nothing else can come to be in its place.
        _SHARED[key] = weights
    return weights


def _pieces(w: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Rows and columns that lie together in memory."""
    (depth, width), whole = w.shape, slice(0, None)
    if w.strides[0] >= w.strides[1]:
        step = max(_PIECE // width, 1)
        return ((slice(row, row + step), whole) for row in range(0, depth, step))
    step = max(_PIECE // (depth * _WHOLE_PANELS), 1) * _WHOLE_PANELS
    return ((whole, slice(column, column + step)) for column in range(0, width, step))
