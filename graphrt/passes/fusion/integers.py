"""Have quantised layers multiply their 8-bit codes, whichever form the quantiser wrote.

Each becomes an `integer_matmul` or `integer_conv`, and then a scaling of its sums, which its epilogue takes. With one
scale for the input and one for each output, the scales factor out of the sums, so only the rounding differs.
"""

import math
from collections.abc import Callable

from graphrt.ir.schema import SIGNATURES
from graphrt.passes.fusion.graph import Graph, Node

_CODES = ("uint8", "int8")
_MOST_TERMS = 2**31 // (255 * 255)  # Of a sum that surely fits int32.
_MOST_FLOAT_TERMS = 2**23 // (255 * 255)  # And of one that float32 holds exactly.
_WINDOW = ("strides", "pads", "dilations", "groups", "padding")


def use_integer_products(graph: Graph) -> None:
    if not any(node.kind in ("dequantize", "integer_matmul", "integer_conv") for node in graph.nodes):
        return
    fixed, made = {"", *graph.weights}, {}
    for position, node in enumerate(graph.walk()):
        made.update(dict.fromkeys(node.outputs, position))
        if not SIGNATURES[node.kind].context and fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
    rewriter = _Rewriter(graph, fixed, made)
    for kind, rule in rewriter.rules():
        for node in list(graph.walk()):
            if node.live and node.kind == kind and kind not in graph.opaque and not fixed.issuperset(node.outputs):
                if (label := rule(node)) is not None:
                    graph.commit(node, label)
                graph.discard()


class _Rewriter:
    """A rule drafts the ops that replace a node, and gives a label for `inspect`; or None if it does not apply."""

    def __init__(self, graph: Graph, fixed: set[str], made: dict[str, int]) -> None:
        self.graph, self.fixed, self.made = graph, fixed, made

    def rules(self) -> list[tuple[str, Callable[[Node], str | None]]]:
        return [
            ("conv", self.conv),
            ("matmul", self.matmul),
            ("integer_matmul", self.scaled_sums),
            ("dequantize", self.depthwise),
            ("dequantize", self.explicit),
            ("gather", self.rows_of_table),
            ("max_pool", self.max_pool),
            ("add", self.residual),
        ]

    def conv(self, node: Node) -> str | None:
        """A depthwise layer has too few terms to gain, and stays in floats."""
        g, (x, w, bias) = self.graph, (*node.inputs, "")[:3]
        inputs, weights, shape = self._activations(x), self._weights(w, 0), g.facts[w].shape
        if not (inputs and weights and shape and node.attr("layout") == "nchw" and 3 <= len(shape) <= 5):
            return None
        if (shape[1] == 1 and node.attr("groups") > 1) or math.prod(shape[1:]) > _MOST_TERMS:
            return None
        if bias and g.facts[bias].shape != shape[:1]:
            return None
        window = {name: node.attr(name) for name in _WINDOW}
        sums = g.op("integer_conv", inputs[0], weights[0], inputs[2], weights[2], **window)
        y = g.op("dequantize", sums, g.op("mul", inputs[1], weights[1]), axis=1)
        if bias:
            g.op("add", y, bias, axis=1)
        return "int8 convolution"

    def matmul(self, node: Node) -> str | None:
        g, (x, w), flipped = self.graph, node.inputs, node.attr("transpose_b")
        inputs, weights, shape = self._activations(x), self._weights(w, 0 if flipped else 1), g.facts[w].shape
        if (
            not (inputs and weights and shape and len(shape) == 2)
            or node.attr("transpose_a")
            or shape[flipped] > _MOST_TERMS
        ):
            return None
        sums = g.op(
            "integer_matmul", inputs[0], g.op("transpose", weights[0]) if flipped else weights[0], inputs[2], weights[2]
        )
        g.op("dequantize", sums, g.op("mul", inputs[1], weights[1]), axis=-1)
        return "int8 product"

    def scaled_sums(self, node: Node) -> str | None:
        g, (*operands, a_scale, b_scale) = self.graph, (*node.inputs, "", "", "", "")[:6]
        if not (a_scale and b_scale and self._is_one_float(a_scale) and g.facts[b_scale].dtype == "float32"):
            return None
        if g.rank(operands[1]) != 2 or g.rank(b_scale) not in (0, 1) or not g.rank(operands[0]):
            return None
        scale = g.op("mul", a_scale, b_scale)
        g.op("mul", g.op("cast", g.op("integer_matmul", *operands), dtype="float32"), scale)
        return ""

    def depthwise(self, node: Node) -> str | None:
        """The sums of a depthwise `integer_conv` are exact in float32 too, where there is a fast kernel."""
        g = self.graph
        if not (sums := g.sole(node.inputs[0], "integer_conv")) or sums.attr("groups") < 2:
            return None
        x, w, x_zero, w_zero, bias = (*sums.inputs, "", "", "")[:5]
        shape = g.facts[w].shape
        if w not in self.fixed or not shape or shape[1] != 1 or math.prod(shape[1:]) > _MOST_FLOAT_TERMS:
            return None
        if g.facts[x].dtype not in _CODES or g.facts[w].dtype not in _CODES or (x_zero and not self._is_one(x_zero)):
            return None
        scale, is_plain = node.inputs[1], not any(node.inputs[2:]) and not node.attr("block_size")
        per_channel = g.facts[scale].shape == shape[:1] and node.attr("axis") == 1
        if not (is_plain and g.facts[node.outputs[0]].dtype == g.facts[scale].dtype == "float32"):
            return None
        if not (per_channel or self._is_one(scale)):
            return None
        one, window = g.constant(1, "float32"), {name: sums.attr(name) for name in _WINDOW}
        x, w = g.op("dequantize", x, one, x_zero or self._zero(x)), g.op("dequantize", w, one, w_zero, axis=0)
        y = g.op("conv", x, w, bias and g.op("cast", bias, dtype="float32"), **window)
        g.op("mul", y, scale, axis=1)
        return ""

    def explicit(self, node: Node) -> str | None:
        """A kernel is bound without types, so it is told the codes' by a zero point, and the last axis as -1."""
        g, (x, scale, zero) = self.graph, (*node.inputs, "")[:3]
        attrs = dict(node.attrs)
        if not zero and g.facts[x].dtype in _CODES and self._is_one(scale):
            zero = self._zero(x)
        elif g.producer(x, "integer_matmul", "add") and node.attr("axis") + 1 == g.rank(x):
            attrs["axis"] = -1
        else:
            return None
        g.op("dequantize", x, scale, zero, **attrs)
        return ""

    def rows_of_table(self, node: Node) -> str | None:
        """An embedding table stays 8-bit."""
        g = self.graph
        if node.inputs[0] not in self.fixed or not (table := self._activations(node.inputs[0])):
            return None
        g.op(
            "dequantize",
            g.op("gather", table[0], node.inputs[1], **node.attrs),
            table[1],
            table[2] or self._zero(table[0]),
        )
        return ""

    def max_pool(self, node: Node) -> str | None:
        """Only floats have a native pool."""
        g, (x,) = self.graph, node.inputs
        if g.facts[x].dtype not in _CODES:
            return None
        one, zero = g.constant(1, "float32"), self._zero(x)
        g.op("quantize", g.op("max_pool", g.op("dequantize", x, one, zero), **node.attrs), one, zero)
        return ""

    def residual(self, node: Node) -> str | None:
        """The operand that was made first is added straight from its codes, in the other one's epilogue."""
        g = self.graph
        sides = [(self._activations(name), other) for name, other in (node.inputs, node.inputs[::-1])]
        if not g.broadcasts_plainly(node) or not all(codes and codes[2] for codes, _ in sides):
            return None
        codes, other = min(sides, key=lambda side: self.made.get(side[0][0], -1))  # type: ignore[index]
        g.op("_add_codes", other, *codes)  # type: ignore[misc]
        return ""

    def _dequantized(self, name: str) -> Node | None:
        """The op that makes the float32 value `name` from 8-bit codes, without blocks."""
        g, node = self.graph, self.graph.producer(name, "dequantize")
        if not node or node.attr("block_size") or g.facts[node.inputs[0]].dtype not in _CODES:
            return None
        codes, scale, zero = (*node.inputs, "")[:3]
        floats = g.facts[name].dtype == g.facts[scale].dtype == "float32"
        return node if floats and (not zero or g.facts[zero].dtype == g.facts[codes].dtype) else None

    def _activations(self, name: str) -> tuple[str, ...] | None:
        """The codes, scale and zero point of a value that has one of each of the last two."""
        node = self._dequantized(name)
        return (*node.inputs, "")[:3] if node and all(map(self._is_one, filter(None, node.inputs[1:]))) else None

    def _weights(self, name: str, axis: int) -> tuple[str, ...] | None:
        """The same for weights, which may also have one of each for every output, along `axis`."""
        node, shape = self._dequantized(name), self.graph.facts[name].shape
        if not node or name not in self.fixed or not shape or not all(type(n) is int for n in shape):
            return None
        along = node.attr("axis") in (axis, axis - len(shape))
        for vector in filter(None, node.inputs[1:]):
            if not (self._is_one(vector) or (along and self.graph.facts[vector].shape == shape[axis : axis + 1])):
                return None
        return (*node.inputs, "")[:3]

    def _is_one(self, name: str) -> bool:
        return self.graph.facts[name].shape in ((), (1,))

    def _is_one_float(self, name: str) -> bool:
        return self._is_one(name) and self.graph.facts[name].dtype == "float32"

    def _zero(self, codes: str) -> str:
        return self.graph.constant(0, str(self.graph.facts[codes].dtype))
