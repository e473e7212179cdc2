"""Have quantised layers multiply their 8-bit codes, whichever form the quantiser wrote.

Each becomes an `integer_matmul` or `integer_conv`, and then a scaling of its sums, which its epilogue takes. With one
scale for the input and one for each output, the scales factor out of the sums, so only the rounding differs.
"""

import math
from functools import partial

from graphrt.ir.graph import Graph, Node, Rule

_CODES = ("uint8", "int8")
_MOST_TERMS = 2**31 // (255 * 255)  # Of a sum that surely fits int32.
_MOST_FLOAT_TERMS = 2**23 // (255 * 255)  # And of one that float32 holds exactly.
_WINDOW = ("strides", "pads", "dilations", "groups", "padding")


def use_integer_products(g: Graph) -> None:
    def apply(rule: Rule, kind: str) -> int:
        """What follows from weights alone is computed only once."""
        return g.apply(lambda g, node: None if g.fixed.issuperset(node.outputs) else rule(g, node), kind)

    made = {name: position for position, node in enumerate(g.nodes) for name in node.outputs}
    g.tally["int8 convolution"] += apply(_conv, "conv")
    g.tally["int8 product"] += apply(_matmul, "matmul")
    apply(_scaled_sums, "integer_matmul")
    apply(_depthwise, "dequantize")
    apply(_depthwise_sums, "cast")
    apply(_explicit, "dequantize")
    apply(_rows_of_table, "gather")
    apply(_max_pool, "max_pool")
    apply(partial(_residual, made=made), "add")


def _conv(g: Graph, node: Node) -> str | None:
    """A depthwise layer has too few terms to gain, and stays in floats."""
    x, w, bias = (*node.inputs, "")[:3]
    inputs, weights, shape = _activations(g, x), _weights(g, w, 0), g.facts[w].shape
    if not (inputs and weights and shape and node.attr("layout") == "nchw" and 3 <= len(shape) <= 5):
        return None
    if (shape[1] == 1 and node.attr("groups") > 1) or math.prod(shape[1:]) > _MOST_TERMS:
        return None
    if bias and g.facts[bias].shape != shape[:1]:
        return None
    window = {name: node.attr(name) for name in _WINDOW}
    sums = g.op("integer_conv", inputs[0], weights[0], inputs[2], weights[2], **window)
    y = g.op("dequantize", sums, g.op("mul", inputs[1], weights[1]), axis=1)
    return g.op("add", y, bias, axis=1) if bias else y


def _matmul(g: Graph, node: Node) -> str | None:
    (x, w), flipped = node.inputs, node.attr("transpose_b")
    inputs, weights, shape = _activations(g, x), _weights(g, w, 0 if flipped else 1), g.facts[w].shape
    if (
        not (inputs and weights and shape and len(shape) == 2)
        or node.attr("transpose_a")
        or shape[flipped] > _MOST_TERMS
    ):
        return None
    sums = g.op(
        "integer_matmul", inputs[0], g.op("transpose", weights[0]) if flipped else weights[0], inputs[2], weights[2]
    )
    return g.op("dequantize", sums, g.op("mul", inputs[1], weights[1]), axis=-1)


def _scaled_sums(g: Graph, node: Node) -> str | None:
    *operands, a_scale, b_scale = (*node.inputs, "", "", "", "")[:6]
    if not (a_scale and b_scale and _is_one_float(g, a_scale) and g.facts[b_scale].dtype == "float32"):
        return None
    if g.rank(operands[1]) != 2 or g.rank(b_scale) not in (0, 1) or not g.rank(operands[0]):
        return None
    scale = g.op("mul", a_scale, b_scale)
    return g.op("mul", g.op("cast", g.op("integer_matmul", *operands), dtype="float32"), scale)


def _depthwise(g: Graph, node: Node) -> str | None:
    scale, is_plain = node.inputs[1], not any(node.inputs[2:]) and not node.attr("block_size")
    if not (is_plain and g.facts[scale].dtype == "float32" and (sums := _depthwise_sums(g, node))):
        return None
    per_channel = g.rank(scale) == 1 and g.facts[scale].dim(0) == g.facts[sums].dim(1) and node.attr("axis") == 1
    return g.op("mul", sums, scale, axis=1) if per_channel or _is_one(g, scale) else None


def _depthwise_sums(g: Graph, node: Node) -> str | None:
    """The sums of a depthwise `integer_conv` are exact in float32 too, where there is a fast kernel."""
    sums = g.sole(node.inputs[0], "integer_conv")
    if not sums or sums.attr("groups") < 2 or g.facts[node.outputs[0]].dtype != "float32":
        return None
    x, w, x_zero, w_zero, bias = (*sums.inputs, "", "", "")[:5]
    shape = g.facts[w].shape
    if w not in g.fixed or not shape or shape[1] != 1 or math.prod(shape[1:]) > _MOST_FLOAT_TERMS:
        return None
    if g.facts[x].dtype not in _CODES or g.facts[w].dtype not in _CODES or (x_zero and not _is_one(g, x_zero)):
        return None
    one, window = g.constant(1, "float32"), {name: sums.attr(name) for name in _WINDOW}
    x = g.op("dequantize", x, one, x_zero if x_zero and x_zero in g.fixed else _zero(g, x))
    if x_zero not in g.fixed:  # A chain's step takes only a zero point that is known ahead.
        x = g.op("sub", x, g.op("cast", x_zero, dtype="float32"))
    w = g.op("dequantize", w, one, w_zero, axis=0)
    return g.op("conv", x, w, bias and g.op("cast", bias, dtype="float32"), **window)


def _explicit(g: Graph, node: Node) -> str | None:
    """A kernel is bound without types, so it is told the codes' by a zero point, and the last axis as -1."""
    x, scale, zero = (*node.inputs, "")[:3]
    attrs = dict(node.attrs)
    if not zero and g.facts[x].dtype in _CODES and _is_one(g, scale):
        zero = _zero(g, x)
    elif g.producer(x, "integer_matmul", "add") and node.attr("axis") + 1 == g.rank(x):
        attrs["axis"] = -1
    else:
        return None
    return g.op("dequantize", x, scale, zero, **attrs)


def _rows_of_table(g: Graph, node: Node) -> str | None:
    """An embedding table stays 8-bit."""
    if node.inputs[0] not in g.fixed or not (table := _activations(g, node.inputs[0])):
        return None
    return g.op(
        "dequantize",
        g.op("gather", table[0], node.inputs[1], **node.attrs),
        table[1],
        table[2] or _zero(g, table[0]),
    )


def _max_pool(g: Graph, node: Node) -> str | None:
    """Only floats have a native pool."""
    (x,) = node.inputs
    if g.facts[x].dtype not in _CODES:
        return None
    one, zero = g.constant(1, "float32"), _zero(g, x)
    return g.op("quantize", g.op("max_pool", g.op("dequantize", x, one, zero), **node.attrs), one, zero)


def _residual(g: Graph, node: Node, made: dict[str, int]) -> str | None:
    """The operand that was made first is added straight from its codes, in the other one's epilogue."""
    sides = [(_activations(g, name), other) for name, other in (node.inputs, node.inputs[::-1])]
    if not g.broadcasts_plainly(node) or not all(codes and codes[2] for codes, _ in sides):
        return None
    codes, other = min(sides, key=lambda side: made.get(side[0][0], -1))  # type: ignore[index]
    return g.op("_add_codes", other, *codes)  # type: ignore[misc]


def _dequantized(g: Graph, name: str) -> Node | None:
    """The op that makes the float32 value `name` from 8-bit codes, without blocks."""
    node = g.producer(name, "dequantize")
    if not node or node.attr("block_size") or g.facts[node.inputs[0]].dtype not in _CODES:
        return None
    codes, scale, zero = (*node.inputs, "")[:3]
    floats = g.facts[name].dtype == g.facts[scale].dtype == "float32"
    return node if floats and (not zero or g.facts[zero].dtype == g.facts[codes].dtype) else None


def _activations(g: Graph, name: str) -> tuple[str, ...] | None:
    """The codes, scale and zero point of a value that has one of each of the last two."""
    node = _dequantized(g, name)
    return (*node.inputs, "")[:3] if node and all(_is_one(g, name) for name in node.inputs[1:] if name) else None


def _weights(g: Graph, name: str, axis: int) -> tuple[str, ...] | None:
    """The same for weights, which may also have one of each for every output, along `axis`."""
    node, shape = _dequantized(g, name), g.facts[name].shape
    if not node or name not in g.fixed or not shape or not all(type(n) is int for n in shape):
        return None
    along = node.attr("axis") in (axis, axis - len(shape))
    for vector in filter(None, node.inputs[1:]):
        if not (_is_one(g, vector) or (along and g.facts[vector].shape == shape[axis : axis + 1])):
            return None
    return (*node.inputs, "")[:3]


def _is_one(g: Graph, name: str) -> bool:
    return g.facts[name].shape in ((), (1,))


def _is_one_float(g: Graph, name: str) -> bool:
    return _is_one(g, name) and g.facts[name].dtype == "float32"


def _zero(g: Graph, codes: str) -> str:
    return g.constant(0, str(g.facts[codes].dtype))
