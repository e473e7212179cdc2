"""Rewrites of the finished graph."""

from collections import Counter
from collections.abc import Iterator

from graphrt.convert.onnx.writer.values import Body, Node, Value


def walk(body: Body) -> Iterator[Body]:
    """`body`, and every subgraph in it."""
    yield body
    for node in body.nodes:
        for inner in node.bodies:
            yield from walk(inner)


def drop_dead_nodes(body: Body) -> set[Value]:
    """Keep the nodes that the outputs need. Returns all that those read."""
    live, kept = set(body.outputs), []
    for node in reversed(body.nodes):
        if not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(filter(None, node.inputs), *map(drop_dead_nodes, node.bodies))
    body.nodes = kept[::-1]
    return live


def absorb_biases(main: Body) -> None:
    """Make the bias that is added to a product, or to a convolution, an operand of it."""
    bodies = list(walk(main))
    readers = Counter(x for body in bodies for node in body.nodes for x in node.inputs)
    readers.update(x for body in bodies for x in body.outputs)
    for body in bodies:
        makers = {y: node for node in body.nodes for y in node.outputs if readers[y] == 1}
        for node in body.nodes:
            product, addend = node.inputs if node.op_type == "Add" else (None, None)
            if product in makers and addend and (bias := _bias_for(maker := makers[product], addend)):
                if maker.op_type == "MatMul" and _are_dequantized(*maker.inputs) and not _are_dequantized(bias):
                    node.op_type = "Sum"  # onnxruntime would join an Add too, and then multiply in floats.
                    continue
                node.op_type, node.origin = maker.op_type.replace("MatMul", "Gemm"), maker.origin
                node.inputs, node.attrs = [*maker.inputs, bias], maker.attrs


def _are_dequantized(*values: Value | None) -> bool:
    return all(x and "dequantize" in x.made_by for x in values)


def _bias_for(node: Node, addend: Value) -> Value | None:
    y, shape = node.outputs[0], addend.fixed()
    if len(node.inputs) != 2 or shape is None or y.type.shape is None or "float" not in y.dtype:
        return None
    if node.op_type in ("MatMul", "Gemm") and all(x and x.has_rank(2) for x in node.inputs):
        return addend if shape in ([y.size(1)], [1, y.size(1)]) else None
    if node.op_type in ("Conv", "ConvTranspose"):
        per_channel = [y.size(1)] + [1] * (y.rank - 2)
        call = addend.made_by.get("reshape") or addend.made_by.get("unsqueeze")
        if shape in (per_channel, [1, *per_channel]) and call and call.operands[0].has_rank(1):
            return call.operands[0]
    return None
