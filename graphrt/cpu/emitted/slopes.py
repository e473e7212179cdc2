"""The ops that `passes/slopes.py` emits. They carry gradients where a value's own are missing, and are never saved."""

from typing import Any

import ml_dtypes
import numpy as np

from graphrt.ir import is_inexact, is_integer
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Ints, Shaped
from graphrt.kernels.layers.conv import conv
from graphrt.kernels.layers.window import Padding
from graphrt.kernels.operands import widened
from graphrt.kernels.quantized.quantize import per_row, spread, with_gradient_of
from graphrt.kernels.table import op


@op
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
    limits: Any = (ml_dtypes.iinfo if is_integer(codes.dtype) else ml_dtypes.finfo)(codes.dtype)
    reached = (xp.round(y) if is_integer(codes.dtype) else y) + offset
    return xp.where((reached >= float(limits.min)) & (reached <= float(limits.max)), y + offset, 0)


@op
def _float_matmul(
    a: Array,
    b: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
) -> Array:
    """`integer_matmul` in float32."""
    vectors = tuple(axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1)
    a, b = xp.atleast_2d(a).astype(np.float32), (b[:, None] if b.ndim == 1 else b).astype(np.float32)
    a = a if a_zero is None else a - per_row(a_zero.astype(np.float32))
    y = a @ (b if b_zero is None else b - b_zero.astype(np.float32))
    if a_scale is not None and b_scale is not None:
        y = y * (per_row(widened(a_scale)) * widened(b_scale))
    return y.squeeze(vectors)


@op
def _float_conv(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    bias: Array | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    padding: Padding = "explicit",
) -> Array:
    """`integer_conv` in float32."""
    x, w = x.astype(np.float32), w.astype(np.float32)
    x = x if x_zero is None else x - x_zero.astype(np.float32).reshape(())
    w = w if w_zero is None else w - spread(w_zero.astype(np.float32), w.shape, 0, 0)
    bias = None if bias is None else bias.astype(np.float32)
    return conv(x, w, bias, strides=strides, pads=pads, dilations=dilations, groups=groups, padding=padding)
