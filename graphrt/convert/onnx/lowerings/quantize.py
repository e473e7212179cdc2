"""Quantised ops: the standard's, and those that onnxruntime's quantisers write."""

from typing import Any, Literal, get_args

import numpy as np

from graphrt.convert.onnx.lowerings.conv import AutoPad, max_pool, window_attributes
from graphrt.convert.onnx.registry import Lowering, Node, lowering_for, lowers
from graphrt.convert.onnx.types import dtype_of
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints
from graphrt.kernels.quantized import gguf


def _dtype(code: int) -> str | None:
    return dtype_of(code) if code else None


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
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
    types = {"dtype": _dtype(output_dtype), "precision": _dtype(precision)}
    return node.b.op("quantize", x, scale, zero, axis=axis, block_size=block_size, saturate=bool(saturate), **types)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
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
    return node.b.op("dequantize", x, scale, zero, axis=axis, block_size=block_size, dtype=_dtype(output_dtype))


@lowers("DequantizePacked")
def dequantize_packed(node: Node, x: str, *, format: str, shape: Ints, output_dtype: int = 1) -> str:
    formats = {f"gguf:{name}": name for name in get_args(gguf.Format)}
    if format not in formats:
        raise GraphrtError(f"format={format!r} is not supported. Supported: {', '.join(formats)}.")
    y = node.b.op("dequantize_gguf", x, format=formats[format], shape=shape)
    return node.b.op("cast", y, dtype=dtype_of(output_dtype))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: str) -> tuple[str, ...]:
    return node.b.ops("dynamic_quantize", x, outputs=3)


@lowers("MatMulInteger")
def matmul_integer(node: Node, a: str, b: str, a_zero: str | None = None, b_zero: str | None = None) -> str:
    return node.b.op("integer_matmul", a, b, a_zero, b_zero)


@lowers("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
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
def dynamic_matmul(node: Node, x: str, w: str, scale: str, zero: str | None = None, bias: str | None = None) -> str:
    codes, x_scale, x_zero = dynamic_quantize(node, x)
    return matmul_to_float(node, codes, w, x_scale, scale, x_zero, zero, bias)


@lowers("QLinearMatMul")
def qlinear_matmul(
    node: Node, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, y_scale: str, y_zero: str
) -> str:
    node.untrainable(a_scale, b_scale)
    return quantize(node, node.b.op("integer_matmul", a, b, a_zero, b_zero, a_scale, b_scale), y_scale, y_zero, axis=-2)


def _rescaled(node: Node, sums: str, x_scale: str, w_scale: str, y_scale: str, y_zero: str | None) -> str:
    """Integer sums, with channels on axis 1, in the output's quantisation."""
    b = node.b
    node.untrainable(x_scale, w_scale, y_scale)
    scaled = b.op("dequantize", sums, b.op("div", b.op("mul", x_scale, w_scale), y_scale))
    return b.op("quantize", scaled, np.float32(1), y_zero)


@lowers("com.microsoft.QGemm")
def qgemm(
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


def _channels_first(node: Node, x: str) -> str:
    return node.b.op("move_axis", x, source=-1, destination=1)


def _channels_last(node: Node, x: str) -> str:
    return node.b.op("move_axis", x, source=1, destination=-1)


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


@lowers("ConvInteger")
def conv_integer(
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


@lowers("QLinearConv")
def qlinear_conv(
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


@lowers("com.microsoft.QLinearConv")
def qlinear_conv_in_layout(node: Node, x: str, *inputs: Any, channels_last: int = 0, **window: Any) -> str:
    y = qlinear_conv(node, _channels_first(node, x) if channels_last else x, *inputs, **window)
    return _channels_last(node, y) if channels_last else y


@lowers("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(node: Node, x: str, **window: Any) -> str:
    return _channels_last(node, Lowering(max_pool, 1)(node, [_channels_first(node, x)], window)[0])


def _through_floats(node: Node, triples: tuple[Any, ...], scale: str, zero: str | None, attrs: dict[str, Any]) -> str:
    """QLinearX is X between a dequantize of each (codes, scale, zero) and a quantize."""
    if attrs.pop("channels_last", 0):
        y = _through_floats(node, (_channels_first(node, triples[0]), *triples[1:]), scale, zero, attrs)
        return _channels_last(node, y)
    inputs = [dequantize(node, *triples[index : index + 3]) for index in range(0, len(triples), 3)]
    node.op_type, node.opset = node.op_type.removeprefix("com.microsoft.QLinear"), attrs.pop("opset", 13)
    if (lowering := lowering_for(node.op_type, node.opset)) is None:
        raise GraphrtError(f"opset={node.opset} is not supported.")
    return quantize(node, lowering(node, inputs, attrs), scale, zero or node.b.scalar(0, triples[0]))


def _qlinear(*names: str) -> list[str]:
    return [f"com.microsoft.QLinear{name}" for name in names]


@lowers(*_qlinear("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"))
def qlinear_unary(
    node: Node, x: str, scale: str, zero: str | None = None, y_scale: str = "", y_zero: str | None = None, **attrs: Any
) -> str:
    return _through_floats(node, (x, scale, zero), y_scale, y_zero, attrs)


@lowers(*_qlinear("Add", "Mul"))
def qlinear_binary(node: Node, *inputs: str) -> str:
    return _through_floats(node, inputs[:6], inputs[6], inputs[7] if len(inputs) > 7 else None, {})


@lowers(*_qlinear("Concat"))
def qlinear_concat(node: Node, y_scale: str, y_zero: str, *triples: str, axis: int) -> str:
    return _through_floats(node, triples, y_scale, y_zero, {"axis": axis})


@lowers(*_qlinear("Where"))
def qlinear_where(
    node: Node,
    condition: str,
    x: str,
    x_scale: str,
    x_zero: str,
    y: str,
    y_scale: str,
    y_zero: str,
    scale: str,
    zero: str,
) -> str:
    chosen = node.b.op("where", condition, dequantize(node, x, x_scale, x_zero), dequantize(node, y, y_scale, y_zero))
    return quantize(node, chosen, scale, zero)


def _code(bits: int | None, radix: int | None, group_size: int | None) -> dict[str, Any]:
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return {"radix": 2**bits}
    if bits is None and radix is not None and group_size is not None:
        return {"radix": radix, "group": group_size}
    raise GraphrtError("It needs either bits, from 1 to 8, or both radix and group_size.")


@lowers("Pack")
def pack(
    node: Node,
    x: str,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: Literal[2, 12] = 2,
) -> str:
    return node.b.op("pack", x, axis=axis, dtype=dtype_of(output_type), **_code(bits, radix, group_size))


@lowers("Unpack")
def unpack(
    node: Node,
    x: str,
    count: str,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> str:
    return node.b.op("unpack", x, count, axis=axis, **_code(bits, radix, group_size))
