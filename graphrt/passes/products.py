"""Give the compiled executor the ops that call native kernels. A product takes in the ops that follow it.

Scales and shifts of its channels are folded by ordinary ops on the parameters. The runtime runs those once for
inference, and differentiates through them for training, so gradients keep the source's names and layouts.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from graphrt.cpu.emitted.folding import ACTIVATIONS
from graphrt.cpu.ffi.rows import TWINS
from graphrt.ir import Op
from graphrt.ir.graph import Graph, Node
from graphrt.passes.exposure import inner_convolutions

_FEW_WEIGHTS = 1 << 16  # A scaled copy of these costs less than another argument in each call.


@dataclass
class _Layer:
    product: Op
    channels: int | None = None  # Of the result, if the weights are float32 and their shape is known.
    scalings: list[tuple[Node, str]] = field(default_factory=list)  # Each with its operand, or "" for a batch norm.
    residual: str = ""
    activation: dict[str, Any] = field(default_factory=dict)


def lower_products(g: Graph, half: bool, packs: bool) -> None:
    """With `half`, a wide float32 layer's operands are rounded to bfloat16. With `packs`, weights are packed ahead."""
    g.apply(_Products(g, half, packs).lower, "conv", "conv_transpose", "matmul")


def use_twins(g: Graph) -> None:
    """A twin has its op's signature, and calls a native kernel where that fits."""
    g.apply(lambda g, node: g.ops(TWINS[node.kind], *node.inputs, outputs=len(node.outputs), **node.attrs), *TWINS)


class _Products:
    def __init__(self, g: Graph, half: bool, packs: bool) -> None:
        self.g, self.type, self.half, self.packs = g, g.type, half, packs
        self.inner = inner_convolutions(g)
        self.trained = {param.name for param in g.program.params if param.trainable}

    def lower(self, g: Graph, node: Node) -> None:
        """Follow the product through scalings, a residual and an activation, as long as nothing else reads it."""
        product, flipped = node.finish(), g.producer(node.inputs[1], "transpose")
        if len(node.outputs) != 1 or node.attrs.get("layout", "nchw") != "nchw" or node.attrs.get("transpose_a"):
            return
        if node.kind == "matmul" and flipped and flipped.attr("perm") == (1, 0):
            attrs = {**node.attrs, "transpose_b": not node.attr("transpose_b")}
            product = replace(product, inputs=(node.inputs[0], flipped.inputs[0]), attrs=attrs)
        layer, last = _Layer(product, self.channels(product)), node
        if node.kind == "matmul" and not layer.channels:
            return
        while layer.channels and not layer.activation and len(readers := g.readers[last.outputs[0]]) == 1:
            if len(readers[0].outputs) != 1 or not self._absorb(layer, readers[0], last.outputs[0]):
                break
            last = readers[0]
        g.at(last, node.origin)  # There, all that the layer reads is defined.
        if not g.replace(last, self.add_layer(layer)):  # A user's kernel would get the folding.
            g.at(node)
            g.replace(node, self.add_layer(_Layer(product, layer.channels)))

    def add_layer(self, layer: _Layer) -> str:
        op, residual = layer.product, layer.residual
        x, w, bias, size = (*op.inputs, "", "")[:4]
        weights = self.type(w)
        factors, bias = self._folded(layer, bias)
        groups, shape = op.attrs.get("groups", 1), weights.shape or ()
        transposed = not op.attrs.get("transpose_b") if op.kind == "matmul" else op.kind == "conv_transpose"
        plain = layer.channels and op.kind != "conv_transpose"
        # A narrow product waits for memory, not for arithmetic, so bfloat16 would add only error.
        half = bool(self.half and plain and groups == 1 and min(shape[:2]) >= 64)  # type: ignore[operator,type-var]
        packs = self.packs and plain and w in self.g.fixed and (groups == 1 or shape[:2] != (groups, 1))
        few = self.packs and w in self.g.fixed and plain and math.prod(shape) <= _FEW_WEIGHTS  # type: ignore[arg-type,operator]
        if factors and (transposed or few):
            w, factors = self.g.op("mul", w, factors, axis=-1 if transposed else 0), ""
        if op.kind != "matmul":
            x, residual = self.g.op("_channels_last", x), residual and self.g.op("_channels_last", residual)
        form = {"transposed": transposed, "half": half}
        packed = self.g.op("_pack", w, factors, groups=groups, **form) if packs else ""
        ending, attrs = (
            (factors, bias, residual, packed),
            {"activation": "", "constants": (0.0, 0.0)} | form | layer.activation,
        )
        if op.kind == "matmul":
            return self.g.op("_linear", x, w, *ending, **attrs)
        attrs |= {name: value for name, value in op.attrs.items() if name != "layout"}
        y = self.g.op("_conv", x, w, size, *ending, inner=op.outputs[0] in self.inner, **attrs)
        return self.g.op("_channels_first", y)

    def channels(self, op: Op) -> int | None:
        shape, dtype = self.type(op.inputs[1]).shape, self.type(op.inputs[1]).dtype
        if dtype != "float32" or not shape or not all(isinstance(n, int) for n in shape):
            return None
        sizes: Any = shape
        if op.kind == "matmul":
            return sizes[not op.attrs.get("transpose_b")] if len(sizes) == 2 else None
        if len(sizes) < 3:
            return None
        channels = sizes[0] if op.kind == "conv" else sizes[1] * op.attrs.get("groups", 1)
        return channels if all(self._is_vector(name, channels) for name in op.inputs[2:3] if name) else None

    def _absorb(self, layer: _Layer, op: Node, y: str) -> bool:
        attrs, kind, rank = {**op.signature.defaults, **op.attrs}, layer.product.kind, len(self.type(y).shape or ())
        if op.kind in ACTIVATIONS and op.kind != "clip":
            name = "gelu_tanh" if attrs.get("approximate") else op.kind
            layer.activation = {
                "activation": name,
                "constants": tuple(float(attrs.get(n, 0)) for n in ("alpha", "beta")),
            }
        elif op.kind == "clip" and op.inputs[0] == y:
            names = (*op.inputs, "", "")[1:3]
            low, high = self._bound(names[0], -math.inf), self._bound(names[1], math.inf)
            layer.activation = {"activation": "clip", "constants": (low, high)} if low < high else {}
        if layer.activation or layer.residual:
            return bool(layer.activation)
        if op.kind == "batch_norm" and kind == "conv" and op.inputs[0] == y and attrs["layout"] == "nchw":
            if folds := all(name in self.g.fixed and self._is_vector(name, layer.channels) for name in op.inputs[1:]):
                layer.scalings.append((op, ""))
            return folds
        if op.kind not in ("add", "mul") or not rank:
            return False
        other = op.inputs[op.inputs[0] == y]
        if self.type(other).dtype != "float32" or (shape := self.type(other).shape) is None:
            return False
        # Only a trained factor is taken to be finite. An infinite one would turn the weights' zeros into NaN.
        scales = op.kind == "add" or (other in self.trained and kind != "conv_transpose")
        if scales and self._is_per_channel(shape, attrs["axis"], rank, layer):
            layer.scalings.append((op, other))
            return True
        if op.kind == "add" and len(shape) == rank and attrs["axis"] == -1:
            layer.residual = other
        return bool(layer.residual)

    def _is_vector(self, name: str, length: int | None) -> bool:
        return (self.type(name).shape, self.type(name).dtype) == ((length,), "float32")

    def _is_per_channel(self, shape: tuple[Any, ...], axis: int, rank: int, layer: _Layer) -> bool:
        before, at = rank - len(shape) if axis == -1 else axis, rank - 1 if layer.product.kind == "matmul" else 1
        sizes = enumerate(shape, before)
        return 0 <= before <= rank - len(shape) and all(n == 1 or (i, n) == (at, layer.channels) for i, n in sizes)

    def _bound(self, name: str, default: float) -> float:
        """NaN, which fails every comparison, if the bound is not one constant number."""
        value = self.g.known(name)
        return default if not name else float(value.item()) if value is not None and value.size == 1 else math.nan

    def _folded(self, layer: _Layer, bias: str) -> tuple[str, str]:
        """The factors for the weights, and the bias, that stand for the layer's scalings."""
        factors = ""
        for op, other in layer.scalings:
            if op.kind == "batch_norm":
                factor, term = self.g.ops("_fold_norm", *op.inputs[1:], outputs=2, epsilon=op.attr("epsilon"))
            else:
                vector = self.g.op("_per_channel", other, channels=layer.channels)
                factor, term = (vector, "") if op.kind == "mul" else ("", vector)
            if factor:
                factors, bias = (
                    self.g.op("mul", factors, factor) if factors else factor,
                    bias and self.g.op("mul", bias, factor),
                )
            if term:
                bias = self.g.op("add", bias, term) if bias else term
        return factors, bias
