"""Which convolutions are inner layers, and so may use a form that is not an ordinary sum, such as Winograd's.

Such a form turns an exact zero into noise, and spreads a NaN to its neighbours. A later product mixes those into other
sums. An output, a comparison, a cast, a root, a logarithm or a division would show them.
"""

from collections.abc import Collection

from graphrt.ir.graph import Graph, Node
from graphrt.ir.schema import continuous_in, moved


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
    if node.signature.product:
        return (0, 1)
    roles = () if node.signature.takes_only_arrays else node.signature.roles(len(node.inputs))
    shaped = [at for at, role in enumerate(roles) if role == "shaped"]
    if shown or (len(node.outputs) > 1 and not moved(node)):  # A further result may be the place of a maximum.
        return shaped
    return (0,) if node.kind == "div" and node.inputs[1] in fixed else continuous_in(node) + shaped
