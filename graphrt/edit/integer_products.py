"""Rewrite each integer product as the float product of its dequantised operands."""

from typing import NamedTuple

import numpy as np

from graphrt.edit.draft import Draft
from graphrt.ir import Op
from graphrt.model import Model
from graphrt.passes.flow import Flow


class _Scaled(NamedTuple):
    """An integer product, up to the op that turns its sums into floats."""

    product: Op
    bias: str  # Integers that are added to the sums, or "".
    x_scale: str
    w_scale: str
    y_scale: str  # What the floats are divided by, ready to be rounded, or "".
    last: Op


def with_float_products(model: Model) -> Model:
    draft = Draft(model)
    flow = draft.flow
    products = [_scaled(flow, op) for op in flow.program.ops if op.kind in ("integer_matmul", "integer_conv")]
    ends = {id(item.last): item for item in products if item}
    rounded: dict[str, tuple[str, str]] = {}
    for op in flow.program.ops:
        draft.origin = op.origin
        if item := ends.get(id(op)):
            y = _in_floats(draft, item, None if item.y_scale else op.outputs[0])
            if item.y_scale:
                rounded[op.outputs[0]] = y, item.y_scale
                draft.op("div", y, item.y_scale, name=op.outputs[0])
        elif op.kind == "quantize" and op.inputs[0] in rounded and np.array_equal(flow.constant(op.inputs[1]) or 0, 1):
            draft.keep(op, dict(enumerate(rounded[op.inputs[0]])))
        else:
            draft.keep(op)
    return draft.finish()


def _scaled(flow: Flow, product: Op) -> _Scaled | None:
    operands, sums = (*product.inputs, "", "", "", ""), product.outputs[0]
    if product.kind == "integer_matmul" and operands[4] and operands[5]:
        return _Scaled(product, "", operands[4], operands[5], "", product)
    bias = operands[4] if product.kind == "integer_conv" else ""
    if not bias and (add := flow.only_reader(sums, "add")) and add.inputs[0] == sums:
        bias, sums = add.inputs[1], add.outputs[0]
    if last := flow.only_reader(sums, "dequantize"):
        scale = last.inputs[1] if not any(last.inputs[2:]) else ""
    elif (cast := flow.only_reader(sums, "cast")) and (last := flow.only_reader(cast.outputs[0], "mul")):
        scale = last.inputs[1 - last.inputs.index(cast.outputs[0])]
    else:
        return None
    y_scale = ""
    if (ratio := flow.producer(scale, "div")) and flow.producer(ratio.inputs[0], "mul"):
        scale, y_scale = ratio.inputs
    if not (both := flow.producer(scale, "mul")):
        return None
    x_scale, w_scale = both.inputs
    maker = flow.producer(product.inputs[0], "quantize", "dynamic_quantize")
    if (maker and w_scale in (*maker.inputs, *maker.outputs)) or (x_scale in flow.fixed and w_scale not in flow.fixed):
        x_scale, w_scale = w_scale, x_scale
    return _Scaled(product, bias, x_scale, w_scale, y_scale, last)


def _in_floats(draft: Draft, item: _Scaled, name: str | None) -> str:
    product, is_conv = item.product, item.product.kind == "integer_conv"
    x_codes, w_codes, x_zero, w_zero = (*product.inputs, "", "")[:4]
    w_scale = item.w_scale
    if is_conv and len(draft.flow.shape(w_scale) or ()) > 1:
        w_scale = draft.op("reshape", w_scale, [-1])
    x = draft.op("dequantize", x_codes, item.x_scale, x_zero or None, axis=-2)
    w = draft.op("dequantize", w_codes, w_scale, w_zero or None, axis=0 if is_conv else -1)
    bias = draft.op("dequantize", item.bias, draft.op("mul", item.x_scale, w_scale), axis=-1) if item.bias else None
    if is_conv and item.bias in product.inputs:
        return draft.op("conv", x, w, bias, name=name, **product.attrs)
    y = draft.op("conv" if is_conv else "matmul", x, w, name=None if bias else name, **product.attrs)
    return draft.op("add", y, bias, name=name) if bias else y
