"""Fold the bias and the batch norm that follow a convolution into it, so that its result is rounded only once."""

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.ir.node import Node
from graphrt.model import Model


def with_folded_convolutions(model: Model) -> Model:
    """Each convolution with stored weights also gets a bias of its own, which can then be corrected."""
    g = ModelGraph(model)
    for node in g.nodes:
        is_plain = node.kind == "conv" and node.attr("layout") == "nchw" and g.facts[node.inputs[1]].dtype == "float32"
        if is_plain and node.inputs[0] not in g.fixed and g.fixed.issuperset(node.inputs[1:]):
            _fold(g, node)
    return g.to_model()


def _fold(g: ModelGraph, conv: Node) -> None:
    kernel, last = g.data(conv.inputs[1]), conv
    scale = np.ones(len(kernel))
    shift = g.data(conv.inputs[2]).astype(np.float64) if conv.operand(2) else np.zeros(len(kernel))
    is_shared = len(g.readers[conv.inputs[1]]) > 1  # Another scale would make a copy of the kernel.
    while node := g.only_reader(last.outputs[0], "identity", "add", "mul", "batch_norm"):
        if (step := _per_channel(g, node, last.outputs[0], kernel.shape)) is None or (
            is_shared and (step[0] != 1).any()
        ):
            break
        scale, shift, last = scale * step[0], shift * step[0] + step[1], node
    g.at(last, conv.origin)
    stem, weight = g.root(conv.inputs[1]), conv.inputs[1]
    if (scale != 1).any():
        scaled = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
        weight = _stored(g, weight, f"{stem}_folded", scaled.astype(np.float32))
    bias = _stored(g, conv.operand(2), f"{stem}_bias", shift.astype(np.float32))
    g.replace(last, g.op("conv", conv.inputs[0], weight, bias, **conv.attrs))


def _stored(g: ModelGraph, old: str, name: str, array: np.ndarray) -> str:
    """A parameter with this data: `old`, if nothing else reads that."""
    if old not in g.arrays or len(g.readers[old]) > 1:
        return g.store(name, array, trainable=True)
    g.overwrite(old, array, trainable=True)
    return old


def _per_channel(
    g: ModelGraph, node: Node, value: str, kernel: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the addend by which `node` changes each channel of `value`, if that is all it does."""
    others = [name for name in node.inputs if name != value]
    if not g.fixed.issuperset(others) or node.attrs.get("layout") == "nhwc" or node.attrs.get("dropout"):
        return None
    if len(g.readers[value]) > 1:
        return None
    arrays, one, zero = [g.data(name).astype(np.float64) for name in others], np.ones(()), np.zeros(())
    if node.kind == "identity":
        return one, zero
    if node.kind == "batch_norm":
        scale, bias, mean, variance = arrays
        factor = scale / np.sqrt(variance + node.attr("epsilon"))
        return (factor, bias - mean * factor) if factor.shape == kernel[:1] else None
    (array,), axis = arrays, node.attr("axis")
    channel = 1 - (axis if axis >= 0 and array.ndim < len(kernel) else len(kernel) - array.ndim)
    on_channels = 0 <= channel < array.ndim and array.shape[channel] == array.size == kernel[0]
    if array.ndim > len(kernel) or not (on_channels or array.size == 1) or not np.isfinite(array).all():
        return None
    return (array.ravel(), zero) if node.kind == "mul" else (one, array.ravel())
