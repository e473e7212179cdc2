"""Rewrite each integer product as the float product of its dequantised operands."""

from typing import NamedTuple

import numpy as np

from graphrt.ir.graph import Graph
from graphrt.ir.node import Node


class _Scaled(NamedTuple):
    """An integer product, up to the op that turns its sums into floats."""

    product: Node
    bias: str  # Integers that are added to the sums, or "".
    x_scale: str
    w_scale: str
    y_scale: str  # What the floats are divided by, ready to be rounded, or "".
    last: Node


def use_float_products(g: Graph) -> None:
    products = [_scaled(g, node) for node in g.nodes if node.signature.product and node.signature.quantized]
    for item in filter(None, products):
        g.at(item.last)
        y = _in_floats(g, item)
        rounding = g.only_reader(item.last.outputs[0], "quantize") if item.y_scale else None
        if rounding and np.array_equal(g.known(rounding.inputs[1]), 1):  # type: ignore[arg-type]
            g.rewire(rounding, (y, item.y_scale, *rounding.inputs[2:]))
        else:
            g.replace(item.last, g.op("div", y, item.y_scale) if item.y_scale else y)


def _scaled(g: Graph, product: Node) -> _Scaled | None:
    sums = product.outputs[0]
    if product.kind == "integer_matmul" and product.operand(4) and product.operand(5):
        return _Scaled(product, "", product.inputs[4], product.inputs[5], "", product)
    bias = product.operand(4) if product.kind == "integer_conv" else ""
    if not bias and (add := g.only_reader(sums, "add")) and add.inputs[0] == sums:
        bias, sums = add.inputs[1], add.outputs[0]
    if last := g.only_reader(sums, "dequantize"):
        scale = last.inputs[1] if not any(last.inputs[2:]) else ""
    elif (cast := g.only_reader(sums, "cast")) and (last := g.only_reader(cast.outputs[0], "mul")):
        scale = last.inputs[1 - last.inputs.index(cast.outputs[0])]
    else:
        return None
    y_scale = ""
    if (ratio := g.producer(scale, "div")) and g.producer(ratio.inputs[0], "mul"):
        scale, y_scale = ratio.inputs
    if not (both := g.producer(scale, "mul")):
        return None
    x_scale, w_scale = both.inputs
    maker = g.producer(product.inputs[0], "quantize", "dynamic_quantize")
    if (maker and w_scale in (*maker.inputs, *maker.outputs)) or (x_scale in g.fixed and w_scale not in g.fixed):
        x_scale, w_scale = w_scale, x_scale
    return _Scaled(product, bias, x_scale, w_scale, y_scale, last)


def _in_floats(g: Graph, item: _Scaled) -> str:
    product, is_conv = item.product, item.product.kind == "integer_conv"
    x_codes, w_codes, x_zero, w_zero = map(product.operand, range(4))
    w_scale = item.w_scale
    if is_conv and (g.rank(w_scale) or 0) > 1:
        w_scale = g.op("reshape", w_scale, [-1])
    x = g.op("dequantize", x_codes, item.x_scale, x_zero or None, axis=-2)
    w = g.op("dequantize", w_codes, w_scale, w_zero or None, axis=0 if is_conv else -1)
    bias = g.op("dequantize", item.bias, g.op("mul", item.x_scale, w_scale), axis=-1) if item.bias else None
    if is_conv and item.bias in product.inputs:
        return g.op("conv", x, w, bias, **product.attrs)
    y = g.op("conv" if is_conv else "matmul", x, w, **product.attrs)
    return g.op("add", y, bias) if bias else y
