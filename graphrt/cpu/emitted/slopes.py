"""The ops that `passes/slopes.py` emits. They carry gradients where a value's own are missing, and are never saved."""

import numpy as np

from graphrt.ir import is_inexact, is_integer, limits
from graphrt.ir.facts import like_first
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Shaped
from graphrt.kernels.quantized.quantize import spread, with_gradient_of
from graphrt.kernels.table import op


@op(types=like_first)
def _graft(x: Array, like: Array) -> Array:
    """The value of `x`, with the gradient of `like`. That is computed only for its gradient."""
    return with_gradient_of(x, like) if is_inexact(x.dtype) else x


@op
def _unrounded(
    codes: Shaped,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    clips: bool = True,
) -> Array:
    """`quantize` to the dtype of `codes`, in float32 and without rounding. It is flat where the codes saturate."""
    y = x.astype(np.float32) / spread(scale.astype(np.float32), x.shape, axis, block_size)
    offset = 0 if zero is None else spread(zero.astype(np.float32), x.shape, axis, block_size)
    if not clips:
        return y + offset
    ends = limits(codes.dtype)
    reached = (xp.round(y) if is_integer(codes.dtype) else y) + offset
    return xp.where((reached >= float(ends.min)) & (reached <= float(ends.max)), y + offset, 0)
