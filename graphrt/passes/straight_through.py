"""Let gradients pass through quantisation, as if its rounding were not there.

Integers have no gradient. So each tensor of codes gets a shadow: the same numbers in float32, with the gradient of the
formula without its rounding. Ops on codes are repeated on their shadows, and where codes become floats again, the
result takes its gradient from there. Every value is still computed by its own op, so none changes.
"""

from collections.abc import Sequence

from graphrt.ir import is_inexact
from graphrt.ir.graph import Graph, Node
from graphrt.ir.schema import continuous_in, moved


def pass_through_rounding(g: Graph) -> None:
    g.apply(_Shadows(g).follow)


class _Shadows:
    def __init__(self, g: Graph) -> None:
        self.g = g
        self.shadows: dict[str, str] = {}

    def follow(self, g: Graph, node: Node) -> Sequence[str] | None:
        kind = node.kind
        if kind not in ("quantize", "dynamic_quantize") and self.shadows.keys().isdisjoint(node.inputs):
            return None
        operands = [self.shadows.get(name, name) for name in node.inputs]
        if kind == "quantize":
            attrs = {name: node.attrs[name] for name in ("axis", "block_size") if name in node.attrs}
            codes = g.again(node)
            return self._shadowed(node, codes, g.op("_unrounded", *codes, *operands, **attrs))
        if kind == "dynamic_quantize":
            # The range follows `x` and so clips nothing. It stands for a constant, as in a static model.
            codes = _, scale, zero = g.ops(kind, g.op("stop_gradient", node.inputs[0]), outputs=3)
            return self._shadowed(node, codes, g.op("_unrounded", codes[0], operands[0], scale, zero, clips=False))
        if kind in ("integer_matmul", "integer_conv"):
            return self._product(node, *(*operands, "", "", "", "")[:6])
        if kind == "dequantize":
            return self._grafted(node, g.op(kind, *operands, **node.attrs))
        if kind == "cast" and not is_inexact(node.attrs["dtype"]):
            return None if node.attrs["dtype"] == "bool" else self._shadowed(node, g.again(node), operands[0])
        if node.signature.casts and node.inputs[0] in self.shadows:
            return self._grafted(node, operands[0])
        places = continuous_in(node)  # These have the result's dtype, and may be floats as well as codes.
        if self.shadows.keys().isdisjoint(node.inputs[at] for at in places):
            return None
        floats = {at: self.shadows.get(node.inputs[at]) or self._float(node.inputs[at]) for at in places}
        return self._shadowed(node, g.again(node), *g.again(node, floats)[: None if moved(node) else 1])

    def _product(self, node: Node, x: str, w: str, x_zero: str, w_zero: str, *rest: str) -> Sequence[str]:
        """An integer product is the float product of its dequantised operands. `rest` is a bias, or two scales."""
        g, is_conv, scaled = self.g, node.kind == "integer_conv", all(rest)
        scales = rest if scaled else [g.constant(1, "float32")] * 2
        x = g.op("dequantize", x, scales[0], x_zero, axis=-2, dtype="float32")
        w = g.op("dequantize", w, scales[1], w_zero, axis=0 if is_conv else -1, dtype="float32")
        y = g.op("conv", x, w, rest[0] and self._float(rest[0]), **node.attrs) if is_conv else g.op("matmul", x, w)
        return self._grafted(node, y) if scaled else self._shadowed(node, g.again(node), y)

    def _float(self, name: str) -> str:
        return self.g.op("cast", name, dtype="float32")

    def _shadowed(self, node: Node, results: Sequence[str], *likes: str) -> Sequence[str]:
        """`results` stand for those of `node`, and their shadows take their gradients from `likes`."""
        for name, result, like in zip(node.outputs, results, likes, strict=False):
            if name:
                self.shadows[name] = self.g.op("_graft", self._float(result), like)
        return results

    def _grafted(self, node: Node, like: str) -> Sequence[str]:
        return self.g.ops("_graft", *self.g.again(node), like, outputs=1)
