"""Ops whose data decides the shape of their result. They return positions, so gathers carry the gradient."""

import numpy as np

from graphrt.ir.facts import Fact
from graphrt.kernels.base import Host
from graphrt.kernels.operands import axis_of
from graphrt.kernels.table import op


@op(types=lambda x: Fact("int64", (None if x.shape is None else len(x.shape) or 1, None)))
def nonzero(x: Host) -> np.ndarray:
    """The int64 coordinates of the elements that are not 0, shaped [rank, count]. A scalar counts as a vector."""
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)


@op(types=lambda: [Fact("int64", (None,))] * 3)
def unique(x: Host, *, axis: int | None = None, sorted: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the distinct elements, or slices along `axis`: where each first occurs, which each of `x` is, and how often.

    They are in ascending order, or else in that of their first occurrence. Without `axis`, `x` is flattened.
    """
    if x.dtype.kind == "V":  # NumPy cannot sort the narrow types.
        x = x.astype(np.float32)
    _, first, inverse, counts = np.unique(x, True, True, True, None if axis is None else axis_of(axis, x.ndim))
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return first.astype(np.int64), inverse.reshape(-1).astype(np.int64), counts.astype(np.int64)
