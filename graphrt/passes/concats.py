"""Let convolutions read the parts of a concatenation where they lie, so that it is never made."""

from graphrt.cpu.emitted.epilogue import links_of
from graphrt.ir.graph import Graph, Node
from graphrt.passes.epilogues import as_layer, fused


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
    conv = links_of(node.attrs["body"])[0] if node.kind == "_fused" else node
    if conv.kind != "conv" or conv.attrs.get("layout", "nchw") != "nchw" or conv.attrs.get("groups", 1) != 1:
        return False
    is_fixed = g.fixed.issuperset(node.inputs[1 : len(conv.inputs)])
    return is_fixed and name not in node.inputs[1:] and axis in (1, 1 - (g.rank(node.inputs[1]) or 0))
