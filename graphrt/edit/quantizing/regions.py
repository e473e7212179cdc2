"""Where integer arithmetic pays: rounding a value and making it floats again costs time too."""

from collections.abc import Mapping, Sequence

from graphrt.edit.graph import ModelGraph
from graphrt.edit.quantizing.calibration import Channels, Place
from graphrt.edit.quantizing.weights import Layer, Weight, activated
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


def joins(g: ModelGraph, weights: Sequence[Weight]) -> dict[str, Node]:
    """The ops that could read and give codes if the convolutions of `weights` did, by their activated results."""
    convs = [layer for weight in weights for layer in weight.layers if layer.is_conv]
    made, inputs, found = {layer.activated for layer in convs}, {layer.x for layer in convs}, {}
    for node in g.nodes:
        if node.kind in _ON_CODES and node.attrs.get("layout", "nchw") == "nchw":
            operands = set(node.data_inputs())
            if operands & made and operands - made <= inputs:
                made.add(result := activated(g, node.outputs[0]))
                found[result] = node
    return found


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
        between = _needed_joins(g, chosen, seen)
        crossings = _crossings(g, [weight.layers[0] for weight in chosen], between, seen)
        left = [weight for weight in chosen if work_of(weight, seen) >= _CROSSING * crossings[weight.layers[0]]]
        if len(left) == len(chosen):
            return chosen, {node.outputs[0]: node.data_inputs() for node in between.values()}
        chosen = left


def _needed_joins(g: ModelGraph, weights: Sequence[Weight], seen: Mapping[Place, Channels]) -> dict[str, Node]:
    """Those that lead to another of the convolutions, and whose operands' ranges are known."""
    read, needed = {weight.layers[0].x for weight in weights if weight.layers[0].is_conv}, {}
    for result, node in reversed(joins(g, weights).items()):
        if result in read and all((name, 1) in seen for name in node.data_inputs()):
            read.update(node.data_inputs())
            needed[result] = node
    return needed


def _crossings(
    g: ModelGraph, layers: Sequence[Layer], between: Mapping[str, Node], seen: Mapping[Place, Channels]
) -> dict[Layer, float]:
    """For each convolution, the elements that become codes for it, or floats after it."""
    convs, found = [layer for layer in layers if layer.is_conv], dict.fromkeys(layers, 0.0)
    coded, inputs = {layer.activated for layer in convs} | between.keys(), [layer.x for layer in convs]
    on_codes = {g.producers[layer.name] for layer in convs} | set(between.values())
    for layer in convs:
        if layer.x not in coded:
            found[layer] += seen[layer.x, 1].size / inputs.count(layer.x)
        if any(node not in on_codes and layer.activated in node.data_inputs() for node in g.readers[layer.activated]):
            found[layer] += seen[layer.activated, 1].size
    return found
