"""The other ops on 8-bit codes that onnxruntime's quantisers write (com.microsoft)."""

from typing import Any

from graphrt.convert.onnx.ops import Node, lowers
from graphrt.convert.onnx.ops.integer_products import to_channels_first, to_channels_last
from graphrt.convert.onnx.ops.pool import read_max_pool
from graphrt.convert.onnx.ops.quantize import read_dequantize, read_quantize
from graphrt.convert.onnx.registry import Lowering, lowering_for
from graphrt.errors import GraphrtError


def _qlinear(*names: str) -> list[str]:
    return [f"com.microsoft.QLinear{name}" for name in names]


@lowers("com.microsoft.NhwcMaxPool")
def read_nhwc_max_pool(node: Node, x: str, **window: Any) -> str:
    return to_channels_last(node, Lowering(read_max_pool, 1)(node, [to_channels_first(node, x)], window)[0])


@lowers(*_qlinear("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"))
def read_qlinear_unary(
    node: Node, x: str, scale: str, zero: str | None = None, y_scale: str = "", y_zero: str | None = None, **attrs: Any
) -> str:
    return _through_floats(node, (x, scale, zero), y_scale, y_zero, attrs)


def _through_floats(node: Node, triples: tuple[Any, ...], scale: str, zero: str | None, attrs: dict[str, Any]) -> str:
    """QLinearX is X between a dequantize of each (codes, scale, zero) and a quantize."""
    if attrs.pop("channels_last", 0):
        y = _through_floats(node, (to_channels_first(node, triples[0]), *triples[1:]), scale, zero, attrs)
        return to_channels_last(node, y)
    inputs = [read_dequantize(node, *triples[index : index + 3]) for index in range(0, len(triples), 3)]
    node.op_type, node.opset = node.op_type.removeprefix("com.microsoft.QLinear"), attrs.pop("opset", 13)
    if (lowering := lowering_for(node.op_type, node.opset)) is None:
        raise GraphrtError(f"opset={node.opset} is not supported.")
    return read_quantize(node, lowering(node, inputs, attrs), scale, zero or node.b.scalar(0, triples[0]))


@lowers(*_qlinear("Add", "Mul"))
def read_qlinear_binary(node: Node, *inputs: str) -> str:
    return _through_floats(node, inputs[:6], inputs[6], inputs[7] if len(inputs) > 7 else None, {})


@lowers(*_qlinear("Concat"))
def read_qlinear_concat(node: Node, y_scale: str, y_zero: str, *triples: str, axis: int) -> str:
    return _through_floats(node, triples, y_scale, y_zero, {"axis": axis})


@lowers(*_qlinear("Where"))
def read_qlinear_where(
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
    chosen = node.b.op(
        "where", condition, read_dequantize(node, x, x_scale, x_zero), read_dequantize(node, y, y_scale, y_zero)
    )
    return read_quantize(node, chosen, scale, zero)
