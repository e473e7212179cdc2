"""The scales and shifts of its channels that follow a product, a batch norm among them, as one factor and one bias.

They are folded by ordinary ops on the parameters. The runtime runs those once for inference, and differentiates through
them for training, so gradients keep the source's names and layouts. An edit stores their results.
"""

from collections.abc import Callable

from graphrt.ir.graph import Graph, Node


def scalings_after(g: Graph, product: Node, channels: int, takes: Callable[[Node, str], bool]) -> list[Node]:
    """The product, and then each such op that alone reads the one before. `takes` judges it with its other operand."""
    run = [product]
    while len(readers := g.readers[y := run[-1].outputs[0]]) == 1 and len((node := readers[0]).outputs) == 1:
        other = node.operand(node.inputs[0] == y)
        if node.kind == "batch_norm":
            fits = node.inputs[0] == y and node.attr("layout") == "nchw" and product.kind == "conv"
            fits = fits and all(name in g.fixed and is_vector(g, name, channels) for name in node.inputs[1:])
        elif node.kind in ("add", "mul"):
            fits = _is_per_channel(g, node, y, other, -1 if product.kind == "matmul" else 1, channels)
        else:
            fits = node.kind == "identity" and not node.attr("dropout")
        if not (fits and takes(node, other)):
            break
        run.append(node)
    return run


def is_vector(g: Graph, name: str, length: int) -> bool:
    return name in g.facts and (g.facts[name].shape, g.facts[name].dtype) == ((length,), "float32")


def _is_per_channel(g: Graph, node: Node, y: str, other: str, axis: int, channels: int) -> bool:
    rank, shape = g.rank(y), g.facts[other].shape
    if not rank or shape is None or g.facts[other].dtype != "float32":
        return False
    before = rank - len(shape) if node.attr("axis") == -1 else node.attr("axis")
    sizes = enumerate(shape, before)
    return 0 <= before <= rank - len(shape) and all(n == 1 or (at, n) == (axis % rank, channels) for at, n in sizes)


def folded(g: Graph, run: list[Node], channels: int | None) -> tuple[str, str]:
    """The factors for the product's weights, and the bias, that stand for the rest of `run`. Either may be ""."""
    factors, bias = "", run[0].operand(2)
    for before, node in zip(run, run[1:], strict=False):
        factor = term = ""
        if node.kind == "batch_norm":
            factor, term = g.ops("_fold_norm", *node.inputs[1:], outputs=2, epsilon=node.attr("epsilon"))
        elif node.kind != "identity":
            vector = g.op("_per_channel", node.inputs[node.inputs[0] == before.outputs[0]], channels=channels)
            factor, term = (vector, "") if node.kind == "mul" else ("", vector)
        if factor:
            factors, bias = g.op("mul", factors, factor) if factors else factor, bias and g.op("mul", bias, factor)
        if term:
            bias = g.op("add", bias, term) if bias else term
    return factors, bias
