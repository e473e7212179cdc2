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
    results, noisy, readers = set[str](), set[str](), []
    for node in g.nodes:
        if node.kind == "conv":
            results.update(node.outputs[:1])
            noisy.update(node.outputs)
        if not noisy.isdisjoint(node.inputs):
            readers.append(node)
            noisy.update(() if node.signature.product else node.outputs)
    exposed, fixed = set(g.end.inputs), g.fixed
    for node in reversed(readers):
        hidden = _hidden(node, not exposed.isdisjoint(node.outputs), fixed)
        exposed.update([name for index, name in enumerate(node.inputs) if name and index not in hidden])
    return results - exposed


def _hidden(node: Node, shown: bool, fixed: Collection[str]) -> Collection[int]:
    """The places of the operands whose noise the op does not show. `shown` says that one of its results is exposed."""
    if node.signature.product:
        return (0, 1)
    shaped = node.signature.places_in(("shaped",), len(node.inputs))
    if shown or (len(node.outputs) > 1 and not moved(node)):  # A further result may be the place of a maximum.
        return shaped
    return (0,) if node.kind == "div" and node.inputs[1] in fixed else (*continuous_in(node), *shaped)
