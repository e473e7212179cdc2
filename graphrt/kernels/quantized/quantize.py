"""Quantised tensors: to and from floats, and exact integer products."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, is_float, is_integer, limits
from graphrt.ir.facts import Fact
from graphrt.ir.lanes import Lane, apart, rows
from graphrt.ir.sizes import product
from graphrt.kernels.arrays import lax, with_slopes, xp
from graphrt.kernels.arrays.division import quotient
from graphrt.kernels.base import Array, DType, Ints, Shaped
from graphrt.kernels.elementwise.cast import cast_like, cast_like_type
from graphrt.kernels.layers.conv import conv, conv_type
from graphrt.kernels.layers.linalg import matmul_lanes, matmul_type
from graphrt.kernels.layers.window import Padding
from graphrt.kernels.operands import axis_of, dtype_for, widened
from graphrt.kernels.table import op

Rounding = Literal["up", "down", "nearest"]


@op(folds=True, converts=True, elementwise=True, types=cast_like_type)
def saturating_cast(x: Array, like: Shaped, *, saturate: bool = True, rounding: Rounding = "up") -> Array:
    """`cast_like`, but 8-bit floats stop at their largest number if `saturate`. `rounding` is for float8_e8m0fnu."""
    if not like.dtype.name.startswith("float8") or x.dtype == like.dtype:
        return cast_like(x, like)
    x = widened(xp.asarray(x)) if is_float(x.dtype) else xp.asarray(x, np.float32)
    if like.dtype == DTYPES["float8_e8m0fnu"]:
        return _power_of_two(x, saturate, rounding)
    largest = float(limits(like.dtype).max)
    return (xp.clip(x, -largest, largest) if saturate else x).astype(like.dtype)


def _power_of_two(x: Array, saturate: bool, rounding: Rounding) -> Array:
    """float8_e8m0fnu is the exponent field of a float32, so rounding is a carry out of the fraction."""
    bits = lax.bitcast_convert_type(x.astype(np.float32), np.uint32) & 0x7FFFFFFF
    carry = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}[rounding]
    smallest = 0x400000  # 2^-127, which has the code 0, is subnormal in float32.
    code = xp.where(bits < smallest + (smallest // 2 if rounding == "nearest" else 1), 0, (bits + carry) >> 23)
    code = xp.minimum(code, 254) if saturate else xp.where(bits < smallest, 255, xp.minimum(code, 255))
    return lax.bitcast_convert_type(xp.where(xp.isnan(x), 255, code).astype(np.uint8), DTYPES["float8_e8m0fnu"])


def spread(values: Array, shape: Ints, axis: int, block_size: int) -> Array:
    """Scales or zero points, made to broadcast: one in all, one per position of `axis`, or one per block of it."""
    if values.size == 1:
        return values.reshape(())
    axis = axis_of(axis, len(shape))
    if block_size:
        if values.shape != (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]):
            raise GraphrtError(f"Scales of shape {values.shape} do not fit blocks of {block_size} in shape {shape}.")
        return lax.slice_in_dim(xp.repeat(values, min(block_size, shape[axis]), axis), 0, shape[axis], axis=axis)
    if values.ndim == 1:
        return values.reshape(shape[axis], *[1] * (len(shape) - axis - 1))
    return xp.broadcast_to(values, shape)


def _quantize_type(x: Fact, scale: Fact, zero: Fact | None, *, dtype: str | None) -> Fact:
    return Fact(dtype or ("uint8" if zero is None else zero.dtype), x.shape)


def _scaled_lanes(x: Fact, scale: Fact, zero: Fact | None, *, axis: int, block_size: int) -> list[Lane]:
    shapes = [item.shape for item in (scale, zero) if item and product(item.shape) != 1]
    return [] if shapes and (block_size or max(map(len, shapes)) > 1) else apart(x, [axis] if shapes else [])


@op(quantized=True, converts=True, types=_quantize_type, batch=_scaled_lanes)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: DType | None = None,
    saturate: bool = True,
    precision: DType | None = None,
) -> Array:
    """x / scale, rounded to even, plus zero. The result has the dtype of `zero`, else `dtype`, else uint8."""
    target = dtype_for(dtype or "uint8") if zero is None else zero.dtype
    if dtype and dtype_for(dtype) != target:
        raise GraphrtError(f"The result should be {dtype}, but the zero point is {target}.")
    inner = dtype_for(precision) if precision else np.float32
    y = widened(quotient(x.astype(inner), spread(scale.astype(inner), x.shape, axis, block_size)))
    y = xp.round(y) if is_integer(target) else y
    if zero is not None:
        y = y + spread(zero.astype(y.dtype), x.shape, axis, block_size)
    if is_integer(target):
        return xp.astype(xp.clip(y, float(limits(target).min), float(limits(target).max)), target)
    return saturating_cast(y, xp.zeros((), target), saturate=saturate)


def dequantized_dtype(scale: Fact) -> str | None:
    return "float32" if scale.dtype and DTYPES[scale.dtype].itemsize == 1 else scale.dtype


@op(
    quantized=True,
    types=lambda x, scale, *, dtype: Fact(dtype or dequantized_dtype(scale), x.shape),
    batch=_scaled_lanes,
)
def dequantize(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, block_size: int = 0, dtype: DType | None = None
) -> Array:
    """(x - zero) * scale. The result has `dtype`, else that of `scale`."""
    y = x.astype(np.float32)
    if zero is not None:
        y = y - spread(zero.astype(np.float32), x.shape, axis, block_size)
    factor = scale.astype(np.float32 if scale.dtype.itemsize < 4 else scale.dtype)
    target = dtype_for(dtype) if dtype else np.float32 if scale.dtype.itemsize == 1 else scale.dtype
    return (y * spread(factor, x.shape, axis, block_size)).astype(target)


@op(quantized=True, converts=True, types=lambda x: [Fact("uint8", x.shape), Fact(x.dtype, ()), Fact("uint8", ())])
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    """`x` as uint8, with the scale and zero point that cover its range and 0."""
    low, high = xp.min(x, initial=0), xp.max(x, initial=0)
    scale = xp.where(high == low, 1, quotient(high - low, xp.asarray(255, x.dtype)))
    zero = xp.astype(xp.round(xp.clip(quotient(-low, scale), 0, 255)), np.uint8)
    return quantize(x, scale, zero), scale, zero


@with_slopes(None, lambda tangent, result, *_: tangent.astype(result.dtype))
def with_gradient_of(x: Array, like: Array) -> Array:
    """`x`, with the gradient of `like`."""
    return x


def dynamically_rounded(x: Array) -> Array:
    """`x` after `dynamic_quantize` and back. The gradient passes straight through."""
    return with_gradient_of(dequantize(*dynamic_quantize(x)), x)


def _signed(x: Array, zero: Array | None) -> tuple[Array, Array]:
    """The same differences x - zero, with `x` as int8, which has the fast product."""
    if x.dtype not in (np.int8, np.uint8):
        raise GraphrtError(f"An integer product takes int8 or uint8, but an operand is {x.dtype}.")
    offset = xp.zeros((), np.int32) if zero is None else zero.astype(np.int32)
    return (x, offset) if x.dtype == np.int8 else ((x ^ 128).view(np.int8), offset - 128)


def per_row(values: Array) -> Array:
    return values.reshape(()) if values.size == 1 else values[:, None] if values.ndim == 1 else values


def _integer_matmul_type(
    a: Fact, b: Fact, a_zero: Any, b_zero: Any, a_scale: Fact | None, b_scale: Fact | None
) -> Fact:
    if a_scale is None or b_scale is None:
        return Fact("int32", matmul_type(a, b).shape)
    narrow = {a_scale.dtype, b_scale.dtype} <= {"float16", "bfloat16", "float32"}
    return Fact("float32" if narrow else None, matmul_type(a, b).shape)


def _integer_matmul_lanes(a: Fact, b: Fact, *others: Fact | None) -> list[Lane]:
    """The stacks' axes and the rows, if `a` has one zero point and one scale, and `b` at most one for each column."""
    if any(x and product(x.shape) != 1 for x in others[::2]) or any(x and len(x.shape) > 1 for x in others):
        return []
    return matmul_lanes(a, b)[: -1 if len(b.shape) > 1 else None]


@op(product=True, quantized=True, types=_integer_matmul_type, batch=_integer_matmul_lanes)
def integer_matmul(
    a: Array,
    b: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
) -> Array:
    """(a - a_zero) @ (b - b_zero) in int32; or, with both scales, times those in float32.

    A vector of zero points or scales has one for each row of `a`, or for each column of `b`.
    """
    vectors = tuple(axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1)
    (a, a_offset), (b, b_offset) = _signed(xp.atleast_2d(a), a_zero), _signed(b[:, None] if b.ndim == 1 else b, b_zero)
    a_offset = per_row(a_offset)
    ones = xp.ones((*a.shape[:-2], 1, a.shape[-1]), a.dtype)  # Sums the columns of `b` without a wide copy of it.
    y = xp.matmul(xp.concatenate([a, ones], -2), b, preferred_element_type=np.int32)
    y = y[..., :-1, :] - a_offset * y[..., -1:, :]
    y = y - b_offset * (a.sum(-1, np.int32, keepdims=True) - a_offset * a.shape[-1])
    if a_scale is not None and b_scale is not None:
        y = y.astype(np.float32) * (per_row(widened(a_scale)) * widened(b_scale))
    return y.squeeze(vectors)


def _integer_conv_type(x: Fact, w: Fact, **attrs: Any) -> Fact:
    return Fact("int32", conv_type(x, w, None, layout="nchw", **attrs).shape)


@op(product=True, quantized=True, types=_integer_conv_type, batch=rows(0))
def integer_conv(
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
    """`conv` of x - x_zero with w - w_zero, exact in int32. `w_zero` may have a value for each output channel."""
    (x, x_offset), (w, w_offset) = _signed(x, x_zero), _signed(w, w_zero)
    rest, w = x - x_offset.reshape(()), w - spread(w_offset, w.shape, 0, 0)
    # Only floats are fast, and a GPU has no int32 convolution. Their sums are exact below 2^24, so the operands go
    # in digits that are small enough.
    room = 2**24 // max(math.prod(w.shape[1:]), 1)
    if room < 4:
        raise GraphrtError(f"An integer convolution with weights of shape {w.shape} has too many terms to be exact.")
    w_bits = 8 if room >= 2 * 255 else (room.bit_length() - 1) // 2
    x_bits = (room // min(2**w_bits, 255)).bit_length() - 1
    attrs: Any = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups, "padding": padding}
    y = xp.zeros((), np.int32) if bias is None else bias.reshape(-1, *[1] * (x.ndim - 2))
    for (x_shift, x_digit), (w_shift, w_digit) in itertools.product(_digits(rest, x_bits), _digits(w, w_bits)):
        part = xp.round(conv(x_digit, w_digit, **attrs))  # A GPU may convolve by transforms, which are not exact.
        y = y + (part.astype(np.int32) << (x_shift + w_shift))
    return y


def _digits(x: Array, bits: int) -> list[tuple[int, Array]]:
    """The place and the float32 value of each digit of numbers from -255 to 255. Only the highest has a sign."""
    shifts = range(0, 8, bits)
    return [(n, (x >> n if n == shifts[-1] else (x >> n) & (2**bits - 1)).astype(np.float32)) for n in shifts]
