"""Give the compiled executor the ops that call native kernels. A product takes in the ops that follow it."""

import math
from typing import Any

import numpy as np

from graphrt.cpu.emitted.epilogue import has_bfloat16_unit, is_wide
from graphrt.cpu.emitted.folding import ACTIVATIONS
from graphrt.cpu.ffi.rows import TWINS
from graphrt.ir import DTYPES
from graphrt.ir.graph import Graph, Node
from graphrt.passes.exposure import inner_convolutions
from graphrt.passes.scalings import folded, is_vector, scalings_after

_FEW_WEIGHTS = 1 << 16  # A scaled copy of these costs less than another argument in each call.


def lower_products(g: Graph, half: bool, packs: bool) -> None:
    """With `half`, a wide layer and attention may round to bfloat16. With `packs`, weights are packed ahead."""
    if half:
        g.apply(lambda g, node: g.again(node, half=True), "_attention")
    g.apply(_Products(g, half, packs).lower, "conv", "conv_transpose", "matmul")


def narrow_hidden_layers(g: Graph) -> None:
    """An activation that only the next layer reads, to round it, is stored as bfloat16. So is its gradient."""

    narrowed: set[str] = set()

    def visit(g: Graph, node: Node) -> tuple[str, ...] | None:
        narrow = (0,) * (node.inputs[0] in narrowed) + (1,) * _is_hidden(g, node)
        if 1 in narrow:
            narrowed.add(node.outputs[0])
        return g.again(node, narrow=narrow) if narrow else None

    if has_bfloat16_unit():
        g.apply(visit, "_linear", "_conv")


def _is_hidden(g: Graph, node: Node) -> bool:
    reader, residual, activation = g.follower(node, node.kind), node.inputs[-2], node.attr("activation")
    if not reader or reader.inputs[0] != node.outputs[0] or residual or not activation:
        return False
    if not all(layer.attr("half") and layer.attrs.get("groups", 1) == 1 for layer in (node, reader)):
        return False
    bounds = np.array(node.attr("constants") * (activation == "clip"), np.float32)  # Its slope compares the result.
    channels = (g.facts[node.inputs[1]].shape or ())[node.attr("transposed")]
    is_exact = np.array_equal(bounds, bounds.astype(DTYPES["bfloat16"]))
    return is_exact and channels % 2 == 0 and set(reader.attrs.get("strides", ())) <= {1}


def use_twins(g: Graph) -> None:
    """A twin has its op's signature, and calls a native kernel where that fits."""
    g.apply(lambda g, node: g.ops(TWINS[node.kind], *node.inputs, outputs=len(node.outputs), **node.attrs), *TWINS)


class _Products:
    def __init__(self, g: Graph, half: bool, packs: bool) -> None:
        self.half, self.packs, self.inner = half, packs, inner_convolutions(g)
        self.trained = {param.name for param in g.program.params if param.trainable}

    def lower(self, g: Graph, node: Node) -> None:
        """Follow the product through scalings, a residual and an activation, as long as nothing else reads it."""
        if len(node.outputs) != 1 or node.attrs.get("layout", "nchw") != "nchw" or node.attrs.get("transpose_a"):
            return

        def takes(step: Node, operand: str) -> bool:
            """Only a trained factor is taken to be finite. An infinite one would turn the weights' zeros into NaN."""
            return step.kind != "mul" or (operand in self.trained and node.kind != "conv_transpose")

        if channels := _channels(g, node):
            run = scalings_after(g, node, channels, takes)
            last, residual = _residual(g, run[-1])
            last, activation = _activation(g, last)
            g.at(last, node.origin)  # There, all that the layer reads is defined.
            if g.replace(last, self._layer(g, run, channels, residual, activation)):
                return
        if channels or node.kind != "matmul":  # Alone, also where a user's kernel would get the folding.
            g.at(node)
            g.replace(node, self._layer(g, [node], channels, "", {}))

    def _layer(self, g: Graph, run: list[Node], channels: int | None, residual: str, activation: dict[str, Any]) -> str:
        node, (x, w), (factors, bias) = run[0], run[0].inputs[:2], folded(g, run, channels)
        transposed = not node.attr("transpose_b") if node.kind == "matmul" else node.kind == "conv_transpose"
        if node.kind == "matmul" and (flipped := g.producer(w, "transpose")) and flipped.attr("perm") == (1, 0):
            w, transposed = flipped.inputs[0], not transposed
        groups, shape, plain = node.attrs.get("groups", 1), g.facts[w].shape, channels and node.kind != "conv_transpose"
        form = {"transposed": transposed, "half": bool(self.half and plain and is_wide(node.kind, shape, groups))}
        ahead = self.packs and plain and w in g.fixed
        if factors and (transposed or (ahead and math.prod(shape) <= _FEW_WEIGHTS)):
            w, factors = g.op("mul", w, factors, axis=-1 if transposed else 0), ""
        packs = ahead and (groups == 1 or shape[:2] != (groups, 1))
        packed = g.op("_pack", w, factors, groups=groups, **form) if packs else ""
        attrs = {"activation": "", "constants": (0.0, 0.0)} | form | activation
        if node.kind == "matmul":
            return g.op("_linear", x, w, factors, bias, residual, packed, **attrs)
        x, residual = g.op("_channels_last", x), residual and g.op("_channels_last", residual)
        attrs |= {name: value for name, value in node.attrs.items() if name != "layout"}
        attrs["inner"] = node.outputs[0] in self.inner
        return g.op("_channels_first", g.op("_conv", x, w, node.operand(3), factors, bias, residual, packed, **attrs))


def _channels(g: Graph, node: Node) -> int | None:
    """Of the product's result, if its weights are float32 and their shape is known."""
    shape, dtype = g.facts[node.inputs[1]].shape, g.facts[node.inputs[1]].dtype
    if dtype != "float32" or not shape or not all(type(n) is int for n in shape):
        return None
    if node.kind == "matmul":
        return shape[not node.attr("transpose_b")] if len(shape) == 2 else None
    if len(shape) < 3:
        return None
    channels = shape[0] if node.kind == "conv" else shape[1] * node.attr("groups")
    return channels if not node.operand(2) or is_vector(g, node.inputs[2], channels) else None


def _residual(g: Graph, last: Node) -> tuple[Node, str]:
    if (add := g.follower(last, "add")) and add.attr("axis") == -1 and (rank := g.rank(last.outputs[0])):
        other = add.inputs[add.inputs[0] == last.outputs[0]]
        if g.facts[other].dtype == "float32" and g.rank(other) == rank:
            return add, other
    return last, ""


def _activation(g: Graph, last: Node) -> tuple[Node, dict[str, Any]]:
    if not (node := g.follower(last, *ACTIVATIONS)) or node.inputs[0] != last.outputs[0]:
        return last, {}
    if node.kind == "clip":
        low, high = _bound(g, node.operand(1), -math.inf), _bound(g, node.operand(2), math.inf)
        return (node, {"activation": "clip", "constants": (low, high)}) if low < high else (last, {})
    attrs = {**node.signature.defaults, **node.attrs}
    constants = tuple(float(attrs.get(name, 0)) for name in ("alpha", "beta"))
    return node, {"activation": "gelu_tanh" if attrs.get("approximate") else node.kind, "constants": constants}


def _bound(g: Graph, name: str, default: float) -> float:
    """NaN, which fails every comparison, if the bound is not one constant number."""
    value = g.known(name)
    return default if not name else float(value.item()) if value is not None and value.size == 1 else math.nan
