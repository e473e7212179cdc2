"""Let convolutions read the parts of a concatenation where they lie, so that it is never made."""

from graphrt.ir.graph import Graph, Node
from graphrt.passes.epilogues import as_layer, fixed_convolution, fused


def join_concats(g: Graph) -> None:
    """Only where all its readers can: one that needs the whole would make it anyway."""
    for node in g.nodes:
        if not (node.live and node.kind == "concat" and g.fixed.isdisjoint(node.inputs) and len(node.inputs) > 1):
            continue
        name, readers = node.outputs[0], list(g.readers[node.outputs[0]])
        if all(_takes_parts(g, reader, name, node.attr("axis")) for reader in readers):
            for reader in readers:
                operands, body = fused([node.finish(), as_layer(reader)])
                g.at(reader)
                g.replace(reader, g.op("_fused", *operands, body=body))
    g.at(g.end)


def _takes_parts(g: Graph, node: Node, name: str, axis: int) -> bool:
    """Whether the node is a plain convolution with fixed weights, whose channels lie along `axis` of `name`."""
    if (conv := fixed_convolution(g, node)) is None or conv.attrs.get("groups", 1) != 1:
        return False
    return name not in node.inputs[1:] and axis in (1, 1 - (g.rank(node.inputs[1]) or 0))
