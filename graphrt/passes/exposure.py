"""Which convolutions are inner layers, and so may use a form that is not an ordinary sum, such as Winograd's.

Such a form turns an exact zero into noise, and spreads a NaN to its neighbours. A later product mixes those into other
sums. An output, a comparison, a cast, a root, a logarithm or a division would show them.
"""

from collections.abc import Collection

from graphrt.ir.graph import Graph, Node

_PRODUCTS = {"conv", "conv_transpose", "matmul"}
_CONTINUOUS = {
    *("add", "sub", "mul", "neg", "abs", "affine", "maximum", "minimum", "clip", "prelu", "stop_gradient", "identity"),
    *("relu", "leaky_relu", "elu", "celu", "gelu", "silu", "mish", "softplus", "softsign", "hard_swish"),
    *("sigmoid", "hard_sigmoid", "tanh", "erf", "exp", "sin", "cos", "concat", "stack"),
}
"""A small change of any operand changes the result a little."""
_CONTINUOUS_IN_FIRST = {
    *("batch_norm", "max_pool", "avg_pool", "global_pool", "adaptive_pool", "resize", "pad", "gather"),
    *("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "depth_to_space", "space_to_depth"),
    *("reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose", "move_axis", "expand", "tile"),
    *("slice", "split", "unstack", "flip", "roll"),
}


def inner_convolutions(g: Graph) -> set[str]:
    """The results of the `conv` ops from which every path leads, through continuous ops alone, to another product.

    Any other op shows its operands, such as one with a sub-program or a user's kernel.
    """
    nodes = g.nodes
    if not (results := {node.outputs[0] for node in nodes if node.kind == "conv" and node.outputs}):
        return results
    exposed = set(g.end.inputs)
    for node in reversed(nodes):
        hidden = _hidden(node, not exposed.isdisjoint(node.outputs), g.fixed)
        exposed.update(name for index, name in enumerate(node.inputs) if name and index not in hidden)
    return results - exposed


def _hidden(node: Node, shown: bool, fixed: Collection[str]) -> Collection[int]:
    """The places of the operands whose noise the op does not show. `shown` says that one of its results is exposed."""
    if node.kind in _PRODUCTS:
        return (0, 1)
    if not shown and node.kind in _CONTINUOUS:
        return range(len(node.inputs))
    scales = node.kind == "div" and node.inputs[1] in fixed
    if not shown and (scales or (node.kind in _CONTINUOUS_IN_FIRST and node.attrs.get("mode") != "lp")):
        return (0,)
    return [index for index, role in enumerate(node.signature.roles(len(node.inputs))) if role == "shaped"]
