"""Fold the bias and the batch norm that follow a convolution into it, so that its result is rounded only once."""

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.ir.node import Node
from graphrt.model import Model
from graphrt.passes.scalings import folded, scalings_after


def with_folded_convolutions(model: Model) -> Model:
    """Each convolution with stored weights also gets a bias of its own, which can then be corrected."""
    g = ModelGraph(model)
    for node in g.nodes:
        is_plain = node.kind == "conv" and node.attr("layout") == "nchw" and g.facts[node.inputs[1]].dtype == "float32"
        if is_plain and node.inputs[0] not in g.fixed and g.fixed.issuperset(node.inputs[1:]):
            _fold(g, node)
    return g.to_model()


def _fold(g: ModelGraph, conv: Node) -> None:
    kernel, weight = g.data(conv.inputs[1]), conv.inputs[1]

    def takes(node: Node, operand: str) -> bool:
        if (
            node.kind in ("mul", "batch_norm") and len(g.readers[weight]) > 1
        ):  # A scale would make a copy of the kernel.
            return False
        return not operand or (operand in g.fixed and bool(np.isfinite(g.data(operand)).all()))

    run, stem = scalings_after(g, conv, len(kernel), takes), g.root(weight)
    g.at(run[-1], conv.origin)
    factors, bias = (g.data(name) if name else None for name in folded(g, run, len(kernel)))
    if factors is not None:
        weight = _stored(g, weight, f"{stem}_folded", kernel * factors.reshape(-1, *[1] * (kernel.ndim - 1)))
    shift = np.zeros(len(kernel), np.float32) if bias is None else bias
    g.replace(
        run[-1], g.op("conv", conv.inputs[0], weight, _stored(g, conv.operand(2), f"{stem}_bias", shift), **conv.attrs)
    )


def _stored(g: ModelGraph, old: str, name: str, array: np.ndarray) -> str:
    """A parameter with this data: `old`, if nothing else reads that."""
    if old not in g.arrays or len(g.readers[old]) > 1:
        return g.store(name, array, trainable=True)
    g.overwrite(old, array, trainable=True)
    return old
