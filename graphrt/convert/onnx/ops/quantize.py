"""Quantised tensors. Around a product, they are written in the forms that onnxruntime runs on its integer kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.types import dtype_of
from graphrt.ir import DTYPES, is_float, is_integer, limits


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def read_quantize(
    node: Node,
    x: str,
    scale: str,
    zero: str | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> str:
    node.untrainable(scale, zero)
    types = {"dtype": _dtype_or_none(output_dtype), "precision": _dtype_or_none(precision)}
    return node.b.op("quantize", x, scale, zero, axis=axis, block_size=block_size, saturate=bool(saturate), **types)


def _dtype_or_none(code: int) -> str | None:
    return dtype_of(code) if code else None


@writes("quantize")
def write_quantize(
    g: Writer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int,
    block_size: int,
    dtype: str | None,
    saturate: bool,
    precision: str | None,
) -> Value:
    target = zero.dtype if zero else dtype or "uint8"
    if zero and (y := _qlinear_matmul(x, scale, zero) or _qlinear_conv(x, scale, zero)):
        return y
    if precision in (None, "float32") and (found := _arguments(scale.cast("float32"), zero, axis, block_size)):
        (scale, zero), attrs = found
        zero = zero or (None if target == "uint8" else g.constant(0, target).expand(scale.dims()))
        if target in ("int16", "uint16"):
            g.require(21, f"ONNX's QuantizeLinear to {target}")
        saturates = int(saturate) if target.startswith("float8") else None
        if DTYPES[target].itemsize <= 2 and target not in ("float16", "bfloat16"):
            return g.node("QuantizeLinear", x.cast("float32"), scale, zero, saturate=saturates, **attrs)
    inner = precision or "float32"
    y = (x.cast(inner) / _spread(scale.cast(inner), x, axis, block_size)).widened()
    y = y.apply("round") if is_integer(target) else y
    y = y + _spread(y.like(zero), x, axis, block_size) if zero else y
    if is_integer(target):
        return y.apply("clip", int(limits(target).min), int(limits(target).max)).cast(target)
    return g.op("saturating_cast", y, g.constant(0, target), saturate=saturate)


def _spread(values: Value, x: Value, axis: int, block_size: int) -> Value:
    """Scales or zero points, made to broadcast against `x`."""
    if is_single(values):
        return values.scalar()
    if block_size:
        return values.take(x.g.count(x.dim(axis)) / block_size, x.axis(axis))
    return values.unsqueeze(*range(1, x.rank - x.axis(axis))) if values.rank == 1 else values


def is_single(values: Value) -> bool:
    return (dims := values.fixed()) is not None and math.prod(dims) == 1


def _arguments(scale: Value, zero: Value | None, axis: int, block_size: int) -> tuple[list[Any], Any] | None:
    """The scale, zero point and attributes for QuantizeLinear or DequantizeLinear, if those take these shapes."""
    if is_single(scale) and (zero is None or is_single(zero)):
        return [scale.scalar(), zero and zero.scalar()], {}
    if not (block_size or scale.has_rank(1)) or is_single(scale):
        return None
    zero = zero.scalar().expand(scale.dims()) if zero and is_single(zero) else zero
    return [scale, zero], {"axis": axis, "block_size": block_size or None}


def _qlinear_matmul(x: Value, scale: Value, zero: Value) -> Value | None:
    """An integer product that is scaled and quantised again."""
    call = x.made_by.get("integer_matmul")
    if call is None or len(call.operands) < 6 or not all(call.operands) or not is_single(scale):
        return None
    a, b, a_zero, b_zero, a_scale, b_scale = call.operands
    if zero.dtype not in ("int8", "uint8") or not is_single(a_scale):
        return None
    a_scale, b_scale, scale = (item.cast("float32") for item in (a_scale, b_scale, scale))
    return x.g.node("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)


def _qlinear_conv(x: Value, scale: Value, zero: Value) -> Value | None:
    """An integer convolution whose sums are scaled by (x_scale * w_scale) / y_scale, and rounded."""
    from graphrt.convert.onnx.ops.conv import conv_arguments

    scaled = x.made_by.get("dequantize")
    if scaled is None or any(scaled.operands[2:]) or scaled.attrs["axis"] != 1 or scaled.attrs["block_size"]:
        return None
    call, ratio = scaled.operands[0].made_by.get("integer_conv"), scaled.operands[1].made_by.get("div")
    product = ratio and ratio.operands[0].made_by.get("mul")
    if not (call and ratio and product) or scale.data != 1 or zero.dtype not in ("int8", "uint8"):
        return None
    image, w, image_zero, w_zero, bias = call.first(5)
    (image_scale, w_scale), y_scale = product.operands, ratio.operands[1]
    if not (image_zero and w_zero and all(map(is_single, (image_scale, y_scale, zero)))) or y_scale.dtype != "float32":
        return None
    image, attrs = conv_arguments(image, w, image_zero, **call.attrs)
    return x.g.node("QLinearConv", image, image_scale, image_zero, w, w_scale, w_zero, y_scale, zero, bias, **attrs)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def read_dequantize(
    node: Node,
    x: str,
    scale: str,
    zero: str | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> str:
    node.untrainable(scale, zero)
    return node.b.op("dequantize", x, scale, zero, axis=axis, block_size=block_size, dtype=_dtype_or_none(output_dtype))


@writes("dequantize")
def write_dequantize(
    g: Writer, x: Value, scale: Value, zero: Value | None = None, *, axis: int, block_size: int, dtype: str | None
) -> Value:
    target = dtype or ("float32" if DTYPES[scale.dtype].itemsize == 1 else scale.dtype)
    is_code = DTYPES[x.dtype].itemsize <= (1 if is_float(x.dtype) else 2) or (x.dtype == "int32" and zero is None)
    fits = is_code and x.dtype != "bool" and scale.dtype != "float64" and (zero is None or zero.dtype == x.dtype)
    if x.dtype in ("int8", "uint8") and zero is None and scale.has_rank(0, 1) and not block_size:
        zero = x.like(np.zeros(scale.fixed() or ()))  # onnxruntime's integer kernels want it spelt out, and unshared.
        zero.name = f"{x.name}_zero_point"
    if fits and (found := _arguments(scale.cast("float32"), zero, axis, block_size)):
        if x.dtype in ("int16", "uint16"):
            g.require(21, f"ONNX's DequantizeLinear of {x.dtype}")
        return g.node("DequantizeLinear", x, *found[0], **found[1]).cast(target)
    y = x.cast("float32")
    y = y - _spread(y.like(zero), x, axis, block_size) if zero else y
    return (scale.widened().like(y) * _spread(scale.widened(), x, axis, block_size)).cast(target)


@lowers("DynamicQuantizeLinear")
def read_dynamic_quantize(node: Node, x: str) -> tuple[str, ...]:
    return node.b.ops("dynamic_quantize", x, outputs=3)


@writes("dynamic_quantize")
def write_dynamic_quantize(g: Writer, x: Value) -> Sequence[Value]:
    codes, scale, zero = g.nodes("DynamicQuantizeLinear", x.cast("float32"), outputs=3)
    return codes, x.like(scale), zero


def without_saturation(a: Value, w: Value) -> Value:
    """The dequantised matrix `w` of a product with `a`, from uint8 codes if its int8 ones are too large.

    On x86 without VNNI, onnxruntime adds neighbouring products with int8 weights in 16 bits, and clips that sum.
    A model that came as ONNX has made its own choice.
    """
    call = w.made_by.get("dequantize")
    if call is None or "dequantize" not in a.made_by or w.g.domains:
        return w
    codes, scale, zero = call.first(3)
    if codes.dtype != "int8" or codes.weights is None or codes.rank != 2 or zero is not None:
        return w
    stored = np.asarray(codes.weights, np.int16)
    if np.abs(stored[:-1:2] + stored[1::2]).max(initial=0) <= 128:
        return w
    return w.g.op("dequantize", (codes.cast("int32") + 128).cast("uint8"), scale, np.uint8(128), **call.attrs)
