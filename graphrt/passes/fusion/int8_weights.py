"""Have a product of float activations read its int8 weights as they are stored.

With one scale for each output, the scales factor out of the sums, so only the rounding differs. They become a step
after the product, and `narrow_weights` gives the kernel the codes.
"""

from typing import NamedTuple

from graphrt.ir.graph import Graph, Node


class _Scaled(NamedTuple):
    codes: str
    scales: str  # A vector, with one for each output.


def factor_out_scales(g: Graph) -> None:
    g.tally["int8 weights"] += g.apply(_product, "matmul", "conv")


def _product(g: Graph, node: Node) -> str | None:
    """A depthwise layer has few weights, and keeps them as floats."""
    x, w, bias = node.inputs[0], node.inputs[1], node.operand(2)
    shape, is_conv = g.facts[w].shape or (), node.kind == "conv"
    if x in g.fixed or w not in g.fixed or {g.facts[x].dtype, g.facts[w].dtype} != {"float32"}:
        return None
    if is_conv:
        fits = len(shape) > 2 and node.attr("layout") == "nchw" and (shape[1:2] != (1,) or node.attr("groups") == 1)
        fits = fits and (not bias or g.facts[bias].shape == shape[:1])
    else:
        fits = len(shape) == 2 and not node.attr("transpose_a")
    if not fits or not (found := _scaled(g, w, 0 if is_conv or node.attr("transpose_b") else 1)):
        return None
    y = g.op(node.kind, x, g.op("cast", found.codes, dtype="float32"), **node.attrs)
    y = g.op("mul", y, found.scales, axis=1 if is_conv else -1)
    return g.op("add", y, bias, axis=1) if bias else y


def _scaled(g: Graph, name: str, axis: int) -> _Scaled | None:
    """The weights `name` as codes and scales along `axis`."""
    node, shape = g.producer(name), g.facts[name].shape
    if not node or not shape or not all(type(n) is int for n in shape):
        return None
    if node.kind == "transpose" and len(shape) == 2 and tuple(node.attr("perm") or (1, 0)) == (1, 0):
        inner = _scaled(g, node.inputs[0], 1 - axis)
        return inner and inner._replace(codes=g.op("transpose", inner.codes))
    if node.kind == "concat" and node.attr("axis") == axis:
        parts = [part for operand in node.inputs if (part := _scaled(g, operand, axis))]
        if len(parts) < len(node.inputs):
            return None
        return _Scaled(g.op("concat", *(p.codes for p in parts), axis=axis), g.op("concat", *(p.scales for p in parts)))
    codes, scales = _codes_and_scales(g, node, axis)
    if not codes or (g.facts[codes].dtype, g.facts[codes].shape, g.facts[scales].dtype) != ("int8", shape, "float32"):
        return None
    scales = g.op("expand", g.op("reshape", scales, [-1]), [shape[axis]])
    return _Scaled(codes, g.op("reciprocal", scales) if node.kind == "div" else scales)


def _codes_and_scales(g: Graph, node: Node, axis: int) -> tuple[str, str]:
    """The operands of an op that scales along `axis` alone, with no zero point; or else two empty names."""
    rank = g.rank(node.outputs[0]) or 0
    if node.kind == "dequantize" and not node.attr("block_size"):
        codes, scales, zero = node.inputs[0], node.inputs[1], node.operand(2)
        along = g.facts[scales].shape in ((), (1,)) or (
            g.rank(scales) == 1 and node.attr("axis") in (axis, axis - rank)
        )
        if along and (not zero or ((zeros := g.known(zero)) is not None and not zeros.any())):
            return codes, scales
    elif node.kind in ("mul", "div") and g.broadcasts_plainly(node) and (cast := g.producer(node.inputs[0], "cast")):
        dims = g.facts[node.inputs[1]].shape
        if dims is not None and all(n == 1 or at == axis for at, n in enumerate(dims, rank - len(dims))):
            return cast.inputs[0], node.inputs[1]
    return "", ""
