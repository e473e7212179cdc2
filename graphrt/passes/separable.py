"""Give a depthwise convolution the layers on either side of it, so that their wide tensors can stay in the cache."""

from graphrt.ir.graph import Graph, Node
from graphrt.passes.epilogues import as_layer, fixed_convolution, fused


def join_separable(g: Graph) -> None:
    """Before it may come a convolution of 1x1 or a `dequantize`, and after it another of 1x1.

    The joint op stands where the last one stood. Only that may have further operands that vary.
    """
    for node in g.nodes:
        if not (node.live and _convolution(g, node, depthwise=True)):
            continue
        before, after = g.sole(node.inputs[0], "_fused", "conv", "dequantize"), g.follower(node, "_fused", "conv")
        if not (before and _has_one_input(g, before) and (before.kind == "dequantize" or _convolution(g, before))):
            before = None
        if not (after and after.inputs[0] == node.outputs[0] and _has_one_input(g, node) and _convolution(g, after)):
            after = None
        if len(layers := [layer for layer in (before, node, after) if layer]) > 1:
            operands, body = fused([as_layer(layer) for layer in layers])
            g.at(layers[-1], node.origin)
            g.replace(layers[-1], g.op("_fused", *operands, body=body))
    g.at(g.end)


def _convolution(g: Graph, node: Node, depthwise: bool = False) -> bool:
    """Whether the node is a convolution of an image with fixed weights, and either depthwise or of 1x1."""
    if (conv := fixed_convolution(g, node)) is None:
        return False
    shape, groups = g.facts[node.inputs[1]].shape or (), conv.attrs.get("groups", 1)
    if len(shape) != 4 or node.inputs[0] in g.fixed:
        return False
    return groups > 1 and shape[:2] == (groups, 1) if depthwise else groups == 1 and shape[2:] == (1, 1)


def _has_one_input(g: Graph, node: Node) -> bool:
    return g.fixed.issuperset(node.inputs[1:])
