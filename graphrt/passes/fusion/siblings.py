"""One product in the place of several that read the same operand, such as those for queries, keys and values."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from graphrt.ir.graph import Graph, Node
from graphrt.ir.schema import moved


class _Layer(NamedTuple):
    product: Node
    last: Node  # The addition of the bias, or else the product.
    bias: str
    width: int


def merge_siblings(g: Graph) -> None:
    """A column of a product depends on one column of the weights. The executor joins the weights only once."""
    groups: dict[tuple[str, int, bool], list[Node]] = defaultdict(list)
    for node in g.nodes:
        if node.kind == "matmul" and _is_weight(g, node.inputs[1], 2) and not node.attr("transpose_a"):
            flipped = node.attr("transpose_b")
            groups[node.inputs[0], g.facts[node.inputs[1]].shape[flipped], flipped].append(node)
    for products in groups.values():
        layers = [_layer(g, product) for product in products if len(products) > 1]
        if len(layers := [one for one in layers if _gives_views(g, one.last)]) > 1:
            _merge(g, layers)


def _gives_views(g: Graph, node: Node) -> bool:
    """Whether a view does for all its readers. Others would rather have a whole array, or become its epilogue."""
    name = node.outputs[0]
    readers = (reader for reader in g.readers[name] if reader is not g.end and name in reader.data_inputs())
    return all(moved(reader) or reader.kind in ("attention", "_attention") for reader in readers)


def _is_weight(g: Graph, name: str, rank: int) -> bool:
    shape = g.facts[name].shape or ()
    is_sized = len(shape) == rank and all(type(n) is int for n in shape)
    return is_sized and g.facts[name].dtype == "float32" and _is_stored(g, name)


def _is_stored(g: Graph, name: str, steps: int = 3) -> bool:
    """Whether it is a weight, as it is or widened and scaled."""
    if not (node := g.producer(name, "cast", "mul", "div", "dequantize")) or not steps:
        return name in g.weights
    others = (not other or other in g.weights or g.producer(other, "constant") for other in node.inputs[1:])
    return all(others) and _is_stored(g, node.inputs[0], steps - 1)


def _layer(g: Graph, product: Node) -> _Layer:
    result, width = product.outputs[0], g.facts[product.inputs[1]].shape[not product.attr("transpose_b")]
    if add := g.follower(product, "add"):
        bias = add.inputs[add.inputs[0] == result]
        is_bias = _is_weight(g, bias, 1) and g.facts[bias].shape == (width,)
        if is_bias and g.broadcasts_plainly(add):
            return _Layer(product, add, bias, width)
    return _Layer(product, product, "", width)


def _here(g: Graph, weight: str) -> str:
    """The ops that make a weight may stand after the first product, so they are added again."""
    node = g.producer(weight)
    return g.again(node, {at: _here(g, name) for at, name in enumerate(node.inputs)})[0] if node else weight


def _merge(g: Graph, layers: list[_Layer]) -> None:
    g.at(first := layers[0].product)
    weights = g.op(
        "concat", *(_here(g, one.product.inputs[1]) for one in layers), axis=0 if first.attr("transpose_b") else 1
    )
    y = g.op("matmul", first.inputs[0], weights, **first.attrs)
    if any(one.bias for one in layers):
        biases = [_here(g, one.bias) if one.bias else g.constant(np.zeros(one.width), "float32") for one in layers]
        y = g.op("add", y, g.op("concat", *biases))
    parts = g.ops("split", y, [one.width for one in layers], outputs=len(layers), axis=-1)
    g.tally["merged products"] += all(g.replace(one.last, part) for one, part in zip(layers, parts, strict=True))
