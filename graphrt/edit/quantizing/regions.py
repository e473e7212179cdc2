"""Where integer arithmetic pays: rounding a value and making it floats again costs time too."""

from collections.abc import Mapping, Sequence

from graphrt.edit.graph import ModelGraph
from graphrt.edit.quantizing.calibration import Channels, Place
from graphrt.edit.quantizing.weights import Weight, activated
from graphrt.ir.node import Node

_CROSSING = 100
"""The multiply-adds that must become integer ones to pay for one element between floats and a convolution's codes.

It is onnxruntime's on AVX2, which changes the layout there too.
"""
_LEAST_OUTPUTS = 32  # The same for a matrix product, which only rounds its input.
_ON_CODES = ("add", "concat", "max_pool")  # What runtimes do between integer convolutions without leaving the codes.


def work_of(weight: Weight, seen: Mapping[Place, Channels]) -> int:
    """The multiply-adds of its layers on the samples."""
    places = [(layer.activated, 1) if layer.is_conv else (layer.x, -1) for layer in weight.layers]
    return sum(seen[place].count * weight.array.size for place in places if place in seen)


def joins(g: ModelGraph) -> list[Node]:
    return [node for node in g.nodes if node.kind in _ON_CODES and node.attrs.get("layout", "nchw") == "nchw"]


def can_be_integer(g: ModelGraph, weights: Sequence[Weight], seen: Mapping[Place, Channels]) -> list[Weight]:
    """Those with a layer of their own. A convolution's result is rounded too, so no head's is, and no output."""
    uses, leading = {id(node) for weight in weights for node in weight.uses}, set[str]()
    for node in reversed(g.nodes):
        if id(node) in uses or node.op.subprograms or not leading.isdisjoint(node.outputs):
            leading.update(node.data_inputs())
    leading -= {output.value for output in g.outputs}
    return [
        weight
        for weight in weights
        if (layer := weight.layer) and (layer.x, layer.channels) in seen
        if not layer.is_conv or (layer.bias and layer.activated in leading and (layer.activated, 1) in seen)
    ]


def paying(
    g: ModelGraph, weights: Sequence[Weight], seen: Mapping[Place, Channels]
) -> tuple[list[Weight], dict[str, list[str]]]:
    """Those of `weights` whose layers gain from integers, and each op between them that reads codes, with its operands.

    A layer that drops out leaves its neighbours with floats to round, so they are looked at again.
    """
    chosen = [w for w in weights if w.layers[0].is_conv or w.rows(w.array).shape[1] >= _LEAST_OUTPUTS]
    while True:
        convs = [weight.layers[0] for weight in chosen if weight.layers[0].is_conv]
        made, between = {layer.activated for layer in convs}, {}
        inputs = [layer.x for layer in convs]
        for node in joins(g):
            operands, result = node.data_inputs(), activated(g, node.outputs[0])
            if (result, 1) in seen and made.union(inputs).issuperset(operands) and not made.isdisjoint(operands):
                made.add(result)
                between[node.outputs[0]] = operands
        read = set(inputs)
        for name in reversed(list(between)):
            read.update(between[name] if activated(g, name) in read else () if between.pop(name) else ())
        readers = {layer.name for layer in convs} | between.keys()

        def crossings(weight: Weight) -> float:
            (layer,) = weight.layers
            if not layer.is_conv:
                return 0
            ahead = 0 if layer.x in made else seen[layer.x, 1].size / inputs.count(layer.x)  # noqa: B023
            others = [node for node in g.readers[layer.activated] if layer.activated in node.data_inputs()]
            leaves = any(node.outputs[0] not in readers for node in others)  # noqa: B023
            return ahead + leaves * seen[layer.activated, 1].size

        left = [weight for weight in chosen if work_of(weight, seen) >= _CROSSING * crossings(weight)]
        if len(left) == len(chosen):
            return chosen, between
        chosen = left
