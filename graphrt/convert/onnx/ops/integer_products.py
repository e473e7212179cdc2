"""Products and convolutions of 8-bit codes: the standard's, and those that onnxruntime's quantisers write."""

from typing import Any

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.quantize import is_single, read_dynamic_quantize, read_quantize
from graphrt.convert.onnx.ops.windows import AutoPad, per_channel, window_attributes
from graphrt.kernels.base import Ints


@lowers("MatMulInteger")
def read_matmul_integer(node: Node, a: str, b: str, a_zero: str | None = None, b_zero: str | None = None) -> str:
    return node.b.op("integer_matmul", a, b, a_zero, b_zero)


@lowers("com.microsoft.MatMulIntegerToFloat")
def read_matmul_to_float(
    node: Node,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str | None = None,
    b_zero: str | None = None,
    bias: str | None = None,
) -> str:
    node.untrainable(a_scale, b_scale)
    y = node.b.op("cast_like", node.b.op("integer_matmul", a, b, a_zero, b_zero, a_scale, b_scale), a_scale)
    return node.b.op("add", y, bias) if bias else y


@lowers("com.microsoft.DynamicQuantizeMatMul")
def read_dynamic_matmul(
    node: Node, x: str, w: str, scale: str, zero: str | None = None, bias: str | None = None
) -> str:
    codes, x_scale, x_zero = read_dynamic_quantize(node, x)
    return read_matmul_to_float(node, codes, w, x_scale, scale, x_zero, zero, bias)


@lowers("QLinearMatMul")
def read_qlinear_matmul(
    node: Node, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, y_scale: str, y_zero: str
) -> str:
    node.untrainable(a_scale, b_scale)
    return read_quantize(
        node, node.b.op("integer_matmul", a, b, a_zero, b_zero, a_scale, b_scale), y_scale, y_zero, axis=-2
    )


@lowers("com.microsoft.QGemm")
def read_qgemm(
    node: Node,
    x: str,
    x_scale: str,
    x_zero: str,
    w: str,
    w_scale: str,
    w_zero: str,
    bias: str | None = None,
    y_scale: str | None = None,
    y_zero: str | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    b = node.b
    node.untrainable(x_scale, w_scale)
    x, w = b.op("transpose", x) if transA else x, b.op("transpose", w) if transB else w
    sums = b.op("integer_matmul", x, w, x_zero, w_zero)
    sums, x_scale = b.op("add", sums, bias) if bias else sums, b.op("affine", x_scale, scale=alpha)
    if y_scale is None:
        return b.op("dequantize", sums, b.op("mul", x_scale, w_scale))
    return _rescaled(node, sums, x_scale, w_scale, y_scale, y_zero)


def _rescaled(node: Node, sums: str, x_scale: str, w_scale: str, y_scale: str, y_zero: str | None) -> str:
    """Integer sums, with channels on axis 1, in the output's quantisation."""
    b = node.b
    node.untrainable(x_scale, w_scale, y_scale)
    scaled = b.op("dequantize", sums, b.op("div", b.op("mul", x_scale, w_scale), y_scale))
    return b.op("quantize", scaled, np.float32(1), y_zero)


@writes("integer_matmul")
def write_integer_matmul(
    g: Writer,
    a: Value,
    b: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    a_scale: Value | None = None,
    b_scale: Value | None = None,
) -> Value:
    y = g.node("MatMulInteger", a, b, _scalar_if_single(a_zero), _scalar_if_single(b_zero))
    if a_scale is None or b_scale is None:
        return y
    a_scale = a_scale.scalar() if is_single(a_scale) else a_scale.unsqueeze(1) if a_scale.rank == 1 else a_scale
    return y.cast("float32") * (a_scale.cast("float32") * _scalar_if_single(b_scale).cast("float32"))


def _scalar_if_single(values: Value | None) -> Any:
    return values.scalar() if values and is_single(values) and not values.has_rank(1) else values


@lowers("ConvInteger")
def read_conv_integer(
    node: Node,
    x: str,
    w: str,
    x_zero: str | None = None,
    w_zero: str | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    **window: Any,
) -> str:
    return node.b.op("integer_conv", x, w, x_zero, w_zero, **_window(auto_pad=auto_pad, **window))


def _window(
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> dict[str, Any]:
    return {"groups": group, **window_attributes(auto_pad, pads, strides, dilations)}


@lowers("QLinearConv")
def read_qlinear_conv(
    node: Node,
    x: str,
    x_scale: str,
    x_zero: str,
    w: str,
    w_scale: str,
    w_zero: str,
    y_scale: str,
    y_zero: str,
    bias: str | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    **window: Any,
) -> str:
    sums = node.b.op("integer_conv", x, w, x_zero, w_zero, bias, **_window(auto_pad=auto_pad, **window))
    return _rescaled(node, sums, x_scale, w_scale, y_scale, y_zero)


@writes("integer_conv")
def write_integer_conv(
    g: Writer,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    from graphrt.convert.onnx.ops.conv import conv_arguments

    x, attrs = conv_arguments(x, w, x_zero, **attrs)
    y = g.node("ConvInteger", x, w, _scalar_if_single(x_zero), _scalar_if_single(w_zero), **attrs)
    return y if bias is None else y + per_channel(bias, w.rank)


@lowers("com.microsoft.QLinearConv")
def read_qlinear_conv_in_layout(node: Node, x: str, *inputs: Any, channels_last: int = 0, **window: Any) -> str:
    y = read_qlinear_conv(node, to_channels_first(node, x) if channels_last else x, *inputs, **window)
    return to_channels_last(node, y) if channels_last else y


def to_channels_first(node: Node, x: str) -> str:
    return node.b.op("move_axis", x, source=-1, destination=1)


def to_channels_last(node: Node, x: str) -> str:
    return node.b.op("move_axis", x, source=1, destination=-1)
